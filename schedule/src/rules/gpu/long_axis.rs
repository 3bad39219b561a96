//! Makes two stages of each reduction that has a long axis, and too few results to fill a GPU. For a product that is split-K.
//!
//! ```text
//! y = sum(k in 0..1048576: x[k])          parts[p] = sum(k in 0..8192: x[8192 * p + k])
//!                                         y = sum(p in 0..128: parts[p])
//! ```

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Form, Index};

use super::product::{Geometry, TiledProduct};
use super::rows::MemoryWalk;
use super::threads::WARP;
use crate::Schedule;
use crate::estimate::{elements, estimate, is_run_time, product_of};
use crate::rules::Level;
use crate::rules::steps::fuse;
use crate::schedule::StageId;

/// One block reads this many elements in about the time that a second launch takes.
const BLOCK_TERMS: usize = 1 << 17;
/// The same for the depth of a product.
const BLOCK_DEPTH: usize = 4096;
/// A GPU is full with this many blocks on each multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;

/// A product is not split if it has tiles of this many results for half of the multiprocessors.
const SMALL_TILE_RESULTS: usize = 32 * 32;
/// The results that a block of a split product is taken to have.
const TILE_RESULTS: usize = 64 * 64;
/// A part of a depth is a multiple of this, and so of every tile's depth.
const DEPTH_UNIT: usize = 64;
/// A part of a depth is long enough to pay for storing its result.
const MIN_PART_DEPTH: usize = 512;
/// A thread sums its part in order. Past this depth, and for a run-time depth, parts are short so that the sum stays accurate.
const LONG_DEPTH: usize = 1 << 16;

/// Another reduction that is split gets this many blocks for each multiprocessor.
const ROW_BLOCKS_PER_MULTIPROCESSOR: usize = 16;
/// Each of those blocks reads at least this many elements.
const MIN_BLOCK_TERMS: usize = BLOCK_TERMS / 16;
/// The bound keeps the next power of two from overflowing.
const MAX_PART_TERMS: usize = 1 << 40;

pub(in crate::rules) fn split_long_reductions(schedule: &mut Schedule, target: &Target, level: Level) -> Result<()> {
    for id in schedule.ids() {
        let stage = schedule[id].stage();
        let Form::Reduce { extents, .. } = &stage.form else { continue };
        if stage.control.is_some() {
            continue;
        }
        let tensor = &schedule[id].tensor;
        let loops = schedule.all_loops(tensor)?;
        let product = if level >= Level::Gemm { TiledProduct::of(schedule, id, target) } else { None };
        let (split_loops, part_length) = match product {
            Some(TiledProduct { geometry, .. }) => {
                (&loops[geometry.depth..=geometry.depth], product_part_length(&geometry, elements(tensor), target))
            }
            None => (&loops[tensor.rank()..], row_part_length(schedule, id, extents, target)),
        };
        if let Some(part_length) = part_length
            && let Some(reduced) = fuse(schedule, split_loops)?
        {
            let (over_parts, _) = schedule.split(reduced, part_length)?;
            schedule.rfactor(over_parts)?;
        }
    }
    Ok(())
}

/// The depth of a part, if a product with this many results should be split.
fn product_part_length(geometry: &Geometry, results: usize, target: &Target) -> Option<usize> {
    let multiprocessors = target.threads();
    if results >= multiprocessors / 2 * SMALL_TILE_RESULTS {
        return None;
    }
    // Even parts need no guards, and only they can go to matrix instructions, which gain more than splitting does.
    let must_be_even = geometry.matrix_instructions(target).next().is_some();
    let extent = &geometry.extents[geometry.depth];
    let depth = estimate(extent);
    if !must_be_even && (is_run_time(extent) || depth > LONG_DEPTH) {
        return Some(MIN_PART_DEPTH);
    }
    if is_run_time(extent) || depth < BLOCK_DEPTH {
        return None;
    }

    let tiles = results.div_ceil(TILE_RESULTS).max(1);
    let most_parts = (BLOCKS_PER_MULTIPROCESSOR * multiprocessors / tiles).min(depth / MIN_PART_DEPTH);
    let fewest_parts = if must_be_even { 2 } else { (most_parts / 2).max(2) };
    let parts = match (fewest_parts..=most_parts).rfind(|&parts| depth.is_multiple_of(parts * DEPTH_UNIT)) {
        Some(even_parts) => even_parts,
        None if must_be_even => return None,
        None => most_parts,
    };
    Some(depth.div_ceil(parts).next_multiple_of(DEPTH_UNIT))
}

/// The terms of a part, if a reduction over `extents` that is no product should be split.
fn row_part_length(schedule: &Schedule, id: StageId, extents: &[Index], target: &Target) -> Option<usize> {
    let tensor = &schedule[id].tensor;
    let multiprocessors = target.threads();
    let terms = product_of(extents.iter().map(estimate));
    let results = elements(tensor).max(1);

    // A block takes one row, or else a warp's width of columns.
    let walk = MemoryWalk::of(schedule, id, &schedule.resolved(id)[0]);
    let sums_columns = walk.axis.is_some_and(|axis| axis < tensor.rank());
    let block_results = if sums_columns { results.min(WARP) } else { 1 };
    let blocks = results / block_results;
    let least_terms = MIN_BLOCK_TERMS / block_results.next_power_of_two();

    if extents.iter().any(is_run_time) {
        // The length may turn out to be short, so only a GPU that would be mostly idle gets parts, and they are longer.
        return if blocks < multiprocessors / 4 { Some(4 * least_terms) } else { None };
    }
    if terms.saturating_mul(block_results) <= BLOCK_TERMS || blocks >= BLOCKS_PER_MULTIPROCESSOR * multiprocessors {
        return None;
    }
    let parts = (ROW_BLOCKS_PER_MULTIPROCESSOR * multiprocessors).div_ceil(blocks);
    Some((terms / parts).clamp(least_terms, MAX_PART_TERMS).next_power_of_two())
}
