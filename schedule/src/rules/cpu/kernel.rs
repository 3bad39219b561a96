//! Gives a kernel its loops: blocks of the root, which are the tasks, with each member computed in a block.

use std::ops::Range;

use tenweft_abi::Result;
use tenweft_te::ir::{Dependence, Form, Index};

use super::{Cluster, Context, Member, SERIAL_WORK, blocks, reduction};
use crate::estimate::{elements, estimate, is_contiguous, real_axes, stride, var};
use crate::lower::lane_count;
use crate::rules::steps::reorder;
use crate::schedule::StageId;
use crate::{Loop, Schedule};

/// A block is a multiple of this along the vectorized axis: four vectors of the widest target.
const BLOCK_GRAIN: usize = 64;
/// A block that is transposed has whole cache lines both ways.
const TRANSPOSED_GRAIN: usize = 16;
/// This many strided loads that lie side by side are one transpose in registers.
pub(super) const TRANSPOSED: usize = 4;
/// The vectors that are computed side by side, if each is one long chain: a function or two, and little else.
const CHAINS: usize = 4;
const CHAIN_COSTS: Range<usize> = 16..40;
/// The most columns in a task of a sum down them: a page of `f32`.
const MAX_COLUMNS: usize = 1024;

/// The loops that a stage has for one block.
pub(super) struct Inner {
    /// One for each axis.
    pub loops: Vec<Loop>,
    /// The loop directly around them.
    pub anchor: Loop,
}

/// Loops around a block, at which a product may pack its right operand.
pub(super) struct Outer {
    /// One that is outside several blocks that read the same part of it.
    pub reused: Option<Loop>,
    /// The one around the whole kernel.
    pub kernel: Loop,
}

pub(super) fn apply(schedule: &mut Schedule, cluster: &Cluster, context: &Context<'_>) -> Result<()> {
    let id = cluster.members[0].id;
    let root = schedule[id].tensor.clone();
    let (mut loops, mut extents, mut shared) =
        (schedule.all_loops(&root)?, schedule[id].stage().extents(), cluster.shared.clone());
    let mut across = transposed_axis(schedule, id);
    if cluster.members.len() == 1 && matches!(root.stage().form, Form::Map(_)) {
        fuse_contiguous(schedule, id, &mut loops, &mut extents, &mut across)?;
        shared = (0..loops.len()).filter(|&axis| !extents[axis].is(1)).collect();
    }
    let cuts = blocks::of_products(cluster, context, &extents).unwrap_or_else(|| {
        let mut grains = vec![1; extents.len()];
        across.into_iter().for_each(|axis| grains[axis] = TRANSPOSED_GRAIN);
        if matches!(schedule[id].stage().form, Form::Reduce { .. }) {
            if let Some(axis) = reduction::vector_axis(schedule, id, context.target) {
                let share = estimate(&extents[axis]).div_ceil(context.target.threads()).clamp(1, MAX_COLUMNS);
                grains[axis] = if cluster.members.len() == 1 { share } else { 1 }.next_multiple_of(BLOCK_GRAIN);
            }
        } else if let Some(last) = extents.iter().rposition(|extent| !extent.is(1)) {
            grains[last] = BLOCK_GRAIN;
        }
        let reductions =
            cluster.members.iter().filter(|it| matches!(schedule[it.id].stage().form, Form::Reduce { .. }));
        let lanes_of = |it: &Member| it.root_axis(reduction::vector_axis(schedule, it.id, context.target)?, &shared);
        if let Some(axis) = reductions.max_by_key(|it| it.work).and_then(lanes_of) {
            grains[axis] = grains[axis].max(BLOCK_GRAIN);
        }
        blocks::plain(cluster, context, &shared, &extents, &grains)
    });

    let (mut tasks, mut blocks) = (Vec::new(), Vec::new());
    for cut in cuts {
        let mut extent = extents[cut.axis].clone();
        for (factor, outer_loops) in [(Some(cut.task), &mut tasks), (cut.block, &mut blocks)] {
            if let Some(factor) =
                factor.filter(|&factor| extent.as_constant().is_none_or(|extent| extent > factor as i128))
            {
                let (outer, inner) = schedule.split(loops[cut.axis], factor)?;
                outer_loops.push(outer);
                (loops[cut.axis], extent) = (inner, factor.into());
            }
        }
    }
    reorder(schedule, &[&tasks[..], &blocks, &loops].concat())?;
    let is_shared_out = cluster.work > SERIAL_WORK || extents.iter().any(|extent| extent.as_constant().is_none());
    let is_close = (SERIAL_WORK / 8..SERIAL_WORK * 8).contains(&cluster.work) && !tasks.is_empty();
    if context.picker.pick(id, "parallel", is_shared_out, is_close.then_some(!is_shared_out)) {
        tasks.iter().try_for_each(|&task| schedule.parallel(task))?;
    }
    let task = tasks.last().copied().unwrap_or(schedule.whole(&root)?);
    let block = blocks.last().copied().unwrap_or(task);

    let mut inners = vec![Inner { loops, anchor: block }];
    for member in &cluster.members[1..] {
        let tensor = schedule[member.id].tensor.clone();
        schedule.compute_at(&tensor, block)?;
        inners.push(Inner { loops: schedule.all_loops(&tensor)?, anchor: schedule.whole(&tensor)? });
    }
    for (member, inner) in cluster.members.iter().zip(inners) {
        let reused_by_blocks = |member: &Member, column| {
            (block != task && member.root_axis(column, &cluster.shared).is_none()).then_some(task)
        };
        match (&member.product, &schedule[member.id].stage().form) {
            (Some(product), _) => {
                let outer =
                    Outer { reused: reused_by_blocks(member, product.tile.column), kernel: schedule.whole(&root)? };
                product.apply(schedule, context, &inner, &outer)?
            }
            (_, Form::Reduce { .. }) => reduction::apply(schedule, member.id, &inner, context)?,
            _ if member.id == id => vectorize_last(schedule, context, &inner.loops, &extents, across)?,
            _ => {
                let (extents, across) = (schedule[member.id].stage().extents(), transposed_axis(schedule, member.id));
                vectorize_last(schedule, context, &inner.loops, &extents, across)?;
            }
        }
    }
    Ok(())
}

/// The axis along which a large operand of a map lies in memory, if that is not the map's own last.
fn transposed_axis(schedule: &Schedule, id: StageId) -> Option<usize> {
    let (stage, body) = (schedule[id].stage(), schedule.resolved(id).pop()?);
    let mut axes = real_axes(stage);
    let last = axes.pop().filter(|_| matches!(stage.form, Form::Map(_)))?;
    let strided = body.reads().filter(|read| stride(read, last).is_some_and(|it| estimate(&it) >= TRANSPOSED));
    let largest = strided.max_by_key(|read| elements(&read.tensor))?;
    axes.into_iter().rfind(|&axis| is_contiguous(largest, axis) && estimate(&stage.extents()[axis]) >= TRANSPOSED)
}

/// `across` is the position of the loop of the [`transposed_axis`].
fn vectorize_last(
    schedule: &mut Schedule,
    context: &Context<'_>,
    loops: &[Loop],
    extents: &[Index],
    across: Option<usize>,
) -> Result<()> {
    let Some(last) = extents.iter().rposition(|extent| !extent.is(1)) else { return Ok(()) };
    if schedule[loops[last].stage].nest[loops[last].id].dependence != Dependence::None {
        return Ok(());
    }
    reorder(schedule, &[&loops[last + 1..], &[loops[last]]].concat())?;
    let id = loops[last].stage;
    let body = schedule.resolved(id).remove(0);
    let lanes = lane_count(&body, context.target.vector_bytes());
    let Some(across) = across.filter(|&across| across < last) else {
        let is_long = extents[last].as_constant().is_some_and(|extent| extent >= (4 * CHAINS * lanes) as i128);
        let is_chain =
            CHAIN_COSTS.contains(&body.cost()) && is_long && matches!(schedule[id].stage().form, Form::Map(_));
        let chains = if is_chain { context.picker.pick(id, "chains", CHAINS, [2, 1]) } else { 1 };
        if chains == 1 || elements(&schedule[id].tensor).saturating_mul(body.cost()) < SERIAL_WORK / 8 {
            return schedule.vectorize(loops[last]);
        }
        let (_, step) = schedule.split(loops[last], chains * lanes)?;
        let (vectors, vector) = schedule.split(step, lanes)?;
        schedule.unroll(vectors)?;
        return schedule.vectorize(vector);
    };
    let width = context.picker.pick(id, "width", TRANSPOSED_GRAIN, [lanes, 2 * TRANSPOSED_GRAIN]);
    let (lines, columns) = schedule.split(loops[across], TRANSPOSED)?;
    let (rows, vector) = schedule.split(loops[last], width)?;
    reorder(schedule, &[&loops[across + 1..last], &[rows, lines, columns, vector]].concat())?;
    schedule.unroll(columns)?;
    schedule.vectorize(vector)
}

/// Fuses neighbouring loops that every read walks as one, so that short rows still fill vectors.
///
/// `followed` is the position of a loop, and then of the one that it became part of.
fn fuse_contiguous(
    schedule: &mut Schedule,
    id: StageId,
    loops: &mut Vec<Loop>,
    extents: &mut Vec<Index>,
    followed: &mut Option<usize>,
) -> Result<()> {
    let (body, axes) = (schedule.resolved(id).remove(0), real_axes(schedule[id].stage()));
    let tested =
        |axis| body.index_values().chain(body.reads().flat_map(|read| &read.checks)).any(|index| index.uses(var(axis)));
    let shape = extents.clone();
    for pair in axes.windows(2).rev() {
        let (outer, inner) = (pair[0], pair[1]);
        let walks_on = |read| stride(read, inner).is_some_and(|step| stride(read, outer) == Some(step * &shape[inner]));
        if !tested(outer) && !tested(inner) && body.reads().all(walks_on) {
            for _ in outer..inner {
                let next = loops.remove(outer + 1);
                followed.iter_mut().filter(|place| **place > outer).for_each(|place| *place -= 1);
                loops[outer] = schedule.fuse(loops[outer], next)?;
                extents[outer] = extents.remove(outer + 1) * &extents[outer];
            }
        }
    }
    Ok(())
}
