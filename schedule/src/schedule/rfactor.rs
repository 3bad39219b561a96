//! The primitive that reduces in two stages.

use tenweft_abi::{Error, Result, ensure};
use tenweft_te::Tensor;
use tenweft_te::ir::{Index, Var, factor_reduction};

use super::{Loop, Mode, Placement, Schedule};

impl Schedule {
    /// Gives each iteration of a reduction's loop a partial result, in a new stage, which it returns.
    ///
    /// The new stage has a loop for each axis of the result, then one for `factored`, which may be
    /// parallel, and then the reduction's other loops. The old stage keeps `factored` as its only reduction loop.
    ///
    /// ```text
    /// for ko:                        for ko: for ki: partial[ko] += x[ko * 4 + ki]
    ///   for ki: y += x[ko * 4 + ki]  for ko: y += partial[ko]
    /// ```
    pub fn rfactor(&mut self, factored: Loop) -> Result<Tensor> {
        self.primitive("rfactor", |s| {
            s.locate(factored)?;
            let (id, place) = (factored.stage, s.loop_name(factored));
            let (stage, nest) = (&s[id], &s[id].nest);
            ensure!(nest[factored.id].reduces, "`{place}` is not a reduction");
            let others = nest.order.iter().copied().filter(|&own| nest[own].reduces && own != factored.id);
            let loops: Vec<_> = [factored.id].into_iter().chain(others).collect();
            let is_annotated = loops.iter().any(|&own| nest[own].mode != Mode::Serial || s.holds_something(id, own));
            if is_annotated || stage.alignment.is_some() || !stage.redirects.is_empty() {
                let message = format!("the reduction of `{}` is already annotated, or reads a cache", stage.name);
                return Err(Error::invalid(message).help("apply `rfactor` right after splitting"));
            }

            let (rank, axes) = (stage.tensor.rank(), stage.stage().extents());
            let extents = nest.extents(&axes);
            let mut values = vec![Index::default(); extents.len()];
            (rank as u64..).zip(&loops).for_each(|(axis, own)| values[own.0] = Var(axis).into());
            // The spatial loops are all at 0 here, so the tails that use a variable are the reduction's.
            let mut tails = nest.derive_axes(&mut values, &extents);
            tails.retain(|tail| !tail.vars().is_empty());
            values[..rank].clone_from_slice(&Index::axes(rank));
            let new_axes: Vec<_> = loops.iter().map(|&own| (nest[own].name.clone(), extents[own.0].clone())).collect();
            let name = format!("{}_partial", stage.name);
            let (partial, total) = factor_reduction(stage.stage(), &name, &new_axes, &values[..axes.len()], &tails)?;

            let producers: Vec<_> = stage.stage().inputs.iter().map(|input| s.id_of(input)).collect();
            let host = if let Placement::At(host, _) = stage.placement { Some(host) } else { None };
            let touched: Vec<_> = [id].into_iter().chain(host).chain(producers.iter().copied()).collect();
            s.checked(&touched, |s| {
                producers.iter().for_each(|&producer| s.edit(producer).consumers.retain(|&other| other != id));
                let new = s.add(partial.clone(), s[id].position.before(s.stages.len()), s[id].level);
                s.edit(new).consumers.push(id);
                s.edit(new).placement = s[id].placement;
                host.into_iter().for_each(|host| s.edit(host).attached.push(new));
                s.edit(id).definition = total;
                s.edit(id).nest.keep_only_reduction(factored.id, rank);
            })?;
            let line = format!("{place} -> {}", s[s.id_of(&partial)].name);
            Ok((partial, line))
        })
    }
}
