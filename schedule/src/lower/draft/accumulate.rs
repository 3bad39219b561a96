//! Accumulators: buffers in which an instance's results gather, and the write-back from them.
//!
//! ```text
//! for i:                              for i:
//!   for j: c[i, j] = 0                  with c_tile:
//!   for k:                                for j: c_tile[j] = 0
//!     for j: c[i, j] += ...               for k:
//!                                           for j: c_tile[j] += ...
//! # cache_write at i                      for j: c[i, j] = c_tile[j]
//! ```

use tenweft_abi::Result;
use tenweft_te::ir::{Index, Var};

use super::Draft;
use super::blocks::{Blocks, Destination};
use super::gpu::{combine_threads, fragments};
use super::instance::Instance;
use super::levels::FullLoop;
use super::loops::{self, Cursor};
use super::symbols::{accesses_at, buffers_of};
use crate::Scope;
use crate::lower::ir::{Access, Axis, LoopKind, Stmt, TileProduct};

/// The loops from `cursor` on, into a new accumulator, and then the accumulator's write-back to `outer`.
pub(super) fn build(draft: &mut Draft<'_>, cursor: Cursor<'_>, scope: Scope, outer: &Destination) -> Result<Vec<Stmt>> {
    let tile = new_tile(draft, cursor, scope, outer);
    let mut body = loops::descend(draft, cursor, &tile)?;
    body.extend(write_back(draft, cursor, &tile, outer));
    Ok(vec![Stmt::allocate(buffers_of(&tile.accesses), body)])
}

/// An accumulator with room for what the loops from `cursor` on compute.
pub(super) fn new_tile(draft: &mut Draft<'_>, cursor: Cursor<'_>, scope: Scope, outer: &Destination) -> Destination {
    let instance = cursor.instance;
    let levels = &instance.nest.levels;
    let is_innermost = outer.depth + 1 == instance.accumulators.len();
    let has_partials = is_innermost && instance.nest.reduces_lanes();

    let mut dimensions: Vec<Var> = Vec::new();
    if scope == Scope::Shared {
        // In shared memory, each thread has a part of its own.
        dimensions.extend(cursor.site.threads.slowest_first());
    }
    let mut partials = Vec::new();
    for (position, level) in levels.iter().enumerate().skip(cursor.position) {
        let Some(full_loop) = level.as_loop() else { continue };
        // The vectorized loop is the last two levels: one over vectors, and one over lanes.
        let is_partial = has_partials && position + 2 >= levels.len() && full_loop.kind != LoopKind::Serial;
        if is_partial || !level.reduces {
            dimensions.push(full_loop.var);
        }
        if is_partial {
            partials.push(full_loop);
        }
    }
    if let Some(matrix) = instance.teamwork.matrix() {
        dimensions.extend([matrix.rows.var, matrix.columns.var]);
    }

    let accesses = draft.buffers.add_like(&outer.accesses, "tile", &dimensions, &draft.vars);
    for access in &accesses {
        draft.buffers[access.buffer].is_shared = scope == Scope::Shared && draft.target.is_gpu();
        if instance.nest.is_tensorized_for_cpu()
            && let Some(columns) = draft.buffers[access.buffer].shape.last_mut()
        {
            // The rows of such a tile are cleared and written back in whole vectors.
            let lanes = draft.target.vector_bytes() / TileProduct::WORD_BYTES;
            *columns = columns.ceil_div(lanes) * lanes;
        }
    }
    Destination { accesses, started: false, depth: outer.depth + 1, partials }
}

/// Stores a finished `tile` in `outer`, or combines the tile with the partial result that is there.
pub(super) fn write_back(
    draft: &mut Draft<'_>,
    cursor: Cursor<'_>,
    tile: &Destination,
    outer: &Destination,
) -> Vec<Stmt> {
    let instance = cursor.instance;
    if let Some(matrix) = instance.teamwork.matrix() {
        return fragments::store(draft, cursor, matrix, &tile.accesses, outer);
    }

    let mut body = Vec::new();
    // Of the threads that share a reduction, only the first ends up with the result, and stores it.
    let mut is_first_thread = Vec::new();
    if !outer.is_accumulator() {
        for thread in instance.nest.reducing_threads() {
            body.extend(combine_threads::build(draft, cursor, &tile.accesses, thread));
            is_first_thread.push(-Index::from(thread));
        }
    }
    let store = if tile.partials.is_empty() {
        Blocks::new(draft, instance).merge(&[&tile.accesses], outer)
    } else {
        fold_lanes(draft, instance, tile, outer)
    };
    body.extend(Stmt::guarded(is_first_thread, instance.nest.wrap_spatial(cursor.position, vec![store])));
    body
}

/// Combines the partial results of all vectors, then the halves of that vector until one lane is left, and writes it back.
fn fold_lanes(draft: &mut Draft<'_>, instance: &Instance<'_>, tile: &Destination, outer: &Destination) -> Stmt {
    let Some(Axis { var: lane, count: mut width }) = instance.nest.lanes() else {
        unreachable!("only a vectorized loop has partial results")
    };
    let halves = draft.buffers.add_like(&tile.accesses, "lanes", &[lane], &draft.vars);
    let half_at = |position: Index| accesses_at(&halves, lane, &position);

    let vectors: Vec<Vec<Access>> = match tile.partials[0] {
        FullLoop { var, kind: LoopKind::Unrolled(count), .. } => {
            (0..count).map(|vector| accesses_at(&tile.accesses, var, &vector.into())).collect()
        }
        _ => vec![tile.accesses.clone()],
    };
    let vectors: Vec<&[Access]> = vectors.iter().map(Vec::as_slice).collect();
    let all_vectors = Blocks::new(draft, instance).merge(&vectors, &Destination::fresh(halves.clone()));
    let mut body = vec![FullLoop::lanes(lane, width).around(all_vectors)];

    while width > 2 {
        width /= 2;
        let var = draft.vars.add("lane", width.into());
        let lower = half_at(var.into());
        let upper = half_at(Index::from(var) + width);
        let both = Blocks::new(draft, instance).merge(&[&lower, &upper], &Destination::fresh(lower.clone()));
        body.push(FullLoop::lanes(var, width).around(both));
    }
    body.push(Blocks::new(draft, instance).merge(&[&half_at(0.into()), &half_at(1.into())], outer));
    Stmt::allocate(buffers_of(&halves), body)
}
