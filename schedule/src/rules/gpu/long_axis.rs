//! Makes two stages of each reduction that has too few results to fill a GPU, and a long axis. For a product that is split-K.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Form, Index};

use super::product::Product;
use super::rows::memory_axis;
use super::threads::WARP;
use crate::Schedule;
use crate::estimate::{elements, estimate, product};
use crate::rules::Level;
use crate::rules::steps::fuse;
use crate::schedule::StageId;

/// One block reads this many elements in about the time that a second launch takes.
const BLOCK_TERMS: usize = 1 << 17;
/// The same for the depth of a product.
const BLOCK_DEPTH: usize = 4096;
/// A part of a depth is a multiple of every tile's, and long enough to pay for storing its result.
const DEPTH_UNIT: usize = 64;
const MIN_PART_DEPTH: usize = 512;
/// A thread sums its part in order. Past this depth, and for a run-time one, parts are short so that the sum stays accurate.
const LONG_DEPTH: usize = 1 << 16;

pub(in crate::rules) fn split_long_reductions(schedule: &mut Schedule, target: &Target, level: Level) -> Result<()> {
    for id in schedule.ids() {
        let (tensor, stage) = (schedule[id].tensor.clone(), schedule[id].stage());
        let (Form::Reduce { extents, .. }, None) = (&stage.form, &stage.control) else { continue };
        let loops = schedule.all_loops(&tensor)?;
        let (reduced, part) = match Product::of(schedule, id, target).filter(|_| level >= Level::Gemm) {
            Some(own) => (&loops[own.depth..=own.depth], depth_part(&own, elements(&tensor), target)),
            None => (&loops[tensor.rank()..], row_part(schedule, id, extents, target)),
        };
        if let Some(part) = part
            && let Some(reduced) = fuse(schedule, reduced)?
        {
            let (parts, _) = schedule.split(reduced, part)?;
            schedule.rfactor(parts)?;
        }
    }
    Ok(())
}

/// The depth of a part, if a product with this many results should be split.
fn depth_part(own: &Product, results: usize, target: &Target) -> Option<usize> {
    if results >= target.threads() / 2 * 32 * 32 {
        return None;
    }
    // Even parts need no guards, and only they can go to tensor cores, which gain more than splitting does.
    let must_be_even = own.is_half && target.has_matrix_instructions();
    let Some(depth) = own.extents[own.depth].as_constant().map(|_| estimate(&own.extents[own.depth])) else {
        return (!must_be_even).then_some(MIN_PART_DEPTH);
    };
    if depth > LONG_DEPTH && !must_be_even {
        return Some(MIN_PART_DEPTH);
    }
    let most = (2 * target.threads() / results.div_ceil(64 * 64).max(1)).min(depth / MIN_PART_DEPTH);
    let fewest = if must_be_even { 2 } else { (most / 2).max(2) };
    let even = (fewest..=most).rev().find(|&parts| depth.is_multiple_of(parts * DEPTH_UNIT));
    let parts = even.or((!must_be_even).then_some(most)).filter(|_| depth >= BLOCK_DEPTH)?;
    Some(depth.div_ceil(parts).next_multiple_of(DEPTH_UNIT))
}

/// The terms of a part, if another reduction over `extents` should be split.
fn row_part(schedule: &Schedule, id: StageId, extents: &[Index], target: &Target) -> Option<usize> {
    let (tensor, length) = (&schedule[id].tensor, product(extents.iter().map(estimate)));
    let results = elements(tensor).max(1);
    let is_along_memory = memory_axis(schedule, id).0.is_none_or(|axis| axis >= tensor.rank());
    let per_block = if is_along_memory { 1 } else { results.min(WARP) };
    let (blocks, least) = (results / per_block, BLOCK_TERMS / 16 / per_block.next_power_of_two());
    if extents.iter().any(|extent| extent.as_constant().is_none()) {
        return (blocks < target.threads() / 4).then_some(4 * least);
    }
    let is_long = length.saturating_mul(per_block) > BLOCK_TERMS && blocks < 2 * target.threads();
    is_long.then(|| (length / (16 * target.threads()).div_ceil(blocks)).clamp(least, 1 << 40).next_power_of_two())
}
