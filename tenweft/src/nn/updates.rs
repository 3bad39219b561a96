//! The graph of a training step: gradients, their average over ranks, and the next value of all that changes.

use rustc_hash::FxHashSet;
use tenweft_abi::ensure;
use tenweft_te::ir::{Graph, grad_if_any};

use super::{Optimizer, Params, parallel};
use crate::dist::{self, Group, Reduce};
use crate::prelude::*;

/// What a step changes, each with its next value.
pub(super) struct Updates {
    /// By position in the `Params`.
    pub params: Vec<(usize, Tensor)>,
    pub state: Vec<(Tensor, Tensor)>,
}

impl Updates {
    pub fn new(
        params: &Params,
        outputs: &[Tensor],
        optimizer: &Optimizer,
        rate: &Tensor,
        group: Option<&Group>,
    ) -> Result<Self> {
        let loss = outputs.first().ok_or_else(|| Error::invalid("a step needs an output: the loss"))?;
        if loss.rank() != 0 || !loss.dtype().is_float() {
            let error = Error::invalid(format!("the first output is the loss, and must be one float, not {loss}"));
            return Err(error.help("reduce it with `topi::mean(loss, .., false)`"));
        }
        let entries = params.entries.iter().enumerate().filter(|(_, entry)| !entry.is_buffer && !entry.is_frozen);
        let (positions, weights): (Vec<usize>, Vec<Tensor>) =
            entries.map(|(position, entry)| (position, entry.tensor.clone())).unzip();
        let gradients = match optimizer.loss_scale() {
            Some(scale) => {
                let scaled = grad_if_any(&(loss.cast(loss.dtype().arithmetic())? * scale), &weights)?;
                scaled.into_iter().map(|gradient| Some(gradient? / scale)).collect()
            }
            None => grad_if_any(loss, &weights)?,
        };
        let (positions, mut gradients): (Vec<usize>, Vec<Tensor>) =
            positions.into_iter().zip(gradients).filter_map(|(position, gradient)| Some((position, gradient?))).unzip();
        ensure!(!positions.is_empty(), "the gradient of the loss {loss} reaches no parameter that is not frozen");
        let is_shared = |position: usize| !params.entries[position].is_local;
        let first_shared = positions.iter().find(|&&position| is_shared(position)).filter(|_| group.is_none());
        if let Some(&position) = first_shared.filter(|_| Graph::collective_of(outputs).is_some()) {
            let message = format!(
                "the outputs need a collective, and each rank would train {} its own way",
                params.entries[position].tensor
            );
            return Err(Error::invalid(message).help("use `TrainStep::data_parallel`, or `Params::keep_local`"));
        }
        let shared = gradients.iter_mut().zip(&positions).filter(|(_, position)| is_shared(**position));
        group.map_or(Ok(()), |group| parallel::average(shared.map(|(gradient, _)| gradient), group))?;

        let steps = te::placeholder("step", (), DType::I64)?;
        let next_step = &steps + 1;
        let factors = optimizer.factors(rate, &next_step)?;
        let mut updates = Self { params: Vec::new(), state: vec![(steps, next_step)] };
        for (position, gradient) in positions.into_iter().zip(&gradients) {
            let weight = &params.entries[position].tensor;
            let array = |name| te::placeholder(&format!("{}.{name}", weight.name()), weight.shape(), weight.dtype());
            let state = optimizer.state_names().iter().map(array).collect::<Result<Vec<_>>>()?;
            let mut next = optimizer.next(&factors, weight, gradient.clone(), &state)?;
            updates.params.push((position, next.remove(0)));
            updates.state.extend(state.into_iter().zip(next));
        }
        let (needed, trained) = (needed_for(outputs), updates.params.len());
        for statistics in &params.statistics {
            updates.params.extend(statistics.updates(params, &needed)?);
        }
        let shared = updates.params[trained..].iter_mut().filter(|(position, _)| is_shared(*position));
        group.map_or(Ok(()), |group| parallel::average(shared.map(|(_, next)| next), group))?;
        if optimizer.loss_scale().is_some() {
            updates.skip_unless_finite(params, &gradients, group)?;
        }
        Ok(updates)
    }

    fn skip_unless_finite(&mut self, params: &Params, gradients: &[Tensor], group: Option<&Group>) -> Result<()> {
        let is_finite = |gradient| topi::all(topi::less(topi::abs(gradient)?, f64::INFINITY)?, .., false);
        let each = gradients.iter().map(is_finite).collect::<Result<Vec<_>>>()?;
        let all = te::compute("is_finite", (), |[]| each.iter().fold(Expr::from(true), |all, one| all & one.at(())))?;
        // Only the gradients of local parameters differ between ranks.
        let group = group.filter(|_| params.entries.iter().any(|entry| entry.is_local));
        let all = group.map_or(Ok(all.clone()), |group| dist::all_reduce(&all, Reduce::Min, group))?;
        let of_params = self.params.iter_mut().map(|(position, next)| (&params.entries[*position].tensor, next));
        for (old, next) in of_params.chain(self.state.iter_mut().map(|(old, next)| (&*old, next))) {
            *next = topi::select(&all, &*next, old)?;
        }
        Ok(())
    }
}

pub(super) fn needed_for(outputs: &[Tensor]) -> FxHashSet<Tensor> {
    Graph::stages_of(outputs).into_iter().collect()
}
