//! An LLTM cell, built from operators and compiled once for every batch size.

use ndarray::Array;
use tenweft::prelude::*;

fn lltm(x: &Tensor, w: &Tensor, b: &Tensor, h: &Tensor, c: &Tensor) -> Result<[Tensor; 2]> {
    let joined = topi::concatenate([h, x], 1)?;
    let gates = topi::split(topi::dense(joined, w, Some(b))?, 3, 1)?;
    let new_c = c + topi::elu(&gates[2], 1.0)? * topi::sigmoid(&gates[0])?;
    let new_h = topi::tanh(&new_c)? * topi::sigmoid(&gates[1])?;
    Ok([new_h, new_c])
}

fn run_lltm(device: &Device, weights: [&NdArray; 2], batch: [&NdArray; 3]) -> Result<()> {
    let n = te::var("batch");
    let x = te::placeholder("x", (&n, 784), DType::F32)?;
    let h = te::placeholder("h", (&n, 128), DType::F32)?;
    let c = te::placeholder("c", (&n, 128), DType::F32)?;
    let w = te::param("w", [384, 912], DType::F32)?;
    let b = te::param("b", [384], DType::F32)?;

    // compile = schedule::auto + build. bind pre-packs the params once.
    let cell =
        compile([&x, &h, &c], lltm(&x, &w, &b, &h, &c)?, device)?.bind([("w", weights[0]), ("b", weights[1])])?;
    let mut state = cell.run(batch)?;
    cell.run_into(batch, &mut state)?; // allocates nothing
    println!("new_h is {:?}, and starts with {}", state[0], state[0].to_ndarray::<f32>()?[[0, 0]]);
    Ok(())
}

fn main() -> Result<()> {
    let device = Device::open("cpu")?;
    let wave = |rows, columns| {
        device.upload(&Array::from_shape_fn((rows, columns), |(i, j)| ((i + 3 * j) as f32).sin() / 8.0))
    };
    let (w, b) = (wave(384, 912)?, device.zeros(384, DType::F32)?);
    run_lltm(&device, [&w, &b], [&wave(64, 784)?, &wave(64, 128)?, &wave(64, 128)?])
}
