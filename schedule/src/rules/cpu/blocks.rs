//! Chooses the blocks of a kernel that has no product. Each block is one task.
//!
//! A block is filled from the innermost shared axis out, until it holds a task's work or its members fill the L1 cache. Along each
//! axis it is a multiple of a *grain*, which keeps the members' vectors and tiles whole.

use num_integer::lcm;
use tenweft_abi::DType;
use tenweft_te::ir::{Form, Index};

use super::elementwise::{self, ShortRows, TRANSPOSED_GRAIN};
use super::kernel::MemberLoops;
use super::{Cluster, Context, Member, reduction};
use crate::Schedule;
use crate::estimate::{estimate, is_run_time, product_of};

/// Scalar instructions in a task: about two microseconds, against tens of nanoseconds to claim it.
pub(super) const TASK_WORK: usize = 1 << 16;
/// The most work in a grain that serves only the root's vectors.
const MAX_GRAIN_WORK: usize = 4 * TASK_WORK;
/// What a block's members may hold together: half of any L1.
const BLOCK_BYTES: usize = 16 << 10;
/// A block is a multiple of this along the vectorized axis: four vectors of the widest target.
pub(super) const VECTOR_GRAIN: usize = 64;
/// The most columns in a task of a sum down them: a page of `f32`.
const MAX_COLUMNS: usize = 1024;
/// A block is this many times as long as its halo, so that little is computed twice.
const HALO_RATIO: usize = 8;
/// The members of a block with a halo may fill one part in this many of L2.
const HALO_L2_SHARE: usize = 3;
/// Blocks with a halo are large, but leave each thread at least this many.
const HALO_BLOCKS_PER_THREAD: usize = 4;

/// How one of the root's loops is cut up.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    /// The loop's position among the root's loops.
    pub axis: usize,
    /// The iterations in a task.
    pub task: usize,
    /// The iterations in a block, if a task has several blocks.
    pub block: Option<usize>,
}

/// A cut for each of the root's loops in `shared`, outermost first.
pub(super) fn choose(
    schedule: &Schedule,
    cluster: &Cluster,
    context: &Context<'_>,
    root: &MemberLoops,
    shared: &[usize],
) -> Vec<Cut> {
    let extents = &root.extents;
    let mut grains = grains(schedule, cluster, context, root, shared);
    let mut has_halo = false;
    for &axis in shared {
        let grain_for_halo = HALO_RATIO * cluster.halos.get(axis).unwrap_or(&0);
        if grain_for_halo > grains[axis] {
            grains[axis] = grain_for_halo;
            has_halo = true;
        }
    }

    let points = product_of(shared.iter().map(|&axis| estimate(&extents[axis]))).max(1);
    let block_points =
        context.picker.scale(cluster.root().id, "task", block_points(cluster, context, points, has_halo));
    let grain_points = product_of(shared.iter().map(|&axis| grains[axis].min(estimate(&extents[axis])).max(1)));
    fill(shared, extents, &grains, block_points / grain_points)
}

/// The grain along each of the root's loops.
fn grains(
    schedule: &Schedule,
    cluster: &Cluster,
    context: &Context<'_>,
    root: &MemberLoops,
    shared: &[usize],
) -> Vec<usize> {
    let is_reduction = |member: &Member| matches!(schedule[member.id].stage().form, Form::Reduce { .. });
    let mut grains = vec![1; root.extents.len()];
    if let Some(axis) = root.transposed {
        grains[axis] = TRANSPOSED_GRAIN;
    }

    if !is_reduction(cluster.root()) {
        if let Some(last) = root.extents.iter().rposition(|extent| !extent.is(1)) {
            grains[last] = match elementwise::period(schedule, cluster.root()) {
                Some(period) if period < VECTOR_GRAIN => lcm(VECTOR_GRAIN, period),
                period => period.unwrap_or(VECTOR_GRAIN),
            };
        }
        let lanes = context.target.vector_bytes() / DType::F32.bytes();
        if let Some(rows) = ShortRows::of(schedule, cluster.root(), &root.extents, lanes) {
            grains[rows.axis] = lcm(grains[rows.axis], rows.count);
        }
        if let Some(axis) = elementwise::interleaved_axis(schedule, cluster.root()) {
            grains[axis] = elementwise::CHAINS;
        }
    } else if let Some(axis) = reduction::vector_axis(schedule, cluster.root(), context.target) {
        grains[axis] = VECTOR_GRAIN;
        if cluster.producers().is_empty() {
            let columns = estimate(&root.extents[axis]).div_ceil(context.target.threads()).clamp(1, MAX_COLUMNS);
            grains[axis] = columns.next_multiple_of(VECTOR_GRAIN);
        }
    }

    // Where long reductions give the root its elements, tasks matter more than the root's own vectors.
    if !cluster.producers().is_empty() {
        let points = product_of(shared.iter().map(|&axis| estimate(&root.extents[axis]))).max(1);
        let points_in_task = (MAX_GRAIN_WORK / (cluster.work / points).max(1)).max(1);
        for grain in grains.iter_mut().filter(|grain| **grain == VECTOR_GRAIN) {
            *grain = VECTOR_GRAIN.min(1 << points_in_task.ilog2());
        }
    }

    // The largest reduction needs whole vectors too.
    let reductions = cluster.members.iter().filter(|member| is_reduction(member));
    if let Some(largest) = reductions.max_by_key(|member| member.work)
        && let Some(vector_axis) = reduction::vector_axis(schedule, largest, context.target)
        && let Some(axis) = largest.root_axis(vector_axis, shared)
    {
        grains[axis] = grains[axis].max(VECTOR_GRAIN);
    }
    grains
}

/// How many of the `points` of the shared axes a block should have.
fn block_points(cluster: &Cluster, context: &Context<'_>, points: usize, has_halo: bool) -> usize {
    let bytes_per_point = cluster.inner_bytes.div_ceil(points);
    let points_within = |bytes: usize| bytes.checked_div(bytes_per_point).unwrap_or(usize::MAX);
    if has_halo {
        // Long rows, which the processor fetches ahead, are worth more than staying in L1.
        let in_cache = points_within(context.target.l2_bytes() / HALO_L2_SHARE);
        in_cache.min(points / context.target.threads() / HALO_BLOCKS_PER_THREAD)
    } else {
        let work_per_point = (cluster.work / points).max(1);
        points_within(BLOCK_BYTES).min(TASK_WORK / work_per_point)
    }
}

/// Cuts the `shared` loops, so that a block has about `room` times the points of one grain along every loop.
fn fill(shared: &[usize], extents: &[Index], grains: &[usize], mut room: usize) -> Vec<Cut> {
    let mut cuts = Vec::new();
    // A block may be longer than a run-time extent is expected to be. Its members' buffers grow with that along every axis,
    // so all axes share one allowance.
    let mut spare = room.max(1);
    for &axis in shared.iter().rev() {
        let grains_in_axis = estimate(&extents[axis]).div_ceil(grains[axis]).max(1);
        let grains_in_block = if room >= grains_in_axis && !is_run_time(&extents[axis]) {
            grains_in_axis
        } else {
            // A power of two leaves the members' short vectors whole.
            1 << room.clamp(1, spare.saturating_mul(grains_in_axis.next_power_of_two())).ilog2()
        };
        spare = (spare / (grains_in_block / grains_in_axis).max(1)).max(1);
        room /= grains_in_block.min(grains_in_axis);
        cuts.push(Cut { axis, task: grains_in_block * grains[axis], block: None });
    }
    cuts.reverse();
    cuts
}
