//! The primitive that reduces in two stages.

use tenweft_abi::{Error, Result, ensure};
use tenweft_te::Tensor;
use tenweft_te::ir::{Index, Var, factor_reduction};

use super::{Loop, LoopId, Mode, Schedule, StageId};

impl Schedule {
    /// Gives each iteration of a reduction's loop a partial result, in a new stage, and returns that stage.
    ///
    /// The new stage has a loop for each axis of the result, then a loop for `factored`, which may be parallel, and then
    /// the reduction's other loops. The old stage keeps `factored` as its only reduction loop.
    ///
    /// ```text
    /// for ko:                        for ko: for ki: partial[ko] += x[ko * 4 + ki]
    ///   for ki: y += x[ko * 4 + ki]  for ko: y += partial[ko]
    /// ```
    pub fn rfactor(&mut self, factored: Loop) -> Result<Tensor> {
        self.factor("rfactor", factored, false)
    }

    /// [`Self::rfactor`], with the loop for `factored` as the new stage's first. Each part's results then lie side by side.
    #[doc(hidden)]
    pub fn rfactor_first(&mut self, factored: Loop) -> Result<Tensor> {
        self.factor("rfactor_first", factored, true)
    }

    fn factor(&mut self, primitive: &'static str, factored: Loop, is_first: bool) -> Result<Tensor> {
        self.primitive(primitive, |schedule| {
            let loops = schedule.reduction_loops_to_factor(factored)?;
            let position = if is_first { 0 } else { schedule[factored.stage].tensor.rank() };
            let (partial, total) = schedule.factored_definitions(factored.stage, &loops, position)?;
            schedule.insert_partial(factored, &partial, total)?;
            let line = format!("{} -> {}", schedule.loop_name(factored), schedule.tensor_name(&partial));
            Ok((partial, line))
        })
    }

    /// `factored`, and then the other loops of its reduction. They move to the new stage, so they must still be plain.
    fn reduction_loops_to_factor(&self, factored: Loop) -> Result<Vec<LoopId>> {
        self.locate(factored)?;
        let stage = &self[factored.stage];
        let nest = &stage.nest;
        ensure!(nest[factored.id].reduces, "`{}` is not a reduction", self.loop_name(factored));

        let mut loops = vec![factored.id];
        loops.extend(nest.order.iter().filter(|&&id| nest[id].reduces && id != factored.id));
        let is_annotated = |&id: &LoopId| nest[id].mode != Mode::Serial || self.holds_something(factored.stage, id);
        if loops.iter().any(is_annotated) || stage.alignment.is_some() || !stage.redirects.is_empty() {
            let message = format!("the reduction of `{}` is already annotated, or reads a cache", stage.name);
            return Err(Error::invalid(message).help("apply `rfactor` right after splitting"));
        }
        Ok(loops)
    }

    /// The stage of partial results, whose further axes are `loops`, and the stage that combines those results.
    ///
    /// The first of `loops` becomes the axis at `position`.
    fn factored_definitions(&self, id: StageId, loops: &[LoopId], position: usize) -> Result<(Tensor, Tensor)> {
        let stage = &self[id];
        let rank = stage.tensor.rank();
        let axis_extents = stage.stage().extents();
        let loop_extents = stage.nest.extents(&axis_extents);

        let mut new_axes = Vec::new();
        let mut loop_values = vec![Index::default(); loop_extents.len()];
        for (axis, &loop_id) in (rank as u64..).zip(loops) {
            new_axes.push((stage.nest[loop_id].name.clone(), loop_extents[loop_id.0].clone()));
            loop_values[loop_id.0] = Var(axis).into();
        }
        loop_values[loops[0].0] = Index::axis(position);
        // The spatial loops are all at 0 here, so the tails that use a variable are those of the reduction.
        let mut tails = stage.nest.derive_axes(&mut loop_values, &loop_extents);
        tails.retain(|tail| !tail.vars().is_empty());

        // The first loops of a nest are the stage's axes.
        let mut old_axes = Index::axes(rank + 1);
        old_axes.remove(position);
        old_axes.extend_from_slice(&loop_values[rank..axis_extents.len()]);
        factor_reduction(stage.stage(), &format!("{}_partial", stage.name), &new_axes, position, &old_axes, &tails)
    }

    /// Puts `partial` between the factored stage and its producers, and redefines the factored stage as `total`.
    fn insert_partial(&mut self, factored: Loop, partial: &Tensor, total: Tensor) -> Result<()> {
        let id = factored.stage;
        let producers: Vec<StageId> = self[id].stage().inputs.iter().map(|input| self.id_of(input)).collect();
        let host = self[id].placement.host();
        let touched: Vec<StageId> = [id].into_iter().chain(host).chain(producers.iter().copied()).collect();
        self.checked(&touched, |schedule| {
            for &producer in &producers {
                schedule.edit(producer).consumers.retain(|&consumer| consumer != id);
            }
            let position = schedule[id].position.before(schedule.stages.len());
            let partial_id = schedule.add(partial.clone(), position, schedule[id].level);
            schedule.edit(partial_id).consumers.push(id);
            schedule.edit(partial_id).placement = schedule[id].placement;
            if let Some(host) = host {
                schedule.edit(host).attached.push(partial_id);
            }
            let stage = schedule.edit(id);
            stage.nest.keep_only_reduction(factored.id, total.rank());
            stage.definition = total;
        })
    }
}
