//! The loops, within a block, of a reduction that is not tiled as a product.
//!
//! Its vectors follow the largest operand through memory. They lie either *along* a reduced axis, as in the sum of a row, whose
//! lanes are combined at the end, or *across* the results, as in a pool or in the sums of columns.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Atom, Body, Index, Int, Stage};

use super::elementwise::is_one_walk;
use super::kernel::MemberLoops;
use super::{Context, Member};
use crate::estimate::{
    elements, estimate, is_contiguous, is_in_step, is_run_time, limit, parallel_axes, product_of, stride,
};
use crate::lower::lane_count;
use crate::rules::steps::{
    FAN_IN, ReductionNest, SizedLoop, Tree, TreeShape, accumulate, add_accumulators, fuse, handles, order_matters,
    reorder, unroll_all,
};
use crate::{Loop, Schedule};

/// Independent partial results, which hide the latency of an addition.
const CHAINS: usize = 4;
/// A term of this cost takes longer than the combination before it.
const LONG_TERM_COST: usize = 8;
/// A window of no more terms is written out, so that its masks are constants.
const MAX_UNROLLED_TERMS: usize = 16;
/// Each phase of a stride is a copy of the window's code.
pub(super) const MAX_PHASES: usize = 4;
/// The rows that a sum down columns reads side by side. A processor follows only so many streams.
const STREAMS: usize = 8;
/// The terms that a tree is built for when a run-time size decides.
const ASSUMED_TERMS: usize = 1 << 24;

/// The axis to vectorize: the one along which the largest operand lies in memory, if that is long enough.
pub(super) fn vector_axis(schedule: &Schedule, member: &Member, target: &Target) -> Option<usize> {
    let stage = schedule[member.id].stage();
    let body = member.body(schedule);
    let extents = stage.extents();
    let lanes = |axis: usize| lane_count(body, &[axis], target.vector_bytes());
    let largest = body.reads().max_by_key(|read| elements(&read.tensor));
    // A stride whose hint is 1 gives gathers, which are still better than vectors with one lane in use.
    let follows_memory = |axis: usize| {
        let Some(distance) = largest.and_then(|read| stride(read, axis)) else { return false };
        distance.vars().is_empty() && distance.hint() == Some(1)
    };

    let reduced: Vec<usize> = (stage.shape.len()..extents.len()).filter(|&axis| !extents[axis].is(1)).collect();
    let fills_vectors = |axis: usize| {
        let merged = axis - rows_merged_with(stage, body, axis)..=axis;
        product_of(extents[merged].iter().map(estimate)) >= lanes(axis) / 2
    };
    if let Some(&axis) = reduced.iter().rfind(|&&axis| follows_memory(axis) && fills_vectors(axis)) {
        return Some(axis);
    }
    let mut spatial = parallel_axes(stage);
    if let Some(length) = &stage.control {
        // Lanes along an axis that the reduction's length depends on would all run to its limit. Along the reduction itself
        // each load would go lane by lane, so a plain loop is faster.
        spatial.retain(|&axis| length.reads().all(|read| !read.moves_with(axis)));
        return spatial.pop();
    }
    // With a single term, the result is as large as any operand, and scattered stores would cost more than gathers.
    if reduced.is_empty() {
        return spatial.pop();
    }
    let longer_last = [reduced.last(), spatial.last()]
        .into_iter()
        .flatten()
        .max_by_key(|&&axis| estimate(&extents[axis]).min(lanes(axis)));
    spatial.iter().rfind(|&&axis| follows_memory(axis)).or(longer_last).copied()
}

/// How many of the reduced axes before `axis` the body walks as one with `axis`.
pub(super) fn rows_merged_with(stage: &Stage, body: &Body, axis: usize) -> usize {
    let extents = stage.extents();
    if stage.control.is_some() || axis < stage.shape.len() {
        return 0;
    }
    let goes_on = |&outer: &usize| {
        let inside: Index = extents[outer + 1..=axis].iter().product();
        extents[outer].is(1) || is_one_walk(body, outer, axis, &inside)
    };
    (stage.shape.len()..axis).rev().take_while(goes_on).count()
}

pub(super) fn apply(schedule: &mut Schedule, member: &Member, nest: &MemberLoops, context: &Context<'_>) -> Result<()> {
    let Some(axis) = vector_axis(schedule, member, context.target) else { return sum_scalars(schedule, member, nest) };
    let body = member.body(schedule);
    let rank = schedule[member.id].tensor.rank();
    let is_across = axis < rank;
    let is_window = is_across && is_short(&nest.extents[rank..]);
    let width = vector_width(member, body, axis, &nest.extents[axis], is_window, context);

    let mut spatial = SizedLoop::zip(&nest.loops, &nest.extents);
    let mut reduced = spatial.split_off(rank);
    let mut vectorized = if is_across { spatial.remove(axis) } else { reduced.remove(axis - rank) };

    // Short rows that follow each other in memory are one long row, which fills its vectors.
    let is_dense = schedule[member.id].stage().control.is_none();
    let mut merged = Vec::new();
    while merged.len() < rows_merged_with(schedule[member.id].stage(), body, axis)
        && vectorized.extent.as_constant().is_none_or(|length| length % width as Int != 0)
    {
        let rows = reduced.remove(reduced.len() + axis - nest.extents.len());
        merged.insert(0, rows.handle);
        vectorized.extent = &rows.extent * &vectorized.extent;
    }
    merged.push(vectorized.handle);
    vectorized.handle = fuse(schedule, &merged)?.unwrap_or(vectorized.handle);

    // Along a stride's gradient, neighbouring results read different taps. Those of one phase read the same taps, at
    // neighbouring places, so a vector takes one phase.
    let mut phases = None;
    if is_window && let Some(count) = phase_count(body, axis) {
        phases = Some(vectorized.split_off(schedule, count)?);
    }
    let has_several_steps = limit(&vectorized.extent).is_none_or(|extent| extent > width);
    let mut vector = vectorized.handle;
    // Even a short run-time extent is split, since only a loop of a constant length keeps its vectors in registers.
    if has_several_steps || is_run_time(&vectorized.extent) {
        vector = vectorized.split_off(schedule, width)?;
        if is_across {
            spatial.push(vectorized);
        } else {
            reduced.push(vectorized);
        }
    }
    let mut outer = handles(&spatial);
    outer.extend(phases);

    let terms = product_of(reduced.iter().map(|sized| estimate(&sized.extent)));
    let taps = handles(&reduced);
    let loops = ReductionNest { anchor: nest.anchor, outer: &outer, reduced, inner: &[vector] };
    // The order of the sum must not depend on whether it was fused, since that depends on the thread count.
    if is_across && has_several_steps && is_dense && terms > FAN_IN {
        sum_down_columns(schedule, loops)?;
    } else {
        accumulate(schedule, loops, ASSUMED_TERMS)?;
        if is_window {
            unroll_all(schedule, &[phases.as_slice(), &taps].concat())?;
        }
    }
    schedule.vectorize(vector)
}

/// The loops of a reduction that has no axis for vectors.
fn sum_scalars(schedule: &mut Schedule, member: &Member, nest: &MemberLoops) -> Result<()> {
    if schedule[member.id].stage().control.is_none() {
        return Ok(());
    }
    let rank = schedule[member.id].tensor.rank();
    let reduced = SizedLoop::zip(&nest.loops[rank..], &nest.extents[rank..]);
    accumulate(
        schedule,
        ReductionNest { anchor: nest.anchor, outer: &nest.loops[..rank], reduced, inner: &[] },
        ASSUMED_TERMS,
    )
}

/// Whether a reduction over `extents` has so few terms that they are written out.
fn is_short(extents: &[Index]) -> bool {
    !extents.iter().any(is_run_time) && product_of(extents.iter().map(estimate)) <= MAX_UNROLLED_TERMS
}

/// The iterations of the vectorized `axis` that one step takes: a few vectors.
fn vector_width(
    member: &Member,
    body: &Body,
    axis: usize,
    extent: &Index,
    is_window: bool,
    context: &Context<'_>,
) -> usize {
    // A window's sum is short, so the processor overlaps one vector's sum with the next by itself. More vectors only pay if
    // their code is small, which it is not with masks for a run-time length or with strided loads.
    let is_strided = body.reads().any(|read| read.moves_with(axis) && !is_contiguous(read, axis));
    let is_short = is_run_time(extent) && limit(extent).is_some_and(|most| most <= FAN_IN);
    // Integers are combined in a cycle or two, so a long term gains nothing from further chains.
    let is_long_term =
        body.cost() >= LONG_TERM_COST && body.results.iter().all(|result| !body.nodes[result.0].dtype.is_float());
    let default =
        if is_short || is_long_term || (is_window && (is_strided || is_run_time(extent))) { 1 } else { CHAINS };
    let vectors = context.picker.pick(member.id, "vectors", default, [CHAINS, 8, 2, 1]);
    vectors * lane_count(body, &[axis], context.target.vector_bytes())
}

/// The small number by which the body's reads divide `axis`, if they do.
fn phase_count(body: &Body, axis: usize) -> Option<usize> {
    let terms = body.reads().flat_map(|read| &read.indices).flat_map(Index::terms);
    for atom in terms.flat_map(|term| &term.atoms) {
        if let Atom::Div(dividend, divisor) = atom
            && is_in_step(dividend, axis)
            && let Some(divisor) = divisor.as_constant()
            && (0..=MAX_PHASES as Int).contains(&divisor)
        {
            return Some(divisor as usize);
        }
    }
    None
}

/// Sums columns by walking a few whole rows at a time, in the order of memory. The last outer loop of `nest` runs along a row.
///
/// ```text
/// for each 8 rows:
///   for each few vectors of columns:
///     for each of those rows: part[columns] += x[row, columns]
/// ```
fn sum_down_columns(schedule: &mut Schedule, nest: ReductionNest<'_>) -> Result<()> {
    let (outer, along_row): (&[Loop], &[Loop]) = nest.outer.split_at(nest.outer.len() - 1);
    let shape = TreeShape { leaf: STREAMS, fan_in: FAN_IN, assumed_extent: ASSUMED_TERMS };
    let tree = Tree::split(schedule, nest.reduced, shape)?;
    reorder(schedule, &[outer, &tree.upper.concat(), along_row, &tree.leaf, nest.inner].concat())?;

    let mut accumulators = vec![outer.last().copied().unwrap_or(nest.anchor)];
    if order_matters(schedule, nest.anchor.stage) {
        accumulators.extend(tree.ends_of_outer_levels());
    }
    accumulators.extend(along_row);
    add_accumulators(schedule, &accumulators)
}
