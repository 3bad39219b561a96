//! Operators that move elements without changing them.

use tenweft_abi::{DType, Result, bail, ensure};
use tenweft_te::{self as te, Expr, IndexVar, IntoShape, Size, Tensor, broadcast_index, compute_dyn, same_size};

use crate::axes::{IntoAxes, IntoAxis, position, position_among, positions};

/// More parts than any program could name.
const MAX_SECTIONS: usize = 1 << 20;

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
    } else {
        ensure!(x.shape().iter().all(|size| size.index().is(1)), "{}", mismatch());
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
    let axis = position_among("expand_dims", x, axis, x.rank() + 1)?;
    let mut shape = x.shape().to_vec();
    shape.insert(axis, 1.into());
    compute_dyn("expand_dims", shape, |index| x.at([&index[..axis], &index[axis + 1..]].concat()))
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
    positions("flip", x, axis)?.into_iter().try_fold(x.clone(), reverse)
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
    let (zero, size) = (Size::from(0), &x.shape()[axis]);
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
            let from_start =
                |index: Size| if index.index().as_constant().is_some_and(|it| it < 0) { index + size } else { index };
            let cuts = indices.into_iter().map(|index| from_start(index).clamp(&zero, size));
            [zero.clone()].into_iter().chain(cuts).chain([size.clone()]).collect()
        }
    };
    let part = |edges: &[Size]| remap("split", x, axis, (&edges[1] - &edges[0]).clamp(&zero, size), |i| i + &edges[0]);
    edges.windows(2).map(part).collect()
}
