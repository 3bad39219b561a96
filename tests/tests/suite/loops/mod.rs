//! Loops over tensors.

mod meaning;
mod networks;
mod random_steps;
mod work;

use tenweft::prelude::*;
use tenweft_tests::{difference, random_array, scaled_difference};

fn input(name: &str, shape: impl te::IntoShape) -> Tensor {
    te::placeholder(name, shape, DType::F32).unwrap()
}

/// A seeded array for each input, when the size `T` is `length`, and `B` is `batch`.
fn arrays_for(inputs: &[Tensor], length: usize, batch: usize) -> Vec<NdArray> {
    let value_of = |name: &str| if name == "T" { length as i128 } else { batch as i128 };
    let mut arrays = Vec::new();
    for (seed, input) in (0..).zip(inputs) {
        let shape: Vec<usize> =
            input.extents().iter().map(|size| size.with_sizes(value_of).constant() as usize).collect();
        arrays.push(random_array(&shape, input.dtype(), seed));
    }
    arrays
}

fn run(module: &Module, arrays: &[NdArray], device: &Device) -> Result<Vec<NdArray>> {
    let on_device: Vec<NdArray> = arrays.iter().map(|array| array.to_device(device)).collect::<Result<_>>()?;
    module.run(on_device)
}

fn evaluate(inputs: &[Tensor], outputs: &[Tensor], arrays: &[NdArray]) -> Result<Vec<NdArray>> {
    compile(inputs, outputs, &Device::open("reference")?)?.run(arrays)
}

fn fault(got: &[NdArray], want: &[NdArray]) -> Option<String> {
    assert_eq!(got.len(), want.len());
    // A gradient whose terms cancel is small, and still has the rounding errors of its terms.
    let is_small = |want: &NdArray| want.to_ndarray::<f32>().unwrap().iter().all(|value| value.abs() < 1e-2);
    for (position, (got, want)) in got.iter().zip(want).enumerate() {
        let fault = if is_small(want) { difference(got, want, 2e-4, 1e-2) } else { scaled_difference(got, want, 2e-4) };
        if let Some(fault) = fault {
            return Some(format!("output {position} {fault}"));
        }
    }
    None
}
