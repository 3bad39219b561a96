//! A module on the `reference` device.

use std::sync::Arc;

use tenweft_abi::plan::{Signature, Sizes};
use tenweft_abi::{HostArray, Result};
use tenweft_runtime::collective::Agenda;
use tenweft_runtime::{Location, NdArray};
use tenweft_te::ir::{Form, Graph};

#[derive(Clone)]
pub(crate) struct Evaluator {
    graph: Arc<Graph>,
    pub signature: Arc<Signature>,
    /// The sizes that the params give, and the params.
    bound: Option<Arc<(Sizes, Vec<NdArray>)>>,
}

impl Evaluator {
    pub fn new(graph: Graph) -> Self {
        Self { signature: graph.signature().into(), graph: graph.into(), bound: None }
    }

    pub fn bind(&self, params: &[&NdArray]) -> Result<Self> {
        let sizes = self.signature.solve_params(params)?;
        let copies = params.iter().map(|array| array.to_device(Location::Host)).collect::<Result<_>>()?;
        Ok(Self { bound: Some(Arc::new((sizes, copies))), ..self.clone() })
    }

    /// `outputs` are only checked.
    pub fn run(&self, inputs: &[&NdArray], outputs: Option<&[NdArray]>) -> Result<Vec<NdArray>> {
        let groups = self.graph.stages.iter().filter_map(|tensor| match &tensor.stage().form {
            Form::Exchange { party, .. } => Some(&party.members),
            _ => None,
        });
        Agenda::follow(groups, |agenda| self.call(inputs, outputs, agenda))
    }

    fn call(&self, inputs: &[&NdArray], outputs: Option<&[NdArray]>, agenda: &mut Agenda<'_>) -> Result<Vec<NdArray>> {
        let (sizes, params) = &**self.bound.as_ref().ok_or_else(|| self.signature.unbound())?;
        let sizes = self.signature.solve_call(sizes, inputs)?;
        Location::Host.check("input", &self.signature.inputs, inputs.iter().copied())?;
        if let Some(outputs) = outputs {
            self.signature.check_outputs(&sizes, outputs.iter())?;
            Location::Host.check("output", &self.signature.outputs, outputs.iter())?;
        } else {
            // An output that no memory holds is refused at once, as on other devices.
            self.signature.allocate_outputs(&sizes, HostArray::zeros)?;
        }
        let arrays = inputs.iter().copied().chain(params).map(NdArray::host).collect::<Result<Vec<_>>>()?;
        let arrays: Vec<&HostArray> = arrays.iter().map(|array| &**array).collect();
        let (inputs, params) = arrays.split_at(inputs.len());
        let results =
            tenweft_te::evaluate(&self.graph, inputs, params, &sizes, &mut |collective, members, sources, result| {
                agenda.run_on_host(collective, members, sources, result)
            });
        Ok(results?.into_iter().map(NdArray::from_host).collect())
    }
}
