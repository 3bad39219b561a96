//! Operators that write to places that come from data, as in `y[indices[i]] += src[i]`.
//!
//! Each gives a changed copy of `x`. A negative index counts from the end, and an index out of range fails the call.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::ir::{Axis, define_scatter};
use tenweft_te::{Expr, Operand, Reducer, Size, Tensor, compute_dyn, same_size};

use crate::creation::{as_element, full};
use crate::shapes::{as_exprs, element_count};

/// How [`scatter_reduce`] combines the values that meet in one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScatterReduction {
    /// The sum of the values.
    Sum,
    /// The product of the values.
    Prod,
    /// The mean of the values, which for integers is rounded down.
    Mean,
    /// The greatest value, or NaN if any value is NaN.
    Max,
    /// The least value, or NaN if any value is NaN.
    Min,
}

/// `x` with the elements of `src` written along `axis` at the positions that `indices` gives, as `torch.scatter`.
///
/// For matrices and axis 1, `y[i, indices[i, j]]` is `src[i, j]`. `src` may also be a number. Where several values are
/// written to one element, that element gets any one of them.
pub fn scatter(
    x: impl AsRef<Tensor>,
    axis: impl IntoAxis,
    indices: impl AsRef<Tensor>,
    src: impl Into<Operand>,
) -> Result<Tensor> {
    let x = x.as_ref();
    Writes::of_elements("scatter", x, position("scatter", x, axis)?, indices.as_ref(), &src.into())?.apply(x, None)
}

/// Like [`scatter`], but each value is added to its element.
pub fn scatter_add(
    x: impl AsRef<Tensor>,
    axis: impl IntoAxis,
    indices: impl AsRef<Tensor>,
    src: impl Into<Operand>,
) -> Result<Tensor> {
    let x = x.as_ref();
    let writes =
        Writes::of_elements("scatter_add", x, position("scatter_add", x, axis)?, indices.as_ref(), &src.into())?;
    writes.apply(x, Some(Reducer::Sum))
}

/// Like [`scatter`], but the values that meet in one element are combined by `reduce`.
///
/// With `include_self`, the element of `x` is one of those values. An element that gets no value stays as it is.
pub fn scatter_reduce(
    x: impl AsRef<Tensor>,
    axis: impl IntoAxis,
    indices: impl AsRef<Tensor>,
    src: impl Into<Operand>,
    reduce: ScatterReduction,
    include_self: bool,
) -> Result<Tensor> {
    let name = "scatter_reduce";
    let x = x.as_ref();
    let writes = Writes::of_elements(name, x, position(name, x, axis)?, indices.as_ref(), &src.into())?;
    let reducer = match reduce {
        ScatterReduction::Sum | ScatterReduction::Mean => Reducer::Sum,
        ScatterReduction::Prod => Reducer::Prod,
        ScatterReduction::Max => Reducer::Max,
        ScatterReduction::Min => Reducer::Min,
    };
    let is_mean = reduce == ScatterReduction::Mean;
    ensure!(!is_mean || x.dtype() != DType::Bool, "{name}: {x} holds bool, which has no mean");
    if include_self && !is_mean {
        return writes.apply(x, Some(reducer));
    }

    let counts = writes.counts(x.shape())?;
    let wide = x.dtype().arithmetic();
    let start = compute_dyn(x.name(), x.shape(), |index| {
        let element = x.at(index).cast(wide);
        if include_self { element } else { element.when(counts.at(index).equal(0), reducer.identity(wide)) }
    })?;
    let totals = writes.apply(&start, Some(reducer))?;
    if !is_mean {
        return totals.cast(x.dtype());
    }
    compute_dyn(name, x.shape(), |index| {
        let count = if include_self { counts.at(index) + 1 } else { counts.at(index).max(1) };
        // No dtype holds both a `u64` and a signed count.
        let count = if wide == DType::U64 { count.cast(wide) } else { count };
        (totals.at(index) / count).cast(x.dtype())
    })
}

/// `x` with `alpha` times each slice of `src` along `axis` added to the slice that the vector `indices` names.
///
/// For axis 0, `y[indices[i], ...] += alpha * src[i, ...]`, as in `torch.index_add`.
pub fn index_add(
    x: impl AsRef<Tensor>,
    axis: impl IntoAxis,
    indices: impl AsRef<Tensor>,
    src: impl AsRef<Tensor>,
    alpha: impl Into<Expr>,
) -> Result<Tensor> {
    let x = x.as_ref();
    let writes = Writes::of_slices(x, position("index_add", x, axis)?, indices.as_ref(), src.as_ref(), &alpha.into())?;
    // The products are not rounded to `f16` or `bf16` before they are added.
    writes.apply(&x.cast(x.dtype().arithmetic())?.named(x.name()), Some(Reducer::Sum))?.cast(x.dtype())
}

/// The points of a scatter, and the place and the value that each point writes.
struct Writes {
    operator: &'static str,
    axes: Vec<Axis>,
    target: Vec<Expr>,
    value: Expr,
}

impl Writes {
    /// A write for each element of `indices`.
    fn of_elements(operator: &'static str, x: &Tensor, axis: usize, indices: &Tensor, src: &Operand) -> Result<Self> {
        let mut domain = indices.shape().to_vec();
        let mut bounds = vec![(x, Some(axis))];
        if let Some(src) = src.as_tensor() {
            check_dtype(operator, x, src)?;
            bounds.push((src, None));
        }
        for (tensor, free_axis) in bounds {
            ensure!(
                tensor.rank() == indices.rank(),
                "{operator}: {tensor} and the indices {indices} must have the same rank"
            );
            for bounded_axis in (0..domain.len()).filter(|&other| Some(other) != free_axis) {
                let too_large =
                    || format!("{operator}: the indices {indices} are larger than {tensor} along axis {bounded_axis}");
                let room = &tensor.shape()[bounded_axis] - &domain[bounded_axis];
                // If there are no indices, nothing is written, so a lack of room does no harm.
                let slack = room.at_least(element_count(indices.shape()) * -1);
                domain[bounded_axis] = domain[bounded_axis].requiring(&slack, too_large)?;
            }
        }
        let (axes, point) = Axis::unnamed(domain);
        let mut target = as_exprs(&point);
        target[axis] = indices.at(&point);
        let value = match src.as_tensor() {
            Some(src) => src.at(&point),
            None => {
                as_element(src.as_scalar().unwrap_or(0.into()), x.dtype()).map_err(|error| error.context(operator))?
            }
        };
        Ok(Self { operator, axes, target, value })
    }

    /// A write for each element of `src`, in the slice of `x` that `indices` names.
    fn of_slices(x: &Tensor, axis: usize, indices: &Tensor, src: &Tensor, alpha: &Expr) -> Result<Self> {
        let operator = "index_add";
        check_dtype(operator, x, src)?;
        ensure!(x.dtype().is_float() || !alpha.dtype().is_float(), "{operator}: for {x}, alpha must be an integer");
        ensure!(indices.rank() == 1, "{operator}: the indices {indices} must be a vector");
        let mismatch =
            || format!("{operator}: {src} must have the shape of {x}, but the length of {indices} along axis {axis}");
        ensure!(src.rank() == x.rank(), "{}", mismatch());
        let mut domain = x.shape().to_vec();
        domain[axis] = indices.shape()[0].clone();
        for (size, src_size) in domain.iter_mut().zip(src.shape()) {
            *size = same_size(size, src_size, mismatch)?;
        }
        let (axes, point) = Axis::unnamed(domain);
        let mut target = as_exprs(&point);
        target[axis] = indices.at(point[axis]);
        let mut value = src.at(&point).cast(x.dtype().arithmetic());
        if alpha.as_scalar().is_none_or(|alpha| alpha.to_f64() != 1.0) {
            value = value * alpha;
        }
        Ok(Self { operator, axes, target, value })
    }

    fn apply(&self, base: &Tensor, reducer: Option<Reducer>) -> Result<Tensor> {
        define_scatter(self.operator, base, &self.axes, &self.target, &self.value, reducer)
            .map_err(|error| error.context(self.operator))
    }

    /// How many values each element of a tensor of `shape` gets.
    fn counts(&self, shape: &[Size]) -> Result<Tensor> {
        let zeros = full(shape, 0, DType::I32)?.named("counts");
        define_scatter("counts", &zeros, &self.axes, &self.target, &1.into(), Some(Reducer::Sum))
            .map_err(|error| error.context(self.operator))
    }
}

/// Refuses values that a cast to the dtype of `x` could change.
fn check_dtype(operator: &str, x: &Tensor, src: &Tensor) -> Result<()> {
    ensure!(
        x.dtype().promote(src.dtype()) == x.dtype(),
        "{operator}: {x} cannot hold the values of {src}; cast one of them"
    );
    Ok(())
}
