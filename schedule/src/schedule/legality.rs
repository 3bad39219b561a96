//! What must hold of a schedule. After each change, only the kernels that the change touched are checked.

use rustc_hash::FxHashSet;
use tenweft_abi::{Error, Result, bail, ensure};

use super::{Binding, LoopId, Mode, Placement, Schedule, Scope, StageId};

/// Lowering recurses once for each stage that is computed inside another.
const MAX_DEPTH: usize = 32;

impl Schedule {
    /// Applies `change`, and undoes it if it makes the schedule wrong. It may add stages, and edit only `touched` ones.
    pub(super) fn checked<T>(&mut self, touched: &[StageId], change: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let saved: Vec<_> = touched.iter().map(|&id| (id, self[id].clone())).collect();
        let stage_count = self.stages.len();
        let name_count = self.names.len();

        // A stage may move from one kernel to another, so the kernels both before and after are checked.
        let mut roots: Vec<StageId> = touched.iter().map(|&id| self.root_of(id)).collect();
        let result = change(self);
        roots.extend(touched.iter().map(|&id| self.root_of(id)));
        roots.sort_unstable();
        roots.dedup();
        let Some(error) = roots.into_iter().find_map(|root| self.verify_kernel(root).err()) else { return Ok(result) };

        for (id, stage) in saved {
            *self.edit(id) = stage;
        }
        self.stages.truncate(stage_count);
        for (_, tensor) in self.names.drain(name_count..) {
            self.by_stage.remove(&tensor.stage().id);
        }
        Err(error)
    }

    /// The stage, then the stage at whose loop it is computed, and so on outward.
    pub(super) fn enclosing(&self, id: StageId) -> impl Iterator<Item = StageId> {
        std::iter::successors(Some(self.leader(id)), |&inner| self[inner].placement.host())
    }

    /// The stage whose kernel computes this one.
    pub(crate) fn root_of(&self, id: StageId) -> StageId {
        self.enclosing(id).last().unwrap_or(id)
    }

    /// A stage, and all stages that are computed inside its loops.
    pub(crate) fn nested_in(&self, root: StageId) -> Vec<StageId> {
        let mut nested = vec![root];
        let mut next = 0;
        while let Some(&host) = nested.get(next) {
            nested.extend(&self[host].attached);
            next += 1;
        }
        nested
    }

    /// The stages with loops that may read this one, directly or through inlined stages.
    pub(super) fn readers(&self, id: StageId) -> Vec<StageId> {
        let mut pending = vec![id];
        let mut seen = FxHashSet::default();
        let mut readers = Vec::new();
        while let Some(producer) = pending.pop() {
            for &consumer in &self[producer].consumers {
                let consumer = self.leader(consumer);
                if !seen.insert(consumer) {
                    continue;
                }
                match self[consumer].placement {
                    Placement::Inline => pending.push(consumer),
                    _ => readers.push(consumer),
                }
            }
        }
        readers
    }

    fn verify_kernel(&self, root: StageId) -> Result<()> {
        for id in self.nested_in(root) {
            for &loop_id in &self[id].nest.order {
                self.verify_mode(id, loop_id)?;
            }
            self.verify_tensorized(id)?;
            self.verify_slots(id)?;
            if let Placement::At(host, at) = self[id].placement {
                self.verify_attachment(id, host, at)?;
            }
        }
        if !self[root].followers.is_empty() {
            self.verify_group(root)?;
        }
        Ok(())
    }

    fn verify_mode(&self, id: StageId, loop_id: LoopId) -> Result<()> {
        let stage = &self[id];
        let name = || self.loop_name(self.handle(id, loop_id));
        match stage.nest[loop_id].mode {
            Mode::Vectorized if loop_id != stage.nest.innermost() => {
                let message = format!("`{}` would be vectorized, and is not the innermost loop", name());
                Err(Error::invalid(message).help("`reorder` the loops first"))
            }
            Mode::Vectorized if self.holds_something(id, loop_id) => {
                bail!("nothing can be computed or cached at `{}` if it is vectorized", name())
            }
            // A global cache may be parallel, since a launch of its own fills it.
            Mode::Parallel if stage.placement.host().is_some() && stage.scope != Some(Scope::Global) => {
                bail!("`{}` cannot be parallel while `{}` is computed inside another stage", name(), stage.name)
            }
            Mode::Bound(binding) => self.verify_binding(id, loop_id, binding),
            _ => Ok(()),
        }
    }

    fn verify_binding(&self, id: StageId, loop_id: LoopId, binding: Binding) -> Result<()> {
        let stage = &self[id];
        if stage.nest.bindings().any(|(other_loop, other_binding)| other_loop != loop_id && other_binding == binding) {
            return Err(Error::invalid(format!("`{}` has two loops for {binding}", stage.name)).help("`fuse` them"));
        }
        if stage.placement.host().is_none() {
            return Ok(());
        }
        let name = || self.loop_name(self.handle(id, loop_id));
        if !binding.is_thread() {
            bail!("`{}` cannot be bound to blocks while `{}` is computed inside another stage", name(), stage.name);
        }
        if stage.scope.is_some_and(|scope| scope != Scope::Shared) {
            bail!("`{}` cannot be bound to threads, since `{}` is not a shared cache", name(), stage.name);
        }
        Ok(())
    }

    /// Checks a stage that is computed at the loop `at` of `host`.
    fn verify_attachment(&self, id: StageId, host: StageId, at: LoopId) -> Result<()> {
        let name = &self[id].name;
        ensure!(self.enclosing(id).count() <= MAX_DEPTH, "stages would be nested more than {MAX_DEPTH} deep");
        if self[id].is_shared() && !self[host].is_cooperative() {
            let host_name = &self[host].name;
            bail!("`{name}` is shared by a block's threads, and `{host_name}` is not, so it cannot be computed there");
        }
        for reader in self.readers(id) {
            if !self.runs_inside(reader, host, at) && self.reads(reader, id) {
                let place = self.loop_name(self.handle(host, at));
                let reader_name = &self[reader].name;
                let message = format!("`{name}` would be computed at `{place}`, where `{reader_name}` cannot see it");
                let advice = "every reader must be inside that loop: place the readers first";
                return Err(Error::invalid(message).help(advice));
            }
        }
        Ok(())
    }

    /// Whether `reader` runs within an iteration of the loop `at` of `host`.
    fn runs_inside(&self, reader: StageId, host: StageId, at: LoopId) -> bool {
        if reader == host {
            return true;
        }
        let nest = &self[host].nest;
        for id in self.enclosing(reader) {
            // A global cache is filled before the kernel starts.
            if self[id].scope == Some(Scope::Global) {
                return false;
            }
            if let Placement::At(outer, place) = self[id].placement
                && outer == host
            {
                return nest.position(place) >= nest.position(at);
            }
        }
        false
    }

    fn reads(&self, reader: StageId, producer: StageId) -> bool {
        // A cache counts even while nothing reads it, since inlining a stage between the two would make it read again.
        let caches = self[reader].redirects.iter().map(|(_, cache)| cache);
        self.sources(reader).iter().chain(caches).any(|source| self.id_of(source) == producer)
    }

    /// A group's kernel runs at one moment, so no collective and no stored stage may have to run between its members.
    fn verify_group(&self, leader: StageId) -> Result<()> {
        let places = || self.members(leader).map(|id| self[id].position.in_graph());
        let between = places().min().unwrap_or_default()..places().max().unwrap_or_default();
        ensure!(
            self.barriers.range(between).next().is_none(),
            "a collective or a measurement lies between the stages of the group of `{}`, which must keep their order",
            self[leader].name
        );
        self.needed_by_group(leader)?;
        Ok(())
    }

    /// Gives a group one level, the lowest of its members', and lowers the stages that it needs to that level.
    pub(super) fn level_group(&mut self, leader: StageId) -> Result<()> {
        let level = self.lowest_level(leader);
        for id in self.needed_by_group(leader)? {
            self.edit(id).level = level;
        }
        Ok(())
    }

    fn lowest_level(&self, leader: StageId) -> usize {
        self.members(leader).map(|id| self[id].level).min().unwrap_or_default()
    }

    /// A group's members, and the stages that they need from the group's lowest level up. It is an error if one of those
    /// is stored and needs the group in turn. No stage of a lower level can need the group, so the search stops there.
    fn needed_by_group(&self, leader: StageId) -> Result<Vec<StageId>> {
        let level = self.lowest_level(leader);
        // Each pending stage comes with the first stored stage on the path from the group to it, if there is one.
        let mut pending: Vec<(StageId, Option<StageId>)> = vec![(leader, None)];
        let mut seen = FxHashSet::default();
        let mut needed = Vec::new();
        while let Some((id, stored_between)) = pending.pop() {
            needed.extend(self.members(id));
            let inputs = self.members(id).flat_map(|member| &self[member].stage().inputs);
            let caches = self[id].redirects.iter().map(|(_, cache)| cache);
            for input in inputs.chain(caches) {
                let producer = self.leader(self.id_of(input));
                if producer == leader {
                    let Some(between) = stored_between else { continue };
                    let group = &self[leader].name;
                    bail!(
                        "`{}` needs one stage of the group of `{group}`, and is needed by another",
                        self[between].name
                    );
                }
                let is_stored = self[producer].placement != Placement::Inline;
                let stored_between = stored_between.or(is_stored.then_some(producer));
                if self[producer].level >= level && seen.insert((producer, stored_between.is_some())) {
                    pending.push((producer, stored_between));
                }
            }
        }
        Ok(needed)
    }
}
