//! Operators that give a tensor's shape, or rearrange its elements.

use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    values("Identity", "", |node| Ok(vec![node.value(0).clone()])),
    one("Shape", "start end", shape),
    one("Size", "", |node| topi::reshape(node.shapes().vector_of(&[element_count(node.input(0)?.shape())])?, ())),
    one("Reshape", "allowzero", reshape),
    one("Flatten", "axis", |node| as_matrix(&node.input(0)?, node.axis(1)?)),
    one("Squeeze", "axes", squeeze),
    one("Unsqueeze", "axes", unsqueeze),
    one("Transpose", "perm", |node| topi::transpose(node.input(0)?, node.optional_attribute::<Vec<usize>>("perm")?)),
    one("Expand", "", expand),
    one("Tile", "", |node| topi::tile(node.input(0)?, node.sizes(1)?)),
    one("Concat", "axis", |node| concatenate(node.inputs_from(0)?, node.attribute("axis")?)),
    one("DepthToSpace", "blocksize mode", depth_to_space),
    one("SpaceToDepth", "blocksize mode", space_to_depth),
    one("Trilu", "upper", triangle),
];

fn shape(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let rank = x.rank() as i64;
    let clamped = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = clamped(node.attribute_or("start", 0)?);
    let end = clamped(node.attribute_or("end", rank)?).max(start);
    node.shapes().vector_of(&x.shape()[start..end])
}

fn reshape(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let copies_zeros = !node.flag("allowzero")?;
    let mut target = node.input(1)?;
    let elements = node.shapes().elements(&target)?;
    if elements.is_some_and(|elements| elements.contains(&None)) {
        target = resolved_shape(&x, &target, copies_zeros)?;
    }
    let mut shape = node.shapes().sizes(&target, node.name)?;
    if copies_zeros {
        for (size, old_size) in shape.iter_mut().zip(x.shape()).filter(|(size, _)| size.index().is(0)) {
            *size = old_size.clone();
        }
    }
    topi::reshape(x, shape)
}

/// A `target` shape from data, with sizes in place of its 0s and its -1, which a measured size cannot stand for.
fn resolved_shape(x: &Tensor, target: &Tensor, copies_zeros: bool) -> Result<Tensor> {
    let [rank] = target.dims()?;
    let copied = compute("copied", &rank, |[axis]| {
        let mut size = target.at(axis);
        for (old_axis, old_size) in x.shape().iter().enumerate().filter(|_| copies_zeros) {
            size = Expr::from(old_size).when(axis.equal(old_axis) & target.at(axis).equal(0), size);
        }
        size
    })?;
    let stated_count = topi::prod(topi::abs(&copied)?, 0, false)?;
    compute("shape", &rank, |[axis]| {
        let rest = Expr::from(element_count(x.shape())).floor_div(stated_count.at(()));
        rest.when(copied.at(axis).equal(-1), copied.at(axis))
    })
}

/// `x` as a matrix whose rows are the axes before `axis`.
pub(super) fn as_matrix(x: &Tensor, axis: isize) -> Result<Tensor> {
    let axis = if axis == x.rank() as isize { x.rank() } else { position("flatten", x, axis)? };
    let (rows, columns) = x.shape().split_at(axis);
    topi::reshape(x, (element_count(rows), element_count(columns)))
}

fn squeeze(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let mut axes = positions("squeeze", &x, node.axes(1)?.unwrap_or_default())?;
    if axes.is_empty() {
        for (axis, size) in x.shape().iter().enumerate() {
            let is_one = (size.index() - 1).and(-size.index() + 1);
            if node.shapes().assume(&is_one, node.name)? {
                axes.push(axis);
            }
        }
    }
    let squeezed = topi::squeeze(&x, &axes)?;
    ensure!(squeezed.rank() + axes.len() == x.rank(), "the axes {axes:?} of {x} must have size 1");
    Ok(squeezed)
}

fn unsqueeze(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let Some(named) = node.axes(1)? else { bail!("it has no axes") };
    let rank = x.rank() + named.len();
    let new_axes: Vec<usize> =
        named.iter().map(|&axis| position_among("unsqueeze", &x, axis, rank)).collect::<Result<_>>()?;
    let old_axes: Vec<usize> = (0..rank).filter(|axis| !new_axes.contains(axis)).collect();
    ensure!(old_axes.len() == x.rank(), "an axis is named twice in {named:?}");
    let mut shape = vec![Size::from(1); rank];
    for (&axis, size) in old_axes.iter().zip(x.shape()) {
        shape[axis] = size.clone();
    }
    compute_dyn("unsqueeze", shape, |index| x.at(old_axes.iter().map(|&axis| index[axis]).collect::<Vec<_>>()))
}

/// The input and the shape broadcast each other.
fn expand(node: &Node<'_>) -> Result<Tensor> {
    let operands = node.aligned(&[node.input(0)?, topi::full(node.sizes(1)?, false, DType::Bool)?])?;
    zip([&operands[0], &operands[1]], |[element, _]| element.clone())
}

/// Exporters also join an empty vector to tensors of any rank.
pub(super) fn concatenate(mut parts: Vec<Tensor>, axis: isize) -> Result<Tensor> {
    if parts.iter().any(|part| part.rank() > 1) {
        parts.retain(|part| part.shape() != [0.into()]);
    }
    topi::concatenate(parts, axis)
}

/// The side of a block, and whether the channel goes before the place within the block.
fn blocks(node: &Node<'_>) -> Result<(usize, bool)> {
    Ok((node.attribute("blocksize")?, node.choice("mode", &[("DCR", false), ("CRD", true)])?))
}

fn depth_to_space(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let [batch, depth, height, width] = x.dims()?;
    let (side, is_channel_first) = blocks(node)?;
    let channels =
        depth.divided_evenly(&(side * side).into(), || format!("{x} has no whole blocks of {side} by {side}"))?;
    compute("depth_to_space", (batch, &channels, height * side, width * side), |[n, c, i, j]| {
        let place = i % side * side + j % side;
        let source = if is_channel_first { c * (side * side) + place } else { place * &channels + c };
        x.at((n, source, i / side, j / side))
    })
}

fn space_to_depth(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let [batch, channels, height, width] = x.dims()?;
    let (side, is_channel_first) = blocks(node)?;
    let uneven = || format!("{x} has no whole blocks of {side} by {side}");
    let rows = height.divided_evenly(&side.into(), uneven)?;
    let columns = width.divided_evenly(&side.into(), uneven)?;
    let in_blocks = topi::reshape(&x, (&batch, &channels, &rows, side, &columns, side))?;
    let order = if is_channel_first { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    topi::reshape(topi::transpose(in_blocks, order)?, (batch, channels * side * side, rows, columns))
}

fn triangle(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    require_rank(&x, 2)?;
    let is_upper = node.attribute_or("upper", true)?;
    let diagonal = node.optional_scalar(1)?.unwrap_or_else(|| 0.into());
    compute_dyn("triangle", x.shape(), |index| {
        let own_diagonal = index[x.rank() - 1] - index[x.rank() - 2];
        let is_kept = if is_upper { own_diagonal.greater_equal(diagonal) } else { own_diagonal.less_equal(diagonal) };
        x.at(index).when(is_kept, zero(x.dtype()))
    })
}
