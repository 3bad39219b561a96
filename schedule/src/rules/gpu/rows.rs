//! The loops of a kernel without products: an element-wise stage, or reductions of rows and what follows them.
//!
//! A *row* is one point of the shared axes. Each member has loops over a block's rows, and may have loops along them.
//! The threads along x take whichever of the two walks through memory, and those along y the other.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Dependence, Form, Index};

use super::threads::{WARP, bind_off, lanes, make_grid, most_threads, split_off, usual_threads};
use super::{Cluster, Member};
use crate::estimate::{elements, estimate, is_contiguous, points, product};
use crate::rules::steps::{accumulate, fuse, reorder};
use crate::schedule::StageId;
use crate::{Binding, Loop, Schedule};

/// With fewer threads than this on each multiprocessor, a GPU's memory is left idle.
const BUSY_THREADS: usize = 512;
/// The vectors of a row that each thread takes, which spreads the cost of combining the threads' results.
const VECTORS_PER_THREAD: usize = 4;
/// A shorter row is left to one thread.
const MIN_SHARED_LENGTH: usize = 16;
/// The terms of one thread that a tree is built for when a run-time size decides.
const ASSUMED_TERMS: usize = 1 << 18;

/// How many threads take some loops, along which axis, and in vectors of how many lanes.
#[derive(Clone, Copy)]
struct Share {
    threads: usize,
    binding: Binding,
    lanes: usize,
}

/// The axis along which a stage's largest operand lies in memory, and the bytes of that operand's elements.
pub(super) fn memory_axis(schedule: &Schedule, id: StageId) -> (Option<usize>, usize) {
    let (extents, body) = (schedule[id].stage().extents(), schedule.resolved(id).remove(0));
    let largest = body.reads().max_by_key(|read| elements(&read.tensor));
    let axis =
        (0..extents.len()).rfind(|&axis| !extents[axis].is(1) && largest.is_some_and(|read| is_contiguous(read, axis)));
    (axis, largest.map_or(&schedule[id].tensor, |read| &read.tensor).dtype().bytes())
}

/// The shares of the loops over rows, and of those along a row. `main` is the member with the most to do.
fn shares(schedule: &Schedule, cluster: &Cluster, main: &Member, target: &Target) -> [Share; 2] {
    let (root, stage) = (schedule[cluster.members[0].id].stage(), schedule[main.id].stage());
    let rows = product(cluster.shared.iter().map(|&axis| estimate(&root.extents()[axis]))).max(1);
    let (memory_axis, bytes) = memory_axis(schedule, main.id);
    let is_reduction = matches!(stage.form, Form::Reduce { .. }) && stage.control.is_none();
    let length = if is_reduction { points(stage) / rows } else { 1 };
    let along = memory_axis.filter(|&axis| main.root_axis(axis, &cluster.shared).is_none());
    let share = |threads: usize, binding, lanes| Share { threads: threads.max(1), binding, lanes };
    let (enough, block, most) = (target.threads() * BUSY_THREADS, usual_threads(target), most_threads(target));

    if length >= MIN_SHARED_LENGTH && (along.is_some() || rows == 1) {
        let lanes =
            along.map_or(1, |axis| lanes(bytes, &if rows == 1 { 0.into() } else { stage.extents()[axis].clone() }));
        let vectors = length.div_ceil(lanes).min(1 << 20).next_power_of_two();
        let usual = (vectors / VECTORS_PER_THREAD).max(vectors.min(8)).min(block);
        let threads = usual.max((enough / rows).next_power_of_two().min(vectors).min(most));
        return [share((block / 2 / threads).min(rows), Binding::ThreadY, 1), share(threads, Binding::ThreadX, lanes)];
    }
    if length >= MIN_SHARED_LENGTH && rows < enough {
        let across = rows.next_power_of_two().min(WARP).min(most);
        let threads =
            (length / VECTORS_PER_THREAD).min(enough / rows + 1).next_power_of_two().max(4).min(most / across);
        return [share(across, Binding::ThreadX, 1), share(threads, Binding::ThreadY, 1)];
    }
    let is_elementwise = cluster.members.len() == 1 && matches!(stage.form, Form::Map(_) | Form::Pieces { .. });
    // A small stage is better off with more threads.
    let lanes = if is_elementwise && rows >= 4 * block {
        lanes(bytes.min(schedule[main.id].tensor.dtype().bytes()), &0.into())
    } else {
        1
    };
    [share(block, Binding::ThreadX, lanes), share(1, Binding::ThreadY, 1)]
}

pub(super) fn apply(schedule: &mut Schedule, cluster: &Cluster, target: &Target) -> Result<()> {
    let weight = |member: &&Member| (points(schedule[member.id].stage()), schedule[member.id].stage().extents().len());
    let shares =
        shares(schedule, cluster, cluster.members.iter().max_by_key(weight).unwrap_or(&cluster.members[0]), target);
    let id = cluster.members[0].id;
    let (root, extents) = (schedule[id].tensor.clone(), schedule[id].stage().extents());
    let (mut loops, whole) = (schedule.all_loops(&root)?, schedule.whole(&root)?);
    let mut room = shares[0].threads * shares[0].lanes;

    if cluster.members.len() == 1 {
        // With no producer that needs a box, the rows are one long axis. A reduction's threads follow its operand.
        let mut axes = cluster.shared.clone();
        let collides = |&axis: &usize| schedule[id].stage().dependence(axis) == Dependence::Collision;
        let may_collide = schedule[id].tolerates_collisions() && target.tolerates_collisions(root.dtype());
        axes.extend((0..extents.len()).filter(collides).filter(|_| may_collide));
        axes.sort_unstable();
        let last = memory_axis(schedule, id).0.filter(|_| matches!(schedule[id].stage().form, Form::Reduce { .. }));
        axes.sort_by_key(|&axis| Some(axis) == last);
        let rows: Vec<Loop> = axes.iter().map(|&axis| loops[axis]).collect();
        let (single, own) = others(&loops, &extents, &axes, schedule[id].stage().spatial_rank());
        reorder(schedule, &[&single[..], &rows, &own.iter().map(|it| it.0).collect::<Vec<_>>()].concat())?;
        let mut rows = Vec::from_iter(fuse(schedule, &rows)?);
        let block = make_grid(schedule, &mut rows, &[Some(room)], single.last().copied().unwrap_or(whole))?;
        return share_out(schedule, block, &rows, own, shares);
    }

    let mut tile = vec![None; extents.len()];
    for &axis in cluster.shared.iter().rev() {
        let size = estimate(&extents[axis]).clamp(1, room);
        (tile[axis], room) = (Some(size), room / size);
    }
    let block = make_grid(schedule, &mut loops, &tile, whole)?;
    for member in &cluster.members {
        let (tensor, extents) = (schedule[member.id].tensor.clone(), schedule[member.id].stage().extents());
        let mut anchor = block;
        if member.id != id {
            schedule.compute_at(&tensor, block)?;
            (loops, anchor) = (schedule.all_loops(&tensor)?, schedule.whole(&tensor)?);
        }
        let axes: Vec<usize> = cluster.shared.iter().filter_map(|&axis| member.axes[axis]).collect();
        let rows: Vec<Loop> = axes.iter().map(|&axis| loops[axis]).collect();
        let (single, own) = others(&loops, &extents, &axes, tensor.rank());
        reorder(schedule, &[&single[..], &rows, &own.iter().map(|it| it.0).collect::<Vec<_>>()].concat())?;
        share_out(schedule, single.last().copied().unwrap_or(anchor), &rows, own, shares)?;
    }
    Ok(())
}

/// The loops of the axes that are not in `rows`: those of one iteration among the first `rank`, and the rest with their extents.
fn others(loops: &[Loop], extents: &[Index], rows: &[usize], rank: usize) -> (Vec<Loop>, Vec<(Loop, Index)>) {
    let others = (0..loops.len()).filter(|axis| !rows.contains(axis));
    let (single, own): (Vec<usize>, Vec<usize>) = others.partition(|&axis| axis < rank && extents[axis].is(1));
    (
        single.into_iter().map(|axis| loops[axis]).collect(),
        own.into_iter().map(|axis| (loops[axis], extents[axis].clone())).collect(),
    )
}

/// Shares out a member's loops over `rows`, and its `own` inside them. `anchor` is directly around both.
fn share_out(
    schedule: &mut Schedule,
    anchor: Loop,
    rows: &[Loop],
    own: Vec<(Loop, Index)>,
    [across, along]: [Share; 2],
) -> Result<()> {
    let stage = schedule[anchor.stage].stage();
    let (is_reduction, is_divisible) =
        (matches!(stage.form, Form::Reduce { .. }), stage.control.is_none() && along.threads > 1);
    let nest = &schedule[anchor.stage].nest;
    // A root that reduces may also have other axes that no row shares.
    let (mut own, kept): (Vec<_>, Vec<_>) = own.into_iter().partition(|(own, _)| nest[own.id].reduces == is_reduction);
    let (mut outer, mut inner, mut vector) = (Vec::new(), Vec::new(), None);
    if let Some(mut rounds) = fuse(schedule, rows)? {
        vector = split_off(schedule, &mut rounds, across.lanes)?;
        let threads = bind_off(schedule, &mut rounds, across.threads, across.binding)?;
        outer.extend([rounds].into_iter().chain(threads));
    }
    outer.extend(kept.into_iter().map(|(own, _)| own));
    let loops: Vec<Loop> = own.iter().filter(|_| is_divisible).map(|it| it.0).collect();
    if let Some(mut rounds) = fuse(schedule, &loops)? {
        vector = split_off(schedule, &mut rounds, along.lanes)?;
        inner.extend(bind_off(schedule, &mut rounds, along.threads, along.binding)?);
        let length = own.iter().fold(Index::from(1), |length, (_, extent)| length * extent);
        own = vec![(rounds, length.ceil_div(along.threads * along.lanes))];
    }
    inner.extend(vector);
    if is_reduction {
        accumulate(schedule, anchor, (&outer, own, &inner), ASSUMED_TERMS)?;
    }
    vector.into_iter().try_for_each(|vector| schedule.vectorize(vector))
}
