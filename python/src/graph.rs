//! Programs, their graphs for given types, and gradients.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use tenweft::Supplied;
use tenweft::prelude::*;
use tenweft_abi::plan;
use tenweft_te::ir::{self, Product, Reuse};

use crate::builder::{self, Extent};
use crate::module::Module;
use crate::{detached_with_warnings, exception, symbolic};

/// The name of an array's dtype, and its shape.
type ArrayType = (String, Vec<usize>);
/// An array's name and type. The type is left out if the program declares all of it.
type NamedArray<S> = (String, Option<(String, Vec<S>)>);

#[pyclass(frozen)]
pub struct Program(tenweft::Program);

#[pymethods]
impl Program {
    #[new]
    fn new(py: Python<'_>, text: &str) -> PyResult<Self> {
        detached_with_warnings(py, || tenweft::Program::parse(text).map(Self))
    }

    // Each array that the program must be given: its name, whether it is a param, and any declared dtype.
    fn given(&self) -> Vec<(String, bool, Option<String>)> {
        let arrays = self.0.given().into_iter().filter(|array| !array.is_group);
        arrays.map(|array| (array.name, array.is_param, array.dtype.map(short_name))).collect()
    }

    fn groups(&self) -> Vec<String> {
        self.0.given().into_iter().filter(|array| array.is_group).map(|group| group.name).collect()
    }

    fn declared_shapes(&self) -> Vec<String> {
        declared_shapes(&self.0)
    }

    fn lists_outputs(&self) -> bool {
        self.0.lists_outputs()
    }

    fn graph(
        &self,
        py: Python<'_>,
        inputs: Vec<NamedArray<Extent>>,
        params: Vec<NamedArray<Extent>>,
    ) -> PyResult<Graph> {
        let inputs = with_sizes(inputs);
        let params = with_sizes(params);
        detached_with_warnings(py, || Graph::of_program(&self.0, &inputs, &params))
    }
}

fn with_sizes(arrays: Vec<NamedArray<Extent>>) -> Vec<NamedArray<Size>> {
    let convert = |(dtype, shape)| (dtype, builder::sizes(shape));
    arrays.into_iter().map(|(name, array_type)| (name, array_type.map(convert))).collect()
}

/// The names of the arrays whose shapes the program declares.
fn declared_shapes(program: &tenweft::Program) -> Vec<String> {
    program.given().into_iter().filter(|array| array.has_shape).map(|array| array.name).collect()
}

/// `f32` for `float32`. A name that is no dtype's stays as it is.
fn short_name(name: String) -> String {
    name.parse::<DType>().map_or(name, |dtype| dtype.to_string())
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
    #[new]
    fn new(inputs: Vec<builder::Tensor>, outputs: Vec<builder::Tensor>) -> Self {
        let outputs: Vec<Tensor> = outputs.into_iter().map(|output| output.0).collect();
        let names = outputs.iter().map(|output| output.name().to_owned()).collect();
        Self { inputs: inputs.into_iter().map(|input| input.0).collect(), outputs, names }
    }

    fn has_matrix_product(&self) -> bool {
        let is_matrix_product = |product: Product<'_>| {
            product.sums_products() && product.operands().len() == 2 && product.best_reuse() != Reuse::None
        };
        ir::Graph::stages_of(&self.outputs)
            .iter()
            .any(|tensor| Product::of(tensor.stage()).is_some_and(is_matrix_product))
    }

    fn symbolic_output_types<'py>(
        &self,
        shapes: Vec<Vec<Bound<'py, PyAny>>>,
        minimum: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<symbolic::ArrayType<'py>>> {
        let signature = ir::Graph::new(&self.inputs, &self.outputs).map_err(exception)?.signature();
        symbolic::output_types(&signature, &shapes, minimum)
    }

    #[pyo3(signature = (device, precision = "exact"))]
    fn schedule(&self, py: Python<'_>, device: &str, precision: &str) -> PyResult<String> {
        detached_with_warnings(py, || {
            Ok(schedule::tuned(&self.outputs, &open(device, precision)?)?.trace().to_string())
        })
    }

    #[pyo3(signature = (device, precision = "exact"))]
    fn source(&self, py: Python<'_>, device: &str, precision: &str) -> PyResult<String> {
        detached_with_warnings(py, || {
            let device = open(device, precision)?;
            Ok(lower(&schedule::tuned(&self.outputs, &device)?, &self.inputs, device.target())?.source())
        })
    }

    fn gradient(&self, py: Python<'_>, wanted: Vec<usize>, seeded: Vec<usize>) -> PyResult<Self> {
        detached_with_warnings(py, || self.backward(&pick(&self.inputs, &wanted)?, &pick(&self.outputs, &seeded)?))
    }

    fn output_types(&self, py: Python<'_>, types: Vec<ArrayType>) -> PyResult<Vec<(&'static str, Vec<usize>)>> {
        detached_with_warnings(py, || {
            let mut input_types = Vec::new();
            for (dtype, shape) in types {
                input_types.push((dtype.parse()?, shape));
            }
            let output_types = tenweft::output_types(&self.inputs, &self.outputs, &input_types)?;
            Ok(output_types.into_iter().map(|(dtype, shape)| (dtype.name(), shape)).collect())
        })
    }

    #[pyo3(signature = (device, precision = "exact"))]
    fn compile(&self, py: Python<'_>, device: &str, precision: &str) -> PyResult<Module> {
        detached_with_warnings(py, || {
            let device = open(device, precision)?;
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
        let tuning = self.tuning_for(&shapes).trials(trials).reuse(reuse).time(time);
        let raised = Arc::new(OnceLock::new());
        let tuning = with_callbacks(tuning, report, &raised);
        let module = detached_with_warnings(py, || {
            let device = Device::open(device)?;
            Module::new(&tune(&self.inputs, &self.outputs, &device, &tuning)?, &device)
        });
        match raised.get() {
            Some(error) => Err(error.clone_ref(py)),
            None => module,
        }
    }
}

impl Graph {
    /// The program's graph for these arrays. Its inputs are in the order of `inputs`.
    fn of_program(
        program: &tenweft::Program,
        inputs: &[NamedArray<Size>],
        params: &[NamedArray<Size>],
    ) -> Result<Self> {
        // A tensor in place of an array with a declared shape would fix the run-time sizes, so only its dtype is supplied.
        let has_shape = declared_shapes(program);
        let mut supplied = Vec::new();
        let mut dtypes = Vec::new();
        for (arrays, are_params) in [(inputs, false), (params, true)] {
            for (name, array_type) in arrays {
                let Some((dtype, shape)) = array_type else { continue };
                let dtype = parse_dtype(name, dtype)?;
                if has_shape.contains(name) {
                    dtypes.push((name.as_str(), plan::ArrayType(dtype, Vec::new())));
                } else if are_params {
                    supplied.push(te::param(name, shape, dtype)?);
                } else {
                    supplied.push(te::placeholder(name, shape, dtype)?);
                }
            }
        }
        let tensors = supplied.iter().map(|tensor| (tensor.name(), Supplied::from(tensor)));
        let types = dtypes.iter().map(|(name, array_type)| (*name, Supplied::of_type(array_type)));
        let graph = program.graph_with(tensors.chain(types))?;
        let mut ordered_inputs = Vec::new();
        for (name, _) in inputs {
            let mut candidates = graph.inputs().iter().chain(graph.params()).chain(&supplied);
            let Some(input) = candidates.find(|tensor| tensor.name() == name) else {
                return Err(Error::invalid(format!("the program has no input `{name}`")));
            };
            ordered_inputs.push(input.clone());
        }
        Ok(Self { inputs: ordered_inputs, outputs: graph.outputs().to_vec(), names: graph.output_names().to_vec() })
    }

    /// The graph that takes the inputs and then a gradient for each `seeded` output, and gives the gradients of `wanted`.
    fn backward(&self, wanted: &[Tensor], seeded: &[Tensor]) -> Result<Self> {
        let mut inputs = self.inputs.clone();
        let mut total: Option<Tensor> = None;
        for output in seeded {
            let seed = te::placeholder(&format!("grad_{}", output.name()), output.shape(), output.dtype())?;
            let mut term = topi::multiply(output, &seed)?;
            // Terms of different shapes can be added only as scalars.
            if seeded.len() > 1 {
                term = topi::sum(term, .., false)?;
            }
            total = Some(match total {
                Some(total) => topi::add(total, &term)?,
                None => term,
            });
            inputs.push(seed);
        }
        let total = total.ok_or_else(|| Error::invalid("no output has a gradient"))?;
        let names = wanted.iter().map(|input| format!("grad_{}", input.name())).collect();
        Ok(Self { inputs, outputs: te::grad(total, wanted)?, names })
    }

    /// A tuning whose run-time sizes are those of inputs with these shapes.
    fn tuning_for(&self, shapes: &[Vec<usize>]) -> Tuning {
        let mut tuning = Tuning::new();
        for (input, shape) in self.inputs.iter().zip(shapes) {
            for (size, &value) in input.shape().iter().zip(shape) {
                if let Some(name) = size.name() {
                    tuning = tuning.size(name, value);
                }
            }
        }
        tuning
    }
}

fn open(device: &str, precision: &str) -> Result<Device> {
    Ok(Device::open(device)?.with_precision(precision.parse()?))
}

fn parse_dtype(array_name: &str, dtype: &str) -> Result<DType> {
    dtype.parse().map_err(|error: Error| error.context(format!("`{array_name}`")))
}

fn pick(tensors: &[Tensor], positions: &[usize]) -> Result<Vec<Tensor>> {
    let mut picked = Vec::new();
    for &position in positions {
        let tensor = tensors.get(position).ok_or_else(|| Error::invalid(format!("there is no tensor {position}")))?;
        picked.push(tensor.clone());
    }
    Ok(picked)
}

/// Has the tuner call `report` after each trial, and stop at Python's first exception, which is left in `raised`.
///
/// Python's handlers of signals run inside both callbacks, and so may raise in either.
fn with_callbacks(tuning: Tuning, report: Py<PyAny>, raised: &Arc<OnceLock<PyErr>>) -> Tuning {
    let raised_in_report = raised.clone();
    let tuning = tuning.on_trial(move |progress| {
        if let Err(error) = Python::attach(|py| report.call1(py, (progress.to_string(),)).map(drop)) {
            let _ = raised_in_report.set(error);
        }
    });
    let raised = raised.clone();
    tuning.stop_when(move || {
        if let Err(error) = Python::attach(|py| py.check_signals()) {
            let _ = raised.set(error);
        }
        raised.get().is_some()
    })
}
