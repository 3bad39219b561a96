//! The graph of a training step: the gradients, their average over the ranks, and the next value of everything that
//! the step changes. Nothing is compiled or run here.

use rustc_hash::FxHashSet;
use tenweft_abi::ensure;
use tenweft_te::ir::{Graph, grad_if_any};

use super::{Optimizer, Params, parallel};
use crate::dist::{self, Group, Reduce};
use crate::prelude::*;

/// Everything that a step changes.
pub(super) struct Updates {
    /// The trained parameters, and then the running statistics.
    pub params: Vec<ParamUpdate>,
    /// The number of steps, and then the optimizer's arrays for each trained parameter.
    pub state: Vec<StateUpdate>,
}

/// The next value of a parameter or a buffer.
pub(super) struct ParamUpdate {
    /// The position of the parameter in the `Params`.
    pub position: usize,
    pub next: Tensor,
}

/// The next value of one array of the optimizer's state.
pub(super) struct StateUpdate {
    /// The placeholder for the array before the step.
    pub current: Tensor,
    pub next: Tensor,
}

/// The gradient of the loss with respect to one parameter.
struct Gradient {
    /// The position of the parameter in the `Params`.
    position: usize,
    tensor: Tensor,
}

impl Updates {
    /// Defines a step that minimizes the first of the `outputs`. With a `group`, the step is data-parallel.
    pub fn new(
        params: &Params,
        outputs: &[Tensor],
        optimizer: &Optimizer,
        rate: &Tensor,
        group: Option<&Group>,
    ) -> Result<Self> {
        let mut gradients = differentiate(loss_among(outputs)?, params, optimizer.loss_scale())?;
        match group {
            Some(group) => {
                let shared = gradients.iter_mut().filter(|gradient| !params.entries[gradient.position].is_local);
                parallel::average(shared.map(|gradient| &mut gradient.tensor).collect(), group)?;
            }
            None => check_ranks_stay_equal(params, outputs, &gradients)?,
        }
        let mut updates = Self::of_optimizer(params, &gradients, optimizer, rate)?;
        updates.params.extend(statistics_updates(params, outputs, group)?);
        if optimizer.loss_scale().is_some() {
            let is_finite = all_finite(&gradients, params, group)?;
            updates.skip_unless(&is_finite, params)?;
        }
        Ok(updates)
    }

    /// Counts the step, and applies the optimizer to each parameter that has a gradient.
    fn of_optimizer(params: &Params, gradients: &[Gradient], optimizer: &Optimizer, rate: &Tensor) -> Result<Self> {
        let steps = te::placeholder("step", (), DType::I64)?;
        let next_steps = &steps + 1;
        let factors = optimizer.factors(rate, &next_steps)?;
        let mut updates = Self { params: Vec::new(), state: vec![StateUpdate { current: steps, next: next_steps }] };
        for gradient in gradients {
            let weight = params.tensor(gradient.position);
            let mut state = Vec::new();
            for name in optimizer.state_names() {
                state.push(te::placeholder(&format!("{}.{name}", weight.name()), weight.shape(), weight.dtype())?);
            }
            let next_values = optimizer.next(&factors, weight, gradient.tensor.clone(), &state)?;
            updates.params.push(ParamUpdate { position: gradient.position, next: next_values.weight });
            for (current, next) in state.into_iter().zip(next_values.state) {
                updates.state.push(StateUpdate { current, next });
            }
        }
        Ok(updates)
    }

    /// Makes everything keep its present value if `condition` is false.
    fn skip_unless(&mut self, condition: &Tensor, params: &Params) -> Result<()> {
        for update in &mut self.params {
            update.next = topi::select(condition, &update.next, params.tensor(update.position))?;
        }
        for update in &mut self.state {
            update.next = topi::select(condition, &update.next, &update.current)?;
        }
        Ok(())
    }
}

/// The loss is the first output, and must be one float.
fn loss_among(outputs: &[Tensor]) -> Result<&Tensor> {
    let loss = outputs.first().ok_or_else(|| Error::invalid("a step needs an output: the loss"))?;
    if loss.rank() != 0 || !loss.dtype().is_float() {
        let error = Error::invalid(format!("the first output is the loss, and must be one float, not {loss}"));
        return Err(error.help("reduce it with `topi::mean(loss, .., false)`"));
    }
    Ok(loss)
}

/// The gradient for each parameter that is not frozen and that the loss depends on.
fn differentiate(loss: &Tensor, params: &Params, loss_scale: Option<f64>) -> Result<Vec<Gradient>> {
    let mut positions = Vec::new();
    let mut weights = Vec::new();
    for (position, entry) in params.entries.iter().enumerate() {
        if !entry.is_buffer && !entry.is_frozen {
            positions.push(position);
            weights.push(entry.tensor.clone());
        }
    }
    let scaled_loss = match loss_scale {
        Some(scale) => loss.cast(loss.dtype().arithmetic())? * scale,
        None => loss.clone(),
    };
    let mut gradients = Vec::new();
    for (position, scaled_gradient) in positions.into_iter().zip(grad_if_any(&scaled_loss, &weights)?) {
        let Some(scaled_gradient) = scaled_gradient else { continue };
        let tensor = match loss_scale {
            Some(scale) => scaled_gradient / scale,
            None => scaled_gradient,
        };
        gradients.push(Gradient { position, tensor });
    }
    ensure!(!gradients.is_empty(), "the gradient of the loss {loss} reaches no parameter that is not frozen");
    Ok(gradients)
}

/// A step that is not data-parallel averages nothing. If such a step spans ranks, it may train only local parameters.
fn check_ranks_stay_equal(params: &Params, outputs: &[Tensor], gradients: &[Gradient]) -> Result<()> {
    if let Some(shared) = gradients.iter().find(|gradient| !params.entries[gradient.position].is_local)
        && Graph::collective_of(outputs).is_some()
    {
        let weight = params.tensor(shared.position);
        let message = format!("the outputs need a collective, and each rank would train {weight} its own way");
        return Err(Error::invalid(message).help("use `TrainStep::data_parallel`, or `Params::keep_local`"));
    }
    Ok(())
}

/// The next running statistics of the batch normalizations that `outputs` go through.
fn statistics_updates(params: &Params, outputs: &[Tensor], group: Option<&Group>) -> Result<Vec<ParamUpdate>> {
    let needed = needed_for(outputs);
    let mut updates = Vec::new();
    for statistics in &params.statistics {
        updates.extend(statistics.updates(params, &needed)?);
    }
    if let Some(group) = group {
        let shared = updates.iter_mut().filter(|update| !params.entries[update.position].is_local);
        parallel::average(shared.map(|update| &mut update.next).collect(), group)?;
    }
    Ok(updates)
}

/// A `bool` of rank 0 that says whether every gradient is finite, on all ranks.
fn all_finite(gradients: &[Gradient], params: &Params, group: Option<&Group>) -> Result<Tensor> {
    let mut flags = Vec::new();
    for gradient in gradients {
        let finite_elements = topi::less(topi::abs(&gradient.tensor)?, f64::INFINITY)?;
        flags.push(topi::all(finite_elements, .., false)?);
    }
    let is_finite =
        te::compute("is_finite", (), |[]| flags.iter().fold(Expr::from(true), |all, flag| all & flag.at(())))?;
    // Only the gradients of local parameters differ between ranks.
    if let Some(group) = group
        && params.entries.iter().any(|entry| entry.is_local)
    {
        return dist::all_reduce(&is_finite, Reduce::Min, group);
    }
    Ok(is_finite)
}

/// The `outputs`, and all tensors that they depend on.
pub(super) fn needed_for(outputs: &[Tensor]) -> FxHashSet<Tensor> {
    Graph::stages_of(outputs).into_iter().collect()
}
