//! Works out how a GPU's threads run an instance together: which of them take part, how far in they must stay in step, and
//! whether they write atomically or run a matrix instruction. It only fills in the [`Instance`], and builds no statements.

use tenweft_abi::{Result, Scalar};
use tenweft_te::Reducer;
use tenweft_te::ir::{Body, Builder, Code, Combiner, Dependence, Index, Kind};

use super::{Threads, fragments};
use crate::lower::draft::Draft;
use crate::lower::draft::instance::{Accumulator, Instance};
use crate::lower::draft::symbols::Buffers;
use crate::lower::ir::{Access, BufferId, Teamwork};
use crate::schedule::{LoopId, Placement, Scheduled, StageId};
use crate::{Schedule, Scope};

pub(in crate::lower::draft) fn arrange(
    draft: &mut Draft<'_>,
    threads: Threads,
    instance: &mut Instance<'_>,
) -> Result<()> {
    let schedule = draft.schedule;
    let id = instance.stage;
    let scheduled = &schedule[id];
    if scheduled.is_cooperative() {
        instance.nest.threads = threads;
        instance.nest.conditions.extend(idle_conditions(scheduled, threads));
    }

    if instance.is_unguarded && instance.combiner.is_some_and(Combiner::is_sum) {
        instance.nest.harmless = harmless_conditions(instance, &draft.buffers);
    }

    let has_barriers = |at: LoopId| schedule.attached_at(id, at).iter().any(|&producer| schedule[producer].is_shared());
    instance.nest.converged = instance.nest.position_after_last(|level| level.source.is_some_and(has_barriers));
    if instance.nest.has_reducing_threads() {
        add_accumulator_for_threads(instance);
    }

    let collides =
        scheduled.nest.bindings().any(|(bound, _)| scheduled.nest[bound].dependence == Dependence::Collision);
    if collides
        && let Some(base) = scheduled.read_base()
        && let Some(reducer) = scheduled.stage().form.scatter_reducer()
    {
        instance.code = only_the_term(&instance.code, draft.buffers.whole(schedule, base), reducer);
        instance.teamwork = Teamwork::Atomic(reducer);
    } else if collides {
        instance.teamwork = Teamwork::Colliding;
    }

    if scheduled.nest.tensorized().is_some() {
        fragments::tensorize(instance, threads, draft.target)
            .map_err(|error| error.context(format!("tensorize: `{}`", scheduled.name)))?;
    }
    Ok(())
}

/// Along an axis that the stage does not bind, only the first thread does the work.
fn idle_conditions(scheduled: &Scheduled, threads: Threads) -> Vec<Index> {
    let nest = &scheduled.nest;
    let mut conditions = Vec::new();
    for axis in 0..3 {
        let is_bound = nest.bindings().any(|(_, binding)| binding.is_thread() && binding.axis() == axis);
        let is_team = axis == 0 && nest.tensorized().is_some();
        if !is_bound
            && !is_team
            && let Some(thread) = threads.var(axis)
        {
            conditions.push(-Index::from(thread));
        }
    }
    conditions
}

/// Whether the stage `id` gathers its results in an accumulator, and all that its `body` reads is in shared caches at its own loops.
pub(in crate::lower::draft) fn computes_whole_tiles(schedule: &Schedule, id: StageId, body: &Body) -> bool {
    !schedule[id].accumulators.is_empty()
        && schedule[id].stage().control.is_none()
        && body.reads().all(|read| {
            let source = &schedule[schedule.id_of(&read.tensor)];
            source.scope == Some(Scope::Shared) && matches!(source.placement, Placement::At(host, _) if host == id)
        })
}

/// The conditions that fail just where all factors of a plain product leave their tensors. The caches hold zeros there.
fn harmless_conditions(instance: &Instance<'_>, buffers: &Buffers) -> Vec<Index> {
    if !instance.code.multiplies_two_elements() {
        return Vec::new();
    }
    let mut harmless = instance.nest.conditions.clone();
    for load in instance.code.reads() {
        let is_inside = Index::inside(&load.indices, &buffers[load.buffer].shape);
        harmless.retain(|condition| is_inside.contains(condition));
    }
    harmless
}

/// The partial results of threads that share a reduction meet in an accumulator of their own, which all of them must reach.
fn add_accumulator_for_threads(instance: &mut Instance<'_>) {
    let mut position = instance.nest.levels.iter().position(|level| level.reduces).unwrap_or_default();
    if let Some(outermost) = instance.accumulators.first() {
        position = position.min(outermost.position);
    }
    instance.accumulators.insert(0, Accumulator { position, scope: Scope::Local });
    instance.nest.converged = instance.nest.converged.max(position + 1);
}

/// Rewrites the code of a reducing scatter, such as `base[..] + term`, to compute only the term.
fn only_the_term(code: &Code<Access>, base: BufferId, reducer: Reducer) -> Code<Access> {
    let identity = match reducer.identity(code.nodes[code.results[0].0].dtype).as_scalar() {
        Some(identity) if reducer != Reducer::Sum => identity,
        // Adding -0 changes no value, and adding 0 would change -0.
        _ => Scalar::Float(-0.0),
    };
    let mut builder = Builder::default();
    let mut values = Vec::new();
    for node in &code.nodes {
        let value = match &node.kind {
            Kind::Read(old) | Kind::Lookup(old, _) if old.buffer == base => {
                builder.push(node.dtype, Kind::Constant(identity))
            }
            _ => builder.copy(node, &values, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone())),
        };
        values.push(value);
    }
    builder.finish(vec![values[code.results[0].0]])
}
