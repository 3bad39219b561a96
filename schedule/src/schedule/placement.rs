//! The primitives that say where a stage is computed.

use tenweft_abi::{Error, Result, bail, ensure};
use tenweft_te::Tensor;
use tenweft_te::ir::Form;

use super::{Loop, Placement, Schedule, StageId};

impl Schedule {
    /// Computes each element of a stage where it is read, and stores nothing.
    ///
    /// An output cannot be inlined, nor can a reduction of more than 16 terms or of tuples.
    pub fn compute_inline(&mut self, stage: impl AsRef<Tensor>) -> Result<()> {
        self.primitive("compute_inline", |schedule| {
            let id = schedule.movable(stage.as_ref())?;
            schedule.check_can_inline(id)?;
            schedule.place(id, Placement::Inline)?;
            Ok(((), schedule[id].name.clone()))
        })
    }

    fn check_can_inline(&self, id: StageId) -> Result<()> {
        let stage = &self[id];
        let name = &stage.name;
        if matches!(stage.stage().form, Form::Reduce { .. }) && stage.stage().written_out().is_none() {
            let error = Error::invalid(format!("`{name}` is a reduction"));
            return Err(error.help("use `compute_at` its reader's innermost loop"));
        }
        ensure!(stage.scope.is_none(), "`{name}` is a cache");
        if !stage.attached.is_empty() || !stage.redirects.is_empty() {
            bail!("other stages are computed or cached for `{name}`");
        }
        Ok(())
    }

    /// Computes, at the start of each iteration of a consumer's loop, the part of a stage that the iteration reads.
    ///
    /// Parts that do not overlap get a buffer each. Every reader of the stage must be inside the loop.
    ///
    /// ```text
    /// for i in 0..8       for io in 0..2
    ///   a[i] = ...          for i in 0..4
    /// for io in 0..2          a[i] = ...
    ///   for ii in 0..4      for ii in 0..4
    ///     b[...] = ...        b[io * 4 + ii] = a[ii] + 1
    /// ```
    pub fn compute_at(&mut self, stage: impl AsRef<Tensor>, at: Loop) -> Result<()> {
        self.primitive("compute_at", |schedule| {
            let tensor = stage.as_ref();
            let id = schedule.with_definition(tensor)?;
            schedule.locate(at)?;
            let name = schedule.tensor_name(tensor);
            let place = schedule.loop_name(at);
            if schedule[id].accumulator_of(tensor).is_some() {
                schedule.move_accumulator(id, tensor, at)?;
            } else {
                schedule.movable(tensor)?;
                ensure!(schedule.enclosing(at.stage).all(|outer| outer != id), "`{place}` is inside `{name}` itself");
                schedule.place(id, Placement::At(at.stage, at.id))?;
            }
            Ok(((), format!("{name} {place}")))
        })
    }

    /// Computes all of a stage in a kernel of its own, as a new schedule does.
    pub fn compute_root(&mut self, stage: impl AsRef<Tensor>) -> Result<()> {
        self.primitive("compute_root", |schedule| {
            let id = schedule.movable(stage.as_ref())?;
            schedule.place(id, Placement::Root)?;
            Ok(((), schedule[id].name.clone()))
        })
    }

    /// Computes element-wise stages of one shape in the loops of the first, and stores each of them.
    ///
    /// ```text
    /// for i: c[i] = f(x[i])       for i: c[i] = f(x[i])
    /// for i: h[i] = g(c[i])              h[i] = g(c[i])
    /// ```
    pub fn group(&mut self, stages: impl IntoIterator<Item: AsRef<Tensor>>) -> Result<()> {
        self.primitive("group", |schedule| {
            let ids = stages.into_iter().map(|stage| schedule.computed(stage.as_ref())).collect::<Result<Vec<_>>>()?;
            schedule.form_group(&ids)?;
            let names: Vec<&str> = ids.iter().map(|&id| schedule[id].name.as_str()).collect();
            Ok(((), names.join(" ")))
        })
    }

    /// Makes the stages followers of the first one, or of its leader if the first one is in a group already.
    fn form_group(&mut self, ids: &[StageId]) -> Result<()> {
        let Some(&first) = ids.first() else { bail!("no stages are given") };
        let leader = self.leader(first);
        self.check_suits_group(leader, leader)?;
        let mut joining: Vec<StageId> = Vec::new();
        for &id in ids {
            self.check_suits_group(id, leader)?;
            if self.leader(id) != leader && !joining.contains(&id) {
                self.check_can_follow(id)?;
                joining.push(id);
            }
        }
        self.checked(&[&[leader], &joining[..]].concat(), |schedule| {
            for &id in &joining {
                schedule.edit(id).placement = Placement::Follows(leader);
                schedule.edit(leader).followers.push(id);
            }
        })?;
        self.level_group(leader)
    }

    fn check_suits_group(&self, id: StageId, leader: StageId) -> Result<()> {
        let stage = &self[id];
        let name = &stage.name;
        if let Some(reason) = stage.reason_to_stand_alone() {
            bail!("`{name}` {reason}, so it has a kernel of its own");
        }
        ensure!(stage.scope.is_none(), "`{name}` is a cache");
        ensure!(matches!(stage.stage().form, Form::Map(_)), "`{name}` is not element-wise");
        if stage.tensor.shape() != self[leader].tensor.shape() {
            bail!("{} and {} differ in shape", self[leader].tensor, stage.tensor);
        }
        if self.within(id) != self.within(leader) {
            bail!("`{}` and `{name}` are not in the step of the same loop", self[leader].name);
        }
        if matches!(stage.placement, Placement::Inline | Placement::At(..)) {
            bail!("`{name}` is inlined or computed at a loop");
        }
        Ok(())
    }

    /// A follower loses its own loops, so nothing may have been done to them.
    fn check_can_follow(&self, id: StageId) -> Result<()> {
        let stage = &self[id];
        ensure!(!stage.is_in_group(), "`{}` is in another group", stage.name);
        let is_untouched = stage.nest.is_plain()
            && stage.attached.is_empty()
            && stage.redirects.is_empty()
            && stage.accumulators.is_empty();
        ensure!(is_untouched, "`{}` is scheduled already; list it first", stage.name);
        Ok(())
    }

    /// The stage of a tensor that need not be stored whole.
    fn movable(&self, tensor: &Tensor) -> Result<StageId> {
        let id = self.computed(tensor)?;
        let stage = &self[id];
        if let Some(reason) = stage.reason_to_stand_alone() {
            bail!("`{}` {reason}, so all of it is stored", stage.name);
        }
        ensure!(!stage.is_output, "`{}` is an output, so all of it is stored", stage.name);
        ensure!(!stage.is_in_group(), "`{}` is in a group, so all of it is stored", stage.name);
        Ok(id)
    }

    fn place(&mut self, id: StageId, placement: Placement) -> Result<()> {
        let old_host = self[id].placement.host();
        let new_host = placement.host();
        let mut touched: Vec<StageId> = [Some(id), old_host, new_host].into_iter().flatten().collect();
        if self[id].placement == Placement::Inline {
            // What an inlined stage reads may be computed inside its readers, and would be out of reach after the move.
            touched.extend(self.readers(id));
        }
        self.checked(&touched, |schedule| {
            if let Some(host) = old_host {
                schedule.edit(host).attached.retain(|&other| other != id);
            }
            if let Some(host) = new_host {
                schedule.edit(host).attached.push(id);
            }
            schedule.edit(id).placement = placement;
        })
    }
}
