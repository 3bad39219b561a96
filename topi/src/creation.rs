//! Operators that make a tensor from numbers.

use tenweft_abi::{DType, Result, bail, ensure};
use tenweft_te::{Expr, IntoShape, Size, Tensor, compute, compute_dyn};

use crate::slicing::step_count;

/// A range of floats with this many elements is refused before its length is converted to an integer.
const MAX_LENGTH: f64 = 1e18;

/// A number as an element of `dtype`. A float is cast, but an integer must fit.
pub(crate) fn as_element(value: Expr, dtype: DType) -> Result<Expr> {
    if value.dtype().is_float() || dtype == DType::Bool {
        Ok(value.cast(dtype))
    } else {
        Ok(value.promoted(dtype)?.cast(dtype))
    }
}

/// A tensor of `shape` and `dtype` whose every element is `value`.
pub fn full(shape: impl IntoShape, value: impl Into<Expr>, dtype: DType) -> Result<Tensor> {
    let value = as_element(value.into(), dtype)?;
    compute_dyn("full", shape, |_| value)
}

/// The vector of `start`, `start + step` and so on, up to but not including `end`.
///
/// The elements are `i64`, or `f32` if any argument is a float. Without a float, `start` and `end` may be run-time
/// sizes.
pub fn arange(start: impl Into<Expr>, end: impl Into<Expr>, step: impl Into<Expr>) -> Result<Tensor> {
    range(start.into(), end.into(), step.into())
}

fn range(start: Expr, end: Expr, step: Expr) -> Result<Tensor> {
    let step_number = match finite_number(&step) {
        Some(number) if number != 0.0 => number,
        _ => bail!("arange: the step must be a number other than 0"),
    };
    if let (Some(first), Some(end), Some(stride)) = (start.as_size(), end.as_size(), step.as_size()) {
        let length =
            if step_number > 0.0 { step_count(end - first, &stride) } else { step_count(first - end, &(stride * -1)) };
        return compute("arange", length, |[i]| i * step + start);
    }
    let (Some(first), Some(end)) = (finite_number(&start), finite_number(&end)) else {
        bail!("arange: with a float among them, the bounds must be finite numbers")
    };
    let length = ((end - first) / step_number).ceil().max(0.0);
    ensure!(length < MAX_LENGTH, "arange: {length} elements are more than any memory holds");
    compute("arange", Size::from(length as usize), |[i]| (i.cast(DType::F64) * step_number + first).cast(DType::F32))
}

fn finite_number(value: &Expr) -> Option<f64> {
    let number = value.as_scalar()?.to_f64();
    number.is_finite().then_some(number)
}
