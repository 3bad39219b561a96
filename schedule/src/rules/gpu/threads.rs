//! Shares loops out among a GPU's blocks and threads.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::Index;

use crate::rules::steps::{fuse, reorder};
use crate::{Binding, Loop, Schedule};

pub(super) const THREADS: [Binding; 3] = [Binding::ThreadX, Binding::ThreadY, Binding::ThreadZ];
/// Small enough that several blocks share a multiprocessor, and one can run while another waits at a barrier.
const BLOCK: usize = 256;
pub(super) const WARP: usize = 32;
/// The widest load or store.
const VECTOR_BYTES: usize = 16;

/// The most threads along x or y in a block. Without shuffles a larger one than usual costs more in barriers than it gains.
pub(super) fn most_threads(target: &Target) -> usize {
    let limits = target.limits();
    let wanted = if limits.warp > 1 { 4 * BLOCK } else { BLOCK };
    1 << wanted.min(limits.block_threads).min(limits.block_shape[0]).min(limits.block_shape[1]).max(1).ilog2()
}

/// The threads of a block, where nothing speaks for more.
pub(super) fn usual_threads(target: &Target) -> usize {
    BLOCK.min(most_threads(target))
}

/// The most elements in a vector, such that every row of `length` starts on one.
pub(super) fn lanes(element_bytes: usize, length: &Index) -> usize {
    let most = VECTOR_BYTES / element_bytes.max(2);
    length.as_constant().map_or(most, |length| most.min(1 << length.trailing_zeros().min(4)))
}

/// Splits `count` iterations off a loop, if that is more than 1, and gives the new inner loop.
pub(super) fn split_off(schedule: &mut Schedule, outer: &mut Loop, count: usize) -> Result<Option<Loop>> {
    if count <= 1 {
        return Ok(None);
    }
    let inner;
    (*outer, inner) = schedule.split(*outer, count)?;
    Ok(Some(inner))
}

/// [`split_off`], and binds the inner loop.
pub(super) fn bind_off(
    schedule: &mut Schedule,
    outer: &mut Loop,
    count: usize,
    binding: Binding,
) -> Result<Option<Loop>> {
    let inner = split_off(schedule, outer, count)?;
    inner.into_iter().try_for_each(|inner| schedule.bind(inner, binding)).map(|()| inner)
}

/// Makes a block's threads walk a stage's innermost `loops` side by side, the last fastest, a vector each. Gives the loop over their rounds.
pub(super) fn spread(schedule: &mut Schedule, loops: &[Loop], lanes: usize, block: [usize; 3]) -> Result<Option<Loop>> {
    reorder(schedule, loops)?;
    let Some(mut rounds) = fuse(schedule, loops)? else { return Ok(None) };
    split_off(schedule, &mut rounds, lanes)?.into_iter().try_for_each(|lanes| schedule.vectorize(lanes))?;
    block
        .into_iter()
        .zip(THREADS)
        .try_for_each(|(count, binding)| bind_off(schedule, &mut rounds, count, binding).map(drop))?;
    Ok(Some(rounds))
}

/// Cuts a root's first loops into boxes of the sizes in `tile`, one for each block, and leaves those within a box in `loops`.
///
/// An axis without a size stays whole. Gives the innermost loop over the blocks, or the one around everything.
pub(super) fn make_grid(
    schedule: &mut Schedule,
    loops: &mut [Loop],
    tile: &[Option<usize>],
    whole: Loop,
) -> Result<Loop> {
    let mut grid = Vec::new();
    for (own, size) in loops.iter_mut().zip(tile) {
        if let Some(size) = *size {
            let outer;
            (outer, *own) = schedule.split(*own, size)?;
            grid.push(outer);
        }
    }
    reorder(schedule, &[&grid[..], loops].concat())?;
    // A grid has three axes. Parallel loops make further ones, outside them.
    let mut blocks = [Binding::BlockX, Binding::BlockY, Binding::BlockZ].into_iter();
    for &own in grid.iter().rev() {
        match blocks.next() {
            Some(binding) => schedule.bind(own, binding)?,
            None => schedule.parallel(own)?,
        }
    }
    Ok(grid.last().copied().unwrap_or(whole))
}
