//! The primitives that reshape one stage's loops.

use tenweft_abi::{Error, Result, bail, ensure};

use tenweft_te::ir::Dependence;

use super::{Binding, Loop, LoopId, Mode, Placement, Schedule, StageId};

/// The most that a step of a loop, or the fixed part of its extent, may be. Sums of a few of these fit in 64 bits.
const MAX_REACH: usize = 1 << 48;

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
            s.check_split(parent, factor)?;
            let (outer, inner) = s.split_checked(parent, factor);
            Ok(((outer, inner), format!("{} {factor} -> {}", s.loop_name(parent), s.loop_names(&[outer, inner]))))
        })
    }

    /// Splits two loops of a stage, and puts both outer loops before both inner ones. Gives all four, outermost first.
    ///
    /// ```text
    /// for i in 0..8       for io in 0..2: for jo in 0..3:
    ///   for j in 0..6       for ii in 0..4: for ji in 0..2
    /// ```
    pub fn tile(
        &mut self,
        first: Loop,
        second: Loop,
        first_factor: usize,
        second_factor: usize,
    ) -> Result<(Loop, Loop, Loop, Loop)> {
        self.primitive("tile", |s| {
            s.check_split(first, first_factor)?;
            s.check_split(second, second_factor)?;
            let names = s.loop_names(&[first, second]);
            ensure!(first.stage == second.stage && first != second, "`{names}` are not two loops of one stage");
            let touched = [&[first.stage], &s[first.stage].attached[..]].concat();
            let loops = s.checked(&touched, |s| {
                let ((io, ii), (jo, ji)) =
                    (s.split_checked(first, first_factor), s.split_checked(second, second_factor));
                s.edit(first.stage).nest.reorder(&[io.id, jo.id, ii.id, ji.id]);
                [io, jo, ii, ji]
            })?;
            Ok((loops.into(), format!("{names} {first_factor} {second_factor} -> {}", s.loop_names(&loops))))
        })
    }

    fn check_split(&self, parent: Loop, factor: usize) -> Result<()> {
        self.locate_serial(parent)?;
        self.check_dependence(parent, Dependence::Collision)?;
        let (name, step) = (self.loop_name(parent), self[parent.stage].nest[parent.id].step);
        ensure!(factor > 0, "the factor of `{name}` is 0");
        ensure!(
            step.saturating_mul(factor) <= MAX_REACH,
            "splitting `{name}` by {factor} would make a step of more than 2^48"
        );
        Ok(())
    }

    fn split_checked(&mut self, parent: Loop, factor: usize) -> (Loop, Loop) {
        let (outer, inner) = self.edit(parent.stage).nest.split(parent.id, factor);
        self.move_attachments(parent, inner);
        (self.handle(parent.stage, outer), self.handle(parent.stage, inner))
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
            [outer, inner].into_iter().try_for_each(|own| s.check_dependence(own, Dependence::Collision))?;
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
            // Small tiles of run-time extents are full-sized even when the extents are 1.
            let axes = s[outer.stage].stage().extents();
            let least = |own: Loop| nest.extents(&axes)[own.id.0].with_sizes(|_| 1).constant();
            let is_bounded = axes.iter().all(|axis| axis.as_constant().is_some())
                || least(outer) * least(inner) <= MAX_REACH as i128;
            ensure!(is_bounded, "`{first}` and `{second}` together have more than 2^48 iterations");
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
            let mut ids = Vec::new();
            for &handle in &loops {
                s.locate_real(handle)?;
                ensure!(handle.stage == stage, "`{}` is not a loop of `{}`", s.loop_name(handle), s[stage].name);
                ensure!(!ids.contains(&handle.id), "`{}` is listed twice", s.loop_name(handle));
                ids.push(handle.id);
            }
            s.checked(&[stage], |s| s.edit(stage).nest.reorder(&ids))?;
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

    /// Runs a loop's iterations on a GPU's blocks or threads.
    ///
    /// The block is as large as the thread loops of the kernel's root, which need constant extents, and as any other
    /// thread loop that is the inner one of a split. Loops of any extent are shared out among those threads. A stage
    /// that binds threads inside another is computed by all of them together, in shared memory, between barriers.
    ///
    /// Threads that share a reduction's loop each keep a partial result. These are combined at the end, by warp
    /// shuffles if the binding is `ThreadX` and has a power of two of threads. A scatter's loops may be bound
    /// too; one that adds does so atomically, which needs `f32`, `f64`, `i32` or `i64`.
    pub fn bind(&mut self, handle: Loop, binding: Binding) -> Result<()> {
        self.annotate("bind", handle, Mode::Bound(binding))
    }

    fn annotate(&mut self, primitive: &'static str, handle: Loop, mode: Mode) -> Result<()> {
        self.primitive(primitive, |s| {
            s.locate_serial(handle)?;
            let has_tasks = mode == Mode::Parallel || matches!(mode, Mode::Bound(binding) if !binding.is_thread());
            if has_tasks && s[handle.stage].nest[handle.id].reduces {
                let message =
                    format!("`{}` is a reduction, so its iterations write the same elements", s.loop_name(handle));
                return Err(Error::invalid(message)
                    .help("`rfactor` it, which gives each iteration a partial result of its own"));
            }
            match mode {
                Mode::Vectorized => s.check_dependence(handle, Dependence::None)?,
                Mode::Bound(_) if s[handle.stage].tolerates_collisions() => {
                    s.check_dependence(handle, Dependence::Collision)?
                }
                Mode::Parallel | Mode::Bound(_) => s.check_dependence(handle, Dependence::Address)?,
                Mode::Serial | Mode::Unrolled | Mode::Tensorized => {}
            }
            s.checked(&[handle.stage], |s| s.edit(handle.stage).nest.set_mode(handle.id, mode))?;
            let binding = if let Mode::Bound(binding) = mode { format!(" {binding}") } else { String::new() };
            Ok(((), s.loop_name(handle) + &binding))
        })
    }

    fn check_dependence(&self, handle: Loop, tolerated: Dependence) -> Result<()> {
        let reason = match self[handle.stage].nest[handle.id].dependence {
            own if own <= tolerated => return Ok(()),
            Dependence::Carried => "each read what the one before wrote",
            Dependence::Collision => "may write the same element",
            _ => "write at places that are read from data",
        };
        bail!("the iterations of `{}` {reason}", self.loop_name(handle))
    }

    pub(super) fn locate_real(&self, handle: Loop) -> Result<usize> {
        let position = self.locate(handle)?;
        ensure!(position > 0, "`{}` is only a place to compute or cache at", self.loop_name(handle));
        Ok(position)
    }

    pub(super) fn locate_serial(&self, handle: Loop) -> Result<usize> {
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
        attached.sort_by_key(|&producer| &self[producer].position);
        attached
    }

    pub(super) fn holds_something(&self, stage: StageId, id: LoopId) -> bool {
        self[stage].accumulator_at(id).is_some() || !self.attached_at(stage, id).is_empty()
    }

    fn move_attachments(&mut self, from: Loop, to: LoopId) {
        for producer in self.attached_at(from.stage, from.id) {
            self.edit(producer).placement = Placement::At(from.stage, to);
        }
        self.edit(from.stage).accumulators.iter_mut().filter(|it| it.at == from.id).for_each(|it| it.at = to);
    }
}
