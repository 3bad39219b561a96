//! The `tenweft` command. Each subcommand is a function that gives the text to print.

// The printing macros panic if a stream is full or closed. The functions in `streams` do not.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod arguments;
mod bench;
mod cache;
mod devices;
mod inputs;
mod job;
mod print;
mod progress;
mod source;
mod streams;
mod tune;

use std::io;
use std::path::Path;
use std::process::ExitCode;

use tenweft::prelude::*;
use tenweft_runtime::files::Format;
use tracing_subscriber::filter::LevelFilter;

use arguments::{Cli, Command, Emit, Job};
use job::Call;
use source::Weights;

/// The exit status for a fault in the program or its inputs. For wrong usage, `clap` exits with 2.
const STATUS_FAULT: u8 = 1;
/// The exit status when the device or its compiler is absent.
const STATUS_UNAVAILABLE: u8 = 3;

/// Runs a subcommand, and gives the text to print.
fn execute(command: Command) -> Result<String> {
    match command {
        Command::Run { job, output } => run(&job, output.as_deref()),
        Command::Bench { job, seconds, json, profile } => bench::run(&job, seconds, json, profile),
        Command::Tune { job, trials, seconds } => tune::run(&job, trials, seconds),
        Command::Show { job, emit, after } => show(&job, emit, after.as_deref()),
        Command::Export { mut job, output, cpu, with_params } => {
            if let Some(cpu_target) = cpu {
                job.target = cpu_target;
            }
            export(&job, &output, with_params)
        }
        Command::Cache { clear, clear_tuning } => cache::run(clear, clear_tuning),
        Command::Devices => Ok(devices::list()),
    }
}

/// Runs the program once. The outputs are saved if there is an `output_path`, and are printed otherwise.
fn run(job: &Job, output_path: Option<&Path>) -> Result<String> {
    let (graph, inputs) = job.read()?;
    // A file format that cannot hold the outputs is refused before anything is compiled.
    if let Some(path) = output_path {
        let dtypes: Vec<DType> = graph.outputs().iter().map(Tensor::dtype).collect();
        Format::of(path)?.check(&dtypes).map_err(|error| error.context(path.display()))?;
    }
    let Call { module, device, inputs } = job.prepare_call(&graph, inputs)?;
    let results = module.run(inputs).map_err(|error| error.context(job.program.display()))?;
    let named_results = graph.output_names().iter().zip(&results);
    if let Some(path) = output_path {
        device.save(path, named_results)?;
        return Ok(String::new());
    }
    let mut text = String::new();
    for (name, array) in named_results {
        text += &format!("{name}: {array:?}\n{}\n", print::array(&*array.host()?));
    }
    Ok(text)
}

fn show(job: &Job, emit: Option<Emit>, after_pass: Option<&str>) -> Result<String> {
    if after_pass.is_some() && !matches!(emit, Some(Emit::Ir)) {
        return Err(Error::invalid("--after needs --emit ir"));
    }
    let (graph, _) = job.read()?;
    let target = job.target()?;
    let schedule = job.schedule(&graph)?;
    if let Some(pass) = after_pass {
        return tenweft::print_after(pass, &schedule, graph.inputs(), &target);
    }
    let lowered = || lower(&schedule, graph.inputs(), &target);
    let Some(emit) = emit else {
        let summary = if source::is_model(&job.program) { source::summary(&graph) } else { String::new() };
        return Ok(summary + &lowered()?.source());
    };
    match emit {
        Emit::Graph => Ok(schedule.graph_listing()),
        Emit::Schedule => Ok(schedule.trace().to_string()),
        Emit::Ir => Ok(lowered()?.to_string()),
        Emit::Source => Ok(lowered()?.source()),
        Emit::Ptx => lowered()?.ptx(),
        Emit::Dot => Ok(schedule.dot()),
    }
}

/// Writes the library and its header, and gives a line with the library's path.
fn export(job: &Job, output_path: &Path, with_params: bool) -> Result<String> {
    let has_weights = with_params || source::is_model(&job.program);
    let (graph, _) = job.read_with(if has_weights { Weights::Constants } else { Weights::Params })?;
    let library = progress::while_compiling(|| {
        let lowered = lower(&job.schedule(&graph)?, graph.inputs(), &job.target()?)?;
        lowered.export_with_output_names(output_path, graph.exported_names())
    })?;
    Ok(format!("{}\n", library.display()))
}

fn log_to_stderr(is_verbose: bool) {
    let level = if is_verbose { LevelFilter::DEBUG } else { LevelFilter::WARN };
    let logger = tracing_subscriber::fmt().with_max_level(level).with_target(false).without_time();
    // By default a write that fails is reported with `eprintln!`, which then panics.
    logger.with_writer(io::stderr).log_internal_errors(false).init();
}

fn main() -> ExitCode {
    let outcome = match Cli::checked() {
        Ok(cli) => {
            log_to_stderr(cli.verbose);
            tenweft::set_flush_subnormals(cli.flush_subnormals);
            execute(cli.command).and_then(|text| streams::print(&text))
        }
        Err(wrong_usage) if wrong_usage.use_stderr() => wrong_usage.exit(),
        Err(help) => streams::finish_printing(help.print()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            streams::report("error", &error);
            ExitCode::from(if error.is_unavailable() { STATUS_UNAVAILABLE } else { STATUS_FAULT })
        }
    }
}
