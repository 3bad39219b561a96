//! Operators that make a tensor from numbers.

use tenweft_abi::{DType, Error, Result, ensure};
use tenweft_te::{Expr, IntoShape, Size, Tensor, compute, compute_dyn};

/// A number as an element of `dtype`. An integer must fit.
pub(crate) fn filling(value: Expr, dtype: DType) -> Result<Expr> {
    Ok(if value.dtype().is_float() || dtype == DType::Bool { value } else { value.promoted(dtype)? }.cast(dtype))
}

/// A tensor whose every element is `value`.
pub fn full(shape: impl IntoShape, value: impl Into<Expr>, dtype: DType) -> Result<Tensor> {
    let value = filling(value.into(), dtype)?;
    compute_dyn("full", shape, |_| value)
}

/// `start`, `start + step` and so on, up to but not including `end`: `i64`, or `f32` if any of them is a float.
pub fn arange(start: impl Into<Expr>, end: impl Into<Expr>, step: impl Into<Expr>) -> Result<Tensor> {
    let (start, end, step) = (start.into(), end.into(), step.into());
    let number = |value: &Expr| value.as_scalar().map(|it| it.to_f64()).filter(|it| it.is_finite());
    let by = number(&step)
        .filter(|&by| by != 0.0)
        .ok_or_else(|| Error::invalid("arange: the step must be a number other than 0"))?;
    if let (Some(first), Some(end), Some(stride)) = (start.as_size(), end.as_size(), step.as_size()) {
        let (span, stride) = if by > 0.0 { (end - first, stride) } else { (first - end, stride * -1) };
        return compute("arange", ((span + &stride - 1) / stride).at_least(0), |[i]| i * step + start);
    }
    let bounds = number(&start).zip(number(&end));
    let (first, end) =
        bounds.ok_or_else(|| Error::invalid("arange: with a float among them, the bounds must be finite numbers"))?;
    let count = ((end - first) / by).ceil().max(0.0);
    ensure!(count < 1e18, "arange: {count} elements are more than any memory holds");
    compute("arange", Size::from(count as usize), |[i]| (i.cast(DType::F64) * by + first).cast(DType::F32))
}
