//! Gives a kernel its outer loops, and hands each member to the rule for its kind of stage.
//!
//! ```text
//! parallel for each task:       a part of the root along the shared axes
//!   for each block:             a task is one block, unless a product asks for more
//!     the loops of each producer, over what the block needs of it
//!     the loops of the root, over the block
//! ```

use std::ops::Range;

use tenweft_abi::Result;
use tenweft_te::ir::{Form, Index};

use super::blocks::{self, Cut};
use super::own_rows::OwnRows;
use super::product::PackingLoops;
use super::{Cluster, Context, Member, SERIAL_WORK, elementwise, product_blocks, reduction};
use crate::estimate::limit;
use crate::rules::steps::reorder;
use crate::{Loop, Schedule};

/// A kernel with this much work is close enough to the threshold that the tuner tries it both serial and parallel.
const DOUBTFUL_WORK: Range<usize> = SERIAL_WORK / 8..SERIAL_WORK * 8;

/// The loops that a member has for one block.
pub(super) struct MemberLoops {
    /// One loop for each axis, except that [`elementwise::fuse_contiguous`] may have fused some.
    pub loops: Vec<Loop>,
    /// The extent of each loop over the whole stage, not over the block.
    pub extents: Vec<Index>,
    /// The loop directly around them.
    pub anchor: Loop,
    /// The position of the loop over the [`elementwise::transposed_axis`].
    pub transposed: Option<usize>,
}

impl MemberLoops {
    /// The loops of a member that no primitive has split or reordered yet.
    fn of(schedule: &Schedule, member: &Member) -> Result<Self> {
        let scheduled = &schedule[member.id];
        Ok(Self {
            loops: schedule.all_loops(&scheduled.tensor)?,
            extents: scheduled.stage().extents(),
            anchor: schedule.whole(&scheduled.tensor)?,
            transposed: elementwise::transposed_axis(schedule, member),
        })
    }
}

/// The root's loops around a block, each list outermost first.
#[derive(Default)]
struct OuterLoops {
    tasks: Vec<Loop>,
    blocks: Vec<Loop>,
}

pub(super) fn apply(
    schedule: &mut Schedule,
    cluster: &Cluster,
    own_rows: Option<OwnRows>,
    context: &Context<'_>,
) -> Result<()> {
    let root = cluster.root();
    let mut root_loops = MemberLoops::of(schedule, root)?;
    let kernel = root_loops.anchor;
    // These are positions among the root's loops, which are its axes unless some are fused.
    let mut shared = cluster.shared.clone();
    let mut task = kernel;
    if let Some(OwnRows { axis, rows_per_task }) = own_rows {
        (task, root_loops.loops[axis]) = schedule.split(root_loops.loops[axis], rows_per_task)?;
        root_loops.extents[axis] = rows_per_task.into();
        reorder(schedule, &[&[task], &root_loops.loops[..]].concat())?;
        schedule.parallel(task)?;
    } else if cluster.producers().is_empty()
        && matches!(schedule[root.id].stage().form, Form::Map(_) | Form::Pieces { .. })
    {
        elementwise::fuse_contiguous(schedule, root, &mut root_loops)?;
        shared = (0..root_loops.loops.len()).filter(|&position| !root_loops.extents[position].is(1)).collect();
    }

    let cuts = match product_blocks::choose(cluster, context, &root_loops.extents) {
        Some(_) if own_rows.is_some_and(|rows| rows.are_one_block(schedule, cluster, context)) => Vec::new(),
        Some(cuts) => cuts,
        None => blocks::choose(schedule, cluster, context, &root_loops, &shared),
    };
    let outer = split_into_blocks(schedule, &mut root_loops, &cuts)?;
    if own_rows.is_none() && should_run_in_parallel(cluster, context, &root_loops, &outer) {
        for &task in &outer.tasks {
            schedule.parallel(task)?;
        }
    }

    let task = outer.tasks.last().copied().unwrap_or(task);
    let block = outer.blocks.last().copied().unwrap_or(task);
    root_loops.anchor = block;
    let mut all_loops = vec![root_loops];
    for producer in cluster.producers() {
        schedule.compute_at(schedule[producer.id].tensor.clone(), block)?;
        all_loops.push(MemberLoops::of(schedule, producer)?);
    }

    for (member, loops) in cluster.members.iter().zip(&all_loops) {
        if let Some(product) = &member.product {
            let blocks_share_columns =
                block != task && member.root_axis(product.tile.column, &cluster.shared).is_none();
            let around_blocks = if blocks_share_columns { Some(task) } else { None };
            product.apply(schedule, context, loops, &PackingLoops { kernel, around_blocks })?;
        } else if matches!(schedule[member.id].stage().form, Form::Reduce { .. }) {
            reduction::apply(schedule, member, loops, context)?;
        } else {
            elementwise::apply(schedule, member, loops, context)?;
        }
    }
    Ok(())
}

/// Splits the loops over tasks and blocks off the root's loops, and moves them outside. It leaves the loops within a block in `root`.
fn split_into_blocks(schedule: &mut Schedule, root: &mut MemberLoops, cuts: &[Cut]) -> Result<OuterLoops> {
    let mut outer = OuterLoops::default();
    for cut in cuts {
        let inner = &mut root.loops[cut.axis];
        // `None` stands for an extent without a limit, which is always split.
        let mut extent = limit(&root.extents[cut.axis]);
        if extent.is_none_or(|extent| extent > cut.task) {
            let (tasks, within_task) = schedule.split(*inner, cut.task)?;
            outer.tasks.push(tasks);
            *inner = within_task;
            extent = Some(cut.task);
        }
        if let Some(block) = cut.block
            && extent.is_none_or(|extent| extent > block)
        {
            let (blocks, within_block) = schedule.split(*inner, block)?;
            outer.blocks.push(blocks);
            *inner = within_block;
        }
    }
    reorder(schedule, &[&outer.tasks[..], &outer.blocks, &root.loops].concat())?;
    Ok(outer)
}

fn should_run_in_parallel(cluster: &Cluster, context: &Context<'_>, root: &MemberLoops, outer: &OuterLoops) -> bool {
    let is_large = cluster.work > SERIAL_WORK || root.extents.iter().any(Index::is_guessed);
    let is_doubtful = DOUBTFUL_WORK.contains(&cluster.work) && !outer.tasks.is_empty();
    let alternative = if is_doubtful { Some(!is_large) } else { None };
    context.picker.pick(cluster.root().id, "parallel", is_large, alternative)
}
