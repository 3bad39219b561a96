//! Runs of primitives that the rules of all targets use.

use tenweft_abi::Result;
use tenweft_te::ir::{Form, Index, Kind, Op};

use crate::estimate::{is_run_time, limit};
use crate::schedule::StageId;
use crate::{Loop, Schedule, Scope};

/// The most terms that one partial sum takes in. Five such levels keep 10^8 terms within 1e-5.
pub(super) const FAN_IN: usize = 64;
/// The same where data gives the length. Most such sums are short, and pay for each level all the same.
const SPARSE_FAN_IN: usize = 512;

/// A loop, and the number of its iterations.
#[derive(Clone)]
pub(super) struct SizedLoop {
    pub handle: Loop,
    pub extent: Index,
}

impl SizedLoop {
    /// Pairs each loop with its extent.
    pub fn zip(loops: &[Loop], extents: &[Index]) -> Vec<Self> {
        loops.iter().zip(extents).map(|(&handle, extent)| Self { handle, extent: extent.clone() }).collect()
    }

    /// Splits the loop, which becomes the outer part. Gives the inner part, of `factor` iterations.
    pub fn split_off(&mut self, schedule: &mut Schedule, factor: usize) -> Result<Loop> {
        let (outer, inner) = schedule.split(self.handle, factor)?;
        self.handle = outer;
        self.extent = self.extent.ceil_div(factor);
        Ok(inner)
    }
}

/// The loops without their extents.
pub(super) fn handles(loops: &[SizedLoop]) -> Vec<Loop> {
    loops.iter().map(|sized| sized.handle).collect()
}

/// [`Schedule::reorder`], unless the loops are in that order already.
pub(super) fn reorder(schedule: &mut Schedule, loops: &[Loop]) -> Result<()> {
    if loops.is_sorted_by_key(|handle| schedule[handle.stage].nest.position(handle.id)) {
        return Ok(());
    }
    schedule.reorder(loops.iter().copied())
}

/// Fuses loops that are nested in this order. Gives `None` if there are no loops.
pub(super) fn fuse(schedule: &mut Schedule, loops: &[Loop]) -> Result<Option<Loop>> {
    let Some((&first, rest)) = loops.split_first() else { return Ok(None) };
    let mut fused = first;
    for &inner in rest {
        fused = schedule.fuse(fused, inner)?;
    }
    Ok(Some(fused))
}

pub(super) fn unroll_all(schedule: &mut Schedule, loops: &[Loop]) -> Result<()> {
    for &handle in loops {
        schedule.unroll(handle)?;
    }
    Ok(())
}

/// Gives a stage a local accumulator at each of `loops`, which are loops of that stage.
pub(super) fn add_accumulators(schedule: &mut Schedule, loops: &[Loop]) -> Result<()> {
    for &at in loops {
        let tensor = schedule[at.stage].tensor.clone();
        schedule.cache_write(&tensor, Scope::Local, at)?;
    }
    Ok(())
}

/// Whether the order of a reduction's terms can change its result, because it adds floats.
pub(super) fn order_matters(schedule: &Schedule, id: StageId) -> bool {
    let Form::Reduce { combiner, .. } = &schedule[id].stage().form else { return false };
    let nodes = &combiner.code.nodes;
    nodes.iter().any(|node| node.dtype.is_float() && matches!(node.kind, Kind::Apply(Op::Add | Op::Fma, _)))
}

/// The loops of a reduction, from the outside in.
pub(super) struct ReductionNest<'a> {
    /// The loop directly around all the others.
    pub anchor: Loop,
    /// The loops outside the reduction, each iteration of which has results of its own.
    pub outer: &'a [Loop],
    pub reduced: Vec<SizedLoop>,
    /// The loops inside the reduction, such as a vector's lanes.
    pub inner: &'a [Loop],
}

/// Puts the loops of `nest` in order, with an accumulator around the reduction. The sum goes through a tree if its order matters.
///
/// A loop with a run-time extent is taken to have `assumed_extent` iterations.
pub(super) fn accumulate(schedule: &mut Schedule, nest: ReductionNest<'_>, assumed_extent: usize) -> Result<()> {
    let tree = if order_matters(schedule, nest.anchor.stage) {
        let fan_in = if schedule[nest.anchor.stage].stage().control.is_some() { SPARSE_FAN_IN } else { FAN_IN };
        Tree::split(schedule, nest.reduced, TreeShape { leaf: fan_in, fan_in, assumed_extent })?
    } else {
        Tree { upper: Vec::new(), leaf: handles(&nest.reduced) }
    };
    reorder(schedule, &[nest.outer, &tree.upper.concat(), &tree.leaf, nest.inner].concat())?;
    let mut accumulators = vec![nest.outer.last().copied().unwrap_or(nest.anchor)];
    accumulators.extend(tree.upper.iter().filter_map(|level| level.last()));
    add_accumulators(schedule, &accumulators)
}

/// How many iterations each level of a [`Tree`] may have.
pub(super) struct TreeShape {
    /// The most in the innermost level.
    pub leaf: usize,
    /// The most in each other level.
    pub fan_in: usize,
    /// The iterations that a loop with a run-time extent is taken to have.
    pub assumed_extent: usize,
}

/// A reduction's loops, sorted into levels. With an accumulator for each level, rounding errors grow with the number of levels
/// rather than with the number of terms.
///
/// ```text
/// for k in 0..4096:       for ko in 0..64:       the one upper level
///   sum += x[k]             part = 0
///                           for ki in 0..64:     the leaf
///                             part += x[64 * ko + ki]
///                           sum += part
/// ```
pub(super) struct Tree {
    /// The loops of each level around the leaf, outermost first.
    pub upper: Vec<Vec<Loop>>,
    /// The loops of the innermost level.
    pub leaf: Vec<Loop>,
}

impl Tree {
    /// Splits `loops`, which are in the order of their nesting, wherever a level is full. It adds no accumulators.
    pub fn split(schedule: &mut Schedule, loops: Vec<SizedLoop>, shape: TreeShape) -> Result<Self> {
        // Both lists are filled from the inside out, and hold the outermost first.
        let mut levels: Vec<Vec<Loop>> = Vec::new();
        let mut level: Vec<Loop> = Vec::new();
        let mut room = shape.leaf;
        for SizedLoop { mut handle, extent } in loops.into_iter().rev() {
            let mut iterations = limit(&extent).unwrap_or(usize::MAX).max(1);
            if is_run_time(&extent) {
                iterations = iterations.min(shape.assumed_extent);
            }
            while iterations > room {
                // The parts are even, so that the last is not a sliver.
                let factor = iterations.div_ceil(iterations.div_ceil(room));
                if factor > 1 {
                    let (outer, inner) = schedule.split(handle, factor)?;
                    level.insert(0, inner);
                    handle = outer;
                    iterations = iterations.div_ceil(factor);
                }
                levels.insert(0, std::mem::take(&mut level));
                room = shape.fan_in;
            }
            level.insert(0, handle);
            room /= iterations;
        }
        levels.insert(0, level);
        let leaf = levels.pop().unwrap_or_default();
        Ok(Self { upper: levels, leaf })
    }

    /// The innermost loop of each upper level but the one next to the leaf, from the inside out.
    ///
    /// A rule that puts other loops directly around the leaf gives the leaf its accumulator there, and the other levels theirs here.
    pub fn ends_of_outer_levels(&self) -> Vec<Loop> {
        self.upper.iter().rev().skip(1).filter_map(|level| level.last().copied()).collect()
    }
}
