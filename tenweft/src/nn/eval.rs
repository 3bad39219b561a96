//! Inference on the live parameters, for evaluating a model between the steps that train it.
//!
//! The parameters are inputs of the module. So a call reads their present arrays, and nothing is bound or copied.

use std::fmt;

use smallvec::SmallVec;
use tenweft_te::ir::owned;

use super::Params;
use super::params::KnownParams;
use super::step::check_input_count;
use crate::prelude::*;

/// A model that is compiled for inference, and reads the parameters' present values on each run.
///
/// [`Params::compile`] gives a module that is a little faster, since its copy of the values is packed ahead of time.
#[derive(Clone)]
pub struct EvalStep {
    module: Module,
    /// The placeholders of the batch.
    inputs: Vec<Tensor>,
    known_params: KnownParams,
    /// The positions of the parameters that the module reads.
    read_params: Vec<usize>,
}

impl EvalStep {
    /// Compiles `outputs`. Dropout does nothing, and batch normalization uses its running statistics.
    ///
    /// If the outputs need a parameter that is [split](super::StepOptions::sharded), all ranks must make the step, and
    /// run it on the same batches. The inputs and the outputs are whole.
    pub fn new(
        params: &Params,
        inputs: impl IntoIterator<Item: AsRef<Tensor>>,
        outputs: impl IntoIterator<Item: AsRef<Tensor>>,
    ) -> Result<Self> {
        Self::compile(params, owned(inputs), &owned(outputs))
    }

    fn compile(params: &Params, inputs: Vec<Tensor>, outputs: &[Tensor]) -> Result<Self> {
        params.check_owns(&inputs, outputs)?;
        let mut results = params.for_inference(&inputs, outputs)?;
        let read_params = params.positions_needed_for(&results);
        let mut arguments = inputs.clone();
        arguments.extend(read_params.iter().map(|&position| params.tensor_at(position).clone()));
        if let Some(splits) = params.splits() {
            splits.localize(&mut arguments, &mut results, &[])?;
        }
        let module = compile(arguments, results, &params.device)?;
        Ok(Self { module, inputs, known_params: KnownParams::of(params), read_params })
    }

    /// Computes the outputs for one batch, into new arrays.
    pub fn run(&self, params: &Params, batch: impl IntoIterator<Item: AsRef<NdArray>>) -> Result<Vec<NdArray>> {
        let batch: SmallVec<[_; 8]> = batch.into_iter().collect();
        self.known_params.check_values_fit(params)?;
        check_input_count(&self.inputs, batch.len())?;
        let values = self.read_params.iter().map(|&position| &params.entries[position].value);
        self.module.run(batch.iter().map(AsRef::<NdArray>::as_ref).chain(values))
    }
}

impl fmt::Debug for EvalStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EvalStep").field("inputs", &self.inputs).finish_non_exhaustive()
    }
}
