//! The primitives that add buffers.

use std::fmt;

use tenweft_abi::{Result, ensure};
use tenweft_te::Tensor;

use super::{Loop, Placement, Schedule};

/// Where a cache is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Private to a thread: in registers if it is small and its loops are unrolled, else in scratch memory.
    Local,
    /// The copies for all iterations lie side by side, and are made before the kernel starts.
    /// Those of a param are made once, by `bind`.
    Global,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "local",
            Self::Global => "global",
        })
    }
}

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
            let (reader_name, source_name) = (s[reader].name.clone(), s[copied].name.clone());
            ensure!(s.leader(copied) != reader, "`{source_name}` is computed in the same loops as `{reader_name}`");
            ensure!(s.sources(reader).contains(source), "`{reader_name}` does not read `{source_name}`");
            let copy = source.copy(&format!("{source_name}_{scope}"))?;
            let cache = s.add(copy.clone(), (s[copied].position.0, s.stages.len()));
            let result = s.checked(&[reader, at.stage], |s| {
                let stage = s.edit(cache);
                (stage.scope, stage.placement, stage.consumers) =
                    (Some(scope), Placement::At(at.stage, at.id), vec![reader]);
                s.edit(at.stage).attached.push(cache);
                s.edit(reader).redirects.push((source.clone(), copy.clone()));
            });
            if let Err(error) = result {
                let removed = s.stages.remove(cache.0);
                s.names.remove(&removed.name);
                s.by_stage.remove(&copy.stage().id);
                s.edit(copied).consumers.pop();
                return Err(error);
            }
            Ok((copy, format!("{reader_name} {source_name} {scope} {} -> {}", s.loop_name(at), s[cache].name)))
        })
    }

    /// Gathers what each iteration of `at`, one of the stage's own loops, computes in a fresh buffer, and then writes it back.
    ///
    /// For a reduction the buffer starts at the identity, and is combined into the enclosing one. So one
    /// call keeps a tile in registers, and calls at several loops of the reduction sum through a tree.
    ///
    /// ```text
    /// for io:                  for io:
    ///   c[io, ..] = 0            tile[..] = 0
    ///   for k, ii:               for k, ii: tile[ii] += ...
    ///     c[io, ii] += ...       c[io, ..] = tile[..]
    /// ```
    pub fn cache_write(&mut self, stage: impl AsRef<Tensor>, scope: Scope, at: Loop) -> Result<()> {
        self.primitive("cache_write", |s| {
            let id = s.with_loops(stage.as_ref())?;
            s.locate(at)?;
            let (name, place) = (s[id].name.clone(), s.loop_name(at));
            ensure!(at.stage == id, "`{place}` is not a loop of `{name}`");
            ensure!(scope == Scope::Local, "results can be gathered only in local scope");
            ensure!(!s[id].accumulators.contains(&at.id), "`{name}` is cached at `{place}` already");
            s.checked(&[id], |s| s.edit(id).accumulators.push(at.id))?;
            Ok(((), format!("{name} {scope} {place}")))
        })
    }
}
