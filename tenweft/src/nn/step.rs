//! The forward pass, the backward pass and the update, compiled as one module.
//!
//! [`Updates`] defines the step for one process, or for one rank of a data-parallel group. A sharded step is that whole
//! graph, split by the same means as the model. So a sum over a split gradient, as in clipping, spans the ranks.

use std::fmt;

use rand::RngExt;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use tenweft_abi::{bail, count, list};
use tenweft_te::ir::owned;

use super::groups::{Groups, LearningRates};
use super::parallel::{self, Ranks};
use super::params::KnownParams;
use super::placement::Placement;
use super::state::{Role, STEP_COUNT, StateArray, Updater};
use super::updates::Updates;
use super::{Optimizer, Params, StepOptions};
use crate::dist::Group;
use crate::prelude::*;

/// A compiled step of training, with its optimizer's state.
pub struct TrainStep {
    pub(super) updater: Updater,
    /// The placeholders of the batch.
    inputs: Vec<Tensor>,
    /// The number of the user's outputs. The norm of the gradients may follow them among the updater's reports.
    output_count: usize,
    /// The step has a group if it is data-parallel or sharded, or if any parameter is local.
    pub(super) group: Option<Group>,
    /// Whether the ranks take each step together, and keep their shared parameters equal.
    pub(super) is_joint: bool,
    pub(super) known_params: KnownParams,
    pub(super) rates: LearningRates,
    /// The random state before the first step.
    pub(super) first_seed: i64,
}

impl TrainStep {
    /// Compiles a step that computes `outputs` and minimizes the first output. That output is the loss, and must be one
    /// float.
    ///
    /// The step trains each parameter that the loss's gradient reaches and that is not frozen.
    pub fn new(
        params: &mut Params,
        inputs: impl IntoIterator<Item: AsRef<Tensor>>,
        outputs: impl IntoIterator<Item: AsRef<Tensor>>,
        optimizer: impl Into<Optimizer>,
    ) -> Result<Self> {
        Self::new_with(params, inputs, outputs, optimizer, StepOptions::new())
    }

    /// Like [`Self::new`], with options for clipping, parameter groups, accumulation, hooks and several ranks.
    pub fn new_with(
        params: &mut Params,
        inputs: impl IntoIterator<Item: AsRef<Tensor>>,
        outputs: impl IntoIterator<Item: AsRef<Tensor>>,
        optimizer: impl Into<Optimizer>,
        options: StepOptions<'_>,
    ) -> Result<Self> {
        Self::start(params, owned(inputs), &owned(outputs), optimizer.into(), options)
    }

    /// Like [`Self::new`], for a group whose ranks each train on different batches. All ranks must call this function.
    ///
    /// All ranks start from the first rank's values, and each step averages the gradients and any running statistics.
    /// If the batches have equal sizes and the loss is a mean, the result is that of training on all the batches
    /// together, except for [local](Params::keep_local) parameters. The outputs are not averaged: each rank gets those
    /// of its batch.
    pub fn data_parallel(
        params: &mut Params,
        inputs: impl IntoIterator<Item: AsRef<Tensor>>,
        outputs: impl IntoIterator<Item: AsRef<Tensor>>,
        optimizer: impl Into<Optimizer>,
        group: &Group,
    ) -> Result<Self> {
        Self::new_with(params, inputs, outputs, optimizer, StepOptions::new().data_parallel(group))
    }

    /// Compiles the step. If it spans ranks, they check that they have made the same step, and start from equal values.
    fn start(
        params: &mut Params,
        inputs: Vec<Tensor>,
        outputs: &[Tensor],
        optimizer: Optimizer,
        options: StepOptions<'_>,
    ) -> Result<Self> {
        let ranks = options.ranks()?;
        let first_seed = params.seed_generator.random();
        let Some(group) = ranks.group() else {
            return Self::compile(params, inputs, outputs, optimizer, options, &ranks, first_seed);
        };
        let mut description = format!("a step by {optimizer:?} with {options:?}");
        let first_seed = parallel::first_ranks_seed(first_seed, group)?;
        let step = Self::compile(params, inputs, outputs, optimizer, options, &ranks, first_seed);
        if let Ok(step) = &step {
            description += &parallel::describe(params, &step.updater.changed_params, &ranks);
        }
        let mut step = group.agree(&description, step)?;
        parallel::distribute(params, &ranks, group)?;
        step.known_params = KnownParams::of(params);
        Ok(step)
    }

    fn compile(
        params: &Params,
        inputs: Vec<Tensor>,
        outputs: &[Tensor],
        optimizer: Optimizer,
        options: StepOptions<'_>,
        ranks: &Ranks,
        first_seed: i64,
    ) -> Result<Self> {
        ranks.check(params)?;
        let groups = Groups::new(params, optimizer, &options.param_groups)?;
        params.check_owns(&inputs, outputs)?;
        let updates = Updates::new(params, outputs, &groups, ranks, options)?;

        let mut results = updates.results(outputs);
        let changed_params: Vec<usize> = updates.params.iter().map(|update| update.position).collect();
        let is_changed: FxHashSet<usize> = changed_params.iter().copied().collect();
        let mut read_params = params.positions_needed_for(&results);
        read_params.retain(|position| !is_changed.contains(position));
        let mut arguments = inputs.clone();
        arguments.extend(read_params.iter().map(|&position| params.tensor_at(position).clone()));
        arguments.extend_from_slice(&groups.rates);
        arguments.extend(changed_params.iter().map(|&position| params.tensor_at(position).clone()));
        arguments.extend(updates.state.iter().map(|update| update.current.clone()));
        // A hook may have brought in further tensors.
        params.check_owns(&arguments, &results)?;

        if let Ranks::Sharded(splits) = ranks {
            let mut split_companions = Vec::new();
            for (tensor, position) in updates.companions() {
                if let Placement::Split(axis) = ranks.placement_of(&params.entries[position]) {
                    split_companions.push((tensor.clone(), axis));
                }
            }
            splits.localize(&mut arguments, &mut results, &split_companions)?;
        }
        let mut results = params.for_training(&arguments, &results, &updates.seeds)?;
        let assigned_count = changed_params.len() + updates.state.len();
        for (next, current) in results.iter_mut().rev().zip(arguments.iter().rev()).take(assigned_count) {
            *next = te::assign(current, &*next)?;
        }
        let module = compile(&arguments, results, &params.device)?;

        let state_arguments = &arguments[arguments.len() - updates.state.len()..];
        let state = initial_state(params, &updates, state_arguments, ranks, first_seed)?;
        Ok(Self {
            updater: Updater::new(module, outputs, read_params, changed_params, state),
            inputs,
            output_count: outputs.len(),
            group: ranks.group().or(params.group.as_ref()).cloned(),
            is_joint: ranks.group().is_some(),
            known_params: KnownParams::of(params),
            rates: LearningRates::new(&groups, &params.device)?,
            first_seed,
        })
    }

    /// Trains on one batch, and gives the outputs as they were before the update. A step that fails changes nothing.
    ///
    /// No arrays are allocated after the first call, unless the shapes of the batch change.
    pub fn run(&mut self, params: &mut Params, batch: impl IntoIterator<Item: AsRef<NdArray>>) -> Result<&[NdArray]> {
        let given: SmallVec<[_; 8]> = batch.into_iter().collect();
        let batch: SmallVec<[&NdArray; 8]> = given.iter().map(AsRef::as_ref).collect();
        self.check_call(params, batch.len())?;
        self.updater.run(params, &batch, &self.rates.arrays)?;
        Ok(&self.updater.reports()[..self.output_count])
    }

    /// The number of updates so far, including those of a checkpoint that was loaded.
    pub fn steps(&self) -> Result<usize> {
        Ok(self.updater.state[STEP_COUNT].value.item::<i64>()? as usize)
    }

    /// The norm that the gradients of the last run had before they were [clipped](StepOptions::clip_norm).
    pub fn gradient_norm(&self) -> Result<f32> {
        match self.updater.reports().get(self.output_count) {
            Some(norm) => norm.item(),
            None if self.updater.reports().is_empty() => bail!("the step has not run, so its gradients have no norm"),
            None => {
                let error = Error::invalid("only a step that clips by norm computes the norm of its gradients");
                Err(error.help("`clip_norm(f64::INFINITY)` computes the norm, and clips nothing"))
            }
        }
    }

    /// The learning rate of the next step, for the parameters that are in no [group](StepOptions::param_group).
    pub fn learning_rate(&self) -> f64 {
        self.rates.values[0]
    }

    /// Changes the learning rate. Nothing is compiled again.
    ///
    /// The rate of each [group](StepOptions::param_group) changes too, to the ratio to this rate that it had when the
    /// step was made. If this rate was 0 then, a group that had another rate keeps its rate.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<()> {
        self.rates.set(&self.rates.in_proportion_to(learning_rate))
    }

    /// The [learning rate](Self::learning_rate), and then the rate of each group.
    pub fn learning_rates(&self) -> &[f64] {
        &self.rates.values
    }

    /// Changes each of the [learning rates](Self::learning_rates) separately. Nothing is compiled again.
    pub fn set_learning_rates(&mut self, learning_rates: &[f64]) -> Result<()> {
        self.rates.set(learning_rates)
    }

    /// Checks the arguments of [`Self::run`]. In a joint step, a fault on one rank is an error on all ranks.
    fn check_call(&self, params: &Params, input_count: usize) -> Result<()> {
        let outcome = self.known_params.check(params).and_then(|()| check_input_count(&self.inputs, input_count));
        match &self.group {
            Some(group) if self.is_joint && group.size() > 1 => {
                group.agree(&format!("a step at the rate {}", list(&self.rates.values)), outcome)
            }
            _ => outcome,
        }
    }
}

pub(super) fn check_input_count(inputs: &[Tensor], given: usize) -> Result<()> {
    if given != inputs.len() {
        let names = list(inputs.iter().map(Tensor::name));
        bail!("expected {} ({names}), but got {given}", count(inputs.len(), "input"));
    }
    Ok(())
}

/// The state before the first step. `arguments` are what this rank has of each of the state's placeholders.
fn initial_state(
    params: &Params,
    updates: &Updates,
    arguments: &[Tensor],
    ranks: &Ranks,
    first_seed: i64,
) -> Result<Vec<StateArray>> {
    // Ranks that do not take their steps together may have been seeded differently.
    let has_local_seeds = ranks.group().is_none() && params.group.is_some();
    let mut state = Vec::new();
    for (update, argument) in updates.state.iter().zip(arguments) {
        let placement = match update.owner {
            Some(position) => ranks.placement_of(&params.entries[position]),
            None if update.role == Role::Random && has_local_seeds => Placement::Local,
            None => Placement::Shared,
        };
        let shape: Vec<usize> = argument.shape().iter().filter_map(Size::as_usize).collect();
        let value = update.role.initial_value(&shape, argument.dtype(), *params.device.as_ref(), first_seed)?;
        state.push(StateArray { name: argument.name().to_owned(), role: update.role, placement, value });
    }
    Ok(state)
}

impl fmt::Debug for TrainStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("TrainStep");
        fields.field("inputs", &self.inputs).field("learning_rate", &self.learning_rate()).finish_non_exhaustive()
    }
}
