//! A program that is ready to run: either compiled kernels in the runtime, or a graph in the evaluator.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tenweft_abi::plan::Signature;
use tenweft_abi::{Error, Plan, Result, ensure};
use tenweft_runtime::{NdArray, Port, Profile, Toolchain, with_references};
use tenweft_te::ir::Graph;

use crate::Device;
use crate::evaluator::Evaluator;

/// A program that is ready to run on one device. Clones are cheap, and any number of threads may call a module at once.
#[derive(Clone)]
pub struct Module(Engine);

#[derive(Clone)]
enum Engine {
    Compiled(tenweft_runtime::Module),
    Evaluated(Evaluator),
}

impl Module {
    pub(crate) fn compiled(plan: Plan, toolchain: &Toolchain) -> Result<Self> {
        Ok(Self(Engine::Compiled(tenweft_runtime::Module::new(plan, toolchain)?)))
    }

    pub(crate) fn evaluated(graph: Graph) -> Result<Self> {
        Ok(Self(Engine::Evaluated(Evaluator::new(graph)?)))
    }

    /// Loads a library that [`Self::export`] wrote. If the library was exported with params, the module has those
    /// params.
    ///
    /// The library's code runs with the rights of any shared library, so load only files that you trust. Opening a
    /// [`Device`] needs the device's compiler. The crate `tenweft-runtime` loads modules without a compiler.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Module> {
        ensure!(device.toolchain().is_some(), "the evaluator cannot run an exported module");
        Ok(Self(Engine::Compiled(tenweft_runtime::Module::load(path, device)?)))
    }

    /// Given `DIR/NAME`, writes a shared and a static C library in `DIR`, with the header `NAME.h`. Gives the shared library's
    /// path, which is `DIR/libNAME.so` on Linux. If `CC` is a cross-compiler, the libraries are for its system.
    ///
    /// If the module's params are bound, their values go into the library.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let module = self.runtime().ok_or_else(|| Error::invalid("the evaluator has no kernels to export"))?;
        tenweft_export::write(path.as_ref(), module.plan(), Some(module))
    }

    /// The inputs that a call takes, in order.
    pub fn inputs(&self) -> Vec<Port<'_>> {
        Port::all(&self.signature().inputs)
    }

    /// The params that [`Self::bind`] takes.
    pub fn params(&self) -> Vec<Port<'_>> {
        Port::all(&self.signature().params)
    }

    /// The outputs that a call gives, in order.
    pub fn outputs(&self) -> Vec<Port<'_>> {
        Port::all(&self.signature().outputs)
    }

    /// The runtime's module, or `None` for the evaluator.
    #[doc(hidden)]
    pub fn runtime(&self) -> Option<&tenweft_runtime::Module> {
        match &self.0 {
            Engine::Compiled(module) => Some(module),
            Engine::Evaluated(_) => None,
        }
    }

    /// Gives a module that has these values for its params. The arrays may be on any device, and later changes to the
    /// arrays do not reach the module.
    ///
    /// The module keeps only what its calls read, packed where that helps. Modules that are bound to the same arrays
    /// share that memory.
    ///
    /// An array whose name matches no param is ignored. A `_` in a param's name matches any character other than a
    /// letter or a digit, so the param `fc1_weight` finds the array `fc1.weight`. The param `_0_weight` finds
    /// `0.weight`.
    pub fn bind(&self, params: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<NdArray>)>) -> Result<Module> {
        let engine = match &self.0 {
            Engine::Compiled(module) => Engine::Compiled(module.bind(params)?),
            Engine::Evaluated(evaluator) => {
                let params: Vec<_> = params.into_iter().collect();
                let named: Vec<_> = params.iter().map(|(name, array)| (name.as_ref(), array.as_ref())).collect();
                let in_order = evaluator.signature.pick_params(&named)?;
                Engine::Evaluated(evaluator.bind(&in_order)?)
            }
        };
        Ok(Self(engine))
    }

    /// Computes the outputs into new arrays. The inputs' number, dtypes, shapes and device are checked.
    ///
    /// On a GPU the call returns once the kernels are queued, unless the call must learn whether an index from data was
    /// out of range.
    pub fn run(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>) -> Result<Vec<NdArray>> {
        match &self.0 {
            Engine::Compiled(module) => module.run(inputs),
            Engine::Evaluated(evaluator) => with_references(inputs, |inputs| evaluator.run(inputs, None)),
        }
    }

    /// Like [`Self::run`], but writes into `outputs`, which must have the right dtypes and shapes.
    ///
    /// After the first call with given sizes, a call with up to 512 inputs allocates no memory, except to wake threads
    /// that went to sleep.
    pub fn run_into(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>, outputs: &mut [NdArray]) -> Result<()> {
        match &self.0 {
            Engine::Compiled(module) => module.run_into(inputs, outputs),
            Engine::Evaluated(evaluator) => {
                let results = with_references(inputs, |inputs| evaluator.run(inputs, Some(outputs)))?;
                for (output, result) in outputs.iter_mut().zip(results) {
                    *output = result;
                }
                Ok(())
            }
        }
    }

    /// Like [`Self::run_into`], but each output of [`assign`](crate::te::assign) also gives its state, and is changed in
    /// place. `inputs` are the other inputs, in their order.
    ///
    /// A call that fails leaves every state as it was, unless the cause is a bad index that was computed from the new
    /// value of a state, or in a loop that reads such a value. Then the states may have their new values.
    pub fn run_in_place(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>, outputs: &mut [NdArray]) -> Result<()> {
        match &self.0 {
            Engine::Compiled(module) => module.run_in_place(inputs, outputs),
            Engine::Evaluated(evaluator) => {
                let results = with_references(inputs, |others| {
                    let mut inputs = Vec::new();
                    evaluator.signature.with_assigned_inputs(others, outputs, &mut inputs)?;
                    evaluator.run(&inputs, Some(outputs))
                })?;
                for (output, result) in outputs.iter_mut().zip(results) {
                    *output = result;
                }
                Ok(())
            }
        }
    }

    /// Times each kernel by itself, in calls that take about `duration` together.
    pub fn profile(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>, duration: Duration) -> Result<Profile> {
        let module = self.runtime().ok_or_else(|| Error::invalid("the evaluator has no kernels to time"))?;
        with_references(inputs, |inputs| module.profile(inputs, duration))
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
        write!(f, "Module{}", self.signature())
    }
}
