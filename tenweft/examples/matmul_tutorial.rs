//! Takes a matrix product from naive to fast, one step at a time. `docs/schedules.md` explains each step.
//!
//! `cargo run --release --example matmul_tutorial [SIZE]`

use std::time::{Duration, Instant};

use ndarray::Array;
use tenweft::prelude::*;

/// The steps of the tutorial, in order. Each step builds on the steps before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    Naive,
    Reorder,
    Vectorize,
    RegisterTile,
    Pack,
    Parallel,
}

const STEPS: [(Step, &str); 6] = [
    (Step::Naive, "naive"),
    (Step::Reorder, "reorder"),
    (Step::Vectorize, "vectorize"),
    (Step::RegisterTile, "register tile"),
    (Step::Pack, "pack"),
    (Step::Parallel, "parallel"),
];

const ROUNDS: usize = 20;
const CALLS_PER_ROUND: usize = 3;
/// A schedule whose first call takes this long is not timed again.
const SLOW: Duration = Duration::from_millis(200);

/// The schedule of `c = a · b` once `step` has been taken.
fn by_hand(b: &Tensor, c: &Tensor, target: &Target, step: Step) -> Result<Schedule> {
    let mut schedule = Schedule::new([c])?;
    let [i, j, k] = schedule.loops(c)?;
    if step < Step::RegisterTile {
        if step >= Step::Reorder {
            // The innermost loop walks along the rows of `b` and `c`.
            schedule.reorder([i, k, j])?;
        }
        if step >= Step::Vectorize {
            schedule.vectorize(j)?;
        }
        return Ok(schedule);
    }

    // Six rows of partial sums fill three quarters of the vector registers.
    let tile_rows = 6;
    let vectors_per_row = target.vector_registers() / 8;
    let tile_columns = vectors_per_row * target.vector_bytes() / size_of::<f32>();
    let (i_outer, j_outer, i_inner, j_inner) = schedule.tile(i, j, tile_rows, tile_columns)?;
    schedule.reorder([j_outer, i_outer, k, i_inner, j_inner])?;
    schedule.cache_write(c, Scope::Local, i_outer)?;
    schedule.unroll(i_inner)?;
    schedule.vectorize(j_inner)?;
    if step >= Step::Pack {
        // The panel of `b` that a tile reads becomes contiguous, and stays in the L2 cache.
        schedule.cache_read(c, b, Scope::Local, j_outer)?;
    }
    if step >= Step::Parallel {
        schedule.parallel(j_outer)?;
    }
    Ok(schedule)
}

/// A compiled schedule, and the time of its fastest call so far.
struct Contestant {
    name: &'static str,
    module: Module,
    best_time: Duration,
}

impl Contestant {
    fn new(name: &'static str, module: Module) -> Self {
        Self { name, module, best_time: Duration::MAX }
    }

    fn time_call(&mut self, inputs: [&NdArray; 2], outputs: &mut [NdArray]) -> Result<()> {
        let start = Instant::now();
        self.module.run_into(inputs, outputs)?;
        self.best_time = self.best_time.min(start.elapsed());
        Ok(())
    }
}

fn main() -> Result<()> {
    let size: usize = std::env::args().nth(1).and_then(|size| size.parse().ok()).unwrap_or(1024);
    let device = Device::open("cpu")?;
    let a = te::placeholder("a", (size, size), DType::F32)?;
    let b = te::placeholder("b", (size, size), DType::F32)?;
    let c = te::compute("c", (size, size), |[i, j]| te::sum(size, |[k]| a.at((i, k)) * b.at((k, j))))?;

    // The matrices hold small whole numbers, so that every order of summation gives the same bits.
    let values = device.upload(&Array::from_shape_fn((size, size), |(i, j)| ((i * 7 + j * 3) % 5) as f32))?;
    let inputs = [&values, &values];
    let gemm = build(&schedule::gemm([&c], device.target())?, [&a, &b], &device)?;
    let mut outputs = gemm.run(inputs)?;
    let expected = outputs[0].to_ndarray::<f32>()?;

    let mut contestants = Vec::new();
    for (step, name) in STEPS {
        let schedule = by_hand(&b, &c, device.target(), step)?;
        contestants.push(Contestant::new(name, build(&schedule, [&a, &b], &device)?));
    }
    contestants.push(Contestant::new("schedule::gemm", gemm));

    // The first round checks each result. In the further rounds, the schedules that are not slow take turns.
    for contestant in &mut contestants {
        contestant.time_call(inputs, &mut outputs)?;
        assert!(outputs[0].to_ndarray::<f32>()? == expected, "{} gives a wrong product", contestant.name);
    }
    for _ in 1..ROUNDS {
        for contestant in &mut contestants {
            if contestant.best_time < SLOW {
                for _ in 0..CALLS_PER_ROUND {
                    contestant.time_call(inputs, &mut outputs)?;
                }
            }
        }
    }

    let gigaflop = 2e-9 * (size as f64).powi(3);
    for contestant in &contestants {
        println!("{:16}{:8.1} GFLOP/s", contestant.name, gigaflop / contestant.best_time.as_secs_f64());
    }
    Ok(())
}
