//! The primitives that reshape one stage's loops.

use tenweft_abi::{Error, Result, bail, ensure};

use super::{Loop, LoopId, Mode, Placement, Schedule, StageId};

/// Keeps every product of factors and sizes within an index's range.
const MAX_FACTOR: usize = 1 << 40;

impl Schedule {
    /// Replaces a loop by an outer one and an inner one of `factor` iterations, which need not divide its extent.
    ///
    /// What was computed or cached at the loop moves to the inner one.
    ///
    /// ```text
    /// for i in 0..10      for io in 0..3
    ///                       for ii in 0..min(4, 10 - io * 4)
    /// ```
    pub fn split(&mut self, parent: Loop, factor: usize) -> Result<(Loop, Loop)> {
        self.primitive("split", |s| {
            let position = s.locate_serial(parent)?;
            ensure!(
                (1..=MAX_FACTOR).contains(&factor),
                "the factor of `{}` is {factor}, and must be from 1 to 2^40",
                s.loop_name(parent)
            );
            let (outer, inner) = s.edit(parent.stage).nest.split(position, factor);
            s.move_attachments(parent, inner);
            let (outer, inner) = (s.handle(parent.stage, outer), s.handle(parent.stage, inner));
            Ok(((outer, inner), format!("{} {factor} -> {}", s.loop_name(parent), s.loop_names(&[outer, inner]))))
        })
    }

    /// Replaces a loop and the one directly inside it by one loop.
    ///
    /// ```text
    /// for i in 0..3       for ij in 0..15    # i = ij // 5, j = ij % 5
    ///   for j in 0..5
    /// ```
    pub fn fuse(&mut self, outer: Loop, inner: Loop) -> Result<Loop> {
        self.primitive("fuse", |s| {
            let (position, next) = (s.locate_serial(outer)?, s.locate_serial(inner)?);
            let (first, second, nest) = (s.loop_name(outer), s.loop_name(inner), &s[outer.stage].nest);
            if outer.stage != inner.stage || next != position + 1 {
                return Err(
                    Error::invalid(format!("`{second}` is not directly inside `{first}`")).help("`reorder` them first")
                );
            }
            ensure!(
                nest[outer.id].reduces == nest[inner.id].reduces,
                "only one of `{first}` and `{second}` is a reduction"
            );
            ensure!(
                !s.holds_something(outer.stage, outer.id),
                "something is computed or cached between `{first}` and `{second}`"
            );
            let fused = s.edit(outer.stage).nest.fuse(position);
            s.move_attachments(inner, fused);
            let fused = s.handle(outer.stage, fused);
            Ok((fused, format!("{first} {second} -> {}", s.loop_name(fused))))
        })
    }

    /// Puts loops of one stage in this order, outermost first, in the places that they hold. The rest stay.
    pub fn reorder(&mut self, loops: impl IntoIterator<Item = Loop>) -> Result<()> {
        let loops: Vec<Loop> = loops.into_iter().collect();
        self.primitive("reorder", |s| {
            let Some(&Loop { stage, .. }) = loops.first() else { bail!("no loops are given") };
            let mut places = Vec::new();
            for &handle in &loops {
                let place = s.locate_real(handle)?;
                ensure!(handle.stage == stage, "`{}` is not a loop of `{}`", s.loop_name(handle), s[stage].name);
                ensure!(!places.contains(&place), "`{}` is listed twice", s.loop_name(handle));
                places.push(place);
            }
            places.sort_unstable();
            s.checked(&[stage], |s| {
                places.iter().zip(&loops).for_each(|(&place, it)| s.edit(stage).nest.order[place] = it.id)
            })?;
            Ok(((), s.loop_names(&loops)))
        })
    }

    /// Writes out a loop's iterations. A loop that would make thousands of statements, or has no constant limit, stays a loop.
    pub fn unroll(&mut self, handle: Loop) -> Result<()> {
        self.annotate("unroll", handle, Mode::Unrolled)
    }

    /// Runs the innermost loop, of any extent, in vectors of the target's width. The last vector is masked.
    ///
    /// A reduction's loop gets a partial result in each lane; they are combined at the end.
    pub fn vectorize(&mut self, handle: Loop) -> Result<()> {
        self.annotate("vectorize", handle, Mode::Vectorized)
    }

    /// Shares a loop's iterations among threads. Several parallel loops of a stage make one grid of tasks.
    ///
    /// Each task runs the serial loops around it, and what is computed at them, for itself.
    pub fn parallel(&mut self, handle: Loop) -> Result<()> {
        self.annotate("parallel", handle, Mode::Parallel)
    }

    fn annotate(&mut self, primitive: &'static str, handle: Loop, mode: Mode) -> Result<()> {
        self.primitive(primitive, |s| {
            s.locate_serial(handle)?;
            if mode == Mode::Parallel && s[handle.stage].nest[handle.id].reduces {
                let message =
                    format!("`{}` is a reduction, so its iterations write the same elements", s.loop_name(handle));
                return Err(
                    Error::invalid(message).help("choose a loop over the result, or reduce in two stages (rfactor)")
                );
            }
            s.checked(&[handle.stage], |s| s.edit(handle.stage).nest.set_mode(handle.id, mode))?;
            Ok(((), s.loop_name(handle)))
        })
    }

    fn locate_real(&self, handle: Loop) -> Result<usize> {
        let position = self.locate(handle)?;
        ensure!(position > 0, "`{}` is only a place to compute or cache at", self.loop_name(handle));
        Ok(position)
    }

    fn locate_serial(&self, handle: Loop) -> Result<usize> {
        let position = self.locate_real(handle)?;
        let mode = self[handle.stage].nest[handle.id].mode;
        ensure!(mode == Mode::Serial, "`{}` is already {mode}", self.loop_name(handle));
        Ok(position)
    }

    fn loop_names(&self, loops: &[Loop]) -> String {
        loops.iter().map(|&handle| self.loop_name(handle)).collect::<Vec<_>>().join(" ")
    }

    /// The stages that are computed at a loop, producers first.
    pub(crate) fn attached_at(&self, stage: StageId, id: LoopId) -> Vec<StageId> {
        let mut attached = self[stage].attached.clone();
        attached.retain(|&producer| self[producer].placement == Placement::At(stage, id));
        attached.sort_by_key(|&producer| self[producer].position);
        attached
    }

    pub(super) fn holds_something(&self, stage: StageId, id: LoopId) -> bool {
        self[stage].accumulators.contains(&id) || !self.attached_at(stage, id).is_empty()
    }

    fn move_attachments(&mut self, from: Loop, to: LoopId) {
        for producer in self.attached_at(from.stage, from.id) {
            self.edit(producer).placement = Placement::At(from.stage, to);
        }
        self.edit(from.stage).accumulators.iter_mut().filter(|id| **id == from.id).for_each(|id| *id = to);
    }
}
