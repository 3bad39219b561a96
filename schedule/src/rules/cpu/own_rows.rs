//! Gives each thread rows of its own in a recurrence whose [rows are independent](crate::row_axes).
//!
//! Every kernel of the step is cut into the same tasks, along the rows alone. A thread then takes its task through all
//! steps, with its states in its own cache, and never waits for another thread.

use rustc_hash::FxHashMap;
use tenweft_te::ir::{Form, Recurrence};

use super::blocks::{TASK_WORK, VECTOR_GRAIN};
use super::{Cluster, Context, SERIAL_WORK};
use crate::Schedule;
use crate::estimate::{bytes, estimate, parallel_axes};
use crate::row_axes::StepReads;
use crate::schedule::StageId;

/// With fewer rows than this in a task, a product's tile would fetch its weights too often.
const MIN_PRODUCT_ROWS: usize = 4;
/// The rows in a task with a product, if the number of rows is a run-time size without a hint.
const RUN_TIME_PRODUCT_ROWS: usize = 12;
/// What a task writes in one step stays in one part in this many of L2.
const WRITTEN_L2_SHARE: usize = 4;
/// A task reads all of the weights that rows share, and those must stay in one part in this many of L2.
const WEIGHTS_L2_SHARE: usize = 2;
/// The share of the time for which every thread must have a task.
const MIN_BALANCE: f64 = 0.8;

/// How a kernel of a step is cut into tasks.
#[derive(Clone, Copy)]
pub(super) struct OwnRows {
    /// The axis of the kernel's root that goes along the rows.
    pub axis: usize,
    pub rows_per_task: usize,
}

impl OwnRows {
    /// Whether a task computes each member for its whole rows at once, which it does if the members then stay in the cache.
    ///
    /// A narrow block would write down its columns, and the processor would fetch ahead into the rows of the next task. Each
    /// step would then take those lines away from another core.
    pub fn are_one_block(self, schedule: &Schedule, cluster: &Cluster, context: &Context<'_>) -> bool {
        let rows = estimate(&schedule[cluster.root().id].stage().extents()[self.axis]);
        let tasks = rows.div_ceil(self.rows_per_task).max(1);
        cluster.inner_bytes / tasks <= context.target.l2_bytes() / WRITTEN_L2_SHARE
    }
}

/// The cut of each stage with loops, in each recurrence that gains from one.
pub(super) fn choose(schedule: &Schedule, context: &Context<'_>) -> FxHashMap<StageId, OwnRows> {
    let mut cuts = FxHashMap::default();
    for recurrence in schedule.recurrences() {
        cuts.extend(of_recurrence(schedule, context, recurrence).unwrap_or_default());
    }
    cuts
}

fn of_recurrence(
    schedule: &Schedule,
    context: &Context<'_>,
    recurrence: &Recurrence,
) -> Option<Vec<(StageId, OwnRows)>> {
    let reads = StepReads::of(schedule, recurrence)?;
    let work = reads.hosts.iter().map(|&host| context.fusion.work(schedule, host)).fold(0, usize::saturating_add);
    if work.saturating_mul(estimate(&recurrence.length)) <= SERIAL_WORK {
        return None;
    }
    let first = schedule.leader(schedule.id_of(&recurrence.states.first()?.next));
    for axis in parallel_axes(schedule[first].stage()) {
        let Some(axes) = reads.row_axes(schedule, FxHashMap::from_iter([(first, axis)])) else { continue };
        let step = Step { schedule, context, axes: &axes, work };
        let Some(rows_per_task) = step.rows_per_task(first) else { continue };
        let pays = step.shared_weight_bytes() <= context.target.l2_bytes() / WEIGHTS_L2_SHARE;
        if context.picker.pick(first, "own-rows", pays, [!pays]) {
            return Some(axes.into_iter().map(|(host, axis)| (host, OwnRows { axis, rows_per_task })).collect());
        }
    }
    None
}

/// A step, and the axis along the rows of each of its stages with loops.
struct Step<'a> {
    schedule: &'a Schedule,
    context: &'a Context<'a>,
    axes: &'a FxHashMap<StageId, usize>,
    work: usize,
}

impl Step<'_> {
    /// `None` if the rows, of which the stage `first` has all, do not keep the threads busy.
    fn rows_per_task(&self, first: StageId) -> Option<usize> {
        let target = self.context.target;
        let extent = &self.schedule[first].stage().extents()[self.axes[&first]];
        let rows = estimate(extent).max(1);
        let is_vectorized =
            |(&host, axis): (&StageId, &usize)| parallel_axes(self.schedule[host].stage()).last() == Some(axis);
        let grain = if self.axes.iter().any(is_vectorized) { VECTOR_GRAIN } else { 1 };
        let has_product = self.shared_weight_bytes() > 0;
        if extent.is_guessed() {
            let for_work = TASK_WORK / (self.work / rows).max(1);
            return Some(if has_product { RUN_TIME_PRODUCT_ROWS } else { for_work.max(1) }.next_multiple_of(grain));
        }

        let members = self.axes.keys().flat_map(|&host| self.schedule.members(host));
        let written = members.map(|member| bytes(&self.schedule[member].tensor)).fold(0, usize::saturating_add);
        let turns = (written / target.threads()).div_ceil(target.l2_bytes() / WRITTEN_L2_SHARE).max(1);
        let least_rows = if has_product { MIN_PRODUCT_ROWS } else { 1 };
        let rows_per_task = rows.div_ceil(turns * target.threads()).max(least_rows).next_multiple_of(grain);
        let time_of_all_threads =
            rows.div_ceil(rows_per_task).next_multiple_of(target.threads()) * rows_per_task.min(rows);
        (rows as f64 >= MIN_BALANCE * time_of_all_threads as f64).then_some(rows_per_task)
    }

    /// The bytes of the tensors from outside that the step's reductions read whole for each row.
    fn shared_weight_bytes(&self) -> usize {
        let mut total: usize = 0;
        for (&host, &axis) in self.axes {
            if !matches!(self.schedule[host].stage().form, Form::Reduce { .. }) {
                continue;
            }
            for read in self.schedule.resolved(host)[0].reads() {
                if read.tensor.stage().within < self.schedule.within(host) && !read.moves_with(axis) {
                    total = total.saturating_add(bytes(&read.tensor));
                }
            }
        }
        total
    }
}
