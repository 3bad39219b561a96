//! The graph of a training step: the next value of everything that the step changes. Nothing is compiled or run here.
//!
//! The gradients go through these stations, each of which a step may lack:
//!
//! ```text
//! the mean over the ranks → the mean over accumulated batches → clipping and hooks → the optimizer
//! ```

use rustc_hash::FxHashSet;
use tenweft_abi::ensure;
use tenweft_te::ir::Graph;

use super::gradients::{Gradient, all_finite, differentiate};
use super::groups::Groups;
use super::parallel::{self, Ranks};
use super::placement::Placement;
use super::state::Role;
use super::{Params, StepOptions};
use crate::dist::Group;
use crate::prelude::*;

/// Everything that a step changes.
#[derive(Default)]
pub(super) struct Updates {
    /// The trained parameters, and then the running statistics.
    pub params: Vec<ParamUpdate>,
    /// The number of steps comes first.
    pub state: Vec<StateUpdate>,
    /// The norm of the gradients before they are first clipped by norm.
    pub gradient_norm: Option<Tensor>,
    /// Each seed that the step uses, with the tensor that computes the seed from the random state.
    pub seeds: Vec<(Tensor, Tensor)>,
}

/// The next value of a parameter or a buffer.
pub(super) struct ParamUpdate {
    /// The position of the parameter in the `Params`.
    pub position: usize,
    pub next: Tensor,
}

/// The next value of one array of the step's state.
pub(super) struct StateUpdate {
    pub role: Role,
    /// The position of the parameter that the array belongs to, and whose shape it has.
    pub owner: Option<usize>,
    /// The placeholder for the array before the step.
    pub current: Tensor,
    pub next: Tensor,
}

impl Updates {
    /// Defines a step that minimizes the first of the `outputs`.
    pub fn new(
        params: &Params,
        outputs: &[Tensor],
        groups: &Groups,
        ranks: &Ranks,
        options: StepOptions<'_>,
    ) -> Result<Self> {
        ensure!(options.batches_per_update > 0, "a step cannot accumulate 0 batches");
        let mut gradients = differentiate(loss_among(outputs)?, params, groups.loss_scale())?;
        // These ranks train one model together, of which each rank's local parameters are a part.
        let mut model_group = ranks.data_parallel_group();
        if let Some(group) = model_group {
            let shared = gradients.iter_mut().filter(|gradient| !gradient.is_local);
            parallel::average(shared.map(|gradient| &mut gradient.tensor).collect(), group)?;
        } else if Graph::collective_of(outputs).is_some() {
            check_all_are_local(&gradients)?;
            model_group = params.group.as_ref();
        }

        // Running statistics follow each batch, and the optimizer the sum of all batches since its last update.
        let finiteness =
            |gradients: &[Gradient]| groups.loss_scale().map(|_| all_finite(gradients, model_group)).transpose();
        let is_batch_finite = finiteness(&gradients)?;
        let mut is_sum_finite = None;
        let mut accumulation = None;
        if options.batches_per_update > 1 {
            accumulation = Some(Accumulation::new(&mut gradients, options.batches_per_update)?);
            is_sum_finite = finiteness(&gradients)?;
        }
        let mut updates = Self::default();
        for transform in options.transforms {
            let norm = transform.apply(&mut gradients, model_group)?;
            updates.gradient_norm = updates.gradient_norm.or(norm);
        }

        // Each condition holds back only the updates that are defined before it.
        updates.optimize(&gradients, groups)?;
        if let Some(accumulation) = &accumulation {
            updates.skip_unless(&accumulation.is_complete, params)?;
        }
        if let Some(is_finite) = &is_sum_finite {
            updates.skip_unless(is_finite, params)?;
        }
        updates.params.extend(statistics_updates(params, outputs, ranks.data_parallel_group())?);
        if let Some(is_finite) = &is_batch_finite {
            updates.skip_unless(is_finite, params)?;
        }
        if let Some(accumulation) = accumulation {
            updates.state.extend(accumulation.state);
        }
        updates.draw_seeds(params, outputs, ranks.data_parallel_group())?;
        Ok(updates)
    }

    /// The `outputs`, the norm of the gradients if there is one, the next parameters, and the next state.
    pub fn results(&self, outputs: &[Tensor]) -> Vec<Tensor> {
        let mut results = outputs.to_vec();
        results.extend(self.gradient_norm.clone());
        results.extend(self.params.iter().map(|update| update.next.clone()));
        results.extend(self.state.iter().map(|update| update.next.clone()));
        results
    }

    /// Each tensor of the step that has a value for every element of a parameter, with that parameter's position.
    pub fn companions(&self) -> Vec<(&Tensor, usize)> {
        let mut companions: Vec<_> = self.params.iter().map(|update| (&update.next, update.position)).collect();
        for update in &self.state {
            if let Some(owner) = update.owner {
                companions.extend([(&update.current, owner), (&update.next, owner)]);
            }
        }
        companions
    }

    /// Counts the step, and applies its group's optimizer to each parameter that has a gradient.
    fn optimize(&mut self, gradients: &[Gradient], groups: &Groups) -> Result<()> {
        let steps = te::placeholder("step", (), DType::I64)?;
        let next_steps = &steps + 1;
        let mut factors = Vec::new();
        for (optimizer, rate) in groups.optimizers.iter().zip(&groups.rates) {
            factors.push(optimizer.factors(rate, &next_steps)?);
        }
        self.state.push(StateUpdate { role: Role::Optimizer, owner: None, current: steps, next: next_steps });

        for gradient in gradients {
            let group = groups.group_of_param[gradient.position];
            let optimizer = &groups.optimizers[group];
            let mut state = Vec::new();
            for name in optimizer.state_names() {
                state.push(state_placeholder(&gradient.parameter, name)?);
            }
            let next_values = optimizer.next(&factors[group], &gradient.parameter, gradient.tensor.clone(), &state)?;
            self.params.push(ParamUpdate { position: gradient.position, next: next_values.weight });
            for (current, next) in state.into_iter().zip(next_values.state) {
                self.state.push(StateUpdate { role: Role::Optimizer, owner: Some(gradient.position), current, next });
            }
        }
        Ok(())
    }

    /// Makes everything keep its present value if `condition` is false.
    fn skip_unless(&mut self, condition: &Tensor, params: &Params) -> Result<()> {
        for update in &mut self.params {
            update.next = topi::select(condition, &update.next, params.tensor_at(update.position))?;
        }
        for update in &mut self.state {
            update.next = topi::select(condition, &update.next, &update.current)?;
        }
        Ok(())
    }

    /// Gives each seed that the step uses a value that no other seed, rank or run gets.
    ///
    /// The random state is the first value that is still unused. Consecutive seeds will do, since a counter-based
    /// generator makes unrelated numbers from them.
    fn draw_seeds(&mut self, params: &Params, outputs: &[Tensor], data_parallel: Option<&Group>) -> Result<()> {
        let seeds = params.mode.seeds_among(&needed_for(&self.results(outputs)));
        if seeds.is_empty() {
            return Ok(());
        }
        let rank = data_parallel.map_or(0, Group::rank);
        let rank_count = data_parallel.map_or(1, Group::size);
        let of_model = needed_for(outputs);
        let current = te::placeholder("random_state", (), DType::I64)?;
        for (number, seed) in seeds.iter().enumerate() {
            // A seed that only a hook uses acts on the averaged gradients, which must stay equal on all ranks.
            let offset = if of_model.contains(seed) { rank } else { 0 };
            self.seeds.push((seed.clone(), &current + (number * rank_count + offset)));
        }
        let next = &current + seeds.len() * rank_count;
        self.state.push(StateUpdate { role: Role::Random, owner: None, current, next });
        Ok(())
    }
}

/// The sums of the gradients of the batches since the last update.
struct Accumulation {
    /// A `bool` of rank 0 that says whether this batch is the last before an update.
    is_complete: Tensor,
    /// The number of batches, and then the sum for each parameter. All start again from 0 after an update.
    state: Vec<StateUpdate>,
}

impl Accumulation {
    /// Replaces each gradient by its mean over the batches so far.
    fn new(gradients: &mut [Gradient], batches_per_update: usize) -> Result<Self> {
        let earlier_batches = te::placeholder("accumulated_batches", (), DType::I64)?;
        let batches = &earlier_batches + 1;
        let is_complete = topi::greater_equal(&batches, batches_per_update)?;
        let weight_of_batch = te::compute("batch_weight", (), |[]| 1.0 / batches.at(()).cast(DType::F32))?;
        let next = topi::select(&is_complete, 0, batches)?;
        let mut state = vec![StateUpdate { role: Role::Accumulation, owner: None, current: earlier_batches, next }];
        for gradient in gradients {
            let current = state_placeholder(&gradient.parameter, "grad")?;
            let sum = &current + &gradient.tensor;
            gradient.tensor = &sum * &weight_of_batch;
            let next = topi::select(&is_complete, 0.0, sum)?;
            state.push(StateUpdate { role: Role::Accumulation, owner: Some(gradient.position), current, next });
        }
        Ok(Self { is_complete, state })
    }
}

/// The placeholder for an array that the step keeps for a parameter.
fn state_placeholder(parameter: &Tensor, name: &str) -> Result<Tensor> {
    te::placeholder(&format!("{}.{name}", parameter.name()), parameter.shape(), parameter.dtype())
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

/// A step that is not data-parallel averages nothing. If its outputs span ranks, it may train only local parameters.
fn check_all_are_local(gradients: &[Gradient]) -> Result<()> {
    if let Some(shared) = gradients.iter().find(|gradient| !gradient.is_local) {
        let weight = &shared.parameter;
        let message = format!("the outputs need a collective, and each rank would train {weight} its own way");
        let help = "use `TrainStep::data_parallel` or `Params::keep_local`, or `StepOptions::sharded` with the outputs \
                    that were given to `shard`";
        return Err(Error::invalid(message).help(help));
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
        let shared = updates.iter_mut().filter(|update| params.entries[update.position].placement != Placement::Local);
        parallel::average(shared.map(|update| &mut update.next).collect(), group)?;
    }
    Ok(updates)
}

/// The `outputs`, and all tensors that they depend on.
pub(super) fn needed_for(outputs: &[Tensor]) -> FxHashSet<Tensor> {
    Graph::stages_of(outputs).into_iter().collect()
}
