//! Operators that move elements without changing them.

use tenweft_abi::{DType, Result, bail, ensure};
use tenweft_te::axes::{IntoAxes, IntoAxis, position, position_among, positions};
use tenweft_te::ir::Facts;
use tenweft_te::{self as te, Expr, IndexVar, IntoShape, Size, Tensor, broadcast_index, compute_dyn, same_size};

use crate::creation::filling;

/// More parts than any program could name.
const MAX_SECTIONS: usize = 1 << 20;

/// Past the end of any array. Slices often end at `i64::MAX`, which arithmetic on indices has no room for.
const FAR_AWAY: i64 = 1 << 56;

pub(crate) fn element_count(shape: &[Size]) -> Size {
    shape.iter().fold(1.into(), |count, size| count * size)
}

/// `x` with one axis of a new `size`, read at `source(index)` along it.
fn remap(name: &str, x: &Tensor, axis: usize, size: Size, source: impl FnOnce(IndexVar) -> Expr) -> Result<Tensor> {
    let mut shape = x.shape().to_vec();
    shape[axis] = size;
    compute_dyn(name, shape, |index| {
        let mut at: Vec<Expr> = index.iter().map(Expr::from).collect();
        at[axis] = source(index[axis]);
        x.at(at)
    })
}

/// The same elements in row-major order, in a new shape. One size may be -1, for whatever is left.
pub fn reshape(x: impl AsRef<Tensor>, shape: impl IntoShape) -> Result<Tensor> {
    let (x, written) = (x.as_ref(), shape.into_shape());
    let mismatch = || format!("reshape: {x} cannot have the shape {written:?}");
    let (count, mut shape) = (element_count(x.shape()), written.clone());
    if let Some(unknown) = shape.iter().position(|size| size.index().is(-1)) {
        shape[unknown] = 1.into();
        ensure!(!shape.contains(&(-1).into()), "{}: only one size may be -1", mismatch());
        ensure!(!shape.contains(&0.into()), "{}: beside a size of 0, -1 could be anything", mismatch());
        shape[unknown] = count.divided_evenly(&element_count(&shape), mismatch)?;
    }
    let count = same_size(&count, &element_count(&shape), mismatch)?;
    if let Some(first) = shape.first_mut() {
        *first = first.checked_with(&count);
    } else if x.shape().iter().any(|size| !size.index().is(1)) {
        // Rank 0 has no size to carry the check.
        return reshape(reshape(x, count)?, ());
    }
    compute_dyn("reshape", &shape, |index| {
        // Sizes that both shapes start or end with keep their axes, which spares divisions.
        let same = |pair: &(&Size, &Size)| pair.0 == pair.1;
        let head = shape.iter().zip(x.shape()).take_while(same).count();
        let tail = shape[head..].iter().rev().zip(x.shape()[head..].iter().rev()).take_while(same).count();
        let middle = head..shape.len() - tail;
        let mut flat = index[middle.clone()]
            .iter()
            .zip(&shape[middle])
            .fold(Expr::from(0), |flat, (axis, size)| flat * size + axis);
        let mut at: Vec<Expr> = index[..head].iter().chain(&index[shape.len() - tail..]).map(Expr::from).collect();
        for axis in (head..x.rank() - tail).rev() {
            at.insert(head, if axis == head { flat.clone() } else { &flat % &x.shape()[axis] });
            flat = flat / &x.shape()[axis];
        }
        x.at(at)
    })
}

/// Merges all axes after the first.
pub fn flatten(x: impl AsRef<Tensor>) -> Result<Tensor> {
    let x = x.as_ref();
    let Some((rows, rest)) = x.shape().split_first() else { bail!("flatten: {x} has no axis") };
    reshape(x, (rows, element_count(rest)))
}

/// Axis `n` of the result is axis `axes[n]` of `x`. `..` reverses them.
pub fn transpose(x: impl AsRef<Tensor>, axes: impl IntoAxes) -> Result<Tensor> {
    let x = x.as_ref();
    let order = match axes.into_axes() {
        Some(axes) => positions("transpose", x, axes)?,
        None => (0..x.rank()).rev().collect(),
    };
    ensure!(order.len() == x.rank(), "transpose: {order:?} does not name every axis of {x}");
    compute_dyn("transpose", order.iter().map(|&axis| &x.shape()[axis]).collect::<Vec<_>>(), |index| {
        let mut at = index.to_vec();
        order.iter().zip(index).for_each(|(&axis, &var)| at[axis] = var);
        x.at(at)
    })
}

/// Inserts an axis of size 1, which is `axis` in the result.
pub fn expand_dims(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    with_new_axis("expand_dims", x, x.shape(), position_among("expand_dims", x, axis, x.rank() + 1)?)
}

/// `shape` is that of `x`, with any checks on it.
fn with_new_axis(name: &str, x: &Tensor, shape: &[Size], axis: usize) -> Result<Tensor> {
    let shape = [&shape[..axis], &[1.into()], &shape[axis..]].concat();
    compute_dyn(name, shape, |index| x.at([&index[..axis], &index[axis + 1..]].concat()))
}

/// Repeats `x` to fill `shape`, by NumPy's broadcasting.
pub fn broadcast_to(x: impl AsRef<Tensor>, shape: impl IntoShape) -> Result<Tensor> {
    let (x, written) = (x.as_ref(), shape.into_shape());
    let mismatch = || format!("broadcast_to: {x} does not broadcast to {written:?}");
    ensure!(x.rank() <= written.len(), "{}", mismatch());
    let mut shape = written.clone();
    for (size, own) in shape.iter_mut().rev().zip(x.shape().iter().rev()).filter(|(_, own)| !own.index().is(1)) {
        *size = same_size(size, own, mismatch)?;
    }
    compute_dyn("broadcast_to", shape, |index| x.at(broadcast_index(x.shape(), index)))
}

/// Reverses the order along each of `axis`.
pub fn flip(x: impl AsRef<Tensor>, axis: impl IntoAxes) -> Result<Tensor> {
    let x = x.as_ref();
    let reverse = |x: Tensor, axis| remap("flip", &x, axis, x.shape()[axis].clone(), |i| -i + &x.shape()[axis] - 1);
    positions("flip", x, axis)?.into_iter().try_fold(x.alias(), reverse)
}

/// Repeats each element `repeats` times along `axis`.
pub fn repeat(x: impl AsRef<Tensor>, repeats: impl Into<Size>, axis: impl IntoAxis) -> Result<Tensor> {
    let (x, repeats) = (x.as_ref(), repeats.into());
    let axis = position("repeat", x, axis)?;
    let repeats = repeats.requiring(&repeats, || format!("repeat: the count {repeats} is negative"))?;
    remap("repeat", x, axis, &x.shape()[axis] * &repeats, |i| i / &repeats)
}

/// Joins tensors along an axis that they have, promoting their dtypes.
pub fn concatenate(parts: impl IntoIterator<Item: AsRef<Tensor>>, axis: impl IntoAxis) -> Result<Tensor> {
    let parts: Vec<Tensor> = parts.into_iter().map(|part| part.as_ref().clone()).collect();
    let Some(first) = parts.first() else { bail!("concatenate needs at least one tensor") };
    let axis = position("concatenate", first, axis)?;
    let dtype = parts.iter().map(Tensor::dtype).fold(DType::Bool, DType::promote);
    te::pieces("concatenate", &parts.iter().map(|part| part.cast(dtype)).collect::<Result<Vec<_>>>()?, axis)
}

/// Where [`split`] cuts: a number of equal sections, or a list of the indices to cut at.
#[derive(Clone, Debug)]
pub struct Cuts(pub(crate) CutsKind);

#[derive(Clone, Debug)]
pub(crate) enum CutsKind {
    Sections(Size),
    Indices(Vec<Size>),
}

macro_rules! cuts {
    ($($kind:ident $convert:ident: $([$($generics:tt)*] $type:ty),+;)+) => {$($(
        impl<$($generics)*> From<$type> for Cuts {
            fn from(cuts: $type) -> Self { Self(CutsKind::$kind(cuts.$convert())) }
        }
    )+)+};
}

cuts! {
    Sections into: [] usize, [] i32, [] i64;
    Indices into_shape: [T: Clone + Into<Size>] &[T], [T: Clone + Into<Size>] Vec<T>, [T: Clone + Into<Size>, const N: usize] [T; N];
}

/// Cuts `x` along `axis`, as `numpy.split` does: into equal sections, or at indices.
pub fn split(x: impl AsRef<Tensor>, indices_or_sections: impl Into<Cuts>, axis: impl IntoAxis) -> Result<Vec<Tensor>> {
    let x = x.as_ref();
    let axis = position("split", x, axis)?;
    let size = &x.shape()[axis];
    let edges: Vec<Size> = match indices_or_sections.into().0 {
        CutsKind::Sections(count) => {
            let Some(sections @ 1..=MAX_SECTIONS) = count.as_usize() else {
                bail!("split: the number of sections is {count}, and must be a number from 1 to {MAX_SECTIONS}")
            };
            let length =
                size.divided_evenly(&count, || format!("split: axis {axis} of {x} does not divide into {count}"))?;
            (0..=sections).map(|section| &length * section).collect()
        }
        CutsKind::Indices(indices) => {
            let cuts = indices.into_iter().map(|index| from_start(&index, size).at_least(0));
            [0.into()].into_iter().chain(cuts).chain([size.clone()]).collect()
        }
    };
    let part =
        |edges: &[Size]| remap("split", x, axis, (edges[1].at_most(size) - &edges[0]).at_least(0), |i| i + &edges[0]);
    edges.windows(2).map(part).collect()
}

/// Drops axes of size 1: those named, or with `..` all that are fixed at 1. A named run-time size must be 1.
pub fn squeeze(x: impl AsRef<Tensor>, axis: impl IntoAxes) -> Result<Tensor> {
    let (x, named) = (x.as_ref(), axis.into_axes());
    let (mut axes, mut checked) = (positions("squeeze", x, named.clone())?, x.clone());
    for &axis in axes.iter().filter(|&&axis| named.is_some() && x.shape()[axis].as_usize().is_none()) {
        let one = same_size(&x.shape()[axis], &1.into(), || format!("squeeze: axis {axis} of {x} must have size 1"))?;
        checked = remap("squeeze", &checked, axis, one, Expr::from)?;
    }
    // As in PyTorch, an axis of another size stays.
    axes.retain(|&axis| checked.shape()[axis].index().is(1));
    reshape(checked, (0..x.rank()).filter(|axis| !axes.contains(axis)).map(|axis| &x.shape()[axis]).collect::<Vec<_>>())
}

/// Joins tensors of one shape along a new axis, which is `axis` in the result.
pub fn stack(parts: impl IntoIterator<Item: AsRef<Tensor>>, axis: impl IntoAxis) -> Result<Tensor> {
    let parts: Vec<Tensor> = parts.into_iter().map(|part| part.as_ref().clone()).collect();
    let Some(first) = parts.first() else { bail!("stack needs at least one tensor") };
    let (axis, mut shape) = (position_among("stack", first, axis, first.rank() + 1)?, first.shape().to_vec());
    for part in &parts {
        let mismatch = || format!("stack: {first} and {part} must have the same shape");
        ensure!(part.rank() == first.rank(), "{}", mismatch());
        shape = shape.iter().zip(part.shape()).map(|(a, b)| same_size(a, b, mismatch)).collect::<Result<_>>()?;
    }
    let lifted = parts.iter().map(|part| with_new_axis(part.name(), part, &shape, axis));
    concatenate(lifted.collect::<Result<Vec<_>>>().map_err(|error| error.context("stack"))?, axis)
}

/// Python's `x[begin:end:stride]` along each of `axes`. Empty `strides` are all 1, and `..` means the first axes.
pub fn strided_slice(
    x: impl AsRef<Tensor>,
    begin: impl IntoShape,
    end: impl IntoShape,
    strides: impl IntoShape,
    axes: impl IntoAxes,
) -> Result<Tensor> {
    let (x, begin, end, mut strides) = (x.as_ref(), begin.into_shape(), end.into_shape(), strides.into_shape());
    let axes = positions("strided_slice", x, axes.into_axes().unwrap_or_else(|| (0..begin.len() as isize).collect()))?;
    strides.resize(if strides.is_empty() { begin.len() } else { strides.len() }, 1.into());
    let lengths = [end.len(), strides.len(), axes.len()];
    ensure!(lengths == [begin.len(); 3], "strided_slice: begin, end, strides and axes must have the same length");
    let mut sliced = x.alias();
    for (position, axis) in axes.into_iter().enumerate() {
        let (size, stride) = (&x.shape()[axis], &strides[position]);
        let Some(step @ (..=-1 | 1..)) = stride.index().as_constant() else {
            bail!("strided_slice: a stride must be a number other than 0")
        };
        // Each end is clamped only on the side where the slice may still have elements. An index then has no minimum
        // that its proof must take apart, and a chain of slices reads equal elements at equal indices.
        let [first, stop] = [&begin, &end].map(|edges| from_start(&edges[position], size));
        let (first, stop) = if step > 0 {
            (first.at_least(0), stop.at_most(size))
        } else {
            (first.at_most(size - 1), stop.at_least(-1))
        };
        let (span, pace) = if step > 0 { (stop - &first, stride.clone()) } else { (&first - stop, stride * -1) };
        let pace = pace.at_most(FAR_AWAY);
        sliced = remap("strided_slice", &sliced, axis, ((span + &pace - 1) / &pace).at_least(0), |i| {
            i * (pace * step.signum() as i64) + first
        })?;
    }
    Ok(sliced)
}

/// An index as counted from the start, where a negative number counts from the end.
fn from_start(index: &Size, size: &Size) -> Size {
    let (own, facts) = (index.index(), Facts::default());
    match own.as_constant() {
        Some(..0) => index.at_least(-FAR_AWAY) + size,
        Some(_) => index.at_most(FAR_AWAY),
        // Where it is never negative, or is before the start either way, as `N - 1` is, callers' clamps do the rest.
        None if facts.proves(own) || facts.given(&own.negated()).proves(&(own + size.index()).negated()) => {
            index.clone()
        }
        None => {
            let is_negative = (index * -1).at_least(0).at_most(1);
            index + is_negative * size
        }
    }
}

/// Adds `before[n]` and `after[n]` elements of `value` to each axis `n`. A negative count crops.
pub fn pad(
    x: impl AsRef<Tensor>,
    before: impl IntoShape,
    after: impl IntoShape,
    value: impl Into<Expr>,
) -> Result<Tensor> {
    let (x, before, after) = (x.as_ref(), before.into_shape(), after.into_shape());
    ensure!(
        [before.len(), after.len()] == [x.rank(); 2],
        "pad: before and after must have a count for each axis of {x}"
    );
    if before.iter().chain(&after).all(|count| count.index().is(0)) {
        return Ok(x.alias());
    }
    let value = filling(value.into(), x.dtype())?;
    compute_dyn(
        "pad",
        (0..x.rank()).map(|axis| &x.shape()[axis] + &before[axis] + &after[axis]).collect::<Vec<_>>(),
        |index| {
            let at: Vec<Expr> = index.iter().zip(&before).map(|(&i, before)| i - before).collect();
            let padded = (0..x.rank()).filter(|&axis| !before[axis].index().is(0) || !after[axis].index().is(0));
            let inside = padded.fold(Expr::from(true), |inside, axis| {
                inside & at[axis].greater_equal(0) & at[axis].less(&x.shape()[axis])
            });
            x.at(at).when(inside, value)
        },
    )
}

/// Repeats all of `x` `reps[n]` times along each axis `n`. Whichever has fewer axes gets leading ones.
pub fn tile(x: impl AsRef<Tensor>, reps: impl IntoShape) -> Result<Tensor> {
    let (x, reps) = (x.as_ref(), reps.into_shape());
    let rank = x.rank().max(reps.len());
    let [sizes, reps] = [x.shape(), &reps].map(|sizes| [&vec![Size::from(1); rank - sizes.len()], sizes].concat());
    let count = |reps: &Size| reps.requiring(reps, || format!("tile: the count {reps} is negative"));
    let shape = sizes.iter().zip(&reps).map(|(size, reps)| Ok(size * count(reps)?)).collect::<Result<Vec<_>>>()?;
    compute_dyn("tile", shape, |index| {
        let wrapped =
            |axis: usize| if reps[axis].index().is(1) { index[axis].into() } else { index[axis] % &sizes[axis] };
        x.at((rank - x.rank()..rank).map(wrapped).collect::<Vec<Expr>>())
    })
}
