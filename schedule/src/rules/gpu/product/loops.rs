//! Gives a product its loops within one block.
//!
//! ```text
//! the loops that run once
//!   the workers along the rows, and along the columns         bound to threads
//!     the reduced axes outside the tile, and a long depth's chunks
//!       for each tile of the depth:                           the operands are cached here
//!         the threads that share the depth, and their steps
//!           the window
//!             each worker's repeats                           unrolled, and the last one vectorized
//!               the rows, columns and depth of a matrix instruction
//! ```

use tenweft_abi::Result;
use tenweft_te::Tensor;

use super::geometry::{BySide, Side};
use super::tile::{BANKS, ProductTile, RESULT_ROW_PADDING};
use crate::rules::gpu::threads::{bind_off, split_off};
use crate::rules::steps::{add_accumulators, fuse, reorder, unroll_all};
use crate::{Binding, Loop, Schedule};

/// The two lower levels of a long depth's tree: the terms in a chunk, and the chunks in a group.
const CHUNK_TERMS: usize = 512;
const GROUP_CHUNKS: usize = 128;

/// The loops that come from the axes of the result.
#[derive(Default)]
struct ResultLoops {
    once: Vec<Loop>,
    workers: BySide<Vec<Loop>>,
    repeats: Vec<Loop>,
    /// The rows and the columns of a matrix instruction.
    fragment: Vec<Loop>,
}

/// The loops that come from the depth axis.
struct DepthLoops {
    /// The loop over groups and the loop over their chunks, if the depth is long.
    chunks: Vec<Loop>,
    tiles: Loop,
    threads: Option<Loop>,
    steps: Option<Loop>,
    /// The depth of a matrix instruction.
    instruction: Option<Loop>,
}

/// Computes a product in each block of its root, into shared memory. Gives the product's loops, one for each axis.
pub(super) fn compute_in_shared_memory(
    schedule: &mut Schedule,
    product: &Tensor,
    tile: &ProductTile<'_>,
    each_block: Loop,
) -> Result<Vec<Loop>> {
    schedule.compute_at(product, each_block)?;
    let loops = schedule.all_loops(product)?;
    if tile.instruction.is_some() {
        // An instruction stores a fragment as a matrix, so the rows and the columns are the buffer's last two dimensions.
        let rows = loops[tile.geometry.innermost(Side::Rows)];
        let columns = loops[tile.geometry.innermost(Side::Columns)];
        let mut layout = loops[..tile.geometry.rank].to_vec();
        layout.retain(|&handle| handle != rows && handle != columns);
        layout.extend([rows, columns]);
        reorder(schedule, &layout)?;
        schedule.storage_align(rows, BANKS, RESULT_ROW_PADDING)?;
    }
    Ok(loops)
}

/// Splits, orders and binds a product's `loops`, which are one for each axis. Gives the loop over the tiles of the depth.
pub(super) fn apply(schedule: &mut Schedule, tile: &ProductTile<'_>, loops: &[Loop]) -> Result<Loop> {
    let geometry = tile.geometry;
    let result = split_result_axes(schedule, tile, loops)?;
    let depth = split_depth(schedule, tile, loops[geometry.depth])?;
    let window: Vec<Loop> = geometry.window.iter().map(|&axis| loops[axis]).collect();
    let is_outside_tile = |axis: &usize| *axis != geometry.depth && !geometry.window.contains(axis);

    let mut order = [&result.once[..], &result.workers.rows, &result.workers.columns].concat();
    let each_worker = order[order.len() - 1];
    order.extend((geometry.rank..loops.len()).filter(is_outside_tile).map(|axis| loops[axis]));
    order.extend(&depth.chunks);
    order.push(depth.tiles);
    order.extend(depth.threads);
    order.extend(depth.steps);
    order.extend(&window);
    order.extend(&result.repeats);
    order.extend(&result.fragment);
    order.extend(depth.instruction);
    reorder(schedule, &order)?;

    if depth.chunks.is_empty() {
        add_accumulators(schedule, &[each_worker])?;
    } else {
        add_accumulators(schedule, &depth.chunks)?;
    }
    bind_workers(schedule, tile, &result.workers)?;

    let mut unrolled = result.repeats;
    let has_run = tile.instruction.is_none() && tile.cuts[geometry.innermost(Side::Columns)].inner > 1;
    if has_run && let Some(run) = unrolled.pop() {
        schedule.vectorize(run)?;
    }
    // A window's innermost loop reuses what it loads. Unrolling the steps as well would be too much code.
    unrolled.extend(if geometry.window_points() > 1 { window.last().copied() } else { depth.steps });
    unroll_all(schedule, &unrolled)?;
    if let Some(&rows) = result.fragment.first() {
        schedule.tensorize(rows)?;
    }
    Ok(depth.tiles)
}

/// Splits each axis of the two sides as its [`Cut`](super::tiling::Cut) says.
fn split_result_axes(schedule: &mut Schedule, tile: &ProductTile<'_>, loops: &[Loop]) -> Result<ResultLoops> {
    let geometry = tile.geometry;
    let once = geometry.batch.iter().map(|&axis| loops[axis]).collect();
    let mut result = ResultLoops { once, ..ResultLoops::default() };
    for side in Side::BOTH {
        for &axis in &geometry.sides[side] {
            let cut = tile.cuts[axis];
            let fragment = if axis == geometry.innermost(side) { tile.tiling.shape.fragment[side] } else { 1 };
            let mut rest = loops[axis];
            result.fragment.extend(split_off(schedule, &mut rest, fragment)?);
            let inner_repeats = split_off(schedule, &mut rest, cut.inner / fragment)?;
            result.workers[side].extend(split_off(schedule, &mut rest, cut.workers)?);
            result.repeats.extend(split_off(schedule, &mut rest, cut.outer)?);
            result.repeats.extend(inner_repeats);
            result.once.push(rest);
        }
    }
    Ok(result)
}

fn split_depth(schedule: &mut Schedule, tile: &ProductTile<'_>, mut tiles: Loop) -> Result<DepthLoops> {
    let instruction_depth = tile.instruction.map_or(1, |instruction| instruction.depth.step);
    let thread_count = tile.tiling.shape.depth_threads;
    let instruction = split_off(schedule, &mut tiles, instruction_depth)?;
    let steps = split_off(schedule, &mut tiles, tile.depth() / thread_count / instruction_depth)?;
    let threads = bind_off(schedule, &mut tiles, thread_count, Binding::ThreadZ)?;
    if !tile.is_chunked() {
        return Ok(DepthLoops { chunks: Vec::new(), tiles, threads, steps, instruction });
    }
    let (all_chunks, tiles) = schedule.split(tiles, CHUNK_TERMS.div_ceil(tile.depth()))?;
    let (groups, chunks) = schedule.split(all_chunks, GROUP_CHUNKS)?;
    Ok(DepthLoops { chunks: vec![groups, chunks], tiles, threads, steps, instruction })
}

/// The rows' workers lie along y. The columns' workers lie along x, unless a matrix instruction's team needs that axis.
fn bind_workers(schedule: &mut Schedule, tile: &ProductTile<'_>, workers: &BySide<Vec<Loop>>) -> Result<()> {
    if let Some(rows) = fuse(schedule, &workers.rows)? {
        schedule.bind(rows, Binding::ThreadY)?;
    }
    if let Some(columns) = fuse(schedule, &workers.columns)? {
        schedule.bind(columns, if tile.instruction.is_some() { Binding::ThreadZ } else { Binding::ThreadX })?;
    }
    Ok(())
}
