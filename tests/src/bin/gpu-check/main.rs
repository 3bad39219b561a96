//! Checks and times tenweft on a GPU: `gpu-check [NAME | MODEL.onnx | MODEL.gguf]...`, from the repository's root.
//!
//! It runs the conformance cases, and then times products beside cuBLAS, attention, kernels that are bound by memory beside a
//! device-to-device copy, and some networks. Each result is checked first. A `NAME` chooses the rows with that prefix, and each
//! model's file is a row of its own. With no argument, every row runs that needs no file.

mod model_files;
#[allow(unsafe_code)]
mod peers;
mod results;
mod timing;

use std::path::Path;
use std::process::ExitCode;

use tenweft::prelude::*;
use tenweft_tests::gpu_workloads::{self, Peer, Workload};
use tenweft_tests::{Problem, conformance};

use peers::Peers;
use results::element_count;
use timing::Rival;

/// The exit status on a machine that has no GPU to check.
const UNAVAILABLE: u8 = 3;

fn outputs_on_cpu(problem: &Problem) -> Result<Vec<NdArray>> {
    let cpu = Device::open("cpu")?;
    problem.module(&problem.auto(&cpu), &cpu).run(problem.inputs())
}

/// Checks the workload's result, times it, and gives the figures of its row.
fn measure(workload: &Workload, peers: &Peers) -> Result<String> {
    let device = Device::open(workload.device)?;
    let problem = Problem::new(&workload.program, &[]);
    let module = problem.module(&workload.schedule(problem.graph.outputs(), device.target())?, &device);
    let inputs = problem.inputs_on(&device);
    let mut outputs = module.run(&inputs)?;

    if let Peer::Product = workload.peer {
        let (want, timer) = peers.product(problem.inputs()[0], problem.inputs()[1], workload.precision)?;
        let work = 2 * element_count(&want) * inputs[0].shape()[1];
        results::check(&outputs, &[want], workload.tolerance)?;
        return timing::beside(
            timing::timer_of(&device, &module, &inputs, &mut outputs),
            Rival { timer, work, unit: "TFLOP/s" },
        );
    }
    results::check(&outputs, &outputs_on_cpu(&problem)?, workload.tolerance)?;
    let arrays = problem.arrays.iter().map(|(_, array)| array).chain(&outputs);
    let bytes: usize = arrays.map(|array| element_count(array) * array.dtype().bytes()).sum();
    let timer = timing::timer_of(&device, &module, &inputs, &mut outputs);
    if let Peer::Copy = workload.peer {
        // A copy moves each byte twice, since it reads and writes it.
        return timing::beside(timer, Rival { timer: peers.copy(bytes / 2)?, work: bytes, unit: "TB/s" });
    }
    let microseconds = timing::race(vec![timer])?[0];
    Ok(match workload.peer {
        Peer::Operations(count) => format!("{microseconds:9.1} {:25.2} TFLOP/s", count as f64 / microseconds / 1e6),
        _ => format!("{microseconds:9.1}"),
    })
}

/// Prints a row of the table. Gives whether its result was right, or it was skipped.
fn print_row(name: &str, figures: Result<String>) -> bool {
    let (text, is_right) = match figures {
        Ok(figures) => (figures, true),
        Err(error) if error.is_unavailable() => (format!("skipped: {error}"), true),
        Err(error) => (format!("FAILED: {error}"), false),
    };
    println!("{name:40} {text}");
    is_right
}

/// Runs and prints the rows that the `arguments` choose. Gives whether every result was right.
fn check(arguments: &[String]) -> Result<bool> {
    let is_chosen = |name: &str| arguments.is_empty() || arguments.iter().any(|prefix| name.starts_with(prefix));
    let is_model = |argument: &&String| argument.ends_with(".onnx") || argument.ends_with(".gguf");
    let mut workloads = gpu_workloads::all();
    for prefix in arguments.iter().filter(|argument| !is_model(argument)) {
        if !"conformance".starts_with(prefix) && !workloads.iter().any(|workload| workload.name.starts_with(prefix)) {
            return Err(Error::invalid(format!("no row's name starts with `{prefix}`")));
        }
    }
    workloads.retain(|workload| is_chosen(&workload.name));

    let device = Device::open("cuda")?;
    println!("{device:?}");
    let mut is_right = true;
    if is_chosen("conformance") {
        let outcome = conformance::check(Path::new("tests/checks/conformance/cases"), &device, |_| true);
        is_right = outcome.is_ok();
        println!("{}", outcome.unwrap_or_else(|faults| faults));
    }

    println!("{:40} {:>9} {:>9} {:>6}", "microseconds", "tenweft", "peer", "ratio");
    if !workloads.is_empty() {
        let peers = Peers::open()?;
        for workload in workloads {
            is_right &= print_row(&workload.name, measure(&workload, &peers));
        }
    }
    for path in arguments.iter().filter(is_model).map(Path::new) {
        let measure = if path.extension().is_some_and(|extension| extension == "onnx") {
            model_files::onnx
        } else {
            model_files::gguf
        };
        is_right &= print_row(&path.file_name().unwrap_or_default().to_string_lossy(), measure(path));
    }
    Ok(is_right)
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match check(&arguments) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            if error.is_unavailable() { ExitCode::from(UNAVAILABLE) } else { ExitCode::FAILURE }
        }
    }
}
