//! The subcommands and their flags. The doc comments on the fields and variants are the text of `--help`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use tenweft::{Precision, Result, Target};

/// Compiles tensor programs into fused native kernels, and runs them.
#[derive(Parser)]
#[command(name = "tenweft", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Say what is fused, found in the cache and compiled
    #[arg(short, long, global = true)]
    pub verbose: bool,
    /// On a CPU, take subnormal floats as 0, with which some processors are slow
    #[arg(long, global = true)]
    pub flush_subnormals: bool,
}

impl Cli {
    /// Parses the command line, and refuses flags that conflict. The error is either wrong usage, or the text that
    /// `--help` or `--version` asks for.
    pub fn checked() -> Result<Self, clap::Error> {
        let cli = Self::try_parse()?;
        let conflict = match &cli.command {
            Command::Tune { job, .. } if job.schedule.is_some() => {
                "the tuner starts from the default schedule, and takes no other".to_owned()
            }
            Command::Export { job, cpu: Some(_), .. } if !["cpu", "llvm"].contains(&job.target.as_str()) => {
                format!("`--cpu` cannot go with `--target {}`", job.target)
            }
            _ => return Ok(cli),
        };
        Err(Self::command().error(ErrorKind::ArgumentConflict, conflict))
    }
}

const AFTER_HELP: &str = "Environment: CC (the C compiler), RAYON_NUM_THREADS, TENWEFT_CACHE_DIR, TENWEFT_CACHE_MIB, TENWEFT_NVRTC.
Exit status: 1 for a fault in the program or its inputs, 2 for wrong usage, 3 when the device or its compiler is absent.";

#[derive(Subcommand)]
pub enum Command {
    /// Run a program, and print or save its outputs
    #[command(override_usage = "tenweft run <PROGRAM> [OPTIONS]")]
    Run {
        #[command(flatten)]
        job: Job,
        /// Save the outputs to a .npz or .safetensors file, or one to a .npy file
        #[arg(short, long, value_name = "OUT")]
        output: Option<PathBuf>,
    },
    /// Time whole calls, with params bound and outputs allocated beforehand
    #[command(override_usage = "tenweft bench <PROGRAM> [OPTIONS]")]
    Bench {
        #[command(flatten)]
        job: Job,
        /// How long to measure
        #[arg(long, default_value = "1", value_parser = parse_seconds)]
        seconds: Duration,
        /// Print the times as JSON
        #[arg(long)]
        json: bool,
        /// Print each kernel's time, GFLOP/s and GB/s too
        #[arg(long, conflicts_with = "json")]
        profile: bool,
    },
    /// Search for a faster schedule on the device, which later runs then use
    #[command(override_usage = "tenweft tune <PROGRAM> [OPTIONS]", mut_arg("schedule", |flag| flag.hide(true)))]
    Tune {
        #[command(flatten)]
        job: Job,
        /// The most candidates to try
        #[arg(long, default_value = "100")]
        trials: usize,
        /// The longest to search
        #[arg(long, value_parser = parse_seconds)]
        seconds: Option<Duration>,
    },
    /// Print what a program compiles to; needs no device
    #[command(override_usage = "tenweft show <PROGRAM> [OPTIONS]")]
    Show {
        #[command(flatten)]
        job: Job,
        /// What to print [default: source, after the inputs and outputs of an ONNX model]
        #[arg(long)]
        emit: Option<Emit>,
        /// With --emit ir: print the kernels as they are after this pass
        #[arg(long, value_name = "PASS", value_parser = tenweft::pass_names())]
        after: Option<String>,
    },
    /// Write a C library and its header, which run without tenweft or a compiler
    #[command(override_usage = "tenweft export <PROGRAM> -o <DIR/NAME> [OPTIONS]")]
    Export {
        #[command(flatten)]
        job: Job,
        /// Write DIR/NAME.h, and beside it a shared and a static library
        #[arg(short, long, value_name = "DIR/NAME")]
        output: PathBuf,
        /// The instruction set: x86-64-v2, x86-64-v3, x86-64-v4, apple, graviton3, or another name that follows `cpu:` [default: this machine's]
        #[arg(long, value_name = "LEVEL", value_parser = known_level)]
        cpu: Option<String>,
        /// Put the params' values into the library, as is always done for an ONNX model
        #[arg(long)]
        with_params: bool,
    },
    /// List the devices that are here, and why the rest are not
    Devices,
    /// Show what the cache holds, or clear it
    Cache {
        /// Remove the compiled kernels
        #[arg(long)]
        clear: bool,
        /// Remove what the tuner found
        #[arg(long)]
        clear_tuning: bool,
    },
}

#[derive(Args)]
pub struct Job {
    /// A .te program or a .onnx model. It comes before -i, which takes all paths after it
    pub program: PathBuf,
    /// NAME=file.npy, NAME=7 for a size, or a .npz, .gguf, .safetensors or .safetensors.index.json file that supplies every name it holds
    #[arg(short, long = "input", value_name = "INPUT", num_args = 1..)]
    pub inputs: Vec<OsString>,
    /// Fix a dimension of an ONNX model's inputs, by its name
    #[arg(long = "size", value_name = "NAME=N", value_parser = parse_size)]
    pub sizes: Vec<(String, usize)>,
    /// What a run-time size usually is, in place of what the supplied arrays have; 0 for no hint
    #[arg(long = "hint", value_name = "NAME=N", value_parser = parse_size)]
    pub hints: Vec<(String, usize)>,
    /// cpu (or cpu:avx2 and the like), cuda or nvptx (or cuda:1, cuda:sm_80), opencl, metal, vulkan, rocm, or reference for the evaluator
    #[arg(long, default_value = "cpu", value_parser = known_target)]
    pub target: String,
    /// exact; or let products of f32 round their operands: tf32, bf16, or int8 beside quantized weights
    #[arg(long, default_value = "exact")]
    pub precision: Precision,
    /// Use this trace, as `show --emit schedule` prints it, in place of the default schedule
    #[arg(long, value_name = "FILE")]
    pub schedule: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Emit {
    /// The stages, after any rewrites
    Graph,
    /// The primitives that the schedule applies
    Schedule,
    /// The loops
    Ir,
    /// The generated source
    Source,
    /// What NVRTC makes of the source, for a CUDA target
    Ptx,
    /// The graph and its kernels, for Graphviz
    Dot,
}

/// An unknown name is wrong usage. An absent device is reported later, with its own status.
fn known_target(name: &str) -> Result<String> {
    match name.parse::<Target>() {
        Err(error) if !error.is_unavailable() => Err(error),
        _ => Ok(name.to_owned()),
    }
}

/// Gives the name of the target that has this instruction set.
fn known_level(level: &str) -> Result<String> {
    known_target(&format!("cpu:{level}"))
}

fn parse_size(text: &str) -> Result<(String, usize), String> {
    let parsed = text.rsplit_once('=').and_then(|(name, size)| Some((name.to_owned(), size.parse().ok()?)));
    parsed.ok_or_else(|| "expected a name and a number, as in `batch=1`".to_owned())
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    if let Ok(seconds) = text.parse()
        && let Ok(duration) = Duration::try_from_secs_f64(seconds)
    {
        return Ok(duration);
    }
    Err("expected a number of seconds".to_owned())
}
