//! Makes two stages of each reduction that has many terms, and too few results to share among threads.
//!
//! ```text
//! y = sum(k in 0..1000000: x[k])          parts[p] = sum(k in 0..100000: x[100000 * p + k])
//!                                         y = sum(p in 0..10: parts[p])
//! ```
//!
//! The parts depend on the extents alone, so that the bits of the result do not depend on the thread count.

use tenweft_abi::Result;
use tenweft_te::ir::{FACTORED_RANK_LIMIT, Index, Product, Reuse, Stage};

use super::reduction::rows_merged_with;
use crate::rules::steps::fuse;

use crate::Schedule;
use crate::estimate::{elements, estimate, is_contiguous, is_run_time, points, product_of};
use crate::schedule::StageId;

/// The tasks that the largest machines can use.
const TASKS: usize = 64;
/// The terms of all results in a part: some microseconds of work.
const PART_POINTS: usize = 1 << 16;
/// A part of an axis that does not divide evenly is a multiple of this.
const UNEVEN_PART_GRAIN: usize = 64;
/// Each iteration of an axis with a run-time extent is a part, which may have this many times fewer terms than other parts.
const RUN_TIME_LENIENCE: usize = 8;

/// What the length of a vector is taken to be, if it has no hint.
const GUESSED_LENGTH: usize = 1 << 20;

/// What a task needs, for one kind of reduction.
struct TaskNeeds {
    /// The results that one task has at least.
    results: usize,
    /// The terms of one result in a part, so that storing the partial result and adding it up again costs little.
    terms: usize,
}

/// A product has the results of a register tile.
const PRODUCT: TaskNeeds = TaskNeeds { results: 96, terms: 2048 };
/// A sum whose vectors lie across its results has a few vectors of them.
const SUM_OF_COLUMNS: TaskNeeds = TaskNeeds { results: 32, terms: 256 };
const SUM_OF_ROWS: TaskNeeds = TaskNeeds { results: 1, terms: 256 };

/// Where a reduction is cut.
struct Parts {
    /// The outermost reduced axis that has more than one iteration.
    axis: usize,
    /// The iterations of that axis in a part.
    length: usize,
}

pub(in crate::rules) fn split_long_reductions(schedule: &mut Schedule) -> Result<()> {
    for id in schedule.ids() {
        let Some(parts) = choose_parts(schedule, id) else { continue };
        let loops = schedule.all_loops(&schedule[id].tensor)?;
        let mut over_parts = loops[parts.axis];
        let mut length = parts.length;
        if length > 1 {
            // A guard on short rows would keep them from being summed as one long row later.
            if let Some(row_length) = short_row_length(schedule[id].stage(), parts.axis) {
                over_parts = fuse(schedule, &loops[parts.axis..])?.unwrap_or(over_parts);
                length *= row_length;
            }
            (over_parts, _) = schedule.split(over_parts, length)?;
        }
        schedule.rfactor(over_parts)?;
    }
    Ok(())
}

/// The terms in each iteration of `axis`, if they are few, and follow those of the iteration before in memory.
fn short_row_length(stage: &Stage, axis: usize) -> Option<usize> {
    let extents = stage.extents();
    let last = extents.len() - 1;
    let length = extents[axis + 1..].iter().product::<Index>().as_constant()?;
    let is_one_row = rows_merged_with(stage, stage.form.bodies()[0], last) >= last - axis;
    usize::try_from(length).ok().filter(|length| is_one_row && (2..UNEVEN_PART_GRAIN).contains(length))
}

/// `None` if the stage is not a reduction that should be split.
fn choose_parts(schedule: &Schedule, id: StageId) -> Option<Parts> {
    let tensor = &schedule[id].tensor;
    let stage = schedule[id].stage();
    let reduction = Product::of(stage)?;
    // An assertion that holds an earlier one would lose it.
    let holds_assertion = tensor.stage().failure.is_some() && !stage.stored_inputs.is_empty();
    if !reduction.is_dense() || holds_assertion || tensor.rank() >= FACTORED_RANK_LIMIT {
        return None;
    }
    let axis = *reduction.reduced_axes().first()?;
    let reduction = reduction.along(&[axis]);
    let is_product = reduction.best_reuse() == Reuse::WholeAxis;
    let needs = if is_product {
        PRODUCT
    } else if lies_across_results(&reduction) {
        SUM_OF_COLUMNS
    } else {
        SUM_OF_ROWS
    };

    let extent = &reduction.extents()[axis];
    // A size without a hint that alone decides the work may well be huge.
    let may_be_huge = extent.is_guessed() && points(stage) < PART_POINTS && stage.failure.is_none();
    let iterations = if may_be_huge { GUESSED_LENGTH } else { estimate(extent).max(1) };
    let terms = product_of(reduction.extents()[axis + 1..].iter().map(estimate)).saturating_mul(iterations);
    let tasks = elements(tensor).div_ceil(needs.results).max(1);
    let all_terms = terms.saturating_mul(elements(tensor));
    let most_parts = (TASKS / tasks).min(all_terms / PART_POINTS).min(terms / needs.terms).min(iterations);
    if most_parts < 2 || 2 * tasks >= TASKS {
        return None;
    }

    let length = if is_run_time(extent) {
        let terms_per_iteration = (terms / iterations).max(1);
        if terms_per_iteration >= needs.terms / RUN_TIME_LENIENCE {
            1
        } else if is_product {
            return None;
        } else {
            iterations.div_ceil(most_parts).next_multiple_of(UNEVEN_PART_GRAIN)
        }
    } else if let Some(parts) = even_parts(iterations, most_parts) {
        iterations / parts
    } else if is_product {
        // An uneven part has guards, which a product cannot afford.
        return None;
    } else {
        iterations.div_ceil(most_parts).next_multiple_of(UNEVEN_PART_GRAIN)
    };
    if length < iterations { Some(Parts { axis, length }) } else { None }
}

/// Whether neighbouring results read neighbouring elements of some operand.
fn lies_across_results(reduction: &Product<'_>) -> bool {
    let axes = reduction.result_axes();
    reduction.operands().iter().any(|operand| axes.iter().any(|&axis| is_contiguous(operand, axis)))
}

/// The largest number of parts that divides `iterations`, between half of `most` and `most`.
fn even_parts(iterations: usize, most: usize) -> Option<usize> {
    (most.div_ceil(2).max(2)..=most).rfind(|&parts| iterations.is_multiple_of(parts))
}
