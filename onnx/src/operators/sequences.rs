//! Sequences and optionals. Both exist only while a model is imported, so their lengths must be known by then.

use super::layout::concatenate;
use super::prelude::*;
use super::slicing::parts_of;

/// The most tensors that one node may cut its input into.
const MAX_PARTS: usize = 4096;

pub(super) const TABLE: &[Operator] = &[
    values("SequenceEmpty", "dtype", |_| sequence(Vec::new())),
    values("SequenceConstruct", "", |node| sequence(node.inputs_from(0)?)),
    values("SplitToSequence", "axis keepdims", |node| sequence(split(node)?)),
    one("SequenceLength", "", |node| topi::full((), node.sequence(0)?.len(), DType::I64)),
    one("SequenceAt", "", |node| {
        let mut tensors = node.sequence(0)?;
        Ok(tensors.swap_remove(place(node, 1, tensors.len(), tensors.len())?))
    }),
    values("SequenceInsert", "", |node| {
        let mut tensors = node.sequence(0)?;
        tensors.insert(place(node, 2, tensors.len(), tensors.len() + 1)?, node.input(1)?);
        sequence(tensors)
    }),
    values("SequenceErase", "", |node| {
        let mut tensors = node.sequence(0)?;
        tensors.remove(place(node, 1, tensors.len(), tensors.len())?);
        sequence(tensors)
    }),
    one("ConcatFromSequence", "axis new_axis", |node| {
        let axis = node.attribute("axis")?;
        if node.flag("new_axis")? { topi::stack(node.sequence(0)?, axis) } else { concatenate(node.sequence(0)?, axis) }
    }),
    values("Optional", "type", |node| Ok(vec![node.value(0).clone()])),
    one("OptionalHasElement", "", |node| topi::full((), node.has_input(0), DType::Bool)),
    values("OptionalGetElement", "", |node| {
        ensure!(node.has_input(0), "the optional is empty");
        Ok(vec![node.value(0).clone()])
    }),
];

fn sequence(tensors: Vec<Tensor>) -> Result<Vec<Value>> {
    Ok(vec![Value::Sequence(tensors)])
}

/// The position that an input gives among so many `places`, or else the last. A negative one counts from the `length`.
fn place(node: &Node<'_>, input: usize, length: usize, places: usize) -> Result<usize> {
    let written = if node.has_input(input) { node.integer(input)? } else { places as i64 - 1 };
    let position = usize::try_from(if written < 0 { written + length as i64 } else { written });
    position
        .ok()
        .filter(|&position| position < places)
        .ok_or_else(|| Error::invalid(format!("the position {written} is outside a sequence of length {length}")))
}

fn split(node: &Node<'_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let axis = position("split", &x, node.axis(0)?)?;
    if node.optional_input(1)?.is_some_and(|lengths| lengths.rank() == 1) {
        return parts_of(&x, axis, &node.sizes(1)?);
    }
    let size = &x.shape()[axis];
    let length = if node.has_input(1) { node.size(1)? } else { 1.into() };
    let count = node.shapes().fixed(&((size + &length - 1) / &length), node.name)?;
    ensure!((0..=MAX_PARTS as i64).contains(&count), "it would make {count} tensors, and the limit is {MAX_PARTS}");
    let lengths: Vec<Size> =
        (0..count).map(|n| if n + 1 < count { length.clone() } else { size - &length * n }).collect();
    let parts = parts_of(&x, axis, &lengths)?;
    if node.has_input(1) || node.attribute_or("keepdims", true)? {
        return Ok(parts);
    }
    parts.iter().map(|part| topi::squeeze(part, axis)).collect()
}
