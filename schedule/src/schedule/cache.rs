//! The primitives that add buffers.

use tenweft_abi::{Error, Result, ensure};
use tenweft_te::Tensor;
use tenweft_te::ir::Form;

use super::{Accumulator, Loop, Placement, Schedule, Scope, StageId};

impl Schedule {
    /// Makes `reader` read `source` through a copy of the part that each iteration of `at` needs.
    ///
    /// Returns the copy, which is a stage with a loop for each axis of `source`. The copy is laid out in the order of its
    /// loops, so splitting and reordering them packs it. If its loops are left as they are, it is copied in vectors.
    ///
    /// ```text
    /// for io:                       for io:
    ///   for ii:                       for i in 0..4: copy[i] = x[io * 4 + i]
    ///     y[..] = x[io * 4 + ii]      for ii: y[..] = copy[ii]
    /// ```
    pub fn cache_read(
        &mut self,
        reader: impl AsRef<Tensor>,
        source: impl AsRef<Tensor>,
        scope: Scope,
        at: Loop,
    ) -> Result<Tensor> {
        self.primitive("cache_read", |schedule| {
            let reader = schedule.with_loops(reader.as_ref())?;
            let source = &schedule.current(source.as_ref())?;
            let producer = schedule.id_of(source);
            schedule.locate(at)?;
            schedule.check_can_cache(reader, source)?;

            let source_name = schedule.tensor_name(source);
            let copy = source.copy(&format!("{source_name}_{scope}"))?;
            schedule.checked(&[reader, at.stage, producer], |schedule| {
                let position = schedule[producer].position.after(schedule.stages.len());
                let cache = schedule.add(copy.clone(), position, schedule[producer].level);
                schedule.edit(cache).scope = Some(scope);
                schedule.edit(cache).placement = Placement::At(at.stage, at.id);
                schedule.edit(cache).consumers = vec![reader];
                schedule.edit(at.stage).attached.push(cache);
                schedule.edit(reader).redirects.push((source.clone(), copy.clone()));
            })?;

            let reader_name = &schedule[reader].name;
            let place = schedule.loop_name(at);
            let line = format!("{reader_name} {source_name} {scope} {place} -> {}", schedule.tensor_name(&copy));
            Ok((copy, line))
        })
    }

    fn check_can_cache(&self, reader: StageId, source: &Tensor) -> Result<()> {
        let producer = self.id_of(source);
        let reader_name = &self[reader].name;
        let source_name = self.tensor_name(source);
        ensure!(self.leader(producer) != reader, "`{source_name}` is computed in the same loops as `{reader_name}`");
        if let Some((_, cache)) = self[reader].redirects.iter().find(|(cached, _)| cached == source) {
            let message =
                format!("`{reader_name}` reads `{source_name}` through `{}` already", self.tensor_name(cache));
            return Err(Error::invalid(message).help("for a second level, cache that cache"));
        }
        ensure!(self.sources(reader).contains(source), "`{reader_name}` does not read `{source_name}`");
        ensure!(self[producer].updated_by.is_none(), "`{source_name}` changes while it is read");
        Ok(())
    }

    /// Gathers what each iteration of `at`, one of the stage's own loops, computes in a fresh buffer, and then writes it back.
    ///
    /// For a reduction the buffer starts at the identity, and is combined into the enclosing buffer. So one call keeps a
    /// tile in registers, and calls at several loops of the reduction sum through a tree.
    ///
    /// Returns a handle to the part of the stage that fills the buffer. That part has the loops inside `at`, whose old
    /// handles stay valid, and the write-back follows those loops. [`Self::compute_at`] moves the buffer to another loop.
    ///
    /// ```text
    /// for io:                  for io:
    ///   c[io, ..] = 0            tile[..] = 0
    ///   for k, ii:               for k, ii: tile[ii] += ...
    ///     c[io, ii] += ...       c[io, ..] = tile[..]
    /// ```
    pub fn cache_write(&mut self, stage: impl AsRef<Tensor>, scope: Scope, at: Loop) -> Result<Tensor> {
        self.primitive("cache_write", |schedule| {
            let id = schedule.with_loops(stage.as_ref())?;
            schedule.check_accumulator(id, at)?;
            if scope == Scope::Global {
                let message = "a global cache is filled before its kernel starts, so it cannot hold results";
                let advice = "use local or shared scope, or `rfactor` for partial results in global memory";
                return Err(Error::invalid(message).help(advice));
            }
            let stage_name = schedule[id].name.clone();
            let handle = schedule[id].tensor.copy(&format!("{stage_name}_{scope}"))?;
            schedule.checked(&[id], |schedule| {
                let name = schedule.register(&handle, id);
                schedule.edit(id).accumulators.push(Accumulator { at: at.id, scope, handle: handle.clone(), name });
            })?;
            let line = format!("{stage_name} {scope} {} -> {}", schedule.loop_name(at), schedule.tensor_name(&handle));
            Ok((handle, line))
        })
    }

    /// Moves the accumulator that `handle` stands for to the loop `at`.
    pub(super) fn move_accumulator(&mut self, id: StageId, handle: &Tensor, at: Loop) -> Result<()> {
        let present_loop = self[id].accumulator_of(handle).map(|accumulator| self.handle(id, accumulator.at));
        if present_loop != Some(at) {
            self.check_accumulator(id, at)?;
        }
        self.checked(&[id], |schedule| {
            for accumulator in &mut schedule.edit(id).accumulators {
                if accumulator.handle == *handle {
                    accumulator.at = at.id;
                }
            }
        })
    }

    fn check_accumulator(&self, id: StageId, at: Loop) -> Result<()> {
        self.locate(at)?;
        let name = &self[id].name;
        let place = self.loop_name(at);
        ensure!(!matches!(self[id].stage().form, Form::Update { .. }), "`{name}` changes its array in place");
        ensure!(at.stage == id, "`{place}` is not a loop of `{name}`");
        ensure!(self[id].accumulator_at(at.id).is_none(), "`{name}` is cached at `{place}` already");
        Ok(())
    }
}
