//! Operators that cut a tensor into parts, take a part of it, or add a border to it.
//!
//! Slices follow Python: a negative index counts from the end, and an index past either end is clamped. With run-time
//! sizes the clamps stay in the shape, so `x[2:5]` of `x: [n]` has the length `max(min(n, 5) - 2, 0)`.

use tenweft_abi::{Result, bail, ensure};
use tenweft_te::axes::{IntoAxes, IntoAxis, position, positions};
use tenweft_te::ir::Facts;
use tenweft_te::ir::{Axis, define_scatter};
use tenweft_te::{Expr, IntoShape, Size, Tensor, compute_dyn};

use crate::creation::as_element;
use crate::shapes::remap_axis;

/// The limit on the sections of a split, which is more parts than any program could name.
const MAX_SECTIONS: usize = 1 << 20;

/// An index past the end of any array. Slices often end at `i64::MAX`, which arithmetic on indices has no room for.
const FAR_AWAY: i64 = 1 << 56;

/// Where [`split`] cuts. It converts from a number of equal sections, or from a list of the indices to cut at.
#[derive(Clone, Debug)]
pub struct Cuts(pub(crate) CutsKind);

#[derive(Clone, Debug)]
pub(crate) enum CutsKind {
    Sections(Size),
    Indices(Vec<Size>),
}

/// Each row `Variant conversion: [generics] Type, ...;` implements `From` for [`Cuts`] from each of the types.
macro_rules! cuts {
    ($($kind:ident $convert:ident: $([$($generics:tt)*] $type:ty),+;)+) => {$($(
        impl<$($generics)*> From<$type> for Cuts {
            fn from(cuts: $type) -> Self { Self(CutsKind::$kind(cuts.$convert())) }
        }
    )+)+};
}

cuts! {
    Sections into: [] usize, [] i32, [] i64;
    Indices into_shape:
        [T: Clone + Into<Size>] &[T],
        [T: Clone + Into<Size>] Vec<T>,
        [T: Clone + Into<Size>, const N: usize] [T; N];
}

/// Cuts `x` along `axis`, as `numpy.split` does: into a number of equal sections, or before each of a list of indices.
pub fn split(x: impl AsRef<Tensor>, indices_or_sections: impl Into<Cuts>, axis: impl IntoAxis) -> Result<Vec<Tensor>> {
    let x = x.as_ref();
    let axis = position("split", x, axis)?;
    let edges = edges(x, axis, indices_or_sections.into())?;
    let mut parts = Vec::new();
    for (start, end) in edges.iter().zip(&edges[1..]) {
        let length = (end.at_most(&x.shape()[axis]) - start).at_least(0);
        parts.push(remap_axis("split", x, axis, length, |i| i + start)?);
    }
    Ok(parts)
}

/// Where each part of a split starts, and then where the last part ends.
fn edges(x: &Tensor, axis: usize, cuts: Cuts) -> Result<Vec<Size>> {
    let size = &x.shape()[axis];
    match cuts.0 {
        CutsKind::Sections(count) => {
            let Some(sections @ 1..=MAX_SECTIONS) = count.as_usize() else {
                bail!("split: the number of sections is {count}, and must be a number from 1 to {MAX_SECTIONS}")
            };
            let uneven = || format!("split: axis {axis} of {x} does not divide into {count}");
            let length = size.divided_evenly(&count, uneven)?;
            Ok((0..=sections).map(|section| &length * section).collect())
        }
        CutsKind::Indices(indices) => {
            let mut edges = vec![Size::from(0)];
            edges.extend(indices.iter().map(|index| from_start(index, size).at_least(0)));
            edges.push(size.clone());
            Ok(edges)
        }
    }
}

/// Python's `x[begin:end:stride]` along each of `axes`.
///
/// `begin`, `end` and `strides` have a value for each of `axes`. Empty `strides` are all 1, and `..` means the first
/// axes.
pub fn strided_slice(
    x: impl AsRef<Tensor>,
    begin: impl IntoShape,
    end: impl IntoShape,
    strides: impl IntoShape,
    axes: impl IntoAxes,
) -> Result<Tensor> {
    let x = x.as_ref();
    let begin = begin.into_shape();
    let end = end.into_shape();
    let mut strides = strides.into_shape();
    if strides.is_empty() {
        strides = vec![1.into(); begin.len()];
    }
    let axes = axes.into_axes().unwrap_or_else(|| (0..begin.len() as isize).collect());
    let axes = positions("strided_slice", x, axes)?;
    ensure!(
        [end.len(), strides.len(), axes.len()] == [begin.len(); 3],
        "strided_slice: begin, end, strides and axes must have the same length"
    );
    let mut sliced = x.alias();
    for (n, axis) in axes.into_iter().enumerate() {
        let Slice { first, step, length } = Slice::new(&x.shape()[axis], &begin[n], &end[n], &strides[n])?;
        sliced = remap_axis("strided_slice", &sliced, axis, length, |i| i * step + first)?;
    }
    Ok(sliced)
}

/// The indices `first + i * step`, for `i` below `length`.
pub(crate) struct Slice {
    pub first: Size,
    pub step: Size,
    pub length: Size,
}

impl Slice {
    /// The slice `begin:end:stride` of an axis that has `size`.
    fn new(size: &Size, begin: &Size, end: &Size, stride: &Size) -> Result<Self> {
        Self::with_open_ends(size, Some(begin), Some(end), stride).map_err(|error| error.context("strided_slice"))
    }

    /// Like [`Self::new`], where a bound that is `None` is left out, as in `::stride`.
    pub fn with_open_ends(size: &Size, begin: Option<&Size>, end: Option<&Size>, stride: &Size) -> Result<Self> {
        let is_forward = match stride.index().as_constant() {
            Some(1..) => true,
            Some(..=-1) => false,
            _ => bail!("a stride must be a number other than 0, and is {stride}"),
        };
        let (open_begin, open_end) = if is_forward { (0.into(), size.clone()) } else { (size - 1, (-1).into()) };
        let begin = begin.map_or(open_begin, |begin| from_start(begin, size));
        let end = end.map_or(open_end, |end| from_start(end, size));
        // Each end is clamped only on the side where the slice may still have elements. An index then has no minimum
        // that its proof must take apart, and a chain of slices reads equal elements at equal indices.
        if is_forward {
            let first = begin.at_least(0);
            let step = stride.at_most(FAR_AWAY);
            Ok(Self { length: step_count(end.at_most(size) - &first, &step), first, step })
        } else {
            let first = begin.at_most(size - 1);
            let backward_step = (stride * -1).at_most(FAR_AWAY);
            Ok(Self { length: step_count(&first - end.at_least(-1), &backward_step), first, step: backward_step * -1 })
        }
    }
}

/// How many of `0, step, 2 * step, ...` lie below `distance`, for a positive `step`.
pub(crate) fn step_count(distance: Size, step: &Size) -> Size {
    ((distance + step - 1) / step).at_least(0)
}

/// `index` as counted from the start of an axis that has `size`, where a negative index counts from the end.
pub(crate) fn from_start(index: &Size, size: &Size) -> Size {
    match index.index().as_constant() {
        Some(far) if far >= FAR_AWAY.into() => size.clone(),
        Some(far) if -far >= FAR_AWAY.into() => (-1).into(),
        Some(..0) => index + size,
        Some(_) => index.clone(),
        None if needs_no_wrapping(index, size) => index.clone(),
        None => {
            let one_if_negative = (index * -1).at_least(0).at_most(1);
            index + one_if_negative * size
        }
    }
}

/// Whether `index` is never negative, or is then before the start either way, as `n - 1` is for an axis of size `n`.
///
/// In both cases, the clamps that callers apply do the rest.
fn needs_no_wrapping(index: &Size, size: &Size) -> bool {
    let facts = Facts::default();
    let wrapped = index.index() + size.index();
    facts.proves(index.index()) || facts.given(&index.index().complement()).proves(&wrapped.complement())
}

/// Adds `before[n]` and `after[n]` elements of `value` at the two ends of each axis `n` of `x`. A negative count crops.
pub fn pad(
    x: impl AsRef<Tensor>,
    before: impl IntoShape,
    after: impl IntoShape,
    value: impl Into<Expr>,
) -> Result<Tensor> {
    pad_with_value(x.as_ref(), &before.into_shape(), &after.into_shape(), value.into())
}

fn pad_with_value(x: &Tensor, before: &[Size], after: &[Size], value: Expr) -> Result<Tensor> {
    let rank = x.rank();
    ensure!(
        before.len() == rank && after.len() == rank,
        "pad: before and after must have a count for each axis of {x}"
    );
    let is_padded = |&axis: &usize| !before[axis].index().is(0) || !after[axis].index().is(0);
    let padded_axes: Vec<usize> = (0..rank).filter(is_padded).collect();
    if padded_axes.is_empty() {
        return Ok(x.alias());
    }
    let value = as_element(value, x.dtype())?;
    let shape: Vec<Size> = (0..rank).map(|axis| &x.shape()[axis] + &before[axis] + &after[axis]).collect();
    compute_dyn("pad", shape, |index| {
        let source: Vec<Expr> = index.iter().zip(before).map(|(&i, before)| i - before).collect();
        let mut is_inside = Expr::from(true);
        for axis in padded_axes {
            is_inside = is_inside & source[axis].greater_equal(0) & source[axis].less(&x.shape()[axis]);
        }
        x.at(source).when(is_inside, value)
    })
}

/// A copy of `x` with `source` in place of the slice that starts at `start` along `axis`, as in `torch.slice_scatter`.
///
/// `start` may be a run-time size. If the result is [assigned](tenweft_te::assign) to `x`, only the slice is written.
pub fn slice_scatter(
    x: impl AsRef<Tensor>,
    source: impl AsRef<Tensor>,
    axis: impl IntoAxis,
    start: impl Into<Size>,
) -> Result<Tensor> {
    let x = x.as_ref();
    let source = source.as_ref();
    let axis = position("slice_scatter", x, axis)?;
    let mismatch = || format!("slice_scatter: {x} and {source} may differ only along axis {axis}");
    ensure!(x.rank() == source.rank() && x.dtype() == source.dtype(), "{}", mismatch());
    let start: Size = start.into();
    let outside = || format!("slice_scatter: {source} does not fit into {x} from {start} on, along axis {axis}");
    let mut axes = Vec::new();
    for (position, (size, extent)) in x.shape().iter().zip(source.shape()).enumerate() {
        let extent = if position == axis {
            extent.requiring(&start, outside)?.requiring(&(size - &start - extent), outside)?
        } else {
            extent.checked_with(&tenweft_te::same_size(size, extent, mismatch)?)
        };
        axes.push(Axis::new(None, extent));
    }
    let index: Vec<Expr> = axes.iter().map(|axis| axis.var.into()).collect();
    let mut target = index.clone();
    target[axis] = &index[axis] + &start;
    define_scatter("slice_scatter", x, &axes, &target, &source.at(index), None)
}
