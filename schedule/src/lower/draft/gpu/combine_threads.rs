//! Combines the partial results of the threads that share a reduction, into the first of those threads.
//!
//! Within a warp the threads shuffle, and beyond a warp they go through shared memory. For a sum over 128 threads:
//!
//! ```text
//! for distance in 1, 2, 4, 8, 16: tile += the tile of thread ^ distance
//! if thread % 32 == 0: slots[thread / 32] = tile
//! barrier
//! if thread == 0: for group in 0..3: tile += slots[group + 1]
//! barrier
//! ```

use tenweft_te::ir::{Index, Var};

use crate::lower::draft::Draft;
use crate::lower::draft::blocks::{Blocks, Destination};
use crate::lower::draft::loops::Cursor;
use crate::lower::draft::symbols::{accesses_at, buffers_of};
use crate::lower::ir::{Access, For, LoopKind, Stmt, Teamwork};

/// One thread collects up to twice this many results. More take another round, which costs a barrier.
const FAN_IN: usize = 16;

/// One trip through shared memory. Before it, every `step`th thread has a result, and after it every `span`th thread.
#[derive(Clone, Copy)]
struct Round {
    thread: Var,
    step: usize,
    span: usize,
}

/// `tile` is each thread's accumulator, which starts at `cursor`. All of the block's threads must run the statements.
pub(in crate::lower::draft) fn build(
    draft: &mut Draft<'_>,
    cursor: Cursor<'_>,
    tile: &[Access],
    thread: Var,
) -> Vec<Stmt> {
    let width = draft.vars.limit(thread).constant() as usize;
    let total = Destination::started(tile.to_vec());
    let mut body = Vec::new();

    // Only neighbours along x are in one warp.
    let can_shuffle = cursor.site.threads.var(0) == Some(thread) && width.is_power_of_two();
    let mut combined = if can_shuffle { width.min(draft.target.limits().warp) } else { 1 };
    if combined > 1 {
        body.push(shuffle(draft, cursor, &total, combined));
    }
    while combined < width {
        let has_more_rounds = width > 2 * FAN_IN * combined && width.is_multiple_of(FAN_IN * combined);
        let span = if has_more_rounds { FAN_IN * combined } else { width };
        body.push(gather(draft, cursor, &total, Round { thread, step: combined, span }));
        combined = span;
    }
    body
}

/// Leaves the combination of each `count` neighbouring threads in the first of them.
fn shuffle(draft: &mut Draft<'_>, cursor: Cursor<'_>, total: &Destination, count: usize) -> Stmt {
    let other = draft.buffers.add_like(&total.accesses, "other", &[], &draft.vars);
    let blocks = Blocks::new(draft, cursor.instance);
    let mut rounds = Vec::new();
    for power in 0..count.ilog2() {
        rounds.push(blocks.copy(&total.accesses, &other, Teamwork::Shuffle(1 << power)));
        rounds.push(blocks.merge(&[&other], total));
    }

    let mut body = Stmt::allocate(buffers_of(&other), rounds);
    for mut tile_loop in cursor.nest().tile_loops(cursor.position).rev() {
        // A vector is exchanged one lane at a time.
        if let LoopKind::Lanes(lanes) = tile_loop.kind {
            tile_loop.kind = LoopKind::Unrolled(lanes);
        }
        body = tile_loop.around(body);
    }
    body
}

/// Hands the results to the first thread of each span, through shared memory.
fn gather(draft: &mut Draft<'_>, cursor: Cursor<'_>, total: &Destination, round: Round) -> Stmt {
    let Round { step, span, .. } = round;
    let groups = draft.vars.limit(round.thread).floor_div(step);
    let is_last_round = groups.is((span / step) as i128);
    let group = draft.vars.add("group", groups);
    let slots = add_slots(draft, cursor, total, round.thread, group);

    let thread = Index::from(round.thread);
    let blocks = Blocks::new(draft, cursor.instance);
    let over_tile = |block: Stmt| vec![cursor.nest().wrap_tile(cursor.position, block)];

    let own_slot = Destination::fresh(accesses_at(&slots, group, &thread.floor_div(step)));
    let publish = over_tile(blocks.merge(&[&total.accesses], &own_slot));
    let has_result = -thread.floor_mod(step);

    // In the last round only thread 0 collects, so its indices need no division.
    let first_slot = if is_last_round { 0.into() } else { thread.floor_div(step) };
    let is_collector = if is_last_round { -thread } else { -thread.floor_mod(span) };
    let next_slot = accesses_at(&slots, group, &(first_slot + Index::from(group) + 1));
    let collect =
        For::new(group, (span / step - 1).into(), LoopKind::Serial, over_tile(blocks.merge(&[&next_slot], total)));

    let mut body = Stmt::guarded([has_result], publish);
    body.push(Stmt::BARRIER);
    body.extend(Stmt::guarded([is_collector], vec![Stmt::For(collect)]));
    body.push(Stmt::BARRIER);
    Stmt::allocate(buffers_of(&slots), body)
}

/// Adds shared buffers with room for the tile of each `group` of the reducing `thread`, and of each thread along other axes.
fn add_slots(draft: &mut Draft<'_>, cursor: Cursor<'_>, total: &Destination, thread: Var, group: Var) -> Vec<Access> {
    let mut dimensions: Vec<Var> = total.accesses[0].indices.iter().filter_map(Index::as_var).collect();
    dimensions.extend(cursor.site.threads.slowest_first().map(|var| if var == thread { group } else { var }));
    let slots = draft.buffers.add_like(&total.accesses, "threads", &dimensions, &draft.vars);
    for slot in &slots {
        draft.buffers[slot.buffer].is_shared = true;
        draft.buffers[slot.buffer].padded = false;
    }
    slots
}
