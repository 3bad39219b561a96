//! A program that is ready to run.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;
use tenweft_abi::plan::{Port, Signature, Sizes};
use tenweft_abi::{HostArray, Result, list};
use tenweft_runtime::NdArray;
use tenweft_te::ir::Graph;

/// A program that is ready to run on one device. Clones are cheap, and any number of threads may call it at once.
#[derive(Clone)]
pub struct Module(Engine);

#[derive(Clone)]
enum Engine {
    Compiled(tenweft_runtime::Module),
    Evaluated { graph: Arc<Graph>, signature: Arc<Signature>, bound: Option<Arc<(Sizes, Vec<HostArray>)>> },
}

impl Module {
    pub(crate) fn compiled(module: tenweft_runtime::Module) -> Self {
        Self(Engine::Compiled(module))
    }

    pub(crate) fn evaluated(graph: Graph) -> Result<Self> {
        let module = Self(Engine::Evaluated { signature: graph.signature().into(), graph: graph.into(), bound: None });
        if module.signature().params.is_empty() { module.bind_in_order(&[]) } else { Ok(module) }
    }

    /// The module with these values for its params. It keeps its own copies, packed where that helps.
    ///
    /// Arrays that no param is named after are ignored. A param's `_` matches any other character than a
    /// letter or digit, so `fc1_weight` finds `fc1.weight`.
    pub fn bind(&self, params: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<NdArray>)>) -> Result<Module> {
        let params: Vec<_> = params.into_iter().collect();
        let named: Vec<_> = params.iter().map(|(name, array)| (name.as_ref(), array.as_ref().host())).collect();
        self.bind_in_order(&self.signature().pick_params(&named)?)
    }

    fn bind_in_order(&self, params: &[&HostArray]) -> Result<Module> {
        Ok(Self(match &self.0 {
            Engine::Compiled(module) => Engine::Compiled(module.bind(params)?),
            Engine::Evaluated { graph, signature, .. } => {
                let bound = (
                    signature.solve_params(params)?,
                    params.iter().map(|array| array.try_clone()).collect::<Result<_>>()?,
                );
                Engine::Evaluated { graph: graph.clone(), signature: signature.clone(), bound: Some(bound.into()) }
            }
        }))
    }

    /// Computes the outputs into new arrays. The inputs' number, dtypes and shapes are checked.
    pub fn run(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>) -> Result<Vec<NdArray>> {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let sizes = self.sizes(&inputs.iter().map(|array| array.as_ref().host()).collect::<Vec<_>>())?;
        let mut outputs: Vec<NdArray> =
            self.signature().allocate_outputs(&sizes)?.into_iter().map(NdArray::from_host).collect();
        self.run_into(&inputs, &mut outputs).map(|()| outputs)
    }

    /// Like [`Self::run`], into arrays of the right dtypes and shapes.
    ///
    /// After the first call with given sizes it allocates no memory, with up to 32 inputs, except to wake threads that went to sleep.
    pub fn run_into(&self, inputs: impl IntoIterator<Item: AsRef<NdArray>>, outputs: &mut [NdArray]) -> Result<()> {
        let inputs: SmallVec<[_; 32]> = inputs.into_iter().collect();
        let inputs: SmallVec<[&HostArray; 32]> = inputs.iter().map(|array| array.as_ref().host()).collect();
        match &self.0 {
            Engine::Compiled(module) => module.run_into(&inputs, outputs),
            Engine::Evaluated { graph, signature, bound } => {
                let sizes = self.sizes(&inputs)?;
                signature.check_outputs(&sizes, outputs.iter().map(NdArray::host))?;
                let params: Vec<&HostArray> = bound.iter().flat_map(|bound| &bound.1).collect();
                let results = tenweft_te::evaluate(graph, &inputs, &params, &sizes)?;
                outputs.iter_mut().zip(results).for_each(|(output, result)| *output.host_mut() = result);
                Ok(())
            }
        }
    }

    fn sizes(&self, inputs: &[&HostArray]) -> Result<Sizes> {
        let bound = match &self.0 {
            Engine::Compiled(module) => module.bound_sizes()?,
            Engine::Evaluated { signature, bound, .. } => &bound.as_ref().ok_or_else(|| signature.unbound())?.0,
        };
        self.signature().solve_call(bound, inputs)
    }

    fn signature(&self) -> &Signature {
        match &self.0 {
            Engine::Compiled(module) => module.signature(),
            Engine::Evaluated { signature, .. } => signature,
        }
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = |ports: &[Port]| list(ports.iter().map(|port| format!("{}: {}", port.name, port.declaration)));
        write!(f, "Module({}) -> ({})", ports(&self.signature().inputs), ports(&self.signature().outputs))
    }
}
