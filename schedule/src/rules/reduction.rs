//! The loops of a reduction that is not shaped like a product, and the trees that keep sums accurate.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Form, Index, Kind, Op};

use super::estimate::{elements, estimate, is_contiguous, real_axes, uses};
use super::tile::{Inner, reorder};
use crate::lower::lane_count;
use crate::schedule::StageId;
use crate::{Loop, Schedule, Scope};

/// Independent partial results, which hide the latency of an addition.
const CHAINS: usize = 4;
/// The most terms that one partial sum takes in. Five such levels keep 10^8 terms within 1e-5.
pub(super) const FAN_IN: usize = 64;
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
    let levels = if rounds(schedule, id) {
        tree(schedule, reduced, FAN_IN, ASSUMED_TERMS)?
    } else {
        vec![reduced.into_iter().map(|it| it.0).collect()]
    };
    reorder(schedule, &[&spatial[..], &levels.concat(), &[vector]].concat())?;
    let ends = levels[..levels.len() - 1].iter().filter_map(|level| level.last());
    for &at in [spatial.last().unwrap_or(&inner.anchor)].into_iter().chain(ends) {
        schedule.cache_write(&tensor, Scope::Local, at)?;
    }
    schedule.vectorize(vector)
}

/// Whether the order of the reduction can change its result.
pub(super) fn rounds(schedule: &Schedule, id: StageId) -> bool {
    let Form::Reduce { combiner, .. } = &schedule[id].stage().form else { return false };
    combiner
        .code
        .nodes
        .iter()
        .any(|node| node.dtype.is_float() && matches!(node.kind, Kind::Apply(Op::Add | Op::Fma, _)))
}

/// Splits a reduction's loops into levels, outermost first. The innermost has at most `leaf` iterations, and the rest [`FAN_IN`].
///
/// A loop whose extent is not known is taken to have `assumed` iterations.
pub(super) fn tree(
    schedule: &mut Schedule,
    loops: Vec<(Loop, Index)>,
    leaf: usize,
    assumed: usize,
) -> Result<Vec<Vec<Loop>>> {
    let (mut levels, mut level, mut room) = (Vec::new(), Vec::new(), leaf);
    for (mut own, extent) in loops.into_iter().rev() {
        let mut extent = if extent.as_constant().is_some() { estimate(&extent).max(1) } else { assumed };
        while extent > room {
            // Even parts, so that the last is not a sliver.
            let factor = extent.div_ceil(extent.div_ceil(room));
            if factor > 1 {
                let (outer, inner) = schedule.split(own, factor)?;
                level.insert(0, inner);
                (own, extent) = (outer, extent.div_ceil(factor));
            }
            levels.insert(0, std::mem::take(&mut level));
            room = FAN_IN;
        }
        level.insert(0, own);
        room /= extent;
    }
    levels.insert(0, level);
    Ok(levels)
}
