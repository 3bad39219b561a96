//! Calls a module on the arrays of another library.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule};
use tenweft::{Device, Error, NdArray, Result};
use tenweft_runtime::Location;

use crate::{detached, dlpack, exception};

/// The calls of a profile take about this long together.
pub const PROFILE_TIME: Duration = Duration::from_millis(300);

type Capsule<'py> = Bound<'py, PyCapsule>;

/// A param on the host. Modules that are bound to the same one share it, and its packed forms.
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

    #[staticmethod]
    fn lent(capsule: &Capsule<'_>, order: Vec<usize>) -> PyResult<Self> {
        // SAFETY: before each call of a module that is bound to it, the package checks that the array is as it was.
        unsafe { dlpack::view_in_order(capsule, Location::Host, &order).map(|view| Self(view.into_steady())) }
            .map_err(exception)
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
        Self::on(module, *device.as_ref())
    }

    pub fn on(module: &tenweft::Module, location: Location) -> Result<Self> {
        let module = module.runtime().ok_or_else(|| Error::invalid("the evaluator cannot be used from Python"))?;
        Ok(Self { module: module.clone(), location })
    }

    pub fn runtime(&self) -> &tenweft_runtime::Module {
        &self.module
    }

    /// The result must not outlive the method that was given the capsule.
    fn view(&self, name: &str, capsule: &Capsule<'_>) -> PyResult<NdArray> {
        // SAFETY: the capsule outlives the view. Outputs are new, and a thread that writes to an input during the call
        // has the race that it would have with NumPy's functions.
        unsafe { dlpack::view(capsule, self.location) }.map_err(|error| exception(error.context(format!("`{name}`"))))
    }

    fn view_inputs(&self, capsules: &[Capsule<'_>]) -> PyResult<Vec<NdArray>> {
        let ports = &self.module.signature().inputs;
        let mut inputs = Vec::with_capacity(capsules.len());
        for (position, capsule) in capsules.iter().enumerate() {
            // The number of inputs is checked later.
            let name = ports.get(position).map_or("an input", |port| &port.name);
            inputs.push(self.view(name, capsule)?);
        }
        Ok(inputs)
    }

    /// The name of each output's dtype, and its shape, in a call with these inputs.
    fn output_types(&self, inputs: &[NdArray]) -> Result<Vec<(&'static str, Vec<usize>)>> {
        let inputs: Vec<&NdArray> = inputs.iter().collect();
        let sizes = self.module.sizes(&inputs)?;
        self.module.signature().allocate_outputs(&sizes, |shape, dtype| Ok((dtype.name(), shape.to_vec())))
    }

    /// On a GPU the call keeps order with the other library's `stream`.
    fn run_in_stream(&self, stream: usize, inputs: &[NdArray], outputs: &mut [NdArray]) -> Result<()> {
        let mut call = || self.module.run_into(inputs, outputs);
        match self.location {
            // SAFETY: the stream is PyTorch's for this GPU, and PyTorch uses the primary context.
            Location::Gpu(gpu) => unsafe { gpu.in_stream(stream, &mut call) },
            _ => call(),
        }
    }
}

#[pymethods]
impl Module {
    fn bind(&self, py: Python<'_>, params: Vec<(String, Py<Param>)>) -> PyResult<Self> {
        let arrays = params.iter().map(|(name, param)| (name, &param.get().0));
        Ok(Self { module: detached(py, || self.module.bind(arrays))?, location: self.location })
    }

    fn profile(&self, py: Python<'_>, capsules: Vec<Capsule<'_>>) -> PyResult<String> {
        let inputs = self.view_inputs(&capsules)?;
        detached(py, || Ok(self.module.profile(&Vec::from_iter(&inputs), PROFILE_TIME)?.to_string()))
    }

    /// `allocate(dtype, shape)` must give a new array of the other library, and a capsule of that array.
    fn run<'py>(
        &self,
        py: Python<'py>,
        capsules: Vec<Capsule<'py>>,
        allocate: &Bound<'py, PyAny>,
        stream: usize,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let inputs = self.view_inputs(&capsules)?;
        // The other library cannot allocate an output whose shape comes from data before the call, so it gets a copy.
        let has_measured_sizes = !self.module.signature().measured.is_empty();
        let computed = if has_measured_sizes { Some(detached(py, || self.module.run(&inputs))?) } else { None };
        let types = match &computed {
            Some(arrays) => arrays.iter().map(|array| (array.dtype().name(), array.shape().to_vec())).collect(),
            None => self.output_types(&inputs).map_err(exception)?,
        };
        let mut results = Vec::with_capacity(types.len());
        let mut outputs = Vec::with_capacity(types.len());
        // The capsules keep the views valid until the call is over.
        let mut output_capsules = Vec::with_capacity(types.len());
        for (port, output_type) in self.module.signature().outputs.iter().zip(types) {
            let (result, capsule): (Bound<'py, PyAny>, Capsule<'py>) = allocate.call1(output_type)?.extract()?;
            outputs.push(self.view(&port.name, &capsule)?);
            output_capsules.push(capsule);
            results.push(result);
        }
        detached(py, || match &computed {
            Some(arrays) => outputs.iter_mut().zip(arrays).try_for_each(|(output, array)| output.copy_from(array)),
            None => self.run_in_stream(stream, &inputs, &mut outputs),
        })?;
        Ok(results)
    }
}
