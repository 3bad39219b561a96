//! Running products, extremes and log-sums along an axis. Each is a scan, and so takes linear time.

use tenweft_abi::{DType, Result};
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::{self as te, Expr, Tensor, compute_dyn};

/// The running product of `x` along `axis`. The result's dtype is as for [`prod`](crate::operators::prod).
pub fn cumprod(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let dtype = if x.dtype().is_float() { x.dtype() } else { x.dtype().widest_integer() };
    let wide = x.cast(dtype.arithmetic())?;
    te::scan("cumprod", wide, position("cumprod", x, axis)?, |product, element| product * element)?.cast(dtype)
}

/// The running maximum of `x` along `axis`, and the `i64` position along that axis of each maximum.
///
/// Of equal elements the last one counts, and takes the gradient. From a NaN on, the maximum is NaN.
pub fn cummax(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<(Tensor, Tensor)> {
    let x = x.as_ref();
    running_extreme("cummax", x, position("cummax", x, axis)?, |element, extreme| element.greater_equal(extreme))
}

/// Like [`cummax`], for the minimum.
pub fn cummin(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<(Tensor, Tensor)> {
    let x = x.as_ref();
    running_extreme("cummin", x, position("cummin", x, axis)?, |element, extreme| element.less_equal(extreme))
}

/// `reaches(element, extreme)` says whether a number is at least as extreme as `extreme`.
fn running_extreme(name: &str, x: &Tensor, axis: usize, reaches: fn(&Expr, &Expr) -> Expr) -> Result<(Tensor, Tensor)> {
    let takes_over = |element: &Expr, extreme: &Expr| reaches(element, extreme) | element.not_equal(element);
    let values = te::scan(name, x, axis, |extreme, element| element.when(takes_over(&element, &extreme), extreme))?;
    let records =
        compute_dyn("records", x.shape(), |index| index[axis].when(takes_over(&x.at(index), &values.at(index)), 0))?;
    let positions = te::scan(&format!("{name}_position"), records, axis, |latest, record| latest.max(record))?;
    Ok((values, positions))
}

/// `log(cumsum(exp(x)))` along `axis`, computed without overflow. Integers and `bool` give `f32`.
pub fn logcumsumexp(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let dtype = x.dtype().floating();
    let axis = position("logcumsumexp", x, axis)?;
    // The total is kept in 64 bits, since a long line adds steps that are below the precision of `f32`.
    let totals = te::scan("logcumsumexp", x.cast(DType::F64)?, axis, |total, element| {
        // Selects stand for `max` and `abs`, whose slopes at a tie would spoil the second derivative.
        let is_larger = element.greater(&total);
        let larger = element.when(&is_larger, &total);
        let smaller = total.when(is_larger, &element);
        // Two equal infinities would differ by NaN.
        let is_same_infinity = smaller.equal(&larger) & larger.abs().equal(f64::INFINITY);
        let gap = Expr::from(0).when(is_same_infinity, smaller - &larger);
        larger + gap.cast(dtype.arithmetic()).exp().log1p()
    })?;
    totals.cast(dtype)
}
