//! Checks one operator on every backend, against `ndarray`.

use ndarray::{ArrayD, Axis};
use tenweft::prelude::*;

fn verify_split(data: &ArrayD<f32>, sections: usize, axis: usize) -> Result<()> {
    let a = te::placeholder("A", data.shape(), DType::F32)?;
    // In place of a number of equal sections, `split` also takes the indices to cut at, such as `[2, 4]`.
    let parts = topi::split(&a, sections, axis)?;
    for name in ["llvm", "nvptx", "cuda", "opencl", "metal", "vulkan", "rocm"] {
        let device = match Device::open(name) {
            Ok(device) => device,
            Err(error) if error.is_unavailable() => {
                println!("skip {name}: {error}");
                continue;
            }
            Err(error) => return Err(error),
        };
        let schedule = schedule::injective(&parts, device.target())?;
        let split = build(&schedule, [&a], &device)?;
        let results = split.run([&device.upload(data)?])?;
        let expected_parts = data.axis_chunks_iter(Axis(axis), data.shape()[axis] / sections);
        assert_eq!(results.len(), sections);
        for (result, expected) in results.iter().zip(expected_parts) {
            assert_eq!(result.to_ndarray::<f32>()?, expected);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let data = ArrayD::from_shape_fn(vec![2, 12, 3], |index| (index[0] * 100 + index[1] * 3 + index[2]) as f32);
    verify_split(&data, 3, 1)?;
    println!("split is right on every backend that was not skipped");
    Ok(())
}
