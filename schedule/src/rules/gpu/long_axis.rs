//! Makes two stages of each reduction that has a long axis, and too few results to fill a GPU. For a product that is split-K.
//!
//! ```text
//! y = sum(k in 0..1048576: x[k])          parts[p] = sum(k in 0..8192: x[8192 * p + k])
//!                                         y = sum(p in 0..128: parts[p])
//! ```

use tenweft_abi::{Result, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::{FACTORED_RANK_LIMIT, Form, Index, Stream};

use super::product::{Geometry, PartTimes, TiledProduct};
use super::rows::MemoryWalk;
use super::stream;
use crate::Schedule;
use crate::estimate::{elements, estimate, is_run_time, product_of};
use crate::gpu_facts::WARP;
use crate::rules::Level;
use crate::rules::steps::fuse;
use crate::schedule::StageId;

/// One block reads this many elements in about the time that a second launch takes.
const BLOCK_TERMS: usize = 1 << 17;
/// A GPU is full with this many blocks on each multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;

/// A part of a depth is a multiple of this, and so of every tile's depth.
const DEPTH_UNIT: usize = 128;
/// The numbers of parts whose times are predicted.
const PART_COUNTS: [usize; 18] = [2, 3, 4, 5, 6, 8, 11, 12, 16, 22, 24, 32, 48, 64, 96, 128, 192, 256];
/// What a kernel takes beyond the time of its terms. A product of 1024³ in `bf16` took that much more on an H200.
const LAUNCH_MICROSECONDS: f64 = 2.5;
/// Partial results are stored and loaded at about half the bandwidth of an H200's memory, which is 4.8 TB/s.
const BYTES_PER_MICROSECOND: f64 = 2.4e6;
/// A split must be predicted to take at most this share of the time, since predictions are rough.
const MOST_TIME_SHARE: f64 = 0.9;
/// Without instructions a thread sums its part in order. Past this depth, and for a run-time depth, a product with few results
/// gets parts of [`SHORT_PART_DEPTH`], so that the sum stays accurate.
const LONG_DEPTH: usize = 1 << 16;
const SHORT_PART_DEPTH: usize = 512;
/// A product has few results if they make no tiles of this many for half of the multiprocessors.
const SMALL_TILE_RESULTS: usize = 32 * 32;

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
        if stage.control.is_some() || stage.is_transient {
            continue;
        }
        let tensor = &schedule[id].tensor;
        let loops = schedule.all_loops(tensor)?;
        let product = if level >= Level::Gemm { TiledProduct::of(schedule, id, target) } else { None };
        // A block that keeps a tile of results stores it best if each part's results lie side by side.
        let (tiled_loop, part_length) = match (Stream::of(stage), product) {
            (Some(stream), _) => (Some(loops[stream.terms]), stream::part_length(schedule, id, &stream, target)),
            (_, Some(TiledProduct { geometry, .. })) => {
                (Some(loops[geometry.depth]), product_part_length(&geometry, tensor, target))
            }
            _ => (None, row_part_length(schedule, id, extents, target)),
        };
        let Some(part_length) = part_length else { continue };
        let rank = tensor.rank();
        if let Some(tiled_loop) = tiled_loop {
            let (over_parts, _) = schedule.split(tiled_loop, part_length)?;
            schedule.rfactor_first(over_parts)?;
        } else if let Some(reduced) = fuse(schedule, &loops[rank..])? {
            let (over_parts, _) = schedule.split(reduced, part_length)?;
            schedule.rfactor(over_parts)?;
        }
    }
    Ok(())
}

/// The depth of a part, if the product `tensor` should be split.
///
/// Parts make more blocks. Those fill a GPU that has too few, or its last wave, or allow larger tiles.
fn product_part_length(geometry: &Geometry, tensor: &Tensor, target: &Target) -> Option<usize> {
    let extent = &geometry.extents[geometry.depth];
    let depth = estimate(extent);
    let has_instructions = geometry.matrix_instructions(target).next().is_some();
    let has_few_results = elements(tensor) < target.threads() / 2 * SMALL_TILE_RESULTS;
    if has_few_results && !has_instructions && (is_run_time(extent) || depth > LONG_DEPTH) {
        return Some(SHORT_PART_DEPTH);
    }
    if is_run_time(extent) || depth <= 2 * DEPTH_UNIT || tensor.rank() >= FACTORED_RANK_LIMIT {
        return None;
    }

    let times = PartTimes::of(geometry, target);
    let time = |length: usize| {
        let parts = depth.div_ceil(length);
        let moved_bytes = 2.0 * parts as f64 * elements(tensor) as f64 * geometry.result_bytes as f64;
        times.microseconds(parts, length) + LAUNCH_MICROSECONDS + moved_bytes / BYTES_PER_MICROSECOND
    };
    let lengths = PART_COUNTS.map(|parts| depth.div_ceil(parts).next_multiple_of(DEPTH_UNIT));
    let is_allowed = |length: &usize| depth.is_multiple_of(*length) || geometry.has_harmless_short_part();
    let best = lengths.into_iter().filter(is_allowed).min_by(|&first, &second| time(first).total_cmp(&time(second)))?;
    (time(best) < MOST_TIME_SHARE * times.microseconds(1, depth)).then_some(best)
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
