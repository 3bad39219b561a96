//! Makes two stages of each reduction that has too few results to share among threads, and many terms.
//!
//! The parts depend on the extents alone, so that the bits do not depend on the thread count.

use tenweft_abi::Result;
use tenweft_te::ir::Form;

use crate::Schedule;
use crate::estimate::{elements, estimate, is_contiguous, points, product, real_axes, uses};

/// What the largest machines can use.
const TASKS: usize = 64;
/// The terms of all results in a part: some microseconds of work.
const PART_POINTS: usize = 1 << 16;
/// The results that one task has at least: in a product's tile, and in vectors across a sum.
const TILE_RESULTS: usize = 96;
const VECTOR_RESULTS: usize = 32;
/// The terms of one result in a part, so that storing it and adding it up again costs little.
const PRODUCT_TERMS: usize = 2048;
const SUM_TERMS: usize = 256;

pub(in crate::rules) fn split_long_reductions(schedule: &mut Schedule) -> Result<()> {
    for id in schedule.ids() {
        let (tensor, stage) = (schedule[id].tensor.clone(), schedule[id].stage());
        let (Form::Reduce { extents, body, .. }, None) = (&stage.form, &stage.control) else { continue };
        let Some(first) = extents.iter().position(|extent| !extent.is(1)) else { continue };
        let (axes, length) = (real_axes(stage), estimate(&extents[first]).max(1));
        let deep = || body.reads().filter(|read| uses(read, tensor.rank() + first));
        let is_product = axes.iter().any(|&axis| deep().any(|read| !uses(read, axis)));
        let is_across = axes.iter().any(|&axis| deep().any(|read| is_contiguous(read, axis)));
        let (together, least) = if is_product {
            (TILE_RESULTS, PRODUCT_TERMS)
        } else {
            (if is_across { VECTOR_RESULTS } else { 1 }, SUM_TERMS)
        };
        let (tasks, terms) = (elements(&tensor).div_ceil(together).max(1), product(extents.iter().map(estimate)));
        let most = (TASKS / tasks).min(points(stage) / PART_POINTS).min(terms / least).min(length);
        if most < 2 || 2 * tasks >= TASKS || tensor.stage().failure.is_some() || tensor.rank() >= 15 {
            continue;
        }
        // An uneven part has guards, which a product cannot afford.
        let part = match extents[first].as_constant() {
            None => (terms / length >= least / 8).then_some(1),
            Some(_) => {
                let even = (most.div_ceil(2).max(2)..=most).rev().find(|&parts| length.is_multiple_of(parts));
                even.map(|parts| length / parts).or((!is_product).then(|| length.div_ceil(most).next_multiple_of(64)))
            }
        };
        let own = schedule.all_loops(&tensor)?[tensor.rank() + first];
        if let Some(part) = part.filter(|&part| part < length) {
            let parts = if part == 1 { own } else { schedule.split(own, part)?.0 };
            schedule.rfactor(parts)?;
        }
    }
    Ok(())
}
