//! The primitives that reshape one stage's loops, or say how a loop runs.

use tenweft_abi::{Error, Result, bail, ensure};
use tenweft_te::ir::Dependence;

use super::{Binding, Loop, LoopId, Mode, Placement, Schedule, StageId};

/// The most that a step of a loop, or the fixed part of its extent, may be. Sums of a few of these fit in 64 bits.
const MAX_REACH: usize = 1 << 48;

impl Schedule {
    /// Replaces a loop by an outer loop and an inner loop of `factor` iterations. The factor need not divide the extent.
    ///
    /// What was computed or cached at the loop moves to the inner loop.
    ///
    /// ```text
    /// for i in 0..10      for io in 0..3
    ///                       for ii in 0..min(4, 10 - io * 4)
    /// ```
    pub fn split(&mut self, parent: Loop, factor: usize) -> Result<(Loop, Loop)> {
        self.primitive("split", |schedule| {
            schedule.check_split(parent, factor)?;
            let (outer, inner) = schedule.apply_split(parent, factor);
            let line = format!("{} {factor} -> {}", schedule.loop_name(parent), schedule.loop_names(&[outer, inner]));
            Ok(((outer, inner), line))
        })
    }

    /// Splits two loops of a stage, and puts both outer loops before both inner loops. Gives all four, outermost first.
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
        self.primitive("tile", |schedule| {
            schedule.check_split(first, first_factor)?;
            schedule.check_split(second, second_factor)?;
            let names = schedule.loop_names(&[first, second]);
            ensure!(first.stage == second.stage && first != second, "`{names}` are not two loops of one stage");

            let mut touched = vec![first.stage];
            touched.extend(&schedule[first.stage].attached);
            let loops = schedule.checked(&touched, |schedule| {
                let (first_outer, first_inner) = schedule.apply_split(first, first_factor);
                let (second_outer, second_inner) = schedule.apply_split(second, second_factor);
                let loops = [first_outer, second_outer, first_inner, second_inner];
                schedule.edit(first.stage).nest.reorder(&loops.map(|handle| handle.id));
                loops
            })?;
            Ok((loops.into(), format!("{names} {first_factor} {second_factor} -> {}", schedule.loop_names(&loops))))
        })
    }

    fn check_split(&self, parent: Loop, factor: usize) -> Result<()> {
        self.locate_serial(parent)?;
        self.check_dependence(parent, Dependence::Collision)?;
        ensure!(factor > 0, "the factor of `{}` is 0", self.loop_name(parent));
        if self[parent.stage].nest[parent.id].step.saturating_mul(factor) > MAX_REACH {
            bail!("splitting `{}` by {factor} would make a step of more than 2^48", self.loop_name(parent));
        }
        Ok(())
    }

    fn apply_split(&mut self, parent: Loop, factor: usize) -> (Loop, Loop) {
        let (outer, inner) = self.edit(parent.stage).nest.split(parent.id, factor);
        self.move_attachments(parent, inner);
        (self.handle(parent.stage, outer), self.handle(parent.stage, inner))
    }

    /// Replaces a loop, and the loop directly inside it, by one loop.
    ///
    /// ```text
    /// for i in 0..3       for ij in 0..15    # i = ij // 5, j = ij % 5
    ///   for j in 0..5
    /// ```
    pub fn fuse(&mut self, outer: Loop, inner: Loop) -> Result<Loop> {
        self.primitive("fuse", |schedule| {
            let position = schedule.check_fuse(outer, inner)?;
            let fused = schedule.edit(outer.stage).nest.fuse(position);
            schedule.move_attachments(inner, fused);
            let fused = schedule.handle(outer.stage, fused);
            Ok((fused, format!("{} -> {}", schedule.loop_names(&[outer, inner]), schedule.loop_name(fused))))
        })
    }

    /// Gives the position of `outer`.
    fn check_fuse(&self, outer: Loop, inner: Loop) -> Result<usize> {
        let outer_position = self.locate_serial(outer)?;
        let inner_position = self.locate_serial(inner)?;
        self.check_dependence(outer, Dependence::Collision)?;
        self.check_dependence(inner, Dependence::Collision)?;

        let first = self.loop_name(outer);
        let second = self.loop_name(inner);
        if outer.stage != inner.stage || inner_position != outer_position + 1 {
            let message = format!("`{second}` is not directly inside `{first}`");
            return Err(Error::invalid(message).help("`reorder` them first"));
        }
        let nest = &self[outer.stage].nest;
        if nest[outer.id].reduces != nest[inner.id].reduces {
            bail!("only one of `{first}` and `{second}` is a reduction");
        }
        if self.holds_something(outer.stage, outer.id) {
            bail!("something is computed or cached between `{first}` and `{second}`");
        }

        // A small tile of a run-time extent has its full size even when the extent is 1, so tiles alone can overflow.
        let axes = self[outer.stage].stage().extents();
        if axes.iter().any(|axis| axis.as_constant().is_none()) {
            let extents = nest.extents(&axes);
            let least_extent = |handle: Loop| extents[handle.id.0].with_sizes(|_| 1).constant();
            if least_extent(outer) * least_extent(inner) > MAX_REACH as i128 {
                bail!("`{first}` and `{second}` together have more than 2^48 iterations");
            }
        }
        Ok(outer_position)
    }

    /// Puts loops of one stage in this order, outermost first, in the places that they hold. The other loops stay.
    pub fn reorder(&mut self, loops: impl IntoIterator<Item = Loop>) -> Result<()> {
        let loops: Vec<Loop> = loops.into_iter().collect();
        self.primitive("reorder", |schedule| {
            let Some(&Loop { stage, .. }) = loops.first() else { bail!("no loops are given") };
            let mut ids = Vec::new();
            for &handle in &loops {
                schedule.locate_real(handle)?;
                let name = || schedule.loop_name(handle);
                ensure!(handle.stage == stage, "`{}` is not a loop of `{}`", name(), schedule[stage].name);
                ensure!(!ids.contains(&handle.id), "`{}` is listed twice", name());
                ids.push(handle.id);
            }
            schedule.checked(&[stage], |schedule| schedule.edit(stage).nest.reorder(&ids))?;
            Ok(((), schedule.loop_names(&loops)))
        })
    }

    /// Writes out a loop's iterations. A loop that would make thousands of statements, or has no constant limit, stays a loop.
    pub fn unroll(&mut self, handle: Loop) -> Result<()> {
        self.annotate("unroll", handle, Mode::Unrolled)
    }

    /// Runs the innermost loop, of any extent, in vectors of the target's width. The last vector is masked.
    ///
    /// A reduction's loop gets a partial result in each lane, and the lanes are combined at the end.
    pub fn vectorize(&mut self, handle: Loop) -> Result<()> {
        self.annotate("vectorize", handle, Mode::Vectorized)
    }

    /// Shares a loop's iterations among threads. Several parallel loops of a stage make one grid of tasks.
    ///
    /// Each task runs the serial loops around the parallel loop for itself, with whatever is computed at them.
    pub fn parallel(&mut self, handle: Loop) -> Result<()> {
        self.annotate("parallel", handle, Mode::Parallel)
    }

    /// Runs a loop's iterations on a GPU's blocks or threads.
    ///
    /// The block is as large as the thread loops of the kernel's root, which need constant extents, and as any other
    /// thread loop that is the inner loop of a split. Loops of any extent are shared out among those threads. A stage
    /// that binds threads inside another stage is computed by all threads together, in shared memory, between barriers.
    ///
    /// Threads that share a reduction's loop each keep a partial result. These are combined at the end, by warp
    /// shuffles if the binding is `ThreadX` and has a power of two of threads. A scatter's loops may be bound
    /// too. A scatter that reduces then does so atomically, which needs `f32`, `f64`, `i32` or `i64`.
    pub fn bind(&mut self, handle: Loop, binding: Binding) -> Result<()> {
        self.annotate("bind", handle, Mode::Bound(binding))
    }

    fn annotate(&mut self, primitive: &'static str, handle: Loop, mode: Mode) -> Result<()> {
        self.primitive(primitive, |schedule| {
            schedule.check_mode(handle, mode)?;
            schedule.checked(&[handle.stage], |schedule| schedule.edit(handle.stage).nest.set_mode(handle.id, mode))?;
            let line = match mode {
                Mode::Bound(binding) => format!("{} {binding}", schedule.loop_name(handle)),
                _ => schedule.loop_name(handle),
            };
            Ok(((), line))
        })
    }

    /// Whether a loop's iterations are independent enough to run in this mode.
    fn check_mode(&self, handle: Loop, mode: Mode) -> Result<()> {
        self.locate_serial(handle)?;
        let stage = &self[handle.stage];
        // The threads of a block can combine their partial results, but separate tasks cannot.
        let makes_tasks = mode == Mode::Parallel || matches!(mode, Mode::Bound(binding) if !binding.is_thread());
        if makes_tasks && stage.nest[handle.id].reduces {
            let name = self.loop_name(handle);
            let error = Error::invalid(format!("`{name}` is a reduction, so its iterations write the same elements"));
            return Err(error.help("`rfactor` it, which gives each iteration a partial result of its own"));
        }
        let tolerated = match mode {
            Mode::Vectorized => Dependence::None,
            Mode::Bound(_) if stage.tolerates_collisions() => Dependence::Collision,
            Mode::Parallel | Mode::Bound(_) => Dependence::Address,
            Mode::Serial | Mode::Unrolled | Mode::Tensorized => Dependence::Carried,
        };
        self.check_dependence(handle, tolerated)
    }

    /// Refuses a loop whose iterations affect each other more than is `tolerated`.
    fn check_dependence(&self, handle: Loop, tolerated: Dependence) -> Result<()> {
        let dependence = self[handle.stage].nest[handle.id].dependence;
        if dependence <= tolerated {
            return Ok(());
        }
        let reason = match dependence {
            Dependence::Carried => "each read what the one before wrote",
            Dependence::Collision => "may write the same element",
            Dependence::Address | Dependence::None => "write at places that are read from data",
        };
        bail!("the iterations of `{}` {reason}", self.loop_name(handle))
    }

    /// The stages that are computed at a loop, producers first.
    pub(crate) fn attached_at(&self, stage: StageId, id: LoopId) -> Vec<StageId> {
        let mut attached = self[stage].attached.clone();
        attached.retain(|&producer| self[producer].placement == Placement::At(stage, id));
        attached.sort_by_key(|&producer| &self[producer].position);
        attached
    }

    /// Whether a stage is computed at the loop, or an accumulator starts there.
    pub(super) fn holds_something(&self, stage: StageId, id: LoopId) -> bool {
        self[stage].accumulator_at(id).is_some() || !self.attached_at(stage, id).is_empty()
    }

    /// Moves what is computed or cached at one loop to another loop of the same stage.
    fn move_attachments(&mut self, from: Loop, to: LoopId) {
        for producer in self.attached_at(from.stage, from.id) {
            self.edit(producer).placement = Placement::At(from.stage, to);
        }
        for accumulator in &mut self.edit(from.stage).accumulators {
            if accumulator.at == from.id {
                accumulator.at = to;
            }
        }
    }
}
