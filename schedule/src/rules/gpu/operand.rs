//! The shared tile of a product's operand: its layout, which suits the reader, and its fill, which suits the device's memory.

use tenweft_abi::{DType, Result};
use tenweft_te::ir::Read;

use super::product::Product;
use super::threads::{lanes, spread};
use super::tiling::{Shape, Tiling};
use crate::estimate::{is_contiguous, product, var};
use crate::lower::PANEL;
use crate::rules::steps::reorder;
use crate::{Loop, Schedule, Scope};

/// The size of the tile along each of the operand's dimensions, for tiles of `sizes` along the product's axes.
fn widths(read: &Read, sizes: &[usize]) -> Vec<usize> {
    let width = |index: &tenweft_te::ir::Index| {
        let step = |axis: usize| {
            index.stride(var(axis)).map_or(0, |step| step.constant().unsigned_abs().min(1 << 30) as usize)
        };
        sizes.iter().enumerate().map(|(axis, size)| step(axis) * size.saturating_sub(1)).sum::<usize>() + 1
    };
    read.indices.iter().map(width).collect()
}

/// The most bytes that the tile can take, whichever dimension is padded.
pub(super) fn bytes(own: &Product, read: &Read, shape: &Shape, sizes: &[usize]) -> usize {
    let (widths, element) = (widths(read, sizes), read.tensor.dtype().bytes());
    let (size, unit) = (product(widths.iter().copied()), 16 / element);
    let padded = |dimension: usize| match widths[dimension] {
        _ if shape.uses_warpgroups() => size,
        width if shape.uses_tensor_cores() => size / width * (width + 2 * unit),
        width => size / width * (width.next_multiple_of(2 * unit) + unit),
    };
    let depth = plain_dimension(own, read, own.depth).filter(|_| shape.uses_tensor_cores());
    depth
        .into_iter()
        .chain([side_dimension(own, read, &widths)])
        .map(padded)
        .fold(0, usize::max)
        .saturating_mul(element)
}

/// The dimension along which a thread's own elements of the tile lie.
fn side_dimension(own: &Product, read: &Read, widths: &[usize]) -> usize {
    let is_of_side = |dimension: usize| own.sides.iter().flatten().any(|&axis| read.indices[dimension].uses(var(axis)));
    let is_innermost = |dimension: usize| read.indices[dimension].uses(var(own.own_axis(read)));
    (0..widths.len()).max_by_key(|&it| (widths[it] > 1, is_innermost(it), is_of_side(it))).unwrap_or_default()
}

/// The one dimension that moves with `axis`, if it moves by 1, and with no other axis of a tile.
pub(super) fn plain_dimension(own: &Product, read: &Read, axis: usize) -> Option<usize> {
    let mut moving = read.indices.iter().enumerate().filter(|(_, index)| index.uses(var(axis)));
    let (Some((dimension, index)), None) = (moving.next(), moving.next()) else { return None };
    let mut tiled = own.sides.iter().flatten().chain(&own.window).chain([&own.depth]);
    (index.stride(var(axis))?.is(1) && tiled.all(|&other| other == axis || !index.uses(var(other))))
        .then_some(dimension)
}

/// Whether the operand's last two dimensions are, in either order, its depth and its own axis.
pub(super) fn is_matrix(own: &Product, read: &Read) -> bool {
    let dimensions = [own.depth, own.own_axis(read)].map(|axis| plain_dimension(own, read, axis));
    dimensions.iter().all(|dimension| dimension.is_some_and(|dimension| dimension + 2 >= read.indices.len()))
}

/// Makes the product read `read`'s tensor through a tile for each iteration of `at`.
pub(super) fn cache(
    schedule: &mut Schedule,
    own: &Product,
    read: &Read,
    at: Loop,
    tiling: &Tiling,
    sizes: &[usize],
) -> Result<()> {
    let (reader, shape, dtype) = (schedule[own.id].tensor.clone(), &tiling.shape, read.tensor.dtype());
    let cache = schedule.cache_read(&reader, &read.tensor, Scope::Shared, at)?;
    let (loops, widths) = (schedule.all_loops(&cache)?, widths(read, sizes));
    // An inlined stage may turn its source around.
    let source = schedule.resolved(schedule.id_of(&cache)).remove(0);
    let is_along_memory =
        |&dimension: &usize| widths[dimension] > 1 && source.reads().any(|read| is_contiguous(read, dimension));
    let contiguous = (0..loops.len()).rfind(is_along_memory);

    let axes = [own.depth, own.own_axis(read)];
    let [depth, side] = axes.map(|axis| plain_dimension(own, read, axis));
    let for_tensor_cores = contiguous.filter(|&dimension| [depth, side].contains(&Some(dimension))).or(depth);
    let minor =
        for_tensor_cores.filter(|_| shape.uses_tensor_cores()).unwrap_or_else(|| side_dimension(own, read, &widths));
    let mut dimensions: Vec<usize> = (0..loops.len()).collect();
    dimensions.sort_by_key(|&dimension| {
        (dimension == minor, widths[dimension] > 1 || [depth, side].contains(&Some(dimension)))
    });
    let mut parts: Vec<Vec<Loop>> = loops.iter().map(|&own| vec![own]).collect();
    let mut layout: Vec<Loop> = dimensions.iter().map(|&dimension| loops[dimension]).collect();
    if shape.uses_warpgroups() {
        let (panels, within) = schedule.split(loops[minor], PANEL)?;
        parts[minor] = vec![panels, within];
        layout.pop();
        layout = [&[panels], &layout[..], &[within]].concat();
    }
    reorder(schedule, &layout)?;
    if let [.., row, _] = layout[..] {
        // Rows start on 16 bytes. Where a column is walked, they start on different banks too.
        let unit = 16 / dtype.bytes();
        let (factor, offset) = match dtype {
            _ if shape.uses_warpgroups() => (PANEL, 0),
            DType::F16 if shape.uses_tensor_cores() => (4 * unit, 2 * unit),
            _ if shape.uses_tensor_cores() || contiguous != Some(minor) || depth == Some(minor) => (2 * unit, unit),
            _ => (unit, 0),
        };
        schedule.storage_align(row, factor, offset)?;
    }

    dimensions.sort_by_key(|&dimension| (Some(dimension) == contiguous, dimension));
    let order: Vec<Loop> = dimensions.iter().flat_map(|&dimension| parts[dimension].clone()).collect();
    let is_straight = contiguous == Some(minor) && [depth, side].contains(&contiguous);
    let per_thread = (product(widths.iter().copied()) / product(tiling.block)).max(1);
    let lanes = lanes(dtype.bytes(), &read.tensor.extents()[minor]).min(widths[minor]).min(2 << per_thread.ilog2());
    let rounds = spread(schedule, &order, if is_straight { lanes } else { 1 }, tiling.block)?;
    rounds.into_iter().try_for_each(|rounds| schedule.unroll(rounds))?;
    if shape.slots > 1 { schedule.multi_buffer(&cache, shape.slots) } else { Ok(()) }
}
