//! Small steps that operators of several kinds share.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::{Expr, Operand, Reducer, Size, Tensor, compute_dyn, elementwise};
use tenweft_topi::operators as topi;
use tenweft_topi::shapes::element_count;

/// The tensor whose elements are `formula` of the elements of `x`.
pub(super) fn map(x: &Tensor, formula: impl FnOnce(&Expr) -> Expr) -> Result<Tensor> {
    elementwise("map", &[x.into()], |elements| formula(&elements[0]))
}

/// The tensor whose elements are `formula` of the broadcast elements of `tensors`.
pub(super) fn zip<const N: usize>(tensors: [&Tensor; N], formula: impl FnOnce([&Expr; N]) -> Expr) -> Result<Tensor> {
    elementwise("zip", &tensors.map(Operand::from), |elements| formula(std::array::from_fn(|n| &elements[n])))
}

/// `x` as `f32` if it holds narrower floats, so that what is made of it in several steps is rounded once.
pub(super) fn widened(x: &Tensor) -> Result<Tensor> {
    x.cast(x.dtype().arithmetic())
}

/// `list` with another element at `position`.
pub(super) fn with_element<T: Clone, U: Clone + Into<T>>(list: &[U], position: usize, element: impl Into<T>) -> Vec<T> {
    let mut changed: Vec<T> = list.iter().cloned().map(U::into).collect();
    changed[position] = element.into();
    changed
}

pub(super) fn flattened(x: &Tensor) -> Result<Tensor> {
    topi::reshape(x, element_count(x.shape()))
}

pub(super) fn require_rank(x: &Tensor, least: usize) -> Result<()> {
    ensure!(x.rank() >= least, "{x} must have rank {least} or more");
    Ok(())
}

/// The `length` elements along `axis` from `start` on, which must all be there.
pub(super) fn part(x: &Tensor, axis: usize, start: impl Into<Size>, length: impl Into<Size>) -> Result<Tensor> {
    require_rank(x, axis + 1)?;
    let start: Size = start.into();
    let shape: Vec<Size> = with_element(x.shape(), axis, length);
    compute_dyn("part", shape, |index| x.at(with_element::<Expr, _>(index, axis, index[axis] + &start)))
}

/// The slice of `x` at one position of its first axis.
pub(super) fn row(x: &Tensor, position: usize) -> Result<Tensor> {
    topi::index(x, [position])
}

/// A vector as a tensor of `rank` axes, which broadcasts along all of them but `axis`.
pub(super) fn along_axis(vector: &Tensor, axis: usize, rank: usize) -> Result<Tensor> {
    let shape: Vec<Size> = with_element(&vec![1; rank], axis, element_count(vector.shape()));
    topi::reshape(vector, shape)
}

/// `x` with its axis `from` moved to the position `to`.
pub(super) fn move_axis(x: &Tensor, from: usize, to: usize) -> Result<Tensor> {
    require_rank(x, from.max(to) + 1)?;
    if from == to {
        return Ok(x.clone());
    }
    let mut order: Vec<usize> = (0..x.rank()).filter(|&axis| axis != from).collect();
    order.insert(to, from);
    topi::transpose(x, order)
}

/// Reduces `x` along `axes`, which stay with size 1 if `keeps_axes`. No elements give the reducer's identity.
pub(super) fn reduce(x: &Tensor, reducer: Reducer, axes: &[usize], keeps_axes: bool) -> Result<Tensor> {
    let kept: Vec<usize> = (0..x.rank()).filter(|axis| keeps_axes || !axes.contains(axis)).collect();
    let size = |&axis: &usize| if axes.contains(&axis) { 1.into() } else { x.shape()[axis].clone() };
    compute_dyn("reduce", kept.iter().map(size).collect::<Vec<Size>>(), |index| {
        reducer.over_shape(axes.iter().map(|&axis| &x.shape()[axis]).collect::<Vec<_>>(), |reduced| {
            let mut source = vec![Expr::from(0); x.rank()];
            for (&axis, var) in kept.iter().zip(index).chain(axes.iter().zip(reduced)) {
                source[axis] = var.into();
            }
            x.at(source)
        })
    })
}

/// The quotient of two integers, rounded toward 0.
pub(super) fn truncated_quotient(a: &Expr, b: &Expr) -> Expr {
    let quotient = a.floor_div(b);
    let was_rounded_down = (a.less(0) ^ b.less(0)) & (a % b).not_equal(0);
    (&quotient + 1).when(was_rounded_down, &quotient)
}

/// A float, rounded to the nearest value of an integer `dtype`.
pub(super) fn rounded_to(value: &Expr, dtype: DType) -> Expr {
    if dtype.is_float() { value.cast(dtype) } else { value.round().cast(dtype) }
}

pub(super) fn zero(dtype: DType) -> Expr {
    Expr::from(0).cast(dtype)
}
