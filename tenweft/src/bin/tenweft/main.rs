//! The `tenweft` command.

// These panic if a stream is full or closed. `streams` does not.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod arguments;
mod bench;
mod cache;
mod devices;
mod inputs;
mod job;
mod print;
mod streams;
mod tune;

use std::io;
use std::process::ExitCode;

use tenweft::prelude::*;
use tenweft_runtime::files::Format;
use tracing_subscriber::filter::LevelFilter;

use arguments::{Cli, Command, Emit};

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
            // A file aligns its arrays less well than memory does, which would show in the times.
            let inputs = inputs.into_iter().map(|array| array.held_on(&device)).collect::<Result<Vec<_>>>()?;
            let timing = bench::measure(&module, &device, &inputs, seconds)?;
            let kernels = if profile { module.profile(&inputs, seconds)?.to_string() } else { String::new() };
            Ok(if json { timing.json() } else { timing.to_string() } + "\n" + &kernels)
        }
        Command::Tune { job, trials, seconds } => {
            let (graph, inputs) = job.read()?;
            tune::run(&graph, inputs, &Device::open(&job.target)?, trials, seconds)
        }
        Command::Show { job, emit, after } => {
            if after.is_some() && !matches!(emit, Emit::Ir) {
                return Err(tenweft::Error::invalid("--after needs --emit ir"));
            }
            let (graph, _) = job.read()?;
            let (target, schedule) = (job.target()?, job.schedule(&graph)?);
            let lowered = || lower(&schedule, graph.inputs(), &target);
            match emit {
                Emit::Schedule => Ok(schedule.trace().to_string()),
                Emit::Ir => match after {
                    Some(pass) => tenweft::print_after(&pass, &schedule, graph.inputs(), &target),
                    None => Ok(lowered()?.to_string()),
                },
                Emit::Source => Ok(lowered()?.source()),
                Emit::Ptx => lowered()?.ptx(),
                Emit::Dot => Ok(schedule.dot()),
            }
        }
        Command::Export { mut job, output, cpu, with_params } => {
            job.target = cpu.unwrap_or(job.target);
            let graph = if with_params { job.with_constant_params()? } else { job.read()?.0 };
            let library = lower(&job.schedule(&graph)?, graph.inputs(), &job.target()?)?.export(output)?;
            Ok(format!("{}\n", library.display()))
        }
        Command::Cache { clear, clear_tuning } => cache::run(clear, clear_tuning),
        Command::Devices => Ok(devices::list()),
    }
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
            execute(cli.command).and_then(|text| streams::print(&text))
        }
        Err(wrong_usage) if wrong_usage.use_stderr() => wrong_usage.exit(),
        Err(help) => streams::finish_printing(help.print()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            streams::report("error", &error);
            ExitCode::from(if error.is_unavailable() { 3 } else { 1 })
        }
    }
}
