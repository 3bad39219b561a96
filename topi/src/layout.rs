//! Operators that rearrange or repeat the elements of one tensor without changing them.
//!
//! Each is a single read at computed indices, such as `y[i, j] = x[j, i]`, so the rules usually inline it into its
//! readers.

use tenweft_abi::{Result, bail, ensure};
use tenweft_te::axes::{IntoAxes, IntoAxis, position, position_among, positions};
use tenweft_te::{Expr, IndexVar, IntoShape, Size, Tensor, broadcast_index, compute_dyn, same_size};

use crate::shapes::{as_exprs, element_count, is_one, remap_axis};

/// The elements of `x`, in the same row-major order, with a new shape. One size may be -1, which stands for what is
/// left.
pub fn reshape(x: impl AsRef<Tensor>, shape: impl IntoShape) -> Result<Tensor> {
    reshape_to(x.as_ref(), &shape.into_shape())
}

fn reshape_to(x: &Tensor, written: &[Size]) -> Result<Tensor> {
    let mismatch = || format!("reshape: {x} cannot have the shape {written:?}");
    let count = element_count(x.shape());
    let mut shape = written.to_vec();
    if let Some(unknown) = shape.iter().position(|size| size.index().is(-1)) {
        shape[unknown] = 1.into();
        ensure!(!shape.contains(&(-1).into()), "{}: only one size may be -1", mismatch());
        ensure!(!shape.contains(&0.into()), "{}: beside a size of 0, -1 could be anything", mismatch());
        shape[unknown] = count.divided_evenly(&element_count(&shape), mismatch)?;
    }
    let count = same_size(&count, &element_count(&shape), mismatch)?;
    if let Some(first) = shape.first_mut() {
        *first = first.checked_with(&count);
    } else if !x.shape().iter().all(is_one) {
        // A shape of rank 0 has no size to carry the check, so a vector carries it.
        return reshape_to(&reshape_to(x, &[count])?, &[]);
    }
    compute_dyn("reshape", &shape, |index| x.at(same_position(index, &shape, x.shape())))
}

/// The index into `source_shape` that has the same row-major position as `index` has in `shape`.
fn same_position(index: &[IndexVar], shape: &[Size], source_shape: &[Size]) -> Vec<Expr> {
    // The sizes that both shapes start or end with keep their axes, which spares divisions.
    let head = shape.iter().zip(source_shape).take_while(|(a, b)| a == b).count();
    let tail = shape[head..].iter().rev().zip(source_shape[head..].iter().rev()).take_while(|(a, b)| a == b).count();
    let mut offset = Expr::from(0);
    for axis in head..shape.len() - tail {
        offset = offset * &shape[axis] + index[axis];
    }
    let mut middle = Vec::new();
    for axis in (head..source_shape.len() - tail).rev() {
        middle.insert(0, if axis == head { offset.clone() } else { &offset % &source_shape[axis] });
        offset = offset / &source_shape[axis];
    }
    [as_exprs(&index[..head]), middle, as_exprs(&index[shape.len() - tail..])].concat()
}

/// Merges all axes of `x` after the first, so that the result is a matrix.
pub fn flatten(x: impl AsRef<Tensor>) -> Result<Tensor> {
    let x = x.as_ref();
    let Some((rows, rest)) = x.shape().split_first() else { bail!("flatten: {x} has no axis") };
    reshape(x, (rows, element_count(rest)))
}

/// Reorders the axes of `x`: axis `n` of the result is axis `axes[n]` of `x`. With `..`, the axes are reversed.
pub fn transpose(x: impl AsRef<Tensor>, axes: impl IntoAxes) -> Result<Tensor> {
    let x = x.as_ref();
    let order = match axes.into_axes() {
        Some(axes) => positions("transpose", x, axes)?,
        None => (0..x.rank()).rev().collect(),
    };
    ensure!(order.len() == x.rank(), "transpose: {order:?} does not name every axis of {x}");
    let shape: Vec<&Size> = order.iter().map(|&axis| &x.shape()[axis]).collect();
    compute_dyn("transpose", shape, |index| {
        let mut source = index.to_vec();
        for (&source_axis, &var) in order.iter().zip(index) {
            source[source_axis] = var;
        }
        x.at(source)
    })
}

/// Inserts an axis of size 1 into `x`. The new axis has the position `axis` in the result.
pub fn expand_dims(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let axis = position_among("expand_dims", x, axis, x.rank() + 1)?;
    with_new_axis("expand_dims", x, x.shape(), axis)
}

/// `x` with a new axis of size 1. `shape` is the shape of `x`, with any further checks that the result should carry.
pub(crate) fn with_new_axis(name: &str, x: &Tensor, shape: &[Size], axis: usize) -> Result<Tensor> {
    let shape = [&shape[..axis], &[1.into()], &shape[axis..]].concat();
    compute_dyn(name, shape, |index| x.at([&index[..axis], &index[axis + 1..]].concat()))
}

/// Drops axes of size 1 from `x`: the named axes, or with `..` every axis whose size is the number 1.
///
/// A named axis with a run-time size must have the size 1 at each call. As in PyTorch, a named axis of another size
/// stays.
pub fn squeeze(x: impl AsRef<Tensor>, axis: impl IntoAxes) -> Result<Tensor> {
    let x = x.as_ref();
    let named_axes = axis.into_axes();
    let are_named = named_axes.is_some();
    let mut dropped = positions("squeeze", x, named_axes)?;
    let mut checked = x.clone();
    for &axis in &dropped {
        let size = &x.shape()[axis];
        if are_named && size.as_usize().is_none() {
            let checked_size = same_size(size, &1.into(), || format!("squeeze: axis {axis} of {x} must have size 1"))?;
            checked = remap_axis("squeeze", &checked, axis, checked_size, Expr::from)?;
        }
    }
    dropped.retain(|&axis| is_one(&checked.shape()[axis]));
    let shape: Vec<&Size> = (0..x.rank()).filter(|axis| !dropped.contains(axis)).map(|axis| &x.shape()[axis]).collect();
    reshape(checked, shape)
}

/// Repeats `x` to fill `shape`, by NumPy's rules of broadcasting.
pub fn broadcast_to(x: impl AsRef<Tensor>, shape: impl IntoShape) -> Result<Tensor> {
    let x = x.as_ref();
    let written = shape.into_shape();
    let mismatch = || format!("broadcast_to: {x} does not broadcast to {written:?}");
    ensure!(x.rank() <= written.len(), "{}", mismatch());
    let mut shape = written.clone();
    for (size, source_size) in shape.iter_mut().rev().zip(x.shape().iter().rev()) {
        if !is_one(source_size) {
            *size = same_size(size, source_size, mismatch)?;
        }
    }
    compute_dyn("broadcast_to", shape, |index| x.at(broadcast_index(x.shape(), index)))
}

/// Reverses the order of the elements of `x` along each axis that `axis` names.
pub fn flip(x: impl AsRef<Tensor>, axis: impl IntoAxes) -> Result<Tensor> {
    let x = x.as_ref();
    let mut flipped = x.alias();
    for axis in positions("flip", x, axis)? {
        let size = &flipped.shape()[axis];
        flipped = remap_axis("flip", &flipped, axis, size.clone(), |i| -i + size - 1)?;
    }
    Ok(flipped)
}

/// Repeats each element of `x` `repeats` times along `axis`, so that `[a, b]` becomes `[a, a, b, b]`.
pub fn repeat(x: impl AsRef<Tensor>, repeats: impl Into<Size>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let axis = position("repeat", x, axis)?;
    let repeats = checked_count("repeat", &repeats.into())?;
    remap_axis("repeat", x, axis, &x.shape()[axis] * &repeats, |i| i / &repeats)
}

/// Repeats all of `x` `reps[n]` times along each axis `n`, so that `[a, b]` becomes `[a, b, a, b]`.
///
/// If `x` and `reps` differ in their number of axes, the shorter of the two gets leading sizes of 1.
pub fn tile(x: impl AsRef<Tensor>, reps: impl IntoShape) -> Result<Tensor> {
    let x = x.as_ref();
    let reps = reps.into_shape();
    let rank = x.rank().max(reps.len());
    let sizes = with_leading_ones(x.shape(), rank);
    let reps = with_leading_ones(&reps, rank);
    let mut shape = Vec::new();
    for (size, count) in sizes.iter().zip(&reps) {
        shape.push(size * checked_count("tile", count)?);
    }
    compute_dyn("tile", shape, |index| {
        let wrapped = |axis: usize| if is_one(&reps[axis]) { index[axis].into() } else { index[axis] % &sizes[axis] };
        x.at((rank - x.rank()..rank).map(wrapped).collect::<Vec<Expr>>())
    })
}

fn with_leading_ones(sizes: &[Size], rank: usize) -> Vec<Size> {
    [&vec![Size::from(1); rank - sizes.len()], sizes].concat()
}

/// `count`, with the check that it is not negative.
fn checked_count(operator: &str, count: &Size) -> Result<Size> {
    count.requiring(count, || format!("{operator}: the count {count} is negative"))
}
