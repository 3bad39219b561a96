//! Operators that take parts of a tensor, or add a border to it.

use super::prelude::*;

/// A step this long leaves any axis.
const MAX_STEP: i64 = 1 << 40;

pub(super) const TABLE: &[Operator] = &[
    one("Slice", "starts ends axes", slice),
    many("Split", "axis split num_outputs", split),
    one("Pad", "mode pads value", pad),
    one("CenterCropPad", "axes", center_crop_pad),
];

/// The starts or the ends of a slice, each as a size if it is known before a call.
fn bounds(node: &Node<'_>, name: &str, position: usize) -> Result<Vec<Option<Size>>> {
    if !node.has_input(position) {
        return Ok(node.attribute::<Vec<i64>>(name)?.into_iter().map(|bound| Some(bound.into())).collect());
    }
    let tensor = node.input(position)?;
    let Some(elements) = node.shapes().elements(&tensor)? else {
        bail!("the {name} {tensor} must have a fixed length")
    };
    Ok(elements.iter().map(|element| element.as_ref()?.as_size()).collect())
}

fn slice(node: &Node<'_>) -> Result<Tensor> {
    let mut x = node.input(0)?;
    let starts = bounds(node, "starts", 1)?;
    let ends = bounds(node, "ends", 2)?;
    let axes = positions("slice", &x, node.axes(3)?.unwrap_or_else(|| (0..starts.len() as isize).collect()))?;
    let steps = node.integer_list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        "its starts, ends, axes and steps differ in length"
    );
    for (n, axis) in axes.into_iter().enumerate() {
        let step = steps[n].clamp(-MAX_STEP, MAX_STEP);
        x = if let (Some(start), Some(end)) = (&starts[n], &ends[n]) {
            topi::strided_slice(&x, start, end, step, axis)?
        } else {
            let [start, end] = [1, 2].map(|position| Ok(flattened(&node.input(position)?)?.at(n).cast(DType::I64)));
            slice_by_data(node, &x, axis, [Expr::or_fault(|| start), Expr::or_fault(|| end)], step)?
        };
    }
    Ok(x)
}

/// A slice whose bounds come from data. Only its length has to be measured.
fn slice_by_data(node: &Node<'_>, x: &Tensor, axis: usize, bounds: [Expr; 2], step: i64) -> Result<Tensor> {
    ensure!(step != 0, "a step is 0");
    let size = &x.shape()[axis];
    let before_start = if step > 0 { 0 } else { -1 };
    let [first, end] =
        bounds.map(|bound| (&bound + size).when(bound.less(0), &bound).min(size + before_start).max(before_start));
    let distance = (end - &first) * step.signum();
    let length = node.size_from((distance + step.abs() - 1).floor_div(step.abs()).max(0))?;
    let shape: Vec<Size> = with_element(x.shape(), axis, length);
    compute_dyn("slice", shape, |index| x.at_clamped(with_element::<Expr, _>(index, axis, first + index[axis] * step)))
}

fn split(node: &Node<'_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    let axis = position("split", &x, node.axis(0)?)?;
    let size = &x.shape()[axis];
    let lengths = node.size_list("split", 1)?.filter(|lengths| !lengths.is_empty()).unwrap_or_else(|| {
        // The parts are as even as they can be, and the last takes what is left.
        let count = node.output_count().max(1);
        let longest = (size + (count - 1)) / count;
        let last = size - &longest * (count - 1);
        [vec![longest; count - 1], vec![last]].concat()
    });
    parts_of(&x, axis, &lengths)
}

/// Cuts `x` into parts whose `lengths` add up to its axis.
pub(super) fn parts_of(x: &Tensor, axis: usize, lengths: &[Size]) -> Result<Vec<Tensor>> {
    let total = lengths.iter().fold(Size::from(0), |total, length| total + length);
    let checked = same_size(&total, &x.shape()[axis], || format!("axis {axis} of {x} is not {lengths:?} together"))?;
    let mut start = Size::from(0);
    let mut parts = Vec::new();
    for length in lengths {
        parts.push(part(x, axis, &start, length.checked_with(&checked))?);
        start = start + length;
    }
    Ok(parts)
}

#[derive(Clone, Copy, PartialEq)]
enum Border {
    Constant,
    Reflect,
    Edge,
    Wrap,
}

fn pad(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let axes = positions("pad", &x, node.axes(3)?)?;
    let Some(amounts) = node.size_list("pads", 1)? else { bail!("it has no pads") };
    ensure!(amounts.len() == 2 * axes.len(), "it has {} pads for {} axes", amounts.len(), axes.len());
    let mut before = vec![Size::from(0); x.rank()];
    let mut after = before.clone();
    for (n, &axis) in axes.iter().enumerate() {
        before[axis] = amounts[n].clone();
        after[axis] = amounts[axes.len() + n].clone();
    }
    let borders =
        [("constant", Border::Constant), ("reflect", Border::Reflect), ("edge", Border::Edge), ("wrap", Border::Wrap)];
    let border = node.choice("mode", &borders)?;
    if border == Border::Constant {
        let value = node.optional_scalar(2)?.unwrap_or(node.attribute_or("value", 0.0)?.into());
        return topi::pad(&x, before, after, value.cast(x.dtype()));
    }
    let mut padded = x;
    for axis in axes {
        padded = pad_with_elements(&padded, axis, &before[axis], &after[axis], border)?;
    }
    Ok(padded)
}

/// Pads one axis with elements of `x`. Unlike PyTorch's, the border may be longer than the axis.
fn pad_with_elements(x: &Tensor, axis: usize, before: &Size, after: &Size, border: Border) -> Result<Tensor> {
    let size = &x.shape()[axis];
    let is_long = (size - 1 - before.at_least(after)).index().as_constant().is_some_and(|room| room < 0);
    if !is_long || border == Border::Edge {
        let mode = match border {
            Border::Reflect => topi::PadMode::Reflect,
            Border::Wrap => topi::PadMode::Circular,
            _ => topi::PadMode::Replicate,
        };
        let none = vec![0; x.rank()];
        return topi::pad_mode(
            x,
            with_element::<Size, _>(&none, axis, before),
            with_element::<Size, _>(&none, axis, after),
            mode,
        );
    }
    let shape: Vec<Size> = with_element(x.shape(), axis, size + before + after);
    compute_dyn("pad", shape, |index| {
        let period = if border == Border::Wrap { size.clone() } else { (size * 2 - 2).at_least(1) };
        let phase = (index[axis] - before).cast(DType::I64) % &period;
        let source = if border == Border::Wrap { phase } else { phase.min(Expr::from(&period) - &phase) };
        x.at_clamped(with_element::<Expr, _>(index, axis, source))
    })
}

fn center_crop_pad(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let axes = positions("crop", &x, node.optional_attribute::<Vec<isize>>("axes")?)?;
    let sizes = node.sizes(1)?;
    ensure!(sizes.len() == axes.len(), "it has {} sizes for {} axes", sizes.len(), axes.len());
    let mut before = vec![Size::from(0); x.rank()];
    let mut after = before.clone();
    for (axis, size) in axes.into_iter().zip(sizes) {
        let growth = size - &x.shape()[axis];
        before[axis] = growth.at_least(0) / 2 - (&growth * -1).at_least(0) / 2;
        after[axis] = growth - &before[axis];
    }
    topi::pad(&x, before, after, zero(x.dtype()))
}
