//! A program that is ready to run.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tenweft_abi::plan::Signature;
use tenweft_abi::{Error, Plan, Result, ensure};
use tenweft_runtime::{NdArray, Port, Profile, Toolchain, with_references};
use tenweft_te::ir::Graph;

use crate::Device;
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
    pub(crate) fn compiled(plan: Plan, toolchain: &Toolchain) -> Result<Self> {
        Ok(Self(Engine::Compiled(tenweft_runtime::Module::new(plan, toolchain)?)))
    }

    pub(crate) fn evaluated(graph: Graph) -> Result<Self> {
        let evaluator = Evaluator::new(graph);
        Ok(Self(Engine::Evaluated(if evaluator.signature.params.is_empty() {
            evaluator.bind(&[])?
        } else {
            evaluator
        })))
    }

    /// Loads a library that [`Self::export`] wrote. It has the params that it was exported with, if any.
    ///
    /// The library's code is run as any shared library's is, so load only files that you trust. A [`Device`] needs its
    /// compiler; the crate `tenweft-runtime` loads modules without one.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Module> {
        ensure!(device.toolchain().is_some(), "the evaluator cannot run an exported module");
        Ok(Self(Engine::Compiled(tenweft_runtime::Module::load(path, device)?)))
    }

    /// Given `DIR/NAME`, writes the C library `DIR/libNAME.so` and its header `DIR/NAME.h`, and gives the library's path.
    ///
    /// If its params are bound, their values go into the library.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let module = self.runtime().ok_or_else(|| Error::invalid("the evaluator has no kernels to export"))?;
        tenweft_export::write(path.as_ref(), module.plan(), Some(module))
    }

    /// What a call takes, in order.
    pub fn inputs(&self) -> Vec<Port<'_>> {
        Port::all(&self.signature().inputs)
    }

    /// What [`Self::bind`] takes.
    pub fn params(&self) -> Vec<Port<'_>> {
        Port::all(&self.signature().params)
    }

    /// What a call gives, in order.
    pub fn outputs(&self) -> Vec<Port<'_>> {
        Port::all(&self.signature().outputs)
    }

    /// `None` for the evaluator.
    #[doc(hidden)]
    pub fn runtime(&self) -> Option<&tenweft_runtime::Module> {
        if let Engine::Compiled(module) = &self.0 { Some(module) } else { None }
    }

    /// The module with these values for its params. They may be on any device, and later changes to them do not reach it.
    ///
    /// It keeps only what its calls read, packed where that helps, and shares that with other modules that are bound
    /// to the same arrays.
    ///
    /// Arrays that no param is named after are ignored. A param's `_` matches any other character than a
    /// letter or digit, so `fc1_weight` finds `fc1.weight`. `_0_weight` finds `0.weight`.
    pub fn bind(&self, params: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<NdArray>)>) -> Result<Module> {
        Ok(Self(match &self.0 {
            Engine::Compiled(module) => Engine::Compiled(module.bind(params)?),
            Engine::Evaluated(evaluator) => {
                let params: Vec<_> = params.into_iter().collect();
                let named: Vec<_> = params.iter().map(|(name, array)| (name.as_ref(), array.as_ref())).collect();
                Engine::Evaluated(evaluator.bind(&evaluator.signature.pick_params(&named)?)?)
            }
        }))
    }

    /// Computes the outputs into new arrays. The inputs' number, dtypes, shapes and device are checked.
    ///
    /// On a GPU it returns once the kernels are queued, unless it must learn whether an index from data was out of range.
    pub fn run(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>) -> Result<Vec<NdArray>> {
        match &self.0 {
            Engine::Compiled(module) => module.run(inputs),
            Engine::Evaluated(evaluator) => with_references(inputs, |inputs| evaluator.run(inputs, None)),
        }
    }

    /// Like [`Self::run`], into arrays of the right dtypes and shapes.
    ///
    /// After the first call with given sizes it allocates no memory, with up to 512 inputs, except to wake threads that went to sleep.
    pub fn run_into(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>, outputs: &mut [NdArray]) -> Result<()> {
        match &self.0 {
            Engine::Compiled(module) => module.run_into(inputs, outputs),
            Engine::Evaluated(evaluator) => {
                let results = with_references(inputs, |inputs| evaluator.run(inputs, Some(outputs)))?;
                outputs.iter_mut().zip(results).for_each(|(output, result)| *output = result);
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
