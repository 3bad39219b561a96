//! Runs of primitives that the rules of all targets use.

use tenweft_abi::Result;
use tenweft_te::ir::{Form, Index, Kind, Op};

use crate::estimate::estimate;
use crate::schedule::StageId;
use crate::{Loop, Schedule, Scope};

/// The most terms that one partial sum takes in. Five such levels keep 10^8 terms within 1e-5.
pub(super) const FAN_IN: usize = 64;

/// [`Schedule::reorder`], unless the loops are in that order already.
pub(super) fn reorder(schedule: &mut Schedule, loops: &[Loop]) -> Result<()> {
    let is_sorted = loops.is_sorted_by_key(|it| schedule[it.stage].nest.position(it.id));
    if is_sorted { Ok(()) } else { schedule.reorder(loops.iter().copied()) }
}

/// Fuses loops that are nested in this order. `None` if there are none.
pub(super) fn fuse(schedule: &mut Schedule, loops: &[Loop]) -> Result<Option<Loop>> {
    let Some((&first, rest)) = loops.split_first() else { return Ok(None) };
    rest.iter().try_fold(first, |outer, &inner| schedule.fuse(outer, inner)).map(Some)
}

/// Puts a reduction's loops between `outer` and `inner`, and sums along them through a tree if their order matters.
///
/// The first accumulator is at the last of `outer`, or else at `anchor`. A loop whose extent is not known is taken to have `assumed` iterations.
pub(super) fn accumulate(
    schedule: &mut Schedule,
    anchor: Loop,
    (outer, reduced, inner): (&[Loop], Vec<(Loop, Index)>, &[Loop]),
    assumed: usize,
) -> Result<()> {
    let tensor = schedule[anchor.stage].tensor.clone();
    let levels = if rounds(schedule, anchor.stage) {
        tree(schedule, reduced, [FAN_IN; 2], assumed)?
    } else {
        vec![reduced.into_iter().map(|it| it.0).collect()]
    };
    reorder(schedule, &[outer, &levels.concat(), inner].concat())?;
    let ends = levels[..levels.len() - 1].iter().filter_map(|level| level.last());
    let mut places = [outer.last().unwrap_or(&anchor)].into_iter().chain(ends);
    places.try_for_each(|&at| schedule.cache_write(&tensor, Scope::Local, at).map(drop))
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

/// Splits a reduction's loops into levels, outermost first. The innermost has at most `leaf` iterations, and the rest `fan_in`.
///
/// A loop whose extent is not known is taken to have `assumed` iterations.
pub(super) fn tree(
    schedule: &mut Schedule,
    loops: Vec<(Loop, Index)>,
    [leaf, fan_in]: [usize; 2],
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
            room = fan_in;
        }
        level.insert(0, own);
        room /= extent;
    }
    levels.insert(0, level);
    Ok(levels)
}
