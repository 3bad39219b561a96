//! The primitives that say where a stage is computed.

use tenweft_abi::{Error, Result, bail, ensure};
use tenweft_te::Tensor;
use tenweft_te::ir::Form;

use super::{Loop, Placement, Schedule, StageId};

impl Schedule {
    /// Computes each element of a stage where it is read, and stores nothing. Not for outputs, nor for a
    /// reduction of more than 16 terms or of tuples.
    pub fn compute_inline(&mut self, stage: impl AsRef<Tensor>) -> Result<()> {
        self.primitive("compute_inline", |s| {
            let id = s.movable(stage.as_ref())?;
            let name = s[id].name.clone();
            if matches!(s[id].stage().form, Form::Reduce { .. }) && s[id].stage().written_out().is_none() {
                return Err(Error::invalid(format!("`{name}` is a reduction"))
                    .help("use `compute_at` its reader's innermost loop"));
            }
            ensure!(s[id].scope.is_none(), "`{name}` is a cache");
            ensure!(
                s[id].attached.is_empty() && s[id].redirects.is_empty(),
                "other stages are computed or cached for `{name}`"
            );
            s.place(id, Placement::Inline)?;
            Ok(((), name))
        })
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
        self.primitive("compute_at", |s| {
            let stage = stage.as_ref();
            let id = s.with_definition(stage)?;
            s.locate(at)?;
            let (name, place) = (s.tensor_name(stage), s.loop_name(at));
            if s[id].accumulator_of(stage).is_some() {
                s.move_accumulator(id, stage, at)?;
            } else {
                s.movable(stage)?;
                ensure!(s.enclosing(at.stage).all(|outer| outer != id), "`{place}` is inside `{name}` itself");
                s.place(id, Placement::At(at.stage, at.id))?;
            }
            Ok(((), format!("{name} {place}")))
        })
    }

    /// Computes all of a stage in a kernel of its own, as a new schedule does.
    pub fn compute_root(&mut self, stage: impl AsRef<Tensor>) -> Result<()> {
        self.primitive("compute_root", |s| {
            let id = s.movable(stage.as_ref())?;
            s.place(id, Placement::Root)?;
            Ok(((), s[id].name.clone()))
        })
    }

    /// Computes element-wise stages of one shape in the loops of the first, and stores each.
    ///
    /// ```text
    /// for i: c[i] = f(x[i])       for i: c[i] = f(x[i])
    /// for i: h[i] = g(c[i])              h[i] = g(c[i])
    /// ```
    pub fn group(&mut self, stages: impl IntoIterator<Item: AsRef<Tensor>>) -> Result<()> {
        self.primitive("group", |s| {
            let ids = stages.into_iter().map(|stage| s.computed(stage.as_ref())).collect::<Result<Vec<_>>>()?;
            let Some(leader) = ids.first().map(|&first| s.leader(first)) else { bail!("no stages are given") };
            let mut joining: Vec<StageId> = Vec::new();
            for id in [leader].into_iter().chain(ids.iter().copied()) {
                let (stage, name) = (&s[id], &s[id].name);
                if let Some(reason) = stage.reason_to_stand_alone() {
                    bail!("`{name}` {reason}, so it has a kernel of its own");
                }
                ensure!(stage.scope.is_none(), "`{name}` is a cache");
                ensure!(matches!(stage.stage().form, Form::Map(_)), "`{name}` is not element-wise");
                ensure!(
                    stage.tensor.shape() == s[leader].tensor.shape(),
                    "{} and {} differ in shape",
                    s[leader].tensor,
                    stage.tensor
                );
                ensure!(
                    s.leader(id) != id || stage.placement == Placement::Root,
                    "`{name}` is inlined or computed at a loop"
                );
                if s.leader(id) != leader && !joining.contains(&id) {
                    ensure!(s.leader(id) == id && stage.followers.is_empty(), "`{name}` is in another group");
                    let untouched = stage.nest.is_plain() && stage.attached.is_empty() && stage.redirects.is_empty();
                    ensure!(untouched && stage.accumulators.is_empty(), "`{name}` is scheduled already; list it first");
                    joining.push(id);
                }
            }
            s.checked(&[&[leader], &joining[..]].concat(), |s| {
                joining.iter().for_each(|&id| s.edit(id).placement = Placement::Follows(leader));
                s.edit(leader).followers.extend(&joining);
            })?;
            s.level_group(leader)?;
            Ok(((), ids.iter().map(|&id| s[id].name.as_str()).collect::<Vec<_>>().join(" ")))
        })
    }

    /// A stage that need not be stored whole.
    fn movable(&self, tensor: &Tensor) -> Result<StageId> {
        let id = self.computed(tensor)?;
        if let Some(reason) = self[id].reason_to_stand_alone() {
            bail!("`{}` {reason}, so all of it is stored", self[id].name);
        }
        ensure!(!self[id].is_output, "`{}` is an output, so all of it is stored", self[id].name);
        ensure!(
            self.leader(id) == id && self[id].followers.is_empty(),
            "`{}` is in a group, so all of it is stored",
            self[id].name
        );
        Ok(id)
    }

    fn place(&mut self, id: StageId, placement: Placement) -> Result<()> {
        let host = |placement| if let Placement::At(host, _) = placement { Some(host) } else { None };
        let (old_host, new_host) = (host(self[id].placement), host(placement));
        // What an inlined stage reads may be computed inside its readers, and would be out of reach after the move.
        let readers = if self[id].placement == Placement::Inline { self.readers(id) } else { Vec::new() };
        let touched: Vec<StageId> = [id].into_iter().chain(old_host).chain(new_host).chain(readers).collect();
        self.checked(&touched, |s| {
            old_host.into_iter().for_each(|host| s.edit(host).attached.retain(|&other| other != id));
            new_host.into_iter().for_each(|host| s.edit(host).attached.push(id));
            s.edit(id).placement = placement;
        })
    }
}
