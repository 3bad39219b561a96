//! Calls a module on the arrays of another library.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule};
use tenweft::{Device, Error, NdArray, Result};
use tenweft_runtime::Location;

use crate::{detached, dlpack, exception};

type Capsule<'py> = Bound<'py, PyCapsule>;

/// A copy of a param on the host. Modules that are bound to the same one share it, and its packed forms.
#[pyclass(frozen)]
pub struct Param(NdArray);

#[pymethods]
impl Param {
    #[new]
    fn new(capsule: &Capsule<'_>) -> PyResult<Self> {
        // SAFETY: the capsule outlives the view, which is only copied.
        let view = unsafe { dlpack::view(capsule, Location::Host) };
        view.and_then(|view| view.to_device(Location::Host)).map(Self).map_err(exception)
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, self.0.host().map_err(exception)?.bytes()))
    }
}

#[pyclass(frozen)]
pub struct Module {
    module: tenweft_runtime::Module,
    location: Location,
}

impl Module {
    pub fn new(module: &tenweft::Module, device: &Device) -> Result<Self> {
        let module = module.runtime().ok_or_else(|| Error::invalid("the evaluator cannot be used from Python"))?;
        Ok(Self { module: module.clone(), location: *device.as_ref() })
    }

    /// The result must not outlive the method that was given the capsule.
    fn view(&self, name: &str, capsule: &Capsule<'_>) -> PyResult<NdArray> {
        // SAFETY: the capsule outlives the view. Outputs are new, and a thread that writes to an input during the call
        // has the race that it would have with NumPy's own functions.
        unsafe { dlpack::view(capsule, self.location) }.map_err(|error| exception(error.context(format!("`{name}`"))))
    }
}

#[pymethods]
impl Module {
    fn bind(&self, py: Python<'_>, params: Vec<(String, Py<Param>)>) -> PyResult<Self> {
        let arrays = params.iter().map(|(name, param)| (name, &param.get().0));
        Ok(Self { module: detached(py, || self.module.bind(arrays))?, location: self.location })
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        capsules: Vec<Capsule<'py>>,
        allocate: &Bound<'py, PyAny>,
        stream: usize,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let signature = self.module.signature();
        let name = |position: usize| signature.inputs.get(position).map_or("an input", |port| &port.name);
        let inputs = capsules
            .iter()
            .enumerate()
            .map(|(at, capsule)| self.view(name(at), capsule))
            .collect::<PyResult<Vec<_>>>()?;
        let sizes = self.module.sizes(&inputs.iter().collect::<Vec<_>>()).map_err(exception)?;
        let types =
            signature.allocate_outputs(&sizes, |shape, dtype| Ok((dtype.name(), shape.to_vec()))).map_err(exception)?;
        let made: Vec<(Bound<'py, PyAny>, Capsule<'py>)> =
            types.into_iter().map(|own| allocate.call1(own)?.extract()).collect::<PyResult<_>>()?;
        let views = signature.outputs.iter().zip(&made).map(|(port, (_, capsule))| self.view(&port.name, capsule));
        let mut outputs = views.collect::<PyResult<Vec<_>>>()?;
        let mut call = || self.module.run_into(&inputs, &mut outputs);
        detached(py, || match self.location.cuda() {
            // SAFETY: the stream is PyTorch's for this GPU, and PyTorch uses the primary context.
            Some(gpu) => unsafe { gpu.in_stream(stream, call) },
            None => call(),
        })?;
        Ok(made.into_iter().map(|(array, _)| array).collect())
    }
}
