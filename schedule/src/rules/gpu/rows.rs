//! The loops of a kernel without products: an element-wise stage, or reductions of rows and what follows them.
//!
//! A *row* is one point of the shared axes. Each member has loops *across* a block's rows, and may have loops *along* a row. The
//! threads along x take whichever of the two walks through memory, and the threads along y take the other. For softmax that is:
//!
//! ```text
//! each block:   thread.y over its rows, thread.x along a row:   top[i] = max(x[i, j])
//!               thread.y over its rows, thread.x along a row:   total[i] = sum(exp(x[i, j] - top[i]))
//!               thread.y over its rows, thread.x along a row:   y[i, j] = exp(x[i, j] - top[i]) / total[i]
//! ```

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Body, Dependence, Form, Index};

use super::threads::{bind_off, make_grid, most_threads, split_off, usual_threads};
use super::{Cluster, Member};
use crate::estimate::{elements, estimate, is_contiguous, points, product_of};
use crate::gpu_facts::{WARP, aligned_lanes, widest_lanes};
use crate::rules::steps::{ReductionNest, SizedLoop, accumulate, fuse, handles, reorder};
use crate::schedule::StageId;
use crate::{Binding, Loop, Schedule};

/// With fewer threads than this on each multiprocessor, a GPU's memory is left idle.
const BUSY_THREADS: usize = 512;
/// The vectors of a row that each thread takes, which spreads the cost of combining the threads' results.
const VECTORS_PER_THREAD: usize = 4;
/// A shorter row is left to one thread.
const MIN_SHARED_LENGTH: usize = 16;
/// A row that lies along memory gets at least this many threads, if it has as many vectors.
const MIN_ROW_THREADS: usize = 8;
/// A column that is shared out gets at least this many threads.
const MIN_COLUMN_THREADS: usize = 4;
/// The bound keeps the next power of two from overflowing.
const MAX_COUNTED_VECTORS: usize = 1 << 20;
/// An element-wise stage that fills fewer blocks than this is better off with more threads than with vectors.
const MIN_VECTORIZED_BLOCKS: usize = 4;
/// The terms of one thread that a tree is built for when a run-time size decides.
const ASSUMED_TERMS: usize = 1 << 18;

/// How a stage walks its largest operand.
pub(super) struct MemoryWalk {
    /// The stage's axis along which that operand lies in memory.
    pub axis: Option<usize>,
    /// The bytes of one of that operand's elements, or of the stage's own if it reads nothing.
    element_bytes: usize,
}

impl MemoryWalk {
    /// `body` is the stage's code with its inlined stages expanded.
    pub fn of(schedule: &Schedule, id: StageId, body: &Body) -> Self {
        let Some(largest) = body.reads().max_by_key(|read| elements(&read.tensor)) else {
            return Self { axis: None, element_bytes: schedule[id].tensor.dtype().bytes() };
        };
        let extents = schedule[id].stage().extents();
        let axis = (0..extents.len()).rfind(|&axis| !extents[axis].is(1) && is_contiguous(largest, axis));
        Self { axis, element_bytes: largest.tensor.dtype().bytes() }
    }
}

/// How many threads take some loops, along which axis of the block, and in vectors of how many lanes.
#[derive(Clone, Copy)]
struct Share {
    threads: usize,
    binding: Binding,
    lanes: usize,
}

impl Share {
    fn scalars(threads: usize, binding: Binding) -> Self {
        Self { threads: threads.max(1), binding, lanes: 1 }
    }

    /// The iterations that all threads take in one round.
    fn width(self) -> usize {
        self.threads * self.lanes
    }
}

/// How a block's threads are arranged. All members of a kernel use the same arrangement.
#[derive(Clone, Copy)]
struct Arrangement {
    across: Share,
    along: Share,
}

impl Arrangement {
    /// The arrangement that suits the kernel's `main` member, which is the member with the most to do.
    fn choose(schedule: &Schedule, cluster: &Cluster, main: &Member, walk: &MemoryWalk, target: &Target) -> Self {
        let root_extents = schedule[cluster.root().id].stage().extents();
        let rows = product_of(cluster.shared.iter().map(|&axis| estimate(&root_extents[axis]))).max(1);
        let stage = schedule[main.id].stage();
        let is_dense_reduction = matches!(stage.form, Form::Reduce { .. }) && stage.control.is_none();
        let row_length = if is_dense_reduction { points(stage) / rows } else { 1 };

        if row_length >= MIN_SHARED_LENGTH {
            let walks_along_rows = |axis: usize| main.root_axis(axis, &cluster.shared).is_none();
            match walk.axis {
                Some(axis) if walks_along_rows(axis) => {
                    // A single row starts on a vector whatever its length.
                    let lanes = match rows {
                        1 => widest_lanes(walk.element_bytes),
                        _ => aligned_lanes(walk.element_bytes, &stage.extents()[axis]),
                    };
                    return Self::for_rows(rows, row_length, lanes, target);
                }
                _ if rows == 1 => return Self::for_rows(rows, row_length, 1, target),
                _ if rows < busy_threads(target) => return Self::for_columns(rows, row_length, target),
                _ => {}
            }
        }

        // Each row is left to one thread, or to one lane of a thread.
        let mut across = Share::scalars(usual_threads(target), Binding::ThreadX);
        let is_elementwise = cluster.producers().is_empty() && matches!(stage.form, Form::Map(_) | Form::Pieces { .. });
        if is_elementwise && rows >= MIN_VECTORIZED_BLOCKS * across.threads {
            across.lanes = widest_lanes(walk.element_bytes.min(schedule[main.id].tensor.dtype().bytes()));
        }
        Self { across, along: Share::scalars(1, Binding::ThreadY) }
    }

    /// For long rows that lie along memory, or for a single row.
    fn for_rows(rows: usize, row_length: usize, lanes: usize, target: &Target) -> Self {
        let vectors = row_length.div_ceil(lanes).min(MAX_COUNTED_VECTORS).next_power_of_two();
        let usual = (vectors / VECTORS_PER_THREAD).max(vectors.min(MIN_ROW_THREADS)).min(usual_threads(target));
        let to_fill_gpu = (busy_threads(target) / rows).next_power_of_two().min(vectors).min(most_threads(target));
        let threads = usual.max(to_fill_gpu);
        let block_rows = (usual_threads(target) / 2 / threads).min(rows);
        Self {
            across: Share::scalars(block_rows, Binding::ThreadY),
            along: Share { threads, binding: Binding::ThreadX, lanes },
        }
    }

    /// For long rows whose neighbours lie side by side in memory, as columns do, and which are too few to fill the GPU.
    fn for_columns(rows: usize, row_length: usize, target: &Target) -> Self {
        let block_rows = rows.next_power_of_two().min(WARP).min(most_threads(target));
        let wanted = (row_length / VECTORS_PER_THREAD).min(busy_threads(target) / rows + 1).next_power_of_two();
        let threads = wanted.max(MIN_COLUMN_THREADS).min(most_threads(target) / block_rows);
        Self { across: Share::scalars(block_rows, Binding::ThreadX), along: Share::scalars(threads, Binding::ThreadY) }
    }
}

/// The threads that keep the whole GPU's memory busy.
fn busy_threads(target: &Target) -> usize {
    target.threads() * BUSY_THREADS
}

pub(super) fn apply(schedule: &mut Schedule, cluster: &Cluster, target: &Target) -> Result<()> {
    let size_of = |member: &&Member| {
        let stage = schedule[member.id].stage();
        (points(stage), stage.extents().len())
    };
    let main = cluster.members.iter().max_by_key(size_of).unwrap_or(cluster.root());
    let walk = MemoryWalk::of(schedule, main.id, main.body(schedule));
    let arrangement = Arrangement::choose(schedule, cluster, main, &walk, target);
    if cluster.producers().is_empty() {
        let row_axes = row_axes_of_lone_stage(schedule, cluster, &walk, target);
        apply_to_lone_stage(schedule, main.id, &row_axes, arrangement)
    } else {
        apply_to_several_members(schedule, cluster, arrangement)
    }
}

/// The axes that a kernel of one stage shares out as its rows, outermost first.
fn row_axes_of_lone_stage(schedule: &Schedule, cluster: &Cluster, walk: &MemoryWalk, target: &Target) -> Vec<usize> {
    let scheduled = &schedule[cluster.root().id];
    let stage = scheduled.stage();
    let mut axes = cluster.shared.clone();
    if scheduled.tolerates_collisions() && target.tolerates_collisions(scheduled.tensor.dtype()) {
        axes.extend((0..stage.spatial_rank()).filter(|&axis| stage.dependence(axis) == Dependence::Collision));
        axes.sort_unstable();
    }
    // A reduction's threads follow its operand rather than its results.
    if matches!(stage.form, Form::Reduce { .. }) {
        axes.sort_by_key(|&axis| Some(axis) == walk.axis);
    }
    axes
}

/// With no producer that needs a box, the rows are fused into one long axis, which is cut into blocks.
fn apply_to_lone_stage(
    schedule: &mut Schedule,
    id: StageId,
    row_axes: &[usize],
    arrangement: Arrangement,
) -> Result<()> {
    let tensor = schedule[id].tensor.clone();
    let loops = schedule.all_loops(&tensor)?;
    let kernel = schedule.whole(&tensor)?;
    let mut nest = RowLoops::sort(schedule, id, &loops, row_axes, kernel)?;
    nest.across = Vec::from_iter(fuse(schedule, &nest.across)?);
    nest.anchor = make_grid(schedule, &mut nest.across, &[Some(arrangement.across.width())], nest.anchor)?;
    nest.share_out(schedule, arrangement)
}

/// Each block gets a box of rows, filled from the innermost shared axis out, and computes every member for that box.
fn apply_to_several_members(schedule: &mut Schedule, cluster: &Cluster, arrangement: Arrangement) -> Result<()> {
    let root = schedule[cluster.root().id].tensor.clone();
    let extents = schedule[cluster.root().id].stage().extents();
    let mut box_sizes = vec![None; extents.len()];
    let mut room = arrangement.across.width();
    for &axis in cluster.shared.iter().rev() {
        let size = estimate(&extents[axis]).clamp(1, room);
        box_sizes[axis] = Some(size);
        room /= size;
    }
    let mut root_loops = schedule.all_loops(&root)?;
    let kernel = schedule.whole(&root)?;
    let each_block = make_grid(schedule, &mut root_loops, &box_sizes, kernel)?;
    RowLoops::sort(schedule, cluster.root().id, &root_loops, &cluster.shared, each_block)?
        .share_out(schedule, arrangement)?;

    for producer in cluster.producers() {
        let tensor = schedule[producer.id].tensor.clone();
        schedule.compute_at(&tensor, each_block)?;
        let loops = schedule.all_loops(&tensor)?;
        let anchor = schedule.whole(&tensor)?;
        let row_axes: Vec<usize> = cluster.shared.iter().filter_map(|&axis| producer.axes[axis]).collect();
        RowLoops::sort(schedule, producer.id, &loops, &row_axes, anchor)?.share_out(schedule, arrangement)?;
    }
    Ok(())
}

/// A member's loops, from the outside in.
struct RowLoops {
    /// The loop directly around the others.
    anchor: Loop,
    across: Vec<Loop>,
    /// The loops within a row.
    within: Vec<SizedLoop>,
}

impl RowLoops {
    /// Reorders a stage's `loops`, which are one for each axis and directly inside `anchor`.
    ///
    /// Those that run once and do not reduce come first, then those of the `row_axes`, and then the rest.
    fn sort(schedule: &mut Schedule, id: StageId, loops: &[Loop], row_axes: &[usize], anchor: Loop) -> Result<Self> {
        let stage = schedule[id].stage();
        let mut once = Vec::new();
        let mut within = Vec::new();
        for (axis, extent) in stage.extents().into_iter().enumerate() {
            if row_axes.contains(&axis) {
                continue;
            }
            if axis < stage.spatial_rank() && extent.is(1) {
                once.push(loops[axis]);
            } else {
                within.push(SizedLoop { handle: loops[axis], extent });
            }
        }
        let across: Vec<Loop> = row_axes.iter().map(|&axis| loops[axis]).collect();
        reorder(schedule, &[&once[..], &across, &handles(&within)].concat())?;
        Ok(Self { anchor: once.last().copied().unwrap_or(anchor), across, within })
    }

    /// Binds the loops to threads, vectorizes one, and gives a reduction its accumulators.
    fn share_out(self, schedule: &mut Schedule, arrangement: Arrangement) -> Result<()> {
        let scheduled = &schedule[self.anchor.stage];
        let is_reduction = matches!(scheduled.stage().form, Form::Reduce { .. });
        let can_share_row = scheduled.stage().control.is_none() && arrangement.along.threads > 1;
        // A root that reduces may also have axes of its result that are not shared. Their loops stay serial, outside the reduction.
        let (mut along, serial): (Vec<SizedLoop>, Vec<SizedLoop>) =
            self.within.into_iter().partition(|sized| scheduled.nest[sized.handle.id].reduces == is_reduction);

        let mut outer = Vec::new();
        let mut vector = None;
        if let Some(mut rounds) = fuse(schedule, &self.across)? {
            vector = split_off(schedule, &mut rounds, arrangement.across.lanes)?;
            let threads = bind_off(schedule, &mut rounds, arrangement.across.threads, arrangement.across.binding)?;
            outer.push(rounds);
            outer.extend(threads);
        }
        outer.extend(handles(&serial));

        let mut inner = Vec::new();
        if can_share_row && let Some(mut rounds) = fuse(schedule, &handles(&along))? {
            vector = split_off(schedule, &mut rounds, arrangement.along.lanes)?;
            inner.extend(bind_off(schedule, &mut rounds, arrangement.along.threads, arrangement.along.binding)?);
            let length: Index = along.iter().map(|sized| &sized.extent).product();
            along = vec![SizedLoop { handle: rounds, extent: length.ceil_div(arrangement.along.width()) }];
        }
        inner.extend(vector);

        if is_reduction {
            let nest = ReductionNest { anchor: self.anchor, outer: &outer, reduced: along, inner: &inner };
            accumulate(schedule, nest, ASSUMED_TERMS)?;
        }
        if let Some(vector) = vector {
            schedule.vectorize(vector)?;
        }
        Ok(())
    }
}
