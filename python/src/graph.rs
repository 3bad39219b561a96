//! Programs, their graphs for given types, and gradients.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use tenweft::prelude::*;

use crate::detached_with_warnings;
use crate::module::Module;

/// An array's name, dtype and shape. The last two are left out if the program declares them.
type Typed = (String, Option<(String, Vec<usize>)>);

#[pyclass(frozen)]
pub struct Program(tenweft::Program);

#[pymethods]
impl Program {
    #[new]
    fn new(py: Python<'_>, text: &str) -> PyResult<Self> {
        detached_with_warnings(py, || tenweft::Program::parse(text).map(Self))
    }

    fn given(&self) -> Vec<(String, bool, Option<String>)> {
        let short = |dtype: String| dtype.parse::<DType>().map_or(dtype, |own| own.to_string());
        self.0.given().into_iter().map(|it| (it.name, it.is_param, it.dtype.map(short))).collect()
    }

    fn lists_outputs(&self) -> bool {
        self.0.lists_outputs()
    }

    fn graph(&self, py: Python<'_>, inputs: Vec<Typed>, params: Vec<Typed>) -> PyResult<Graph> {
        detached_with_warnings(py, || {
            let mut supplied = Vec::new();
            for (list, make) in [(&inputs, te::placeholder as fn(&str, _, _) -> _), (&params, te::param)] {
                for (name, (dtype, shape)) in list.iter().filter_map(|(name, own)| Some((name, own.as_ref()?))) {
                    let dtype = dtype.parse().map_err(|error: Error| error.context(format!("`{name}`")))?;
                    supplied.push(make(name, shape, dtype)?);
                }
            }
            let graph = self.0.graph_with(supplied.iter().map(|tensor| (tensor.name(), tensor)))?;
            let find = |(name, _): &Typed| {
                let found = graph.inputs().iter().chain(graph.params()).chain(&supplied).find(|it| it.name() == name);
                found.cloned().ok_or_else(|| Error::invalid(format!("the program has no input `{name}`")))
            };
            let (outputs, names) = (graph.outputs().to_vec(), graph.output_names().to_vec());
            Ok(Graph { inputs: inputs.iter().map(find).collect::<Result<_>>()?, outputs, names })
        })
    }
}

#[pyclass(frozen)]
pub struct Graph {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    #[pyo3(get)]
    names: Vec<String>,
}

#[pymethods]
impl Graph {
    fn gradient(&self, py: Python<'_>, wanted: Vec<usize>, seeded: Vec<usize>) -> PyResult<Self> {
        let pick = |tensors: &[Tensor], positions: &[usize]| -> Result<Vec<Tensor>> {
            let one = |&at: &usize| {
                tensors.get(at).cloned().ok_or_else(|| Error::invalid(format!("there is no tensor {at}")))
            };
            positions.iter().map(one).collect()
        };
        detached_with_warnings(py, || {
            let (wanted, mut inputs, mut total) = (pick(&self.inputs, &wanted)?, self.inputs.clone(), None);
            for output in pick(&self.outputs, &seeded)? {
                let seed = te::placeholder(&format!("grad_{}", output.name()), output.shape(), output.dtype())?;
                let term = topi::multiply(&output, &seed)?;
                let term = if seeded.len() > 1 { topi::sum(term, .., false)? } else { term };
                total = Some(total.map_or(Ok(term.clone()), |total: Tensor| topi::add(total, &term))?);
                inputs.push(seed);
            }
            let outputs = te::grad(total.ok_or_else(|| Error::invalid("no output has a gradient"))?, &wanted)?;
            Ok(Self { inputs, outputs, names: wanted.iter().map(|input| format!("grad_{}", input.name())).collect() })
        })
    }

    fn output_types(
        &self,
        py: Python<'_>,
        types: Vec<(String, Vec<usize>)>,
    ) -> PyResult<Vec<(&'static str, Vec<usize>)>> {
        detached_with_warnings(py, || {
            let types =
                types.into_iter().map(|(dtype, shape)| Ok((dtype.parse()?, shape))).collect::<Result<Vec<_>>>()?;
            let found = tenweft::output_types(&self.inputs, &self.outputs, &types)?;
            Ok(found.into_iter().map(|(dtype, shape)| (dtype.name(), shape)).collect())
        })
    }

    fn compile(&self, py: Python<'_>, device: &str) -> PyResult<Module> {
        detached_with_warnings(py, || {
            let device = Device::open(device)?;
            Module::new(&compile(&self.inputs, &self.outputs, &device)?, &device)
        })
    }

    #[allow(clippy::too_many_arguments)]
    fn tune(
        &self,
        py: Python<'_>,
        device: &str,
        shapes: Vec<Vec<usize>>,
        trials: usize,
        reuse: bool,
        seconds: f64,
        report: Py<PyAny>,
    ) -> PyResult<Module> {
        let time = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        let sizes = self.inputs.iter().zip(&shapes).flat_map(|(input, shape)| input.shape().iter().zip(shape));
        let named = sizes.filter_map(|(size, &value)| Some((size.name()?, value)));
        let tuning = named.fold(Tuning::new(), |tuning, (name, value)| tuning.size(name, value));
        // Python's handlers of signals run inside these calls, and raise there.
        let raised = Arc::new(OnceLock::new());
        let (by_report, by_signal) = (raised.clone(), raised.clone());
        let tuning = tuning.trials(trials).reuse(reuse).time(time).on_trial(move |progress| {
            _ = Python::attach(|py| report.call1(py, (progress.to_string(),)).map(drop))
                .map_err(|error| by_report.set(error));
        });
        let tuning = tuning.stop_when(move || {
            _ = Python::attach(|py| py.check_signals()).map_err(|error| by_signal.set(error));
            by_signal.get().is_some()
        });
        let module = detached_with_warnings(py, || {
            let device = Device::open(device)?;
            Module::new(&tune(&self.inputs, &self.outputs, &device, &tuning)?, &device)
        });
        raised.get().map_or(module, |error| Err(error.clone_ref(py)))
    }
}
