//! The `tenweft` command.

mod bench;
mod cache;
mod inputs;
mod print;
mod tune;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand, ValueEnum};
use tenweft::prelude::*;
use tenweft::schedule::Trace;
use tenweft::{Graph, Supplied};
use tenweft_runtime::files::Format;

use inputs::Inputs;

/// Compiles tensor programs into fused native kernels, and runs them.
#[derive(Parser)]
#[command(name = "tenweft", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Say what is fused, found in the cache and compiled
    #[arg(short, long, global = true)]
    verbose: bool,
}

const AFTER_HELP: &str = "Environment: CC (the C compiler), RAYON_NUM_THREADS, TENWEFT_CACHE_DIR, TENWEFT_CACHE_MIB.
Exit status: 1 for a fault in the program or its inputs, 2 for wrong usage, 3 when the device or its compiler is absent.";

#[derive(Subcommand)]
enum Command {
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
        #[arg(long, default_value = "1", value_parser = bench::parse_seconds)]
        seconds: std::time::Duration,
        /// Print the times as JSON
        #[arg(long)]
        json: bool,
        /// Print each kernel's time, GFLOP/s and GB/s too
        #[arg(long, conflicts_with = "json")]
        profile: bool,
    },
    /// Search for a faster schedule on the device, which later runs then use
    #[command(override_usage = "tenweft tune <PROGRAM> [OPTIONS]", mut_arg("schedule", |it| it.hide(true)))]
    Tune {
        #[command(flatten)]
        job: Job,
        /// The most candidates to try
        #[arg(long, default_value = "100")]
        trials: usize,
        /// The longest to search
        #[arg(long, value_parser = bench::parse_seconds)]
        seconds: Option<std::time::Duration>,
    },
    /// Print what a program compiles to; needs no device
    #[command(override_usage = "tenweft show <PROGRAM> [OPTIONS]")]
    Show {
        #[command(flatten)]
        job: Job,
        /// What to print
        #[arg(long, default_value = "source")]
        emit: Emit,
    },
    /// Write a C library and its header, which run without tenweft or a compiler
    #[command(override_usage = "tenweft export <PROGRAM> -o <DIR/NAME> [OPTIONS]")]
    Export {
        #[command(flatten)]
        job: Job,
        /// Write DIR/libNAME.so and DIR/NAME.h
        #[arg(short, long, value_name = "DIR/NAME")]
        output: PathBuf,
        /// The instruction set: x86-64-v2, x86-64-v3, x86-64-v4, or a name that follows `cpu:` [default: this machine's]
        #[arg(long, value_name = "LEVEL", value_parser = known_level)]
        cpu: Option<String>,
        /// Put the params' values into the library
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
struct Job {
    /// A .te file
    program: PathBuf,
    /// NAME=file.npy, or a .npz or .safetensors file that supplies every name it holds
    #[arg(short, long = "input", value_name = "INPUT", num_args = 1..)]
    inputs: Vec<OsString>,
    /// cpu (or cpu:avx2 and the like), cuda or nvptx (or cuda:1, cuda:sm_80), opencl, metal, vulkan, rocm, or reference for the evaluator
    #[arg(long, default_value = "cpu", value_parser = known_target)]
    target: String,
    /// Use this trace, as `show --emit schedule` prints it, in place of the default schedule
    #[arg(long, value_name = "FILE")]
    schedule: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Emit {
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
    name.parse::<Target>().map(drop).or_else(|error| if error.is_unavailable() { Ok(()) } else { Err(error) })?;
    Ok(name.to_owned())
}

fn known_level(level: &str) -> Result<String> {
    known_target(&format!("cpu:{level}"))
}

impl Job {
    fn load(&self) -> Result<(Program, Inputs)> {
        let program = Program::load(&self.program)?;
        let inputs = Inputs::load(&self.inputs, &program)?;
        Ok((program, inputs))
    }

    fn read(&self) -> Result<(Graph, Inputs)> {
        let (program, inputs) = self.load()?;
        Ok((program.graph_with(inputs.named())?, inputs))
    }

    /// The graph, with each param's array as a constant in its place.
    fn with_constant_params(&self) -> Result<Graph> {
        let (program, inputs) = self.load()?;
        let graph = program.graph_with(inputs.named())?;
        inputs.check(graph.params())?;
        let params = inputs.named().filter(|(name, _)| graph.params().iter().any(|param| param.name() == *name));
        let constants = params.map(|(name, array)| Ok((name, te::constant(array)?))).collect::<Result<Vec<_>>>()?;
        // A later one of the same name wins.
        let arrays = inputs.named().map(|(name, array)| (name, Supplied::from(array)));
        program.graph_with(arrays.chain(constants.iter().map(|(name, it)| (*name, it.into()))))
    }

    /// That of the device if it is here, so that `show` prints what `run` runs.
    fn target(&self) -> Result<Target> {
        let named: Target = self.target.parse()?;
        Ok(match Device::open(&self.target) {
            Ok(device) => device.target().clone(),
            Err(_) if named.is_gpu() => named,
            Err(_) => named.with_threads(tenweft_runtime::thread_count()),
        })
    }

    fn replayed(&self, graph: &Graph) -> Result<Option<Schedule>> {
        self.schedule.as_ref().map(|path| Schedule::replay(graph.outputs(), &Trace::load(path)?)).transpose()
    }

    /// The trace's, or else what `compile` would choose. It needs no device.
    fn schedule(&self, graph: &Graph) -> Result<Schedule> {
        match (self.replayed(graph)?, Device::open(&self.target)) {
            (Some(schedule), _) => Ok(schedule),
            (None, Ok(device)) => schedule::tuned(graph.outputs(), &device),
            (None, Err(_)) => schedule::auto(graph.outputs(), &self.target()?),
        }
    }

    /// The module, bound, with its device and the inputs of a call.
    fn module(&self, graph: &Graph, inputs: Inputs) -> Result<(Module, Device, Vec<NdArray>)> {
        inputs.check(graph.inputs())?;
        let device = Device::open(&self.target)?;
        let module = match self.replayed(graph)? {
            Some(schedule) => build(&schedule, graph.inputs(), &device)?,
            None => compile(graph.inputs(), graph.outputs(), &device)?,
        };
        let module = module.bind(inputs.named()).map_err(|error| error.context(self.program.display()))?;
        let inputs = inputs.into_arguments(graph.inputs(), &device)?;
        Ok((module, device, inputs))
    }
}

/// What to print.
fn execute(command: Command) -> Result<String> {
    match command {
        Command::Run { job, output } => {
            let (graph, inputs) = job.read()?;
            if let Some(path) = &output {
                let dtypes: Vec<DType> = graph.outputs().iter().map(Tensor::dtype).collect();
                Format::of(path)?.check(&dtypes).map_err(|error| error.context(path.display()))?;
            }
            let (module, device, inputs) = job.module(&graph, inputs)?;
            let results = module.run(inputs).map_err(|error| error.context(job.program.display()))?;
            let named = graph.output_names().iter().zip(&results);
            match output {
                Some(path) => device.save(path, named).map(|()| String::new()),
                None => named
                    .map(|(name, array)| Ok(format!("{name}: {array:?}\n{}\n", print::array(&*array.host()?))))
                    .collect(),
            }
        }
        Command::Bench { job, seconds, json, profile } => {
            let (graph, inputs) = job.read()?;
            let (module, device, inputs) = job.module(&graph, inputs)?;
            let timing = bench::measure(&module, &device, &inputs, seconds)?;
            let kernels = if profile { module.profile(&inputs, seconds)?.to_string() } else { String::new() };
            Ok(if json { timing.json() } else { timing.to_string() } + "\n" + &kernels)
        }
        Command::Tune { job, trials, seconds } => {
            tenweft_abi::ensure!(
                job.schedule.is_none(),
                "the tuner starts from the default schedule, and takes no other"
            );
            let (graph, inputs) = job.read()?;
            tune::run(&graph, inputs, &Device::open(&job.target)?, trials, seconds)
        }
        Command::Show { job, emit } => {
            let (graph, _) = job.read()?;
            let (target, schedule) = (job.target()?, job.schedule(&graph)?);
            let lowered = || lower(&schedule, graph.inputs(), &target);
            match emit {
                Emit::Schedule => Ok(schedule.trace().to_string()),
                Emit::Ir => Ok(lowered()?.to_string()),
                Emit::Source => Ok(lowered()?.source()),
                Emit::Ptx => lowered()?.ptx(),
                Emit::Dot => Ok(schedule.dot()),
            }
        }
        Command::Export { mut job, output, cpu, with_params } => {
            if let Some(target) = cpu {
                tenweft_abi::ensure!(
                    ["cpu", "llvm"].contains(&&*job.target),
                    "`--cpu` cannot go with `--target {}`",
                    job.target
                );
                job.target = target;
            }
            let graph = if with_params { job.with_constant_params()? } else { job.read()?.0 };
            let library = lower(&job.schedule(&graph)?, graph.inputs(), &job.target()?)?.export(output)?;
            Ok(format!("{}\n", library.display()))
        }
        Command::Cache { clear, clear_tuning } => cache::run(clear, clear_tuning),
        Command::Devices => {
            let line = |name: &str| match Device::open(name) {
                Ok(device) => format!("{name:10} {device:?}\n"),
                Err(error) => format!("{name:10} unavailable: {}\n", error.to_string().replace("\n  = help:", ";")),
            };
            let further = |backend: &'static str| {
                let names = (1..).map(move |number: usize| format!("{backend}:{number}"));
                names.take_while(move |name| backend != "nvptx" && Device::open(name).is_ok())
            };
            let gpus =
                Target::GPU_NAMES.into_iter().flat_map(|name| [name.to_owned()].into_iter().chain(further(name)));
            let names = ["cpu", "reference"].into_iter().map(String::from).chain(gpus);
            Ok(names.map(|name| line(&name)).collect())
        }
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    if cli.verbose {
        let everything = tracing_subscriber::filter::LevelFilter::DEBUG;
        tracing_subscriber::fmt()
            .with_max_level(everything)
            .with_target(false)
            .without_time()
            .with_writer(io::stderr)
            .init();
    }
    let printed = execute(cli.command).and_then(|text| match io::stdout().write_all(text.as_bytes()) {
        // `head` has seen enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::system(format!("cannot print: {error}"))),
        _ => Ok(()),
    });
    printed.map_or_else(
        |error| {
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::from(if error.is_unavailable() { 3 } else { 1 })
        },
        |()| ExitCode::SUCCESS,
    )
}
