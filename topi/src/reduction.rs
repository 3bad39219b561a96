//! Operators that reduce axes. With `keepdims`, each reduced axis stays, with size 1.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::axes::{IntoAxes, IntoAxis, position, positions};
use tenweft_te::{self as te, Expr, IndexVar, Reducer, Size, Tensor, compute_dyn};

use crate::layout::{element_count, reshape};

/// A tensor and the axes to reduce it over.
struct Reduced<'a> {
    name: &'a str,
    x: &'a Tensor,
    axes: Vec<usize>,
    keepdims: bool,
    extents: Vec<Size>,
}

impl<'a> Reduced<'a> {
    fn new(name: &'a str, x: &'a Tensor, axes: impl IntoAxes, keepdims: bool) -> Result<Self> {
        let mut axes = positions(name, x, axes)?;
        axes.sort_unstable();
        let extents = axes.iter().map(|&axis| x.shape()[axis].clone()).collect();
        Ok(Self { name, x, axes, keepdims, extents })
    }

    fn not_empty(mut self) -> Result<Self> {
        let empty = || format!("{}: {} is empty along an axis that is reduced", self.name, self.x);
        self.extents =
            self.extents.iter().map(|extent| extent.requiring(&(extent - 1), empty)).collect::<Result<_>>()?;
        Ok(self)
    }

    fn shape(&self) -> Vec<Size> {
        let size = |(axis, size): (usize, &Size)| {
            if self.axes.contains(&axis) { self.keepdims.then(|| 1.into()) } else { Some(size.clone()) }
        };
        self.x.shape().iter().enumerate().filter_map(size).collect()
    }

    /// The element of `x` for an index of the result and an index of the reduced axes.
    fn element(&self, outer: &[IndexVar], inner: &[IndexVar]) -> Expr {
        let mut index = outer.to_vec();
        for (&axis, &var) in self.axes.iter().zip(inner) {
            index.splice(axis..axis + usize::from(self.keepdims), [var]);
        }
        self.x.at(index)
    }

    fn fold(&self, reducer: Reducer, outer: &[IndexVar], term: impl Fn(Expr) -> Expr) -> Expr {
        reducer.over_shape(&self.extents, |inner| term(self.element(outer, inner)))
    }

    fn compute(&self, reducer: Reducer, term: impl Fn(Expr) -> Expr) -> Result<Tensor> {
        compute_dyn(self.name, self.shape(), |index| self.fold(reducer, index, term))
    }
}

fn widened(x: Expr) -> Expr {
    if x.dtype().is_float() { x } else { x.cast(DType::I64) }
}

/// The sum. Integers and `bool` give `i64`.
pub fn sum(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduced::new("sum", x.as_ref(), axis, keepdims)?.compute(Reducer::Sum, widened)
}

/// The product. Integers and `bool` give `i64`.
pub fn prod(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduced::new("prod", x.as_ref(), axis, keepdims)?.compute(Reducer::Prod, widened)
}

/// The mean: NaN over an empty axis. Integers and `bool` give `f32`.
pub fn mean(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    let reduced = Reduced::new("mean", x.as_ref(), axis, keepdims)?;
    let count = element_count(&reduced.extents);
    compute_dyn("mean", reduced.shape(), |index| reduced.fold(Reducer::Sum, index, |x| x.floating()) / count)
}

/// The greatest element, or NaN if there is one. An empty axis is an error.
pub fn max(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduced::new("max", x.as_ref(), axis, keepdims)?.not_empty()?.compute(Reducer::Max, |x| x)
}

/// The least element, or NaN if there is one. An empty axis is an error.
pub fn min(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduced::new("min", x.as_ref(), axis, keepdims)?.not_empty()?.compute(Reducer::Min, |x| x)
}

/// Whether no element is 0.
pub fn all(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduced::new("all", x.as_ref(), axis, keepdims)?.compute(Reducer::Min, |x| x.cast(DType::Bool))
}

/// Whether some element is not 0.
pub fn any(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    Reduced::new("any", x.as_ref(), axis, keepdims)?.compute(Reducer::Max, |x| x.cast(DType::Bool))
}

/// The `i64` position of the first greatest element, or of the first NaN, along one axis or in the flattened tensor.
pub fn argmax(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    position_of(Reducer::Max, Reduced::new("argmax", x.as_ref(), axis, keepdims)?.not_empty()?)
}

/// The `i64` position of the first least element, or of the first NaN, along one axis or in the flattened tensor.
pub fn argmin(x: impl AsRef<Tensor>, axis: impl IntoAxes, keepdims: bool) -> Result<Tensor> {
    position_of(Reducer::Min, Reduced::new("argmin", x.as_ref(), axis, keepdims)?.not_empty()?)
}

fn position_of(extreme: Reducer, reduced: Reduced<'_>) -> Result<Tensor> {
    let Reduced { name, x, .. } = reduced;
    if reduced.axes.len() != 1 {
        ensure!(reduced.axes.len() == x.rank(), "{name} takes one axis, or all");
        let flat = reshape(x, element_count(&reduced.extents))?;
        return reshape(position_of(extreme, Reduced::new(name, &flat, 0, false)?)?, reduced.shape());
    }
    let better = |[a, i]: [Expr; 2], [b, j]: [Expr; 2]| {
        let beats = |a: &Expr, b: &Expr| {
            (if extreme == Reducer::Max { a.greater(b) } else { a.less(b) }) | a.not_equal(a) & b.equal(b)
        };
        let first = beats(&a, &b) | !beats(&b, &a) & i.less(&j);
        [a.when(&first, b), i.when(first, j)]
    };
    compute_dyn(name, reduced.shape(), |index| {
        let identity = [extreme.identity(x.dtype()), i64::MAX.into()];
        let [_, position] =
            te::reduce(&reduced.extents, |[k]| [reduced.element(index, &[k]), k.into()], identity, better);
        position
    })
}

/// The running sum along `axis`, kept in 64 bits. Integers and `bool` give `i64`.
pub fn cumsum(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let (wide, dtype) = if x.dtype().is_float() { (DType::F64, x.dtype()) } else { (DType::I64, DType::I64) };
    te::scan("cumsum", &x.cast(wide)?, position("cumsum", x, axis)?, |before, own| before + own)?.cast(dtype)
}
