//! A module on the `reference` device. Calls are checked as for a compiled module, and the graph is evaluated directly.

use std::sync::Arc;

use tenweft_abi::plan::{Signature, Sizes};
use tenweft_abi::{HostArray, Result, ensure};
use tenweft_runtime::collective::Agenda;
use tenweft_runtime::{Location, NdArray};
use tenweft_te::ir::{Form, Graph};

#[derive(Clone)]
pub(crate) struct Evaluator {
    graph: Arc<Graph>,
    pub signature: Arc<Signature>,
    /// This is `None` until the params are bound.
    bound: Option<Arc<BoundParams>>,
}

struct BoundParams {
    /// The run-time sizes that the params' shapes decide.
    sizes: Sizes,
    /// A copy of each param, on the host.
    arrays: Vec<NdArray>,
}

impl Evaluator {
    /// A graph without params is ready to run. Any other graph must be bound first.
    pub fn new(graph: Graph) -> Result<Self> {
        let evaluator = Self { signature: graph.signature().into(), graph: graph.into(), bound: None };
        if evaluator.signature.params.is_empty() { evaluator.bind(&[]) } else { Ok(evaluator) }
    }

    /// `params` are in the order of the signature.
    pub fn bind(&self, params: &[&NdArray]) -> Result<Self> {
        let sizes = self.signature.solve_params(params)?;
        let arrays = params.iter().map(|array| array.to_device(Location::Host)).collect::<Result<_>>()?;
        Ok(Self { bound: Some(Arc::new(BoundParams { sizes, arrays })), ..self.clone() })
    }

    /// Computes the outputs into new arrays. If the caller has `outputs` to replace, they are checked but not written.
    pub fn run(&self, inputs: &[&NdArray], outputs: Option<&[NdArray]>) -> Result<Vec<NdArray>> {
        let groups = self.graph.stages.iter().filter_map(|tensor| match &tensor.stage().form {
            Form::Exchange { party, .. } => Some(&party.members),
            _ => None,
        });
        Agenda::follow(groups, |agenda| self.call(inputs, outputs, agenda))
    }

    fn call(&self, inputs: &[&NdArray], outputs: Option<&[NdArray]>, agenda: &mut Agenda<'_>) -> Result<Vec<NdArray>> {
        let bound = self.bound.as_ref().ok_or_else(|| self.signature.unbound())?;
        let sizes = self.signature.solve_call(&bound.sizes, inputs)?;
        Location::Host.check("input", &self.signature.inputs, inputs.iter().copied())?;
        if let Some(outputs) = outputs {
            self.signature.check_outputs(&sizes, outputs.iter())?;
            Location::Host.check("output", &self.signature.outputs, outputs.iter())?;
        } else {
            // An output that no memory holds is refused at once, as on other devices.
            self.signature.allocate_outputs(&sizes, HostArray::zeros)?;
        }
        let on_host = inputs.iter().copied().chain(&bound.arrays).map(NdArray::host).collect::<Result<Vec<_>>>()?;
        let arguments: Vec<&HostArray> = on_host.iter().map(Arc::as_ref).collect();
        let (inputs, params) = arguments.split_at(inputs.len());
        let results =
            tenweft_te::evaluate(&self.graph, inputs, params, &sizes, &mut |collective, members, sources, result| {
                agenda.run_on_host(collective, members, sources, result)
            });
        let results: Vec<NdArray> = results?.into_iter().map(NdArray::from_host).collect();
        // The shapes that come from data could not be checked before.
        for ((port, result), given) in self.signature.outputs.iter().zip(&results).zip(outputs.unwrap_or_default()) {
            let is_alike = (result.dtype(), result.shape()) == (given.dtype(), given.shape());
            ensure!(is_alike, "output `{}` must be {result:?}, but is {given:?}", port.name);
        }
        Ok(results)
    }
}
