//! The loops of a reduction that is not shaped like a product.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::Index;

use super::tile::Inner;
use crate::lower::lane_count;
use crate::rules::estimate::{elements, estimate, is_contiguous, real_axes, uses};
use crate::rules::steps::accumulate;
use crate::schedule::StageId;
use crate::{Loop, Schedule};

/// Independent partial results, which hide the latency of an addition.
const CHAINS: usize = 4;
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
    along_memory.or(real_axes(stage).into_iter().rfind(has_one_length)).or_else(|| reduced().next_back())
}

pub(super) fn apply(schedule: &mut Schedule, id: StageId, inner: &Inner, target: &Target) -> Result<()> {
    let Some(axis) = vector_axis(schedule, id, target) else { return Ok(()) };
    let tensor = schedule[id].tensor.clone();
    let width = CHAINS * lane_count(&schedule.resolved(id)[0], target.vector_bytes());
    let mut loops: Vec<(Loop, Index)> = inner.loops.iter().copied().zip(tensor.stage().extents()).collect();
    let (mut vector, extent) = loops.remove(axis);
    let mut reduced = loops.split_off(tensor.rank() - usize::from(axis < tensor.rank()));
    if extent.as_constant().is_none_or(|extent| extent > width as i128) {
        let (outer, lanes) = schedule.split(vector, width)?;
        if axis < tensor.rank() { &mut loops } else { &mut reduced }.push((outer, extent.ceil_div(width)));
        vector = lanes;
    }
    let spatial: Vec<Loop> = loops.into_iter().map(|(own, _)| own).collect();
    accumulate(schedule, inner.anchor, (&spatial, reduced, &[vector]), ASSUMED_TERMS)?;
    schedule.vectorize(vector)
}
