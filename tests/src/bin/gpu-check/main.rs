//! Checks and times tenweft on a GPU: `gpu-check [NAME...]`, from the repository's root.
//!
//! It runs the conformance cases, and then times products beside cuBLAS, kernels that are bound by memory beside a
//! device-to-device copy, and some models. Each result is checked first. A `NAME` chooses the rows that start with it.

#[allow(unsafe_code)]
mod peers;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use tenweft::prelude::*;
use tenweft_tests::{Problem, conformance, models};

use peers::Peers;

/// Each side of a comparison keeps its best round. They take turns.
const ROUNDS: usize = 5;
const ROUND_TIME: Duration = Duration::from_millis(20);

/// Runs some calls, and gives the time that they take on the GPU.
type Timer<'a> = Box<dyn FnMut(usize) -> Result<Duration> + 'a>;

/// What a workload is compared with.
enum Peer {
    /// cuBLAS's product of the first two inputs.
    Product,
    /// A copy that moves as many bytes as the inputs and outputs have.
    Copy,
    None,
}

fn workloads() -> Vec<(String, &'static str, String, Peer)> {
    let mut all = Vec::new();
    let products = [("f32", "cuda"), ("bf16", "cuda"), ("f16", "cuda"), ("bf16", "cuda:sm_80")];
    for (dtype, device) in products {
        for [m, k, n] in [[4096; 3], [1024; 3], [2000, 1000, 3000], [64, 4096, 4096], [128, 65536, 128]] {
            let text = format!("input a: {dtype}[{m}, {k}], b: {dtype}[{k}, {n}]; y = a @ b");
            let path = if device == "cuda" { "" } else { "wmma-" };
            all.push((format!("gemm-{path}{dtype}-{m}x{k}x{n}"), device, text, Peer::Product));
        }
    }
    let streams = [
        ("mul", "input z: f32[16384, 4096]; y = x * z"),
        ("sigmoid", "y = sigmoid(x)"),
        ("cast", "y = cast(x, bf16)"),
        ("row-sum", "y = sum(x, 1)"),
        ("column-sum", "y = sum(x, 0)"),
        ("sum", "y = sum(x)"),
        ("softmax", "y = softmax(x)"),
        ("layer-norm", "input g: f32[4096], b: f32[4096]; y = layer_norm(x, g, b)"),
        ("transpose", "y = transpose(x)"),
    ];
    all.extend(streams.map(|(name, text)| {
        (format!("memory-{name}"), "cuda", format!("input x: f32[16384, 4096]; {text}"), Peer::Copy)
    }));
    let networks = [
        ("mlp", models::mlp(64, &[784, 512, 512, 10])),
        ("lltm", models::lltm("64", 784, 128)),
        ("lstm", models::lstm(64, 28, 28, 128).replace("@ w", "* 0.1 @ w")),
        ("attention", models::attention(8, 512, 64)),
        ("conv-f32", models::convolution("f32", 32, 64, 56)),
        ("conv-bf16", models::convolution("bf16", 32, 64, 56)),
    ];
    all.extend(networks.map(|(name, text)| (format!("model-{name}"), "cuda", text, Peer::None)));
    all
}

/// `‖got - want‖ / ‖want‖`.
fn relative_error(got: &NdArray, want: &NdArray) -> Result<f64> {
    let (got, want, mut sums) = (got.host()?, want.host()?, [0.0; 2]);
    for position in 0..want.shape().iter().product() {
        let (got, want) = (got.get(position).to_f64(), want.get(position).to_f64());
        sums = [sums[0] + (got - want).powi(2), sums[1] + want * want];
    }
    Ok((sums[0] / sums[1]).sqrt())
}

/// The microseconds of one call of each.
fn race(mut timers: Vec<Timer<'_>>) -> Result<Vec<f64>> {
    let calls = |timer: &mut Timer<'_>| Ok(ROUND_TIME.div_duration_f64(timer(3).and(timer(3))? / 3).ceil() as usize);
    let (calls, mut best) =
        (timers.iter_mut().map(calls).collect::<Result<Vec<_>>>()?, vec![f64::INFINITY; timers.len()]);
    for _ in 0..ROUNDS {
        for ((timer, &calls), best) in timers.iter_mut().zip(&calls).zip(&mut best) {
            *best = best.min(timer(calls)?.as_secs_f64() * 1e6 / calls as f64);
        }
    }
    Ok(best)
}

/// The workload's row of the table.
fn measure(device: &Device, text: &str, peer: &Peer, peers: &Peers) -> Result<String> {
    let problem = Problem::new(text, &[]);
    let (module, inputs) = (problem.module(&problem.auto(device), device), problem.inputs_on(device));
    let mut outputs = module.run(&inputs)?;
    let bytes = inputs.iter().chain(&outputs).map(|it| it.shape().iter().product::<usize>() * it.dtype().bytes()).sum();
    let on_cpu = || {
        let cpu = Device::open("cpu")?;
        problem.module(&problem.auto(&cpu), &cpu).run(problem.inputs()).map(|mut outputs| outputs.remove(0))
    };
    let (want, other, work) = match peer {
        Peer::Product => {
            let (want, timer) = peers.product(problem.inputs()[0], problem.inputs()[1])?;
            let operations = 2 * want.shape().iter().product::<usize>() * inputs[0].shape()[1];
            (want, Some(timer), Some((operations, "TFLOP/s")))
        }
        Peer::Copy => (on_cpu()?, Some(peers.copy(bytes / 2)?), Some((bytes, "TB/s"))),
        Peer::None => (on_cpu()?, None, None),
    };
    let error = relative_error(&outputs[0], &want)?;
    // Results of 16 bits may round the other way.
    if error.is_nan() || error > if want.dtype().bytes() == 2 { 5e-3 } else { 1e-4 } {
        return Err(Error::invalid(format!("the result is wrong by {error:.1e} of its norm")));
    }
    let own: Timer<'_> =
        Box::new(|calls| device.time(|| (0..calls).try_for_each(|_| module.run_into(&inputs, &mut outputs))));
    Ok(match (&race([own].into_iter().chain(other).collect())?[..], work) {
        (&[own, other], Some((work, unit))) => {
            format!("{own:9.1} {other:9.1} {:6.2} {:8.2} {unit}", other / own, work as f64 / own / 1e6)
        }
        (times, _) => format!("{:9.1}", times[0]),
    })
}

fn check(is_chosen: impl Fn(&str) -> bool) -> Result<bool> {
    let (device, mut is_right) = (Device::open("cuda")?, true);
    println!("{device:?}");
    if is_chosen("conformance") {
        let outcome = conformance::check(Path::new("tests/checks/conformance/cases"), &device, |_| true);
        is_right &= outcome.is_ok();
        println!("{}", outcome.unwrap_or_else(|faults| faults));
    }
    let chosen: Vec<_> = workloads().into_iter().filter(|workload| is_chosen(&workload.0)).collect();
    if chosen.is_empty() {
        return Ok(is_right);
    }
    let peers = Peers::open()?;
    println!("{:32} {:>9} {:>9} {:>6}", "microseconds", "tenweft", "peer", "ratio");
    for (name, device, text, peer) in chosen {
        let row = Device::open(device).and_then(|device| measure(&device, &text, &peer, &peers));
        is_right &= row.as_ref().map_or_else(Error::is_unavailable, |_| true);
        println!(
            "{name:32} {}",
            row.unwrap_or_else(|error| format!(
                "{}: {error}",
                if error.is_unavailable() { "skipped" } else { "FAILED" }
            ))
        );
    }
    Ok(is_right)
}

fn main() -> ExitCode {
    let names: Vec<String> = std::env::args().skip(1).collect();
    match check(|own| names.is_empty() || names.iter().any(|name| own.starts_with(name))) {
        Ok(is_right) => ExitCode::from(u8::from(!is_right)),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(if error.is_unavailable() { 3 } else { 1 })
        }
    }
}
