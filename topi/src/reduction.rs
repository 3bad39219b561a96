//! Operators that reduce a tensor along some of its axes, as in `y[i] = sum over k of x[i, k]`.
//!
//! The reduced axes are dropped from the result. With `keepdims`, each of them stays, with size 1.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::axes::{IntoAxes, IntoAxis, position, positions};
use tenweft_te::{self as te, Expr, IndexVar, Reducer, Size, Tensor, compute_dyn};

use crate::layout::reshape;
use crate::shapes::element_count;

/// The sum of `x` along `axis`. Integers and `bool` give `i64`, but `u64` stays.
///
/// With `keepdims`, each reduced axis stays, with size 1.
pub fn sum(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduction::new("sum", x.as_ref(), axis, keepdims)?.compute(Reducer::Sum, widened)
}

/// The product of `x` along `axis`. The result's dtype and `keepdims` are as for [`sum`].
pub fn prod(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduction::new("prod", x.as_ref(), axis, keepdims)?.compute(Reducer::Prod, widened)
}

/// The mean of `x` along `axis`, which is NaN for an empty axis. Integers and `bool` give `f32`. `keepdims` is as for
/// [`sum`].
pub fn mean(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    let reduction = Reduction::new("mean", x.as_ref(), axis, keepdims)?;
    let count = reduction.count();
    compute_dyn("mean", reduction.shape(), |index| reduction.at(index, Reducer::Sum, |x| x.floating()) / count)
}

/// The greatest element of `x` along `axis`, or NaN if any element is NaN.
///
/// An empty axis is an error. `keepdims` is as for [`sum`].
pub fn max(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduction::new("max", x.as_ref(), axis, keepdims)?.not_empty()?.compute(Reducer::Max, |x| x)
}

/// The least element of `x` along `axis`, or NaN if any element is NaN.
///
/// An empty axis is an error. `keepdims` is as for [`sum`].
pub fn min(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduction::new("min", x.as_ref(), axis, keepdims)?.not_empty()?.compute(Reducer::Min, |x| x)
}

/// Whether every element of `x` along `axis` is other than 0. `keepdims` is as for [`sum`].
pub fn all(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduction::new("all", x.as_ref(), axis, keepdims)?.compute(Reducer::Min, |x| x.cast(DType::Bool))
}

/// Whether any element of `x` along `axis` is other than 0. `keepdims` is as for [`sum`].
pub fn any(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduction::new("any", x.as_ref(), axis, keepdims)?.compute(Reducer::Max, |x| x.cast(DType::Bool))
}

/// The `i64` position of the first greatest element of `x` along one axis, or of the first NaN if there is any.
///
/// With all axes, the position is in the flattened tensor. `keepdims` is as for [`sum`].
pub fn argmax(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    position_of(Reducer::Max, &Reduction::new("argmax", x.as_ref(), axis, keepdims)?.not_empty()?)
}

/// The `i64` position of the first least element of `x` along one axis, or of the first NaN if there is any.
///
/// With all axes, the position is in the flattened tensor. `keepdims` is as for [`sum`].
pub fn argmin(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    position_of(Reducer::Min, &Reduction::new("argmin", x.as_ref(), axis, keepdims)?.not_empty()?)
}

/// The running sum of `x` along `axis`. The sum is kept in 64 bits, and the result's dtype is as for [`sum`].
pub fn cumsum(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let is_float = x.dtype().is_float();
    let wide = x.cast(if is_float { DType::F64 } else { x.dtype().widest_integer() })?;
    let sums = te::scan("cumsum", wide, position("cumsum", x, axis)?, |total, element| total + element)?;
    sums.cast(if is_float { x.dtype() } else { sums.dtype() })
}

/// An element as a term of a sum or a product, in which integers have 64 bits.
fn widened(x: Expr) -> Expr {
    if x.dtype().is_float() { x } else { x.cast(x.dtype().widest_integer()) }
}

/// The position of the `extreme` element, which is `Max` or `Min`, by a reduction of pairs of an element and its
/// position.
fn position_of(extreme: Reducer, reduction: &Reduction<'_>) -> Result<Tensor> {
    let Reduction { name, x, .. } = *reduction;
    if reduction.axes.len() != 1 {
        ensure!(reduction.axes.len() == x.rank(), "{name} takes one axis, or all");
        let flat = reshape(x, reduction.count())?;
        let position = position_of(extreme, &Reduction::new(name, &flat, 0, false)?)?;
        return reshape(position, reduction.shape());
    }
    compute_dyn(name, reduction.shape(), |index| {
        let pair = |[k]: [IndexVar; 1]| [reduction.element(index, &[k]), k.into()];
        let identity = [extreme.identity(x.dtype()), i64::MAX.into()];
        let [_, position] = te::reduce(&reduction.extents, pair, identity, |a, b| te::ir::better_pair(extreme, a, b));
        position
    })
}

/// A tensor and the axes to reduce it along.
pub(crate) struct Reduction<'a> {
    pub name: &'a str,
    pub x: &'a Tensor,
    /// The reduced axes, in increasing order.
    axes: Vec<usize>,
    /// The sizes of those axes.
    extents: Vec<Size>,
    keepdims: bool,
}

impl<'a> Reduction<'a> {
    pub fn new(name: &'a str, x: &'a Tensor, axes: impl IntoAxes, keepdims: bool) -> Result<Self> {
        let mut axes = positions(name, x, axes)?;
        axes.sort_unstable();
        let extents = axes.iter().map(|&axis| x.shape()[axis].clone()).collect();
        Ok(Self { name, x, axes, extents, keepdims })
    }

    /// The same reduction, with the check that no reduced axis is empty.
    fn not_empty(mut self) -> Result<Self> {
        let is_empty = || format!("{}: {} is empty along an axis that is reduced", self.name, self.x);
        for extent in &mut self.extents {
            *extent = extent.requiring(&(&*extent - 1), is_empty)?;
        }
        Ok(self)
    }

    /// How many elements are reduced to each result.
    pub fn count(&self) -> Size {
        element_count(&self.extents)
    }

    /// The shape of the result.
    pub fn shape(&self) -> Vec<Size> {
        let mut shape = Vec::new();
        for (axis, size) in self.x.shape().iter().enumerate() {
            if !self.axes.contains(&axis) {
                shape.push(size.clone());
            } else if self.keepdims {
                shape.push(1.into());
            }
        }
        shape
    }

    /// The element of `x` for an index of the result and an index along the reduced axes.
    fn element(&self, result_index: &[IndexVar], reduced_index: &[IndexVar]) -> Expr {
        let mut index = result_index.to_vec();
        for (&axis, &var) in self.axes.iter().zip(reduced_index) {
            if self.keepdims {
                index[axis] = var;
            } else {
                index.insert(axis, var);
            }
        }
        self.x.at(index)
    }

    /// The result at `index`: the reduction of `term` of each element.
    pub fn at(&self, index: &[IndexVar], reducer: Reducer, term: impl FnOnce(Expr) -> Expr) -> Expr {
        reducer.over_shape(&self.extents, |reduced_index| term(self.element(index, reduced_index)))
    }

    fn compute(&self, reducer: Reducer, term: fn(Expr) -> Expr) -> Result<Tensor> {
        compute_dyn(self.name, self.shape(), |index| self.at(index, reducer, term))
    }
}
