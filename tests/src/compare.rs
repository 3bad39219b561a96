//! Compares a result with the array that was expected, and describes the first element that is wrong.

use tenweft::prelude::*;
use tenweft_abi::Scalar;

/// What is wrong with `got`, if anything. Floats may differ by `tolerance * (|want| + floor)`.
pub fn difference(got: &NdArray, want: &NdArray, tolerance: f64, floor: f64) -> Option<String> {
    if got.dtype() != want.dtype() || got.shape() != want.shape() {
        return Some(format!("is {got:?}, not {want:?}"));
    }
    let (got, want) = match (got.host(), want.host()) {
        (Ok(got), Ok(want)) => (got, want),
        (Err(error), _) | (_, Err(error)) => return Some(error.to_string()),
    };
    for position in 0..got.shape().iter().product() {
        if is_wrong(got.get(position), want.get(position), tolerance, floor) {
            return Some(format!("{:?} at {position} is {}, not {}", *got, got.get(position), want.get(position)));
        }
    }
    None
}

/// The tolerance is for finite floats alone. Everything else must be equal, and any NaN equals any other.
fn is_wrong(got: Scalar, want: Scalar, tolerance: f64, floor: f64) -> bool {
    match (got, want) {
        (Scalar::Float(got), Scalar::Float(want)) if want.is_finite() => {
            got.is_nan() || (got - want).abs() > tolerance * (want.abs() + floor)
        }
        (Scalar::Float(got), Scalar::Float(want)) => got != want && !(got.is_nan() && want.is_nan()),
        (got, want) => got != want,
    }
}

/// [`difference`], with the magnitude of `want`'s largest finite element as the floor, or 1 if that is less.
///
/// An element that is a sum may cancel, so its error is relative to its neighbours. A floor of 1 for all would pass
/// any error in an output whose elements are all small, such as a wide softmax.
pub fn scaled_difference(got: &NdArray, want: &NdArray, tolerance: f64) -> Option<String> {
    let floor = largest_finite_magnitude(want).min(1.0);
    difference(got, want, tolerance, floor)
}

fn largest_finite_magnitude(array: &NdArray) -> f64 {
    let values = array.host().unwrap();
    let magnitudes = (0..array.shape().iter().product()).map(|position| values.get(position).to_f64().abs());
    magnitudes.filter(|magnitude| magnitude.is_finite()).fold(0.0, f64::max)
}
