//! The forward pass, the backward pass and the update, compiled as one module.
//!
//! ```text
//! inputs:  the batch, the parameters that are read, the optimizer's state, the learning rate
//! outputs: the user's outputs, the next value of each changed parameter, the next state
//! ```
//!
//! The next values go to spare arrays, which are swapped with the present arrays once the call has succeeded.

use std::fmt;

use ndarray::arr0;
use smallvec::SmallVec;
use tenweft_abi::{bail, count, ensure, list};
use tenweft_te::ir::owned;

use super::optimizer::check_amount;
use super::params::Entry;
use super::updates::{Updates, needed_for};
use super::{Optimizer, Params, parallel};
use crate::dist::Group;
use crate::prelude::*;

/// A compiled step of training, with its optimizer's state.
pub struct TrainStep {
    module: Module,
    /// The placeholders of the batch.
    inputs: Vec<Tensor>,
    /// The step has a group if it is data-parallel, or if any parameter is local.
    pub(super) group: Option<Group>,
    pub(super) is_data_parallel: bool,
    /// The parameters as they were when the step was compiled.
    known_params: Vec<KnownParam>,
    /// The positions of the parameters that the module reads.
    read_params: Vec<usize>,
    /// The positions of the parameters that the step changes.
    changed_params: Vec<usize>,
    /// The number of steps so far, and then the optimizer's arrays.
    pub(super) state: Vec<StateArray>,
    pub(super) learning_rate: f64,
    /// The learning rate as an array on the device.
    rate_array: NdArray,
    /// The user's outputs, then a spare for each of `changed_params`, then a spare for each array of `state`. The list
    /// is empty until the first call.
    results: Vec<NdArray>,
    /// The number of the user's outputs.
    output_count: usize,
    /// The shapes of the batch that `results` were allocated for. This is `None` if `results` fit every batch.
    batch_shapes: Option<Vec<Vec<usize>>>,
}

/// The position of the number of steps in [`TrainStep::state`].
pub(super) const STEP_COUNT: usize = 0;

/// One array of the optimizer's state.
pub(super) struct StateArray {
    pub name: String,
    pub value: NdArray,
}

/// What a compiled step assumes about a parameter.
struct KnownParam {
    tensor: Tensor,
    is_frozen: bool,
    is_local: bool,
}

impl KnownParam {
    fn of(entry: &Entry) -> Self {
        Self { tensor: entry.tensor.clone(), is_frozen: entry.is_frozen, is_local: entry.is_local }
    }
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
        Self::compile(params, owned(inputs), &owned(outputs), &optimizer.into(), None)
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
        let optimizer = optimizer.into();
        let step = Self::compile(params, owned(inputs), &owned(outputs), &optimizer, Some(group));
        let description = match &step {
            Ok(step) => parallel::describe(params, &step.changed_params, &optimizer),
            Err(_) => String::new(),
        };
        let step = group.agree(&description, step)?;
        parallel::broadcast(params, group)?;
        Ok(step)
    }

    fn compile(
        params: &Params,
        inputs: Vec<Tensor>,
        outputs: &[Tensor],
        optimizer: &Optimizer,
        group: Option<&Group>,
    ) -> Result<Self> {
        if let (Some(step_group), Some(params_group)) = (group, &params.group) {
            ensure!(step_group == params_group, "the parameters are local in another group than the step's");
        }
        let learning_rate = optimizer.learning_rate();
        check_amount("learning rate", learning_rate)?;
        optimizer.check()?;
        params.check_owns(&inputs, outputs)?;

        let rate = te::placeholder("learning_rate", (), DType::F32)?;
        let updates = Updates::new(params, outputs, optimizer, &rate, group)?;
        let mut results = outputs.to_vec();
        results.extend(updates.params.iter().map(|update| update.next.clone()));
        results.extend(updates.state.iter().map(|update| update.next.clone()));

        let read_params = params_needed_for(&results, params);
        let mut arguments = inputs.clone();
        arguments.extend(read_params.iter().map(|&position| params.tensor(position).clone()));
        arguments.extend(updates.state.iter().map(|update| update.current.clone()));
        arguments.push(rate);
        let device = &params.device;
        let module = compile(arguments, results, device)?.bind(training_switches(params)?)?;

        let depends_on_batch = outputs.iter().flat_map(Tensor::shape).any(|size| size.as_usize().is_none());
        Ok(Self {
            module,
            is_data_parallel: group.is_some(),
            group: group.or(params.group.as_ref()).cloned(),
            known_params: params.entries.iter().map(KnownParam::of).collect(),
            read_params,
            changed_params: updates.params.iter().map(|update| update.position).collect(),
            state: initial_state(&updates, device)?,
            learning_rate,
            rate_array: device.upload(&arr0(learning_rate as f32))?,
            results: Vec::new(),
            output_count: outputs.len(),
            batch_shapes: if depends_on_batch { Some(vec![Vec::new(); inputs.len()]) } else { None },
            inputs,
        })
    }

    /// Trains on one batch, and gives the outputs as they were before the update. A step that fails changes nothing.
    ///
    /// No arrays are allocated after the first call, unless the shapes of the batch change.
    pub fn run(&mut self, params: &mut Params, batch: impl IntoIterator<Item: AsRef<NdArray>>) -> Result<&[NdArray]> {
        let batch: SmallVec<[_; 8]> = batch.into_iter().collect();
        self.check_call(params, batch.len())?;

        let batch = batch.iter().map(AsRef::<NdArray>::as_ref);
        let shapes = batch.clone().map(NdArray::shape);
        let arguments = batch
            .chain(self.read_params.iter().map(|&position| &params.entries[position].value))
            .chain(self.state.iter().map(|array| &array.value))
            .chain([&self.rate_array]);
        let results_fit = self.batch_shapes.as_ref().is_none_or(|last_shapes| shapes.clone().eq(last_shapes));
        if !self.results.is_empty() && results_fit {
            self.module.run_into(arguments, &mut self.results)?;
        } else {
            self.results = self.module.run(arguments)?;
            if let Some(last_shapes) = &mut self.batch_shapes {
                *last_shapes = shapes.map(<[usize]>::to_vec).collect();
            }
        }
        self.swap_in_next_values(params);
        Ok(&self.results[..self.output_count])
    }

    /// Makes the next values the present values. The old arrays become the spares of the next call.
    fn swap_in_next_values(&mut self, params: &mut Params) {
        let spares = &mut self.results[self.output_count..];
        let (next_params, next_state) = spares.split_at_mut(self.changed_params.len());
        for (&position, next) in self.changed_params.iter().zip(next_params) {
            std::mem::swap(&mut params.entries[position].value, next);
        }
        for (array, next) in self.state.iter_mut().zip(next_state) {
            std::mem::swap(&mut array.value, next);
        }
    }

    /// The number of steps so far, including the steps of a checkpoint that was loaded.
    pub fn steps(&self) -> Result<usize> {
        Ok(self.state[STEP_COUNT].value.item::<i64>()? as usize)
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    /// Changes the learning rate. Nothing is compiled again.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<()> {
        check_amount("learning rate", learning_rate)?;
        let rate = NdArray::from_ndarray(&arr0(learning_rate as f32))?;
        self.rate_array = rate.moved_to(self.rate_array.location())?;
        self.learning_rate = learning_rate;
        Ok(())
    }

    /// Checks the arguments of [`Self::run`]. In a data-parallel step, a fault on one rank is an error on all ranks.
    fn check_call(&self, params: &Params, input_count: usize) -> Result<()> {
        let outcome = self.check_params(params).and_then(|()| self.check_input_count(input_count));
        match &self.group {
            Some(group) if self.is_data_parallel && group.size() > 1 => {
                group.agree(&format!("a step at the rate {}", self.learning_rate), outcome)
            }
            _ => outcome,
        }
    }

    fn check_input_count(&self, given: usize) -> Result<()> {
        if given != self.inputs.len() {
            let names = list(self.inputs.iter().map(Tensor::name));
            bail!("expected {} ({names}), but got {given}", count(self.inputs.len(), "input"));
        }
        Ok(())
    }

    /// Checks that `params` are the parameters that the step was compiled for.
    pub(super) fn check_params(&self, params: &Params) -> Result<()> {
        for (position, known) in self.known_params.iter().enumerate() {
            let entry = match params.entries.get(position) {
                Some(entry) if entry.tensor == known.tensor => entry,
                _ => bail!("the step was made for other `Params`"),
            };
            let change = if entry.is_frozen != known.is_frozen {
                "frozen"
            } else if entry.is_local != known.is_local {
                "kept local"
            } else {
                continue;
            };
            let error = Error::invalid(format!("{} was {change} after the step was made", known.tensor));
            return Err(error.help("make a new `TrainStep`"));
        }
        Ok(())
    }
}

/// The positions of the parameters that `results` depend on.
fn params_needed_for(results: &[Tensor], params: &Params) -> Vec<usize> {
    let needed = needed_for(results);
    (0..params.entries.len()).filter(|&position| needed.contains(params.tensor(position))).collect()
}

/// The value of each batch normalization's `training` param, which is true unless the layer is frozen.
fn training_switches(params: &Params) -> Result<Vec<(&str, NdArray)>> {
    let mut switches = Vec::new();
    for statistics in &params.statistics {
        let is_training = !statistics.is_frozen(params);
        switches.push((statistics.is_training.name(), params.device.upload(&arr0(is_training))?));
    }
    Ok(switches)
}

/// The optimizer's state before the first step, which is all zeros.
fn initial_state(updates: &Updates, device: &Device) -> Result<Vec<StateArray>> {
    let mut state = Vec::new();
    for update in &updates.state {
        let tensor = &update.current;
        state.push(StateArray { name: tensor.name().to_owned(), value: device.zeros(tensor.shape(), tensor.dtype())? });
    }
    Ok(state)
}

impl fmt::Debug for TrainStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("TrainStep");
        fields.field("inputs", &self.inputs).field("learning_rate", &self.learning_rate).finish_non_exhaustive()
    }
}
