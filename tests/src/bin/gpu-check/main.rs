//! Checks and times tenweft on a GPU: `gpu-check [NAME...]`, from the repository's root.
//!
//! It runs the conformance cases, and then times products beside cuBLAS, kernels that are bound by memory beside a
//! device-to-device copy, and some models. Each result is checked first. A `NAME` chooses the rows with that prefix.

#[allow(unsafe_code)]
mod peers;
mod workloads;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use tenweft::prelude::*;
use tenweft_tests::{Problem, conformance};

use peers::Peers;
use workloads::{Peer, Workload};

/// The sides of a comparison take turns for this many rounds, and each side keeps its best round.
const ROUNDS: usize = 5;
const ROUND_TIME: Duration = Duration::from_millis(20);
/// This many calls warm a side up, and as many again estimate how many calls fill a round.
const TRIAL_CALLS: usize = 3;

/// The exit status on a machine that has no GPU to check.
const UNAVAILABLE: u8 = 3;

/// Runs the given number of calls, and gives the time that they take on the GPU.
type Timer<'a> = Box<dyn FnMut(usize) -> Result<Duration> + 'a>;

/// The other side of a comparison.
struct Rival<'a> {
    timer: Timer<'a>,
    /// The operations or bytes of one call.
    work: usize,
    /// The name for a rate of 10^12 of those in a second.
    unit: &'static str,
}

fn element_count(array: &NdArray) -> usize {
    array.shape().iter().product()
}

/// `‖got - want‖ / ‖want‖`.
fn relative_error(got: &NdArray, want: &NdArray) -> Result<f64> {
    let got_values = got.host()?;
    let want_values = want.host()?;
    let mut squared_error = 0.0;
    let mut squared_norm = 0.0;
    for position in 0..element_count(want) {
        let wanted = want_values.get(position).to_f64();
        squared_error += (got_values.get(position).to_f64() - wanted).powi(2);
        squared_norm += wanted * wanted;
    }
    Ok((squared_error / squared_norm).sqrt())
}

fn check_result(got: &NdArray, want: &NdArray) -> Result<()> {
    // Results of 16 bits may round the other way.
    let tolerance = if want.dtype().bytes() == 2 { 5e-3 } else { 1e-4 };
    let error = relative_error(got, want)?;
    if error.is_nan() || error > tolerance {
        return Err(Error::invalid(format!("the result is wrong by {error:.1e} of its norm")));
    }
    Ok(())
}

fn first_output_on_cpu(problem: &Problem) -> Result<NdArray> {
    let cpu = Device::open("cpu")?;
    let mut outputs = problem.module(&problem.auto(&cpu), &cpu).run(problem.inputs())?;
    Ok(outputs.remove(0))
}

/// Warms a timer up, and gives the number of its calls that fill a round.
fn calls_per_round(timer: &mut Timer<'_>) -> Result<usize> {
    timer(TRIAL_CALLS)?;
    let call_time = timer(TRIAL_CALLS)? / TRIAL_CALLS as u32;
    Ok(ROUND_TIME.div_duration_f64(call_time).ceil() as usize)
}

/// Gives the microseconds of one call for each timer.
fn race(mut timers: Vec<Timer<'_>>) -> Result<Vec<f64>> {
    let calls = timers.iter_mut().map(calls_per_round).collect::<Result<Vec<_>>>()?;
    let mut best = vec![f64::INFINITY; timers.len()];
    for _ in 0..ROUNDS {
        for (side, timer) in timers.iter_mut().enumerate() {
            let microseconds = timer(calls[side])?.as_secs_f64() * 1e6 / calls[side] as f64;
            best[side] = best[side].min(microseconds);
        }
    }
    Ok(best)
}

/// Times tenweft, beside its rival if it has one, and gives the figures of a row of the table.
fn timings(tenweft_timer: Timer<'_>, rival: Option<Rival<'_>>) -> Result<String> {
    let Some(rival) = rival else {
        return Ok(format!("{:9.1}", race(vec![tenweft_timer])?[0]));
    };
    let times = race(vec![tenweft_timer, rival.timer])?;
    let tenweft_time = times[0];
    let rival_time = times[1];
    let ratio = rival_time / tenweft_time;
    let rate = rival.work as f64 / tenweft_time / 1e6;
    Ok(format!("{tenweft_time:9.1} {rival_time:9.1} {ratio:6.2} {rate:8.2} {}", rival.unit))
}

/// Checks the workload's result, times it, and gives the figures of its row.
fn measure(workload: &Workload, peers: &Peers) -> Result<String> {
    let device = Device::open(workload.device)?;
    let problem = Problem::new(&workload.program, &[]);
    let module = problem.module(&problem.auto(&device), &device);
    let inputs = problem.inputs_on(&device);
    let mut outputs = module.run(&inputs)?;

    let rival = match workload.peer {
        Peer::Product => {
            let (want, timer) = peers.product(problem.inputs()[0], problem.inputs()[1])?;
            check_result(&outputs[0], &want)?;
            let depth = inputs[0].shape()[1];
            Some(Rival { timer, work: 2 * element_count(&want) * depth, unit: "TFLOP/s" })
        }
        Peer::Copy => {
            check_result(&outputs[0], &first_output_on_cpu(&problem)?)?;
            let bytes = inputs.iter().chain(&outputs).map(|array| element_count(array) * array.dtype().bytes()).sum();
            // A copy moves each byte twice, since it reads and writes it.
            Some(Rival { timer: peers.copy(bytes / 2)?, work: bytes, unit: "TB/s" })
        }
        Peer::None => {
            check_result(&outputs[0], &first_output_on_cpu(&problem)?)?;
            None
        }
    };
    let tenweft_timer: Timer<'_> = Box::new(|calls| {
        device.time(|| {
            for _ in 0..calls {
                module.run_into(&inputs, &mut outputs)?;
            }
            Ok(())
        })
    });
    timings(tenweft_timer, rival)
}

/// Runs and prints the rows whose names are chosen. Gives whether every result was right.
fn check(is_chosen: impl Fn(&str) -> bool) -> Result<bool> {
    let device = Device::open("cuda")?;
    println!("{device:?}");
    let mut is_right = true;
    if is_chosen("conformance") {
        match conformance::check(Path::new("tests/checks/conformance/cases"), &device, |_| true) {
            Ok(summary) => println!("{summary}"),
            Err(faults) => {
                println!("{faults}");
                is_right = false;
            }
        }
    }

    let mut workloads = workloads::all();
    workloads.retain(|workload| is_chosen(&workload.name));
    if workloads.is_empty() {
        return Ok(is_right);
    }
    let peers = Peers::open()?;
    println!("{:32} {:>9} {:>9} {:>6}", "microseconds", "tenweft", "peer", "ratio");
    for workload in workloads {
        let row = match measure(&workload, &peers) {
            Ok(figures) => figures,
            Err(error) if error.is_unavailable() => format!("skipped: {error}"),
            Err(error) => {
                is_right = false;
                format!("FAILED: {error}")
            }
        };
        println!("{:32} {row}", workload.name);
    }
    Ok(is_right)
}

fn main() -> ExitCode {
    let prefixes: Vec<String> = std::env::args().skip(1).collect();
    match check(|name| prefixes.is_empty() || prefixes.iter().any(|prefix| name.starts_with(prefix))) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            if error.is_unavailable() { ExitCode::from(UNAVAILABLE) } else { ExitCode::FAILURE }
        }
    }
}
