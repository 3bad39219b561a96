//! Arrays for tests. A seeded array depends only on its seed and its shape, so it is the same on every machine.

use ndarray::{Array, Dimension, ShapeBuilder};
use tenweft::prelude::*;
use tenweft_abi::{HostArray, Scalar};

/// An array whose element at each row-major position is `value(position)`, cast to `dtype`.
pub fn filled(shape: &[usize], dtype: DType, value: impl Fn(usize) -> Scalar) -> NdArray {
    let mut array = HostArray::zeros(shape, dtype).unwrap();
    for position in 0..shape.iter().product() {
        array.set(position, value(position));
    }
    NdArray::from_host(array)
}

/// An `f32` array whose elements repeat `values`.
pub fn floats(shape: &[usize], values: &[f64]) -> NdArray {
    filled(shape, DType::F32, |position| Scalar::Float(values[position % values.len()]))
}

/// Seeded values from `-scale` to `scale`.
pub fn random<D: Dimension>(shape: impl ShapeBuilder<Dim = D>, seed: u64, scale: f32) -> Array<f32, D> {
    let mut array = Array::zeros(shape);
    for (position, value) in array.iter_mut().enumerate() {
        *value = noise(seed, position) as f32 * scale;
    }
    array
}

/// Seeded values of any dtype: floats from -1 to 1, and integers from -20 to 20.
pub fn random_array(shape: &[usize], dtype: DType, seed: u64) -> NdArray {
    filled(shape, dtype, |position| match dtype {
        DType::Bool => (noise(seed, position) > 0.0).into(),
        _ if dtype.is_float() => Scalar::Float(noise(seed, position)),
        _ => Scalar::Int((noise(seed, position) * 20.0) as i64),
    })
}

/// A number from -1 to 1 that depends only on the arguments.
fn noise(seed: u64, position: usize) -> f64 {
    let hash = mix(mix(mix(seed + 1) + position as u64));
    // An `f32` holds 24 bits exactly.
    let top_24_bits = hash >> 40;
    top_24_bits as f64 / f64::from(1 << 23) - 1.0
}

/// One round of a multiplicative hash. The factor is 2^64 divided by the golden ratio.
fn mix(bits: u64) -> u64 {
    (bits ^ (bits >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
