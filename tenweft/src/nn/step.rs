//! Forward pass, backward pass and update as one module.
//!
//! Parameters and the optimizer's state are inputs. Their next values go to spare arrays, which are swapped in
//! once the call has succeeded.

use std::fmt;

use ndarray::arr0;
use smallvec::SmallVec;
use tenweft_abi::{count, ensure, list};

use super::optimizer::check_amount;
use super::updates::{Updates, needed_for};
use super::{Optimizer, Params, parallel};
use crate::build::owned;
use crate::dist::Group;
use crate::prelude::*;

/// A compiled step of training, with its optimizer's state.
pub struct TrainStep {
    module: Module,
    inputs: Vec<Tensor>,
    /// Set if it is data-parallel, or has local parameters.
    pub(super) group: Option<Group>,
    /// Whether it is data-parallel.
    pub(super) is_parallel: bool,
    /// The parameters that existed when it was made, and whether each was frozen, and local.
    known: Vec<(Tensor, [bool; 2])>,
    /// The positions of the parameters that it reads.
    read: Vec<usize>,
    /// The positions of those that it changes.
    changed: Vec<usize>,
    /// By name: the number of steps so far, then the optimizer's arrays.
    pub(super) state: Vec<(String, NdArray)>,
    pub(super) learning_rate: f64,
    /// The learning rate on the device.
    rate: NdArray,
    /// The user's outputs, then spares for `changed`, then spares for `state`.
    results: Vec<NdArray>,
    output_count: usize,
    /// The shapes of the batch that `results` fit, if they depend on it.
    batch_shapes: Option<Vec<Vec<usize>>>,
}

impl TrainStep {
    /// Compiles a step that computes `outputs` and lowers the first, which is one float.
    ///
    /// It trains each parameter that the loss's gradient reaches and that is not frozen.
    pub fn new(
        params: &mut Params,
        inputs: impl IntoIterator<Item: AsRef<Tensor>>,
        outputs: impl IntoIterator<Item: AsRef<Tensor>>,
        optimizer: impl Into<Optimizer>,
    ) -> Result<Self> {
        Self::compile(params, owned(inputs), &owned(outputs), &optimizer.into(), None)
    }

    /// [`Self::new`] for each rank of a group, all of which must call it, and then train on batches of their own.
    ///
    /// All take the first rank's values, and each step averages the gradients and any running statistics. With equal
    /// batches and a loss that is a mean, that is training on all of them together, but for [local](Params::keep_local)
    /// parameters. The outputs are this rank's own.
    pub fn data_parallel(
        params: &mut Params,
        inputs: impl IntoIterator<Item: AsRef<Tensor>>,
        outputs: impl IntoIterator<Item: AsRef<Tensor>>,
        optimizer: impl Into<Optimizer>,
        group: &Group,
    ) -> Result<Self> {
        let optimizer = optimizer.into();
        let step = Self::compile(params, owned(inputs), &owned(outputs), &optimizer, Some(group));
        let description = step.as_ref().map(|step| parallel::describe(params, &step.changed, &optimizer));
        let step = group.agree(&description.unwrap_or_default(), step)?;
        parallel::broadcast(params, group).map(|()| step)
    }

    fn compile(
        params: &Params,
        inputs: Vec<Tensor>,
        outputs: &[Tensor],
        optimizer: &Optimizer,
        group: Option<&Group>,
    ) -> Result<Self> {
        let device = &params.device;
        let is_same_group = group.zip(params.group.as_ref()).is_none_or(|(own, other)| own == other);
        ensure!(is_same_group, "the parameters are local in another group than the step's");
        let learning_rate = optimizer.learning_rate();
        check_amount("learning rate", learning_rate)?;
        optimizer.check()?;
        params.check_owns(&inputs, outputs)?;

        let rate = te::placeholder("learning_rate", (), DType::F32)?;
        let updates = Updates::new(params, outputs, optimizer, &rate, group)?;
        let (changed, next_params): (Vec<usize>, Vec<Tensor>) = updates.params.into_iter().unzip();
        let (state, next_state): (Vec<Tensor>, Vec<Tensor>) = updates.state.into_iter().unzip();
        let results = [outputs, &next_params, &next_state].concat();
        let (needed, tensor) = (needed_for(&results), |&position: &usize| &params.entries[position].tensor);
        let read: Vec<usize> = (0..params.entries.len()).filter(|position| needed.contains(tensor(position))).collect();
        let arguments = inputs.iter().chain(read.iter().map(tensor)).chain(&state).chain([&rate]);
        let switches = params.statistics.iter().map(|statistics| {
            Ok((statistics.is_training.name(), device.upload(&arr0(!statistics.is_frozen(params)))?))
        });
        let module = compile(arguments, results, device)?.bind(switches.collect::<Result<Vec<_>>>()?)?;

        let zeros = |array: &Tensor| Ok((array.name().to_owned(), device.zeros(array.shape(), array.dtype())?));
        let depends_on_batch = outputs.iter().flat_map(Tensor::shape).any(|size| size.as_usize().is_none());
        Ok(Self {
            module,
            is_parallel: group.is_some(),
            group: group.or(params.group.as_ref()).cloned(),
            known: params
                .entries
                .iter()
                .map(|entry| (entry.tensor.clone(), [entry.is_frozen, entry.is_local]))
                .collect(),
            read,
            changed,
            state: state.iter().map(zeros).collect::<Result<_>>()?,
            learning_rate,
            rate: device.upload(&arr0(learning_rate as f32))?,
            results: Vec::new(),
            output_count: outputs.len(),
            batch_shapes: depends_on_batch.then(|| vec![Vec::new(); inputs.len()]),
            inputs,
        })
    }

    /// Trains on one batch, and gives the outputs as they were before the update. A step that fails changes nothing.
    ///
    /// It makes no arrays after the first call, unless the shapes of the batch change.
    pub fn run(&mut self, params: &mut Params, batch: impl IntoIterator<Item: AsRef<NdArray>>) -> Result<&[NdArray]> {
        let batch: SmallVec<[_; 8]> = batch.into_iter().collect();
        let verdict = self.check(params).and_then(|()| self.check_count(batch.len()));
        match self.group.as_ref().filter(|group| self.is_parallel && group.size() > 1) {
            Some(group) => group.agree(&format!("a step at the rate {}", self.learning_rate), verdict)?,
            None => verdict?,
        }
        let batch = batch.iter().map(AsRef::<NdArray>::as_ref);
        let shapes = batch.clone().map(NdArray::shape);
        let arguments = batch
            .chain(self.read.iter().map(|&position| &params.entries[position].value))
            .chain(self.state.iter().map(|(_, array)| array))
            .chain([&self.rate]);
        if !self.results.is_empty() && self.batch_shapes.as_ref().is_none_or(|last| shapes.clone().eq(last)) {
            self.module.run_into(arguments, &mut self.results)?;
        } else {
            self.results = self.module.run(arguments)?;
            self.batch_shapes.iter_mut().flatten().zip(shapes).for_each(|(last, shape)| shape.clone_into(last));
        }

        let (outputs, spares) = self.results.split_at_mut(self.output_count);
        let (next_params, next_state) = spares.split_at_mut(self.changed.len());
        for (&position, next) in self.changed.iter().zip(next_params) {
            std::mem::swap(&mut params.entries[position].value, next);
        }
        self.state.iter_mut().zip(next_state).for_each(|((_, array), next)| std::mem::swap(array, next));
        Ok(outputs)
    }

    /// The number of steps so far, with those of a checkpoint that was loaded.
    pub fn steps(&self) -> Result<usize> {
        Ok(self.state[0].1.item::<i64>()? as usize)
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    /// Changes the learning rate. Nothing is compiled again.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<()> {
        check_amount("learning rate", learning_rate)?;
        self.rate = NdArray::from_ndarray(&arr0(learning_rate as f32))?.moved_to(self.rate.location())?;
        self.learning_rate = learning_rate;
        Ok(())
    }

    fn check_count(&self, given: usize) -> Result<()> {
        let (expected, names) = (self.inputs.len(), || list(self.inputs.iter().map(Tensor::name)));
        ensure!(given == expected, "expected {} ({}), but got {given}", count(expected, "input"), names());
        Ok(())
    }

    /// Checks that `params` are those that it was compiled for.
    pub(super) fn check(&self, params: &Params) -> Result<()> {
        for (position, (tensor, marks)) in self.known.iter().enumerate() {
            let entry = params.entries.get(position).filter(|entry| entry.tensor == *tensor);
            let entry = entry.ok_or_else(|| Error::invalid("the step was made for other `Params`"))?;
            if [entry.is_frozen, entry.is_local] != *marks {
                let error = Error::invalid(format!(
                    "{tensor} was {} after the step was made",
                    if entry.is_frozen == marks[0] { "kept local" } else { "frozen" }
                ));
                return Err(error.help("make a new `TrainStep`"));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for TrainStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("TrainStep");
        fields.field("inputs", &self.inputs).field("learning_rate", &self.learning_rate).finish_non_exhaustive()
    }
}
