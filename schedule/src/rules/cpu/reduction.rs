//! The loops of a reduction that is not shaped like a product.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Atom, Body, Index};

use super::Context;
use super::kernel::Inner;
use crate::estimate::{elements, estimate, is_contiguous, product, real_axes, uses, var};
use crate::lower::lane_count;
use crate::rules::steps::{FAN_IN, accumulate, reorder, rounds, tree};
use crate::schedule::StageId;
use crate::{Loop, Schedule, Scope};

/// Independent partial results, which hide the latency of an addition.
const CHAINS: usize = 4;
/// A window of no more terms is written out, so that its masks are constants.
const MAX_UNROLLED_TERMS: usize = 16;
/// Each phase is a copy of the window's code.
pub(super) const MAX_PHASES: usize = 4;
/// The rows that a sum down columns reads side by side. A processor follows only so many streams.
const STREAMS: usize = 8;
/// The terms that a tree is built for when a run-time size decides.
const ASSUMED_TERMS: usize = 1 << 24;

/// The axis to vectorize: the one along which the largest operand lies in memory, if it is long enough.
pub(super) fn vector_axis(schedule: &Schedule, id: StageId, target: &Target) -> Option<usize> {
    let (stage, body) = (schedule[id].stage(), schedule.resolved(id).remove(0));
    let (extents, lanes) = (stage.extents(), lane_count(&body, target.vector_bytes()));
    let reduced = || (stage.shape.len()..extents.len()).filter(|&axis| !extents[axis].is(1));
    let largest = body.reads().max_by_key(|read| elements(&read.tensor));
    let along_memory = reduced()
        .rfind(|&axis| estimate(&extents[axis]) >= lanes / 2 && largest.is_some_and(|read| is_contiguous(read, axis)));
    // Lanes along an axis that a reduction's length depends on would all run to its limit.
    let has_one_length =
        |&axis: &usize| stage.control.iter().flat_map(|control| control.reads()).all(|read| !uses(read, axis));
    let spatial = || real_axes(stage).into_iter().filter(has_one_length);
    let across = spatial().rfind(|&axis| largest.is_some_and(|read| is_contiguous(read, axis)));
    along_memory.or(across).or_else(|| spatial().next_back()).or_else(|| reduced().next_back())
}

pub(super) fn apply(schedule: &mut Schedule, id: StageId, inner: &Inner, context: &Context<'_>) -> Result<()> {
    let target = context.target;
    let Some(axis) = vector_axis(schedule, id, target) else { return Ok(()) };
    let tensor = schedule[id].tensor.clone();
    let extents = schedule[id].stage().extents();
    let is_across = axis < tensor.rank();
    let window = &extents[tensor.rank()..];
    let is_window = is_across
        && window.iter().all(|extent| extent.as_constant().is_some())
        && product(window.iter().map(estimate)) <= MAX_UNROLLED_TERMS;
    let body = schedule.resolved(id).remove(0);
    // A window's sum is short, so the processor overlaps one vector's with the next by itself. More vectors only pay if
    // their code is small, which it is not with masks for a run-time length or with strided loads.
    let is_strided = body.reads().any(|read| uses(read, axis) && !is_contiguous(read, axis));
    let chains = if is_window && (is_strided || extents[axis].as_constant().is_none()) { 1 } else { CHAINS };
    let width =
        context.picker.pick(id, "vectors", chains, [CHAINS, 8, 2, 1]) * lane_count(&body, target.vector_bytes());
    let mut loops: Vec<(Loop, Index)> = inner.loops.iter().copied().zip(extents).collect();
    let (mut vector, mut extent) = loops.remove(axis);
    let mut reduced = loops.split_off(tensor.rank() - usize::from(axis < tensor.rank()));
    // Along a stride's gradient, neighbouring results read different taps. Those of one phase read the same ones, at
    // neighbouring places, so a vector takes one phase.
    let mut phase = None;
    if let Some(period) = period(&body, axis).filter(|_| is_window) {
        let (of_one_phase, phases) = schedule.split(vector, period)?;
        (vector, extent) = (of_one_phase, extent.ceil_div(period));
        phase = Some(phases);
    }
    let is_wide = extent.as_constant().is_none_or(|extent| extent > width as i128);
    if is_wide {
        let (outer, lanes) = schedule.split(vector, width)?;
        if axis < tensor.rank() { &mut loops } else { &mut reduced }.push((outer, extent.ceil_div(width)));
        vector = lanes;
    }
    let spatial: Vec<Loop> = loops.into_iter().map(|(own, _)| own).chain(phase).collect();
    let terms = product(reduced.iter().map(|(_, extent)| estimate(extent)));
    // The order of the sum must not depend on whether it was fused, since that depends on the thread count.
    if is_across && is_wide && schedule[id].stage().control.is_none() && terms > FAN_IN {
        down_columns(schedule, inner.anchor, spatial, reduced, vector)?;
    } else {
        let taps: Vec<Loop> = reduced.iter().filter(|_| is_window).map(|(own, _)| *own).collect();
        accumulate(schedule, inner.anchor, (&spatial, reduced, &[vector]), ASSUMED_TERMS)?;
        for unrolled in phase.into_iter().chain(taps) {
            schedule.unroll(unrolled)?;
        }
    }
    schedule.vectorize(vector)
}

/// The small number by which the body's reads divide `axis`, if they do.
fn period(body: &Body, axis: usize) -> Option<usize> {
    let terms = body.reads().flat_map(|read| &read.indices).flat_map(Index::terms);
    terms.flat_map(|term| &term.atoms).find_map(|atom| match atom {
        Atom::Div(dividend, divisor) if dividend.stride(var(axis)).is_some_and(|stride| stride.is(1)) => {
            usize::try_from(divisor.as_constant()?).ok().filter(|&period| period <= MAX_PHASES)
        }
        _ => None,
    })
}

/// Walks a few whole rows at a time, in the order of memory. The last of `spatial` runs along them.
fn down_columns(
    schedule: &mut Schedule,
    anchor: Loop,
    mut spatial: Vec<Loop>,
    reduced: Vec<(Loop, Index)>,
    vector: Loop,
) -> Result<()> {
    let (tensor, has_tree) = (schedule[anchor.stage].tensor.clone(), rounds(schedule, anchor.stage));
    let (along, mut levels) =
        (spatial.split_off(spatial.len() - 1), tree(schedule, reduced, [STREAMS, FAN_IN], ASSUMED_TERMS)?);
    let leaf = levels.pop().unwrap_or_default();
    reorder(schedule, &[&spatial[..], &levels.concat(), &along, &leaf, &[vector]].concat())?;
    let ends = levels.iter().rev().skip(1).filter_map(|level| level.last()).filter(|_| has_tree);
    let mut places = [spatial.last().unwrap_or(&anchor)].into_iter().chain(ends).chain(&along);
    places.try_for_each(|&at| schedule.cache_write(&tensor, Scope::Local, at).map(drop))
}
