//! Works out how a GPU's threads run an instance together.

use tenweft_abi::Scalar;
use tenweft_te::ir::{Body, Builder, Dependence, Index, Kind, Node, Op, Read, Var};

use super::draft::Draft;
use super::instance::Instance;
use super::ir::{Access, BufferId, Teamwork};
use crate::Scope;
use crate::schedule::{LoopId, Placement};

impl Instance<'_> {
    /// `body` is the instance's, over the stage's axes.
    pub fn join_threads(&mut self, draft: &mut Draft<'_>, body: &Body) {
        let (schedule, scheduled) = (draft.schedule, &draft.schedule[self.stage]);
        let nest = &scheduled.nest;
        if scheduled.is_cooperative() {
            self.threads = draft.threads;
        }
        // Along an axis that the stage does not bind, one thread does the work.
        let is_bound = |axis: usize| {
            nest.bindings().any(|(_, binding)| binding.is_thread() && binding.axis() == axis)
                || axis == 0 && nest.tensorized().is_some()
        };
        let idle = (0..3).filter(|&axis| !is_bound(axis)).filter_map(|axis| self.threads[axis]);
        self.conditions.extend(idle.map(|thread| -Index::from(thread)));

        let is_own_tile = |read: &Read| {
            let source = &schedule[schedule.id_of(&read.tensor)];
            source.scope == Some(Scope::Shared)
                && matches!(source.placement, Placement::At(host, _) if host == self.stage)
        };
        self.is_unguarded =
            !self.accumulators.is_empty() && scheduled.stage().control.is_none() && body.reads().all(is_own_tile);
        draft.unguarded.extend(self.is_unguarded.then_some(self.stage));

        let is_factor = |node: &Node<Access>| matches!(node.kind, Kind::Read(_) | Kind::Apply(Op::Cast, _));
        if self.is_unguarded && self.sums_products && self.code.nodes.iter().rev().skip(1).all(is_factor) {
            // The caches hold zeros past their tensors' ends.
            let ends = |load: &Access| Index::inside(&load.indices, &draft.buffers[load.buffer.0].shape);
            self.harmless = self
                .conditions
                .iter()
                .filter(|it| self.code.reads().all(|load| ends(load).contains(it)))
                .cloned()
                .collect();
        }

        let has_barriers = |at: LoopId| schedule.attached_at(self.stage, at).iter().any(|&it| schedule[it].is_shared());
        self.converged =
            self.levels.iter().rposition(|level| level.source.is_some_and(has_barriers)).map_or(0, |last| last + 1);
        if self.reducing_threads().next().is_some() {
            // The threads' partial results meet in an accumulator of their own, which all of them must reach.
            let first = self.levels.iter().position(|level| level.reduces).unwrap_or_default();
            let start = self.accumulators.first().map_or(first, |&(start, _)| start.min(first));
            self.accumulators.insert(0, (start, Scope::Local));
            self.converged = self.converged.max(start + 1);
        }
        let collides = nest.bindings().any(|(own, _)| nest[own].dependence == Dependence::Collision);
        if let Some(base) = scheduled.read_base().filter(|_| collides) {
            self.add_atomically(draft.whole(base));
        }
        if nest.tensorized().is_some() {
            draft.take_matrix(self);
        }
    }

    /// The threads that share a loop of the reduction.
    pub fn reducing_threads(&self) -> impl Iterator<Item = Var> {
        self.levels.iter().filter(|level| level.reduces).filter_map(|level| level.thread)
    }

    /// Makes a scatter-add compute only what it adds to `base`.
    fn add_atomically(&mut self, base: BufferId) {
        let (mut builder, mut values) = (Builder::default(), Vec::new());
        for node in &self.code.nodes {
            values.push(match &node.kind {
                // Adding -0 changes no value.
                Kind::Read(old) | Kind::Lookup(old, _) if old.buffer == base => {
                    builder.push(node.dtype, Kind::Constant(Scalar::Float(-0.0)))
                }
                _ => builder.copy(node, &values, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone())),
            });
        }
        (self.code, self.teamwork) = (builder.finish(vec![values[self.code.results[0].0]]), Teamwork::Atomic);
    }
}
