//! A program that is ready to run.

use std::fmt;
use std::time::Duration;

use smallvec::SmallVec;
use tenweft_abi::plan::{Port, Signature};
use tenweft_abi::{Result, bail, list};
use tenweft_runtime::{NdArray, Profile};
use tenweft_te::ir::Graph;

use crate::evaluator::Evaluator;

/// A program that is ready to run on one device. Clones are cheap, and any number of threads may call it at once.
#[derive(Clone)]
pub struct Module(Engine);

#[derive(Clone)]
enum Engine {
    Compiled(tenweft_runtime::Module),
    Evaluated(Evaluator),
}

impl Module {
    pub(crate) fn compiled(module: tenweft_runtime::Module) -> Self {
        Self(Engine::Compiled(module))
    }

    pub(crate) fn evaluated(graph: Graph) -> Result<Self> {
        let module = Self(Engine::Evaluated(Evaluator::new(graph)));
        if module.signature().params.is_empty() { module.bind_in_order(&[]) } else { Ok(module) }
    }

    /// The module with these values for its params. They may be on any device: it keeps its own copies, packed where that helps.
    ///
    /// Arrays that no param is named after are ignored. A param's `_` matches any other character than a
    /// letter or digit, so `fc1_weight` finds `fc1.weight`.
    pub fn bind(&self, params: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<NdArray>)>) -> Result<Module> {
        let params: Vec<_> = params.into_iter().collect();
        let named: Vec<_> = params.iter().map(|(name, array)| (name.as_ref(), array.as_ref())).collect();
        self.bind_in_order(&self.signature().pick_params(&named)?)
    }

    fn bind_in_order(&self, params: &[&NdArray]) -> Result<Module> {
        Ok(Self(match &self.0 {
            Engine::Compiled(module) => Engine::Compiled(module.bind(params)?),
            Engine::Evaluated(evaluator) => Engine::Evaluated(evaluator.bind(params)?),
        }))
    }

    /// Computes the outputs into new arrays. The inputs' number, dtypes, shapes and device are checked.
    ///
    /// On a GPU it returns once the kernels are queued, unless it must learn whether an index from data was out of range.
    pub fn run(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>) -> Result<Vec<NdArray>> {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let inputs: Vec<&NdArray> = inputs.iter().map(AsRef::as_ref).collect();
        match &self.0 {
            Engine::Compiled(module) => module.run(&inputs),
            Engine::Evaluated(evaluator) => evaluator.run(&inputs, None),
        }
    }

    /// Like [`Self::run`], into arrays of the right dtypes and shapes.
    ///
    /// After the first call with given sizes it allocates no memory, with up to 512 inputs, except to wake threads that went to sleep.
    pub fn run_into(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>, outputs: &mut [NdArray]) -> Result<()> {
        // Filled in place, since moving them would copy all of their room.
        let mut held = SmallVec::<[_; 512]>::new();
        held.extend(inputs);
        let mut inputs = SmallVec::<[&NdArray; 512]>::new();
        inputs.extend(held.iter().map(AsRef::as_ref));
        match &self.0 {
            Engine::Compiled(module) => module.run_into(&inputs, outputs),
            Engine::Evaluated(evaluator) => {
                let results = evaluator.run(&inputs, Some(outputs))?;
                outputs.iter_mut().zip(results).for_each(|(output, result)| *output = result);
                Ok(())
            }
        }
    }

    /// Times each kernel by itself, in calls that take about `duration` together.
    pub fn profile(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>, duration: Duration) -> Result<Profile> {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let Engine::Compiled(module) = &self.0 else { bail!("the evaluator has no kernels to time") };
        module.profile(&inputs.iter().map(AsRef::as_ref).collect::<Vec<_>>(), duration)
    }

    fn signature(&self) -> &Signature {
        match &self.0 {
            Engine::Compiled(module) => module.signature(),
            Engine::Evaluated(evaluator) => &evaluator.signature,
        }
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = |ports: &[Port]| list(ports.iter().map(|port| format!("{}: {}", port.name, port.declaration)));
        write!(f, "Module({}) -> ({})", ports(&self.signature().inputs), ports(&self.signature().outputs))
    }
}
