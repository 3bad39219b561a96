//! Takes a matrix product from naive to fast, one step at a time. `docs/schedules.md` explains each step.
//!
//! `cargo run --release --example matmul_tutorial [SIZE]`

use std::time::{Duration, Instant};

use ndarray::Array;
use tenweft::prelude::*;

const STEPS: [&str; 6] = ["naive", "reorder", "vectorize", "register tile", "pack", "parallel"];

/// The schedule after the first `steps` steps.
fn by_hand(b: &Tensor, c: &Tensor, target: &Target, steps: usize) -> Result<Schedule> {
    let mut s = Schedule::new([c])?;
    let [i, j, k] = s.loops(c)?;
    if steps < 3 {
        if steps >= 1 {
            s.reorder([i, k, j])?; // walk along the rows of b and c
        }
        if steps >= 2 {
            s.vectorize(j)?;
        }
        return Ok(s);
    }
    // Six rows of partial sums fill three quarters of the vector registers.
    let columns = target.vector_registers() / 8 * target.vector_bytes() / size_of::<f32>();
    let (io, jo, ii, ji) = s.tile(i, j, 6, columns)?;
    s.reorder([jo, io, k, ii, ji])?;
    s.cache_write(c, Scope::Local, io)?;
    s.unroll(ii)?;
    s.vectorize(ji)?;
    if steps >= 4 {
        s.cache_read(c, b, Scope::Local, jo)?; // the panel becomes contiguous, and stays in L2
    }
    if steps >= 5 {
        s.parallel(jo)?;
    }
    Ok(s)
}

fn main() -> Result<()> {
    let size: usize = std::env::args().nth(1).and_then(|size| size.parse().ok()).unwrap_or(1024);
    let device = Device::open("cpu")?;
    let a = te::placeholder("a", (size, size), DType::F32)?;
    let b = te::placeholder("b", (size, size), DType::F32)?;
    let c = te::compute("c", (size, size), |[i, j]| te::sum(size, |[k]| a.at((i, k)) * b.at((k, j))))?;

    let mut schedules =
        (0..STEPS.len()).map(|steps| by_hand(&b, &c, device.target(), steps)).collect::<Result<Vec<_>>>()?;
    schedules.push(schedule::gemm([&c], device.target())?);
    let modules = schedules.iter().map(|s| build(s, [&a, &b], &device)).collect::<Result<Vec<_>>>()?;

    // Small whole numbers, so that every order of summation gives the same bits.
    let values = device.upload(&Array::from_shape_fn((size, size), |(i, j)| ((i * 7 + j * 3) % 5) as f32))?;
    let mut results = modules[STEPS.len()].run([&values, &values])?;
    let expected = results[0].to_ndarray::<f32>()?;

    // The schedules take turns, and each keeps its best time. A slow one has a single turn.
    let mut best = vec![Duration::MAX; modules.len()];
    for round in 0..20 {
        for (module, best) in modules.iter().zip(&mut best).filter(|(_, best)| round == 0 || best.as_millis() < 200) {
            for _ in 0..if round == 0 { 1 } else { 3 } {
                let start = Instant::now();
                module.run_into([&values, &values], &mut results)?;
                *best = start.elapsed().min(*best);
            }
            assert!(round > 0 || results[0].to_ndarray::<f32>()? == expected);
        }
    }
    for (name, time) in STEPS.iter().chain(&["schedule::gemm"]).zip(best) {
        println!("{name:16}{:8.1} GFLOP/s", 2e-9 * (size as f64).powi(3) / time.as_secs_f64());
    }
    Ok(())
}
