//! Reductions that take two passes: the variance, the standard deviation and `logsumexp`.
//!
//! The first pass finds a shift, which is the mean or the maximum. The second pass reduces the shifted elements, so
//! that nothing cancels or overflows.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::axes::IntoAxes;
use tenweft_te::{Expr, Reducer, Tensor, compute_dyn};

use crate::reduction::Reduction;

/// The variance of `x` along `axis`: the sum of the squared deviations, divided by their count less `correction`.
///
/// PyTorch's default `correction` is 1. Integers and `bool` give `f32`. `keepdims` is as for [`sum`](crate::operators::sum).
pub fn var(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool, correction: f64) -> Result<Tensor> {
    of_variance(&Reduction::new("var", x.as_ref(), axis, keepdims)?, correction, |variance| variance)
}

/// The standard deviation, which is the square root of [`var`]. Where it is 0, so is its gradient.
pub fn std(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool, correction: f64) -> Result<Tensor> {
    let root = |variance: Expr| variance.sqrt().when(variance.not_equal(0), 0);
    of_variance(&Reduction::new("std", x.as_ref(), axis, keepdims)?, correction, root)
}

/// `finish` of the variance. As in the norms, statistics are taken in `f64`, in which no square of an `f32` overflows.
fn of_variance(reduction: &Reduction<'_>, correction: f64, finish: fn(Expr) -> Expr) -> Result<Tensor> {
    ensure!(correction.is_finite(), "{}: the correction is {correction}, and must be finite", reduction.name);
    let count = Expr::from(reduction.count()).cast(DType::F64);
    let mean = compute_dyn("mean", reduction.shape(), |index| {
        reduction.at(index, Reducer::Sum, |x| x.cast(DType::F64)) / &count
    })?;
    compute_dyn(reduction.name, reduction.shape(), |index| {
        let squares = reduction.at(index, Reducer::Sum, |x| (x.cast(DType::F64) - mean.at(index)).pow(2));
        finish(squares / (count - correction).max(0)).cast(reduction.x.dtype().floating())
    })
}

/// `log(sum(exp(x)))` along `axis`, computed without overflow. An empty axis gives `-inf`.
///
/// Integers and `bool` give `f32`. `keepdims` is as for [`sum`](crate::operators::sum).
pub fn logsumexp(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    let x = x.as_ref();
    let dtype = x.dtype().floating();
    let wide = dtype.arithmetic();
    let reduction = Reduction::new("logsumexp", x, axis, keepdims)?;
    let peak = compute_dyn("peak", reduction.shape(), |index| {
        let peak = reduction.at(index, Reducer::Max, |x| x.cast(wide));
        // An infinite shift would turn an infinite result into NaN.
        peak.when(peak.abs().less(f64::INFINITY), 0)
    })?;
    compute_dyn("logsumexp", reduction.shape(), |index| {
        // The shift cancels in the result, so its gradient would cancel too.
        let shift = peak.at(index).with_slopes([]);
        let total = reduction.at(index, Reducer::Sum, |x| (x.cast(wide) - &shift).exp());
        (total.log() + shift).cast(dtype)
    })
}
