//! Operators that read a tensor at indices from data.

use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    one("Gather", "axis", gather),
    one("GatherElements", "axis", |node| topi::gather(node.input(0)?, node.axis(0)?, node.input(1)?)),
    one("GatherND", "batch_dims", gather_tuples),
    one("OneHot", "axis", one_hot),
    one("ReverseSequence", "batch_axis time_axis", reverse_sequence),
];

/// One index that is known before a call picks a slice, which needs no lookup and no check.
fn gather(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let indices = node.input(1)?;
    let axis = position("gather", &x, node.axis(0)?)?;
    let known = node.shapes().certain_elements(&indices);
    let Some([Some(index)]) = known.as_deref() else { return topi::take(&x, &indices, axis) };
    let size = &x.shape()[axis];
    let Some(index) = index.as_size().filter(|index| is_certainly_inside(node, index, size)) else {
        return topi::take(&x, &indices, axis);
    };
    let mut subscripts = vec![topi::Subscript::from(..); axis];
    subscripts.push(index.into());
    subscripts.extend(vec![topi::Subscript::NEW_AXIS; indices.rank()]);
    topi::index(&x, subscripts)
}

/// Whether the index is a number that may be in range, or a size that is in range for any axis that has elements.
fn is_certainly_inside(node: &Node<'_>, index: &Size, size: &Size) -> bool {
    match index.index().as_constant() {
        Some(number) => number.abs() < 1 << 40,
        None => {
            node.shapes().decide(&(size - 1 - index)) == Some(true) && node.shapes().decide(&(index + 1)) == Some(true)
        }
    }
}

/// The number of indices in each tuple of `indices`, which lie along its last axis.
pub(super) fn tuple_length(indices: &Tensor, most: usize) -> Result<usize> {
    let length = indices.shape().last().and_then(Size::as_usize).filter(|&length| length <= most);
    length.ok_or_else(|| Error::invalid(format!("the last axis of {indices} must have a fixed size of at most {most}")))
}

/// The tuple of `indices` at `place`.
pub(super) fn tuple_at(indices: &Tensor, place: &[IndexVar], length: usize) -> Vec<Expr> {
    (0..length).map(|n| indices.at([as_exprs(place), vec![n.into()]].concat())).collect()
}

fn gather_tuples(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let indices = node.input(1)?;
    let batch_rank: usize = node.attribute_or("batch_dims", 0)?;
    require_rank(&x, batch_rank + 1)?;
    require_rank(&indices, batch_rank + 1)?;
    let length = tuple_length(&indices, x.rank() - batch_rank)?;
    let places = &indices.shape()[..indices.rank() - 1];
    compute_dyn("gather", [places, &x.shape()[batch_rank + length..]].concat(), |index| {
        let (place, within_slice) = index.split_at(places.len());
        x.at([as_exprs(&place[..batch_rank]), tuple_at(&indices, place, length), as_exprs(within_slice)].concat())
    })
}

fn one_hot(node: &Node<'_>) -> Result<Tensor> {
    let indices = node.input(0)?;
    let depth = node.size_from(node.scalar(1)?)?;
    let off_and_on = node.input(2)?;
    let axis = position_among("one_hot", &indices, node.axis(-1)?, indices.rank() + 1)?;
    let mut shape = indices.shape().to_vec();
    shape.insert(axis, depth.clone());
    compute_dyn("one_hot", shape, |index| {
        let class = indices.at([&index[..axis], &index[axis + 1..]].concat()).cast(DType::I64);
        let is_hot = class.equal(index[axis]) | class.equal(index[axis] - &depth);
        off_and_on.at(1).when(is_hot, off_and_on.at(0))
    })
}

fn reverse_sequence(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let lengths = node.input(1)?;
    let batch_axis = position("reverse", &x, node.attribute_or("batch_axis", 1_isize)?)?;
    let time_axis = position("reverse", &x, node.attribute_or("time_axis", 0_isize)?)?;
    compute_dyn("reverse", x.shape(), |index| {
        let length = lengths.at(index[batch_axis]);
        let time = index[time_axis];
        x.at(with_element::<Expr, _>(index, time_axis, (&length - 1 - time).when(time.less(&length), time)))
    })
}
