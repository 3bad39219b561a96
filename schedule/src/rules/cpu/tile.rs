//! Gives a kernel its loops: blocks of the root, which are the tasks, with each member computed in a block.

use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Dependence, Form, Index};

use super::{Cluster, Member, SERIAL_WORK};
use super::{contraction, reduction};
use crate::rules::estimate::{estimate, product, real_axes, stride, var};
use crate::rules::inline::Fusion;
use crate::rules::steps::reorder;
use crate::schedule::StageId;
use crate::{Loop, Schedule};

/// Scalar instructions in a task: about two microseconds, against tens of nanoseconds to claim it.
const TASK_WORK: usize = 1 << 16;
/// What a block's members may hold together: half of any L1.
const BLOCK_BYTES: usize = 16 << 10;
/// A block is a multiple of this along the vectorized axis: four vectors of the widest target.
const BLOCK_GRAIN: usize = 64;

/// The loops that a stage has for one block.
pub(super) struct Inner {
    /// One for each axis.
    pub loops: Vec<Loop>,
    /// The loop directly around them.
    pub anchor: Loop,
}

/// How one of the root's loops is cut up.
pub(super) struct Cut {
    /// Its position among the root's loops.
    pub axis: usize,
    /// The iterations in a task.
    pub task: usize,
    /// The iterations in a block, if a task has several.
    pub block: Option<usize>,
}

pub(super) fn apply(schedule: &mut Schedule, cluster: &Cluster, fusion: &Fusion, target: &Target) -> Result<()> {
    let root = schedule[cluster.members[0].id].tensor.clone();
    let (mut loops, mut extents, mut shared) =
        (schedule.all_loops(&root)?, root.stage().extents(), cluster.shared.clone());
    if cluster.members.len() == 1 && matches!(root.stage().form, Form::Map(_)) {
        fuse_contiguous(schedule, cluster.members[0].id, &mut loops, &mut extents)?;
        shared = (0..loops.len()).filter(|&axis| !extents[axis].is(1)).collect();
    }
    let cuts = contraction::cuts(cluster, &extents, target).unwrap_or_else(|| {
        let vectorized = match root.stage().form {
            Form::Reduce { .. } => reduction::vector_axis(schedule, cluster.members[0].id, target),
            _ => extents.iter().rposition(|extent| !extent.is(1)),
        };
        plain_cuts(cluster, &shared, &extents, vectorized)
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
    if cluster.work > SERIAL_WORK || extents.iter().any(|extent| extent.as_constant().is_none()) {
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
                product.apply(schedule, fusion, &inner, reused_by_blocks(member, product.column), target)?
            }
            (_, Form::Reduce { .. }) => reduction::apply(schedule, member.id, &inner, target)?,
            _ if member.id == cluster.members[0].id => vectorize_last(schedule, &inner.loops, &extents)?,
            _ => vectorize_last(schedule, &inner.loops, &schedule[member.id].stage().extents())?,
        }
    }
    Ok(())
}

fn vectorize_last(schedule: &mut Schedule, loops: &[Loop], extents: &[Index]) -> Result<()> {
    let Some(last) = extents.iter().rposition(|extent| !extent.is(1)) else { return Ok(()) };
    if schedule[loops[last].stage].nest[loops[last].id].dependence != Dependence::None {
        return Ok(());
    }
    reorder(schedule, &[&loops[last + 1..], &[loops[last]]].concat())?;
    schedule.vectorize(loops[last])
}

/// Fuses neighbouring loops that every read walks as one, so that short rows still fill vectors.
fn fuse_contiguous(
    schedule: &mut Schedule,
    id: StageId,
    loops: &mut Vec<Loop>,
    extents: &mut Vec<Index>,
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
                loops[outer] = schedule.fuse(loops[outer], next)?;
                extents[outer] = extents.remove(outer + 1) * &extents[outer];
            }
        }
    }
    Ok(())
}

/// Blocks that are filled from the innermost shared axis out, until they hold a task's work or fill the L1 cache.
fn plain_cuts(cluster: &Cluster, shared: &[usize], extents: &[Index], vectorized: Option<usize>) -> Vec<Cut> {
    let points = product(shared.iter().map(|&axis| estimate(&extents[axis]))).max(1);
    let mut room = (TASK_WORK / (cluster.work / points).max(1))
        .min(BLOCK_BYTES.checked_div(cluster.inner_bytes.div_ceil(points)).unwrap_or(usize::MAX));
    let mut cuts = Vec::new();
    for &axis in shared.iter().rev() {
        let grain = if Some(axis) == vectorized { BLOCK_GRAIN } else { 1 };
        let task = (room / grain).max(1) * grain;
        room /= estimate(&extents[axis]).clamp(1, task);
        cuts.insert(0, Cut { axis, task, block: None });
    }
    cuts
}
