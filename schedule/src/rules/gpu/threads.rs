//! Runs of primitives that share loops out among a GPU's blocks and threads.

use tenweft_abi::{Result, Target};

use crate::rules::steps::{fuse, reorder};
use crate::{Binding, Loop, Schedule};

/// The usual threads of a block: few enough that several blocks share a multiprocessor, and one can run while another waits at a
/// barrier.
const USUAL_BLOCK_THREADS: usize = 256;
/// The most threads that the rules give a block.
const MAX_BLOCK_THREADS: usize = 1024;

/// The threads of a block along each of its axes.
#[derive(Clone, Copy)]
pub(super) struct BlockShape {
    pub x: usize,
    pub y: usize,
    pub z: usize,
}

impl BlockShape {
    pub fn threads(self) -> usize {
        self.x * self.y * self.z
    }

    pub fn is_allowed_on(self, target: &Target) -> bool {
        target.limits().allow_block([self.x, self.y, self.z])
    }
}

/// The most threads along x or y in a block, which is a power of two.
pub(super) fn most_threads(target: &Target) -> usize {
    let limits = target.limits();
    // Without shuffles, a larger block than usual costs more in barriers than it gains.
    let wanted = if limits.warp > 1 { MAX_BLOCK_THREADS } else { USUAL_BLOCK_THREADS };
    let allowed = limits.block_threads.min(limits.block_shape[0]).min(limits.block_shape[1]);
    1 << wanted.min(allowed).max(1).ilog2()
}

/// The threads of a block, where nothing speaks for more.
pub(super) fn usual_threads(target: &Target) -> usize {
    USUAL_BLOCK_THREADS.min(most_threads(target))
}

/// Splits `count` iterations off a loop, if that is more than 1. `outer` becomes the outer part, and the inner part is returned.
pub(super) fn split_off(schedule: &mut Schedule, outer: &mut Loop, count: usize) -> Result<Option<Loop>> {
    if count <= 1 {
        return Ok(None);
    }
    let (rest, inner) = schedule.split(*outer, count)?;
    *outer = rest;
    Ok(Some(inner))
}

/// [`split_off`], and binds the inner loop.
pub(super) fn bind_off(
    schedule: &mut Schedule,
    outer: &mut Loop,
    count: usize,
    binding: Binding,
) -> Result<Option<Loop>> {
    let Some(inner) = split_off(schedule, outer, count)? else { return Ok(None) };
    schedule.bind(inner, binding)?;
    Ok(Some(inner))
}

/// Makes a block's threads walk a stage's innermost `loops` side by side, the last loop fastest, with a vector of `lanes` each.
///
/// Gives the loop over the rounds that this takes, or `None` if there are no loops.
pub(super) fn spread(schedule: &mut Schedule, loops: &[Loop], lanes: usize, block: BlockShape) -> Result<Option<Loop>> {
    reorder(schedule, loops)?;
    let Some(mut rounds) = fuse(schedule, loops)? else { return Ok(None) };
    if let Some(vector) = split_off(schedule, &mut rounds, lanes)? {
        schedule.vectorize(vector)?;
    }
    bind_off(schedule, &mut rounds, block.x, Binding::ThreadX)?;
    bind_off(schedule, &mut rounds, block.y, Binding::ThreadY)?;
    bind_off(schedule, &mut rounds, block.z, Binding::ThreadZ)?;
    Ok(Some(rounds))
}

/// Cuts a root's first `loops` into boxes of `sizes`, one box for each block, and leaves the loops within a box in `loops`.
///
/// An axis without a size stays whole. Gives the innermost loop over the blocks, or else `around`, which is around all `loops`.
pub(super) fn make_grid(
    schedule: &mut Schedule,
    loops: &mut [Loop],
    sizes: &[Option<usize>],
    around: Loop,
) -> Result<Loop> {
    let mut grid = Vec::new();
    for (handle, &size) in loops.iter_mut().zip(sizes) {
        if let Some(size) = size {
            let (over_boxes, within_box) = schedule.split(*handle, size)?;
            grid.push(over_boxes);
            *handle = within_box;
        }
    }
    reorder(schedule, &[&grid[..], loops].concat())?;
    // A grid has three axes. Parallel loops make further axes, outside those.
    let mut bindings = [Binding::BlockX, Binding::BlockY, Binding::BlockZ].into_iter();
    for &over_boxes in grid.iter().rev() {
        match bindings.next() {
            Some(binding) => schedule.bind(over_boxes, binding)?,
            None => schedule.parallel(over_boxes)?,
        }
    }
    Ok(grid.last().copied().unwrap_or(around))
}
