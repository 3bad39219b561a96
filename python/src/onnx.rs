//! An ONNX model, and its builds for the arrays that it has been called with.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tenweft::{Device, NdArray, Precision, Result, onnx};
use tenweft_runtime::Location;

use crate::module::Module;
use crate::{detached_with_warnings, dlpack, exception};

/// The latest builds stay loaded. A model needs more than one only if its inputs decide shapes or branches.
const KEPT_BUILDS: usize = 8;

#[pyclass(frozen)]
pub struct Model {
    model: onnx::Model,
    options: onnx::Options,
    precision: Precision,
    builds: Mutex<Vec<Build>>,
}

struct Build {
    graph: onnx::Graph,
    module: tenweft::Module,
}

impl Build {
    fn suits(&self, inputs: &[NdArray]) -> bool {
        let has_sizes = |module: &tenweft_runtime::Module| module.sizes(&Vec::from_iter(inputs)).is_ok();
        self.module.runtime().is_some_and(has_sizes) && self.graph.has_values_of(inputs)
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, sizes: Vec<(String, usize)>, precision: &str) -> PyResult<Self> {
        let precision = precision.parse().map_err(exception)?;
        let options = sizes.iter().fold(onnx::Options::new(), |options, (name, size)| options.size(name, *size));
        let model = detached_with_warnings(py, || onnx::Model::load(path))?;
        Ok(Self { model, options, precision, builds: Mutex::default() })
    }

    fn inputs(&self) -> Vec<(&str, Option<&'static str>)> {
        let model = self.model.definition();
        model.required_inputs().map(|name| (name, model.input_dtype(name).map(|dtype| dtype.name()))).collect()
    }

    fn outputs(&self) -> Vec<&str> {
        self.model.definition().output_names().collect()
    }

    fn module_for(&self, py: Python<'_>, capsules: Vec<Bound<'_, PyCapsule>>) -> PyResult<Module> {
        // SAFETY: the capsules outlive the views, of which only copies are kept.
        let views = capsules.iter().map(|capsule| unsafe { dlpack::view(capsule, Location::Host) });
        let inputs: Vec<NdArray> = views.collect::<Result<_>>().map_err(exception)?;
        detached_with_warnings(py, || self.find_or_build(&inputs))
    }
}

impl Model {
    fn find_or_build(&self, inputs: &[NdArray]) -> Result<Module> {
        let mut builds = self.builds.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(build) = builds.iter().rev().find(|build| build.suits(inputs)) {
            return Module::on(&build.module, Location::Host);
        }
        let mut options = self.options.clone();
        for (name, array) in self.model.definition().required_inputs().zip(inputs) {
            options = options.example(name, array)?;
        }
        let graph = self.model.graph_with(&options)?;
        let build = Build { module: graph.compile(&Device::open("cpu")?.with_precision(self.precision))?, graph };
        let module = Module::on(&build.module, Location::Host)?;
        // Inputs that not even their own build suits are wrong, which the call will say.
        if build.suits(inputs) {
            if builds.len() == KEPT_BUILDS {
                builds.remove(0);
            }
            builds.push(build);
        }
        Ok(module)
    }
}
