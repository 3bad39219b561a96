//! An LLTM cell, built from operators and compiled once for every batch size.

use ndarray::Array;
use tenweft::prelude::*;

const FEATURES: usize = 784;
const HIDDEN: usize = 128;

/// Gives the next `[h, c]` for the input `x`, the weights `w`, the bias `b`, and the state `h` and `c`.
fn lltm(x: &Tensor, w: &Tensor, b: &Tensor, h: &Tensor, c: &Tensor) -> Result<[Tensor; 2]> {
    let joined = topi::concatenate([h, x], 1)?;
    let gates = topi::split(topi::dense(joined, w, Some(b))?, 3, 1)?;
    let new_c = c + topi::elu(&gates[2], 1.0)? * topi::sigmoid(&gates[0])?;
    let new_h = topi::tanh(&new_c)? * topi::sigmoid(&gates[1])?;
    Ok([new_h, new_c])
}

fn main() -> Result<()> {
    // The batch size is a run-time size. Each call takes its value from the shapes of the inputs.
    let batch = te::var("batch");
    let x = te::placeholder("x", (&batch, FEATURES), DType::F32)?;
    let h = te::placeholder("h", (&batch, HIDDEN), DType::F32)?;
    let c = te::placeholder("c", (&batch, HIDDEN), DType::F32)?;
    let w = te::param("w", [3 * HIDDEN, HIDDEN + FEATURES], DType::F32)?;
    let b = te::param("b", [3 * HIDDEN], DType::F32)?;

    // `compile` chooses a schedule and builds it. `bind` packs the params once, for all calls.
    let device = Device::open("cpu")?;
    let unbound = compile([&x, &h, &c], lltm(&x, &w, &b, &h, &c)?, &device)?;
    let weights = wave(3 * HIDDEN, HIDDEN + FEATURES, &device)?;
    let bias = device.zeros(3 * HIDDEN, DType::F32)?;
    let cell = unbound.bind([("w", &weights), ("b", &bias)])?;

    let inputs = [wave(64, FEATURES, &device)?, wave(64, HIDDEN, &device)?, wave(64, HIDDEN, &device)?];
    let mut state = cell.run(&inputs)?;
    // `run_into` reuses the arrays of an earlier call, and allocates nothing.
    cell.run_into(&inputs, &mut state)?;

    let new_h = &state[0];
    println!("new_h is {new_h:?}, and starts with {}", new_h.to_ndarray::<f32>()?[[0, 0]]);
    Ok(())
}

/// Makes a matrix of small values, which stands in for real data.
fn wave(rows: usize, columns: usize, device: &Device) -> Result<NdArray> {
    let values = Array::from_shape_fn((rows, columns), |(i, j)| ((i + 3 * j) as f32).sin() / 8.0);
    device.upload(&values)
}
