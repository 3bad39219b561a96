//! The primitives that add buffers.

use tenweft_abi::{Error, Result, ensure};
use tenweft_te::Tensor;
use tenweft_te::ir::Form;

use super::{Accumulator, Loop, Placement, Schedule, Scope, StageId};

impl Schedule {
    /// Makes `reader` read `source` through a copy of the part that each iteration of `at` needs.
    ///
    /// Returns the copy, a stage with a loop for each axis of `source`. It is laid out in the order of
    /// its loops, so splitting and reordering them packs it. Left as it is, it is copied in vectors.
    pub fn cache_read(
        &mut self,
        reader: impl AsRef<Tensor>,
        source: impl AsRef<Tensor>,
        scope: Scope,
        at: Loop,
    ) -> Result<Tensor> {
        self.primitive("cache_read", |s| {
            let source = source.as_ref();
            let (reader, copied) = (s.with_loops(reader.as_ref())?, s.find(source)?);
            s.locate(at)?;
            let (reader_name, source_name) = (s[reader].name.clone(), s.tensor_name(source));
            ensure!(s.leader(copied) != reader, "`{source_name}` is computed in the same loops as `{reader_name}`");
            if let Some((_, cache)) = s[reader].redirects.iter().find(|(cached, _)| cached == source) {
                let message =
                    format!("`{reader_name}` reads `{source_name}` through `{}` already", s.tensor_name(cache));
                return Err(Error::invalid(message).help("for a second level, cache that cache"));
            }
            ensure!(s.sources(reader).contains(source), "`{reader_name}` does not read `{source_name}`");
            ensure!(s[copied].updated_by.is_none(), "`{source_name}` changes while it is read");
            let copy = source.copy(&format!("{source_name}_{scope}"))?;
            s.checked(&[reader, at.stage, copied], |s| {
                let cache = s.add(copy.clone(), s[copied].position.after(s.stages.len()), s[copied].level);
                let stage = s.edit(cache);
                (stage.scope, stage.placement, stage.consumers) =
                    (Some(scope), Placement::At(at.stage, at.id), vec![reader]);
                s.edit(at.stage).attached.push(cache);
                s.edit(reader).redirects.push((source.clone(), copy.clone()));
            })?;
            let line = format!("{reader_name} {source_name} {scope} {} -> {}", s.loop_name(at), s.tensor_name(&copy));
            Ok((copy, line))
        })
    }

    /// Gathers what each iteration of `at`, one of the stage's own loops, computes in a fresh buffer, and then writes it back.
    ///
    /// For a reduction the buffer starts at the identity, and is combined into the enclosing one. So one
    /// call keeps a tile in registers, and calls at several loops of the reduction sum through a tree.
    ///
    /// Returns the part of the stage that fills the buffer. Its loops are those inside `at`, whose old
    /// handles stay valid, and the write-back follows them. [`Self::compute_at`] moves it to another loop.
    ///
    /// ```text
    /// for io:                  for io:
    ///   c[io, ..] = 0            tile[..] = 0
    ///   for k, ii:               for k, ii: tile[ii] += ...
    ///     c[io, ii] += ...       c[io, ..] = tile[..]
    /// ```
    pub fn cache_write(&mut self, stage: impl AsRef<Tensor>, scope: Scope, at: Loop) -> Result<Tensor> {
        self.primitive("cache_write", |s| {
            let id = s.with_loops(stage.as_ref())?;
            s.check_accumulator(id, at)?;
            if scope == Scope::Global {
                let error =
                    Error::invalid("a global cache is filled before its kernel starts, so it cannot hold results");
                return Err(error.help("use local or shared scope, or `rfactor` for partial results in global memory"));
            }
            let handle = s[id].tensor.copy(&format!("{}_{scope}", s[id].name))?;
            s.checked(&[id], |s| {
                let name = s.register(&handle, id);
                s.edit(id).accumulators.push(Accumulator { at: at.id, scope, handle: handle.clone(), name });
            })?;
            let line = format!("{} {scope} {} -> {}", s[id].name, s.loop_name(at), s.tensor_name(&handle));
            Ok((handle, line))
        })
    }

    /// Moves the accumulator that `handle` stands for.
    pub(super) fn move_accumulator(&mut self, id: StageId, handle: &Tensor, at: Loop) -> Result<()> {
        if self[id].accumulator_of(handle).is_none_or(|own| self.handle(id, own.at) != at) {
            self.check_accumulator(id, at)?;
        }
        self.checked(&[id], |s| {
            s.edit(id).accumulators.iter_mut().filter(|it| it.handle == *handle).for_each(|it| it.at = at.id)
        })
    }

    fn check_accumulator(&self, id: StageId, at: Loop) -> Result<()> {
        self.locate(at)?;
        let (name, place) = (&self[id].name, self.loop_name(at));
        ensure!(!matches!(self[id].stage().form, Form::Update { .. }), "`{name}` changes its array in place");
        ensure!(at.stage == id, "`{place}` is not a loop of `{name}`");
        ensure!(self[id].accumulator_at(at.id).is_none(), "`{name}` is cached at `{place}` already");
        Ok(())
    }
}
