//! What must hold of a schedule, checked after each change for the kernels that it touched.

use rustc_hash::FxHashSet;
use tenweft_abi::{Error, Result, bail, ensure};

use super::{LoopId, Mode, Placement, Schedule, Scope, StageId};

/// Lowering recurses once for each level.
const MAX_DEPTH: usize = 32;

impl Schedule {
    /// Applies `change`, which may add stages and edit only `touched`, and undoes it if it makes the schedule wrong.
    pub(super) fn checked<T>(&mut self, touched: &[StageId], change: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let saved: Vec<_> = touched.iter().map(|&id| (id, self[id].clone())).collect();
        let (stage_count, name_count) = (self.stages.len(), self.names.len());
        let mut roots: Vec<StageId> = touched.iter().map(|&id| self.root_of(id)).collect();
        let result = change(self);
        roots.extend(touched.iter().map(|&id| self.root_of(id)));
        roots.sort_unstable();
        roots.dedup();
        let verdict = roots.into_iter().try_for_each(|root| self.verify(root));
        if verdict.is_err() {
            saved.into_iter().for_each(|(id, stage)| *self.edit(id) = stage);
            self.stages.truncate(stage_count);
            self.names.drain(name_count..).for_each(|(_, tensor)| _ = self.by_stage.remove(&tensor.stage().id));
        }
        verdict.map(|()| result)
    }

    /// The stage, the one that it is computed at, and so on outward.
    pub(super) fn enclosing(&self, id: StageId) -> impl Iterator<Item = StageId> {
        std::iter::successors(Some(self.leader(id)), |&inner| {
            if let Placement::At(host, _) = self[inner].placement { Some(host) } else { None }
        })
    }

    /// The stage whose kernel computes this one.
    pub(crate) fn root_of(&self, id: StageId) -> StageId {
        self.enclosing(id).last().unwrap_or(id)
    }

    /// A stage and all that are computed inside it.
    pub(crate) fn nested_in(&self, root: StageId) -> Vec<StageId> {
        let (mut all, mut next) = (vec![root], 0);
        while let Some(&host) = all.get(next) {
            all.extend(&self[host].attached);
            next += 1;
        }
        all
    }

    fn verify(&self, root: StageId) -> Result<()> {
        for id in self.nested_in(root) {
            self.verify_modes(id)?;
            self.verify_tensorized(id)?;
            self.verify_slots(id)?;
            if let Placement::At(host, at) = self[id].placement {
                ensure!(self.enclosing(id).count() <= MAX_DEPTH, "stages would be nested more than {MAX_DEPTH} deep");
                ensure!(
                    !self[id].is_shared() || self[host].is_cooperative(),
                    "`{}` is shared by a block's threads, and `{}` is not, so it cannot be computed there",
                    self[id].name,
                    self[host].name
                );
                let outside = |&reader: &StageId| !self.is_inside(reader, host, at) && self.reads(reader, id);
                if let Some(reader) = self.readers(id).iter().find(|reader| outside(reader)) {
                    let (name, place) = (&self[id].name, self.loop_name(self.handle(host, at)));
                    let message = format!(
                        "`{name}` would be computed at `{place}`, where `{}` cannot see it",
                        self[*reader].name
                    );
                    return Err(
                        Error::invalid(message).help("every reader must be inside that loop: place the readers first")
                    );
                }
            }
        }
        if self[root].followers.is_empty() { Ok(()) } else { self.verify_group(root) }
    }

    fn verify_modes(&self, id: StageId) -> Result<()> {
        let stage = &self[id];
        for &own in &stage.nest.order {
            let name = || self.loop_name(self.handle(id, own));
            match stage.nest[own].mode {
                Mode::Vectorized if own != stage.nest.innermost() => {
                    return Err(Error::invalid(format!(
                        "`{}` would be vectorized, and is not the innermost loop",
                        name()
                    ))
                    .help("`reorder` the loops first"));
                }
                Mode::Vectorized if self.holds_something(id, own) => {
                    bail!("nothing can be computed or cached at `{}` if it is vectorized", name())
                }
                // A global cache is filled by a launch of its own.
                Mode::Parallel
                    if matches!(stage.placement, Placement::At(..)) && stage.scope != Some(Scope::Global) =>
                {
                    bail!("`{}` cannot be parallel while `{}` is computed inside another stage", name(), stage.name)
                }
                Mode::Bound(binding) if stage.nest.bindings().any(|other| other.0 != own && other.1 == binding) => {
                    return Err(
                        Error::invalid(format!("`{}` has two loops for {binding}", stage.name)).help("`fuse` them")
                    );
                }
                Mode::Bound(binding) if matches!(stage.placement, Placement::At(..)) => {
                    ensure!(
                        binding.is_thread(),
                        "`{}` cannot be bound to blocks while `{}` is computed inside another stage",
                        name(),
                        stage.name
                    );
                    ensure!(
                        stage.scope.is_none_or(|scope| scope == Scope::Shared),
                        "`{}` cannot be bound to threads, since `{}` is not a shared cache",
                        name(),
                        stage.name
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether `reader` runs within an iteration of the loop `at` of `host`.
    fn is_inside(&self, reader: StageId, host: StageId, at: LoopId) -> bool {
        let nest = &self[host].nest;
        // A global cache is filled before the kernel starts.
        let mut chain = self.enclosing(reader).take_while(|&id| self[id].scope != Some(Scope::Global));
        reader == host
            || chain.any(|id| matches!(self[id].placement, Placement::At(outer, own) if outer == host && nest.position(own) >= nest.position(at)))
    }

    /// The stages with loops that may read this one, looking through inlined ones.
    pub(super) fn readers(&self, id: StageId) -> Vec<StageId> {
        let (mut pending, mut seen, mut readers) = (vec![id], FxHashSet::default(), Vec::new());
        while let Some(producer) = pending.pop() {
            for consumer in self[producer].consumers.iter().map(|&it| self.leader(it)).filter(|&it| seen.insert(it)) {
                if self[consumer].placement == Placement::Inline { &mut pending } else { &mut readers }.push(consumer);
            }
        }
        readers
    }

    fn reads(&self, reader: StageId, producer: StageId) -> bool {
        // A cache that is not read now will be again once what lies between is inlined.
        let caches = self[reader].redirects.iter().map(|(_, cache)| cache);
        self.sources(reader).iter().chain(caches).any(|source| self.id_of(source) == producer)
    }

    /// A group's kernel runs at one moment, so nothing that needs one member may be needed by another.
    fn verify_group(&self, leader: StageId) -> Result<()> {
        let positions = self.members(leader).map(|id| self[id].position.in_graph());
        let (first, last) = positions.fold((usize::MAX, 0), |(first, last), own| (first.min(own), last.max(own)));
        ensure!(
            self.exchanges.range(first..last).next().is_none(),
            "a collective lies between the stages of the group of `{}`, and all ranks must keep their order",
            self[leader].name
        );
        self.needed_from_level(leader).map(drop)
    }

    /// Gives a group one level, the lowest of its members', and keeps what it needs from lying above that.
    pub(super) fn level_group(&mut self, leader: StageId) -> Result<()> {
        let (level, needed) = self.needed_from_level(leader)?;
        needed.into_iter().for_each(|id| self.edit(id).level = level);
        Ok(())
    }

    /// A group's lowest level, and its members with what they need from that level up. Only those can lead back to it.
    fn needed_from_level(&self, leader: StageId) -> Result<(usize, Vec<StageId>)> {
        let level = self.members(leader).map(|id| self[id].level).min().unwrap_or_default();
        // With each stage, the stored one through which the group needs it.
        let (mut pending, mut seen, mut needed) = (vec![(leader, None::<StageId>)], FxHashSet::default(), Vec::new());
        while let Some((id, through)) = pending.pop() {
            needed.extend(self.members(id));
            let inputs = self.members(id).flat_map(|member| &self[member].stage().inputs);
            for input in inputs.chain(self[id].redirects.iter().map(|(_, cache)| cache)) {
                let input = self.leader(self.id_of(input));
                if let (true, Some(between)) = (input == leader, through) {
                    let (between, group) = (&self[between].name, &self[leader].name);
                    bail!("`{between}` needs one stage of the group of `{group}`, and is needed by another");
                }
                let through = through.or((self[input].placement != Placement::Inline).then_some(input));
                if input != leader && self[input].level >= level && seen.insert((input, through.is_some())) {
                    pending.push((input, through));
                }
            }
        }
        Ok((level, needed))
    }
}
