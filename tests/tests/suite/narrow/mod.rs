//! Tests products of narrow numbers on every kind of CPU. A kind that this machine is not runs as its twin in plain C.

mod instructions;
mod integers;
mod quantized;
mod rounding;
mod tensorize;

use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_tests::{Problem, filled, present};

/// One instruction set for each way to multiply.
const SETS: [&str; 6] = ["avx2", "avx-vnni", "avx512-vnni", "avx512-bf16", "amx", "neon-dot"];

/// The twin of each of `sets`, and each of those sets that this machine runs.
fn devices(sets: &[&str]) -> Vec<Device> {
    let names: Vec<String> = sets.iter().flat_map(|set| [format!("cpu:{set}-plain"), format!("cpu:{set}")]).collect();
    present("narrow numbers", &Vec::from_iter(names.iter().map(String::as_str)))
}

/// A problem whose integers of up to 16 bits take all values, and the least and the greatest often.
fn with_extreme_integers(text: &str, sizes: &[(&str, usize)]) -> Problem {
    let mut problem = Problem::new(text, sizes);
    for (seed, (_, array)) in (1_u64..).zip(&mut problem.arrays) {
        let dtype = array.dtype();
        if dtype.is_integer() && dtype.bytes() <= 2 {
            let (least, most) = dtype.integer_range();
            *array = filled(array.shape(), dtype, |position| {
                let hash = (position as u64 + 1).pow(2).wrapping_mul(seed * 2 + 0x9e37_79b9_7f4a_7c15) >> 40;
                // Long runs of one extreme are what would make a sum saturate.
                Scalar::Int([least, most as i64, hash as i64, hash as i64][(position / 96 + seed as usize) % 4])
            });
        }
    }
    problem
}

/// Asserts that the default schedule agrees with the evaluator. Gives its source.
#[track_caller]
fn checked_source(problem: &Problem, device: &Device, tolerance: f64) -> String {
    let schedule = problem.auto(device);
    if let Some(fault) = problem.fault(&schedule, device, tolerance) {
        panic!("on {device}: {fault}\n{}", schedule.trace());
    }
    lower(&schedule, problem.graph.inputs(), device.target()).unwrap().source()
}
