//! Users hold tensors and [`Loop`]s. This finds what each stands for in a schedule, or says why it cannot be used.

use tenweft_abi::{Error, Result, bail, count, ensure, list};
use tenweft_te::Tensor;

use super::{LoopId, Mode, Placement, Schedule, StageId};

/// One loop of one stage of a [`Schedule`]. Splitting or fusing the loop makes the handle stale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loop {
    /// Tells this loop from a loop of another schedule that has the same `stage` and `id`.
    serial: u64,
    pub(crate) stage: StageId,
    pub(crate) id: LoopId,
}

impl Schedule {
    /// A stage's loops, outermost first, or an error if there are not `N`.
    ///
    /// At first there is a loop for each axis of the shape, and then a loop for each axis that is reduced.
    pub fn loops<const N: usize>(&self, stage: impl AsRef<Tensor>) -> Result<[Loop; N]> {
        self.all_loops(&stage)?.try_into().map_err(|loops: Vec<Loop>| {
            let names = list(loops.iter().map(|&handle| self.loop_name(handle)));
            Error::invalid(format!("`{}` has {} ({names}), not {N}", stage.as_ref().name(), count(loops.len(), "loop")))
        })
    }

    /// [`Self::loops`], however many there are.
    pub fn all_loops(&self, stage: impl AsRef<Tensor>) -> Result<Vec<Loop>> {
        let whole = self.whole(stage)?;
        let inside = &self[whole.stage].nest.order[self.locate(whole)? + 1..];
        Ok(inside.iter().map(|&id| self.handle(whole.stage, id)).collect())
    }

    /// A loop of one iteration around all of a stage's loops: a place to compute or cache things at.
    pub fn whole(&self, stage: impl AsRef<Tensor>) -> Result<Loop> {
        let tensor = stage.as_ref();
        let id = self.with_loops(tensor)?;
        let outermost = match self[id].accumulator_of(tensor) {
            Some(accumulator) => accumulator.at,
            None => self[id].nest.order[0],
        };
        Ok(self.handle(id, outermost))
    }

    pub(super) fn handle(&self, stage: StageId, id: LoopId) -> Loop {
        Loop { serial: self[stage].nest[id].serial, stage, id }
    }

    /// The stage of any tensor in the schedule.
    pub(super) fn find(&self, tensor: &Tensor) -> Result<StageId> {
        let id = self.by_stage.get(&tensor.stage().id).copied();
        id.ok_or_else(|| Error::invalid(format!("{tensor} is not part of this schedule")))
    }

    /// The tensor by which the schedule's stages know `tensor`. It is another one only if the graph was rewritten.
    pub(super) fn current(&self, tensor: &Tensor) -> Result<Tensor> {
        let stage = &self[self.find(tensor)?];
        if stage.accumulator_of(tensor).is_some() {
            return Ok(tensor.clone());
        }
        Ok(stage.tensor.siblings().swap_remove(tensor.output()))
    }

    /// The stage of a tensor that a kernel computes, or of a handle that `cache_write` returned.
    pub(super) fn with_definition(&self, tensor: &Tensor) -> Result<StageId> {
        ensure!(!tensor.stage().is_given(), "{tensor} is an input, and is not computed");
        ensure!(!tensor.stage().is_exchanged(), "{tensor} is a collective, and has no loops");
        ensure!(tensor.stage().has_loops(), "{tensor} is given by a loop, and no kernel computes it");
        self.find(tensor)
    }

    /// The stage of a tensor that a kernel computes.
    pub(super) fn computed(&self, tensor: &Tensor) -> Result<StageId> {
        let id = self.with_definition(tensor)?;
        if self[id].accumulator_of(tensor).is_some() {
            bail!("`{}` is a part of `{}`", self.tensor_name(tensor), self[id].name);
        }
        Ok(id)
    }

    /// The stage whose loops compute `tensor`.
    pub(super) fn with_loops(&self, tensor: &Tensor) -> Result<StageId> {
        let id = self.leader(self.with_definition(tensor)?);
        ensure!(self[id].placement != Placement::Inline, "`{}` is inlined, so it has no loops", self[id].name);
        Ok(id)
    }

    /// A live loop's position in its stage's order. The loop that [`Self::whole`] gives is at 0.
    pub(super) fn locate(&self, handle: Loop) -> Result<usize> {
        let is_known = self.stages.get(handle.stage.0).is_some_and(|stage| stage.nest.has(handle.id, handle.serial));
        ensure!(is_known, "the loop belongs to another schedule");
        let stage = &self[handle.stage];
        let name = || self.loop_name(handle);
        match stage.placement {
            Placement::Inline => bail!("`{}` is gone, since its stage is inlined", name()),
            Placement::Follows(leader) => {
                bail!("`{}` is gone: its group uses the loops of `{}`", name(), self[leader].name)
            }
            Placement::Root | Placement::At(..) => stage.nest.position(handle.id).ok_or_else(|| {
                let error = Error::invalid(format!("`{}` was split, fused or factored out", name()));
                error.help("use the loops that replaced it")
            }),
        }
    }

    /// [`Self::locate`], for any loop but the one that [`Self::whole`] gives.
    pub(super) fn locate_real(&self, handle: Loop) -> Result<usize> {
        let position = self.locate(handle)?;
        ensure!(position > 0, "`{}` is only a place to compute or cache at", self.loop_name(handle));
        Ok(position)
    }

    /// [`Self::locate_real`], for a loop that has not been unrolled, vectorized or the like.
    pub(super) fn locate_serial(&self, handle: Loop) -> Result<usize> {
        let position = self.locate_real(handle)?;
        let mode = self[handle.stage].nest[handle.id].mode;
        ensure!(mode == Mode::Serial, "`{}` is already {mode}", self.loop_name(handle));
        Ok(position)
    }
}
