//! Calls a module on PyTorch's CPU tensors, with as few calls into Python as that takes.

use std::ffi::c_void;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyInt, PyTuple};
use tenweft::{DType, Error, NdArray};
use tenweft_runtime::{Location, OpenMp};

use crate::module::{Module, PROFILE_TIME};
use crate::{detached, dlpack, exception};

type Object<'py> = Bound<'py, PyAny>;
/// A tensor's axes, from the outermost in memory to the innermost. It is empty for a row-major tensor.
type Order = Vec<usize>;

/// A module that takes and gives tensors. Each of its arrays is a tensor with the axes in the order of memory.
#[pyclass(frozen)]
pub struct TorchCall {
    module: tenweft_runtime::Module,
    input_orders: Vec<Order>,
    output_orders: Vec<Order>,
    /// PyTorch's dtype of each output.
    output_dtypes: Vec<Py<PyAny>>,
    /// For each output, the input that it changes in place.
    states: Vec<Option<usize>>,
    torch: Functions,
}

/// The attributes that the helper of a [`TorchCall`] has.
#[derive(FromPyObject)]
pub struct Functions {
    to_dlpack: Py<PyAny>,
    empty_strided: Py<PyAny>,
    dense_copy: Py<PyAny>,
    dtypes: Py<PyAny>,
}

impl Functions {
    /// An error unless kernels can read the tensor where it lies.
    pub fn view<'py>(&self, tensor: &Object<'py>, order: &[usize]) -> PyResult<(NdArray, Object<'py>)> {
        let py = tensor.py();
        // DLPack does not tell that a view stands for the negated elements.
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(exception(Error::invalid("it is a negated view")));
        }
        let capsule = self.to_dlpack.bind(py).call1((tensor,))?;
        // SAFETY: the capsule is given out beside the view. A thread that writes to an input during the call has the race
        // that it would have with PyTorch's operators.
        let array = unsafe { dlpack::view_in_order(capsule.cast::<PyCapsule>()?, Location::Host, order) };
        Ok((array.map_err(exception)?, capsule))
    }
}

#[pymethods]
impl TorchCall {
    #[new]
    fn new(
        py: Python<'_>,
        module: &Module,
        torch: Functions,
        input_orders: Vec<Order>,
        output_orders: Vec<Order>,
        is_in_place: bool,
    ) -> PyResult<Self> {
        let module = module.runtime().clone();
        let mut output_dtypes = Vec::new();
        for port in &module.signature().outputs {
            output_dtypes.push(torch.dtypes.bind(py).get_item(port.dtype.name())?.unbind());
        }
        let mut states = vec![None; output_dtypes.len()];
        if is_in_place {
            for assignment in &module.signature().assignments {
                states[assignment.output] = Some(assignment.input);
            }
        }
        Ok(Self { module, input_orders, output_orders, output_dtypes, states, torch })
    }

    fn __call__<'py>(&self, py: Python<'py>, tensors: Vec<Object<'py>>) -> PyResult<Vec<Object<'py>>> {
        let (inputs, _capsules) = self.view_inputs(&tensors)?;
        self.run(py, &tensors, inputs)
    }

    fn profile(&self, py: Python<'_>, tensors: Vec<Object<'_>>) -> PyResult<String> {
        let (inputs, _capsules) = self.view_inputs(&tensors)?;
        detached(py, || Ok(self.module.profile(&Vec::from_iter(&inputs), PROFILE_TIME)?.to_string()))
    }
}

impl TorchCall {
    /// Gives the outputs' tensors. `inputs` are the arrays of the `tensors`.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        tensors: &[Object<'py>],
        inputs: Vec<NdArray>,
    ) -> PyResult<Vec<Object<'py>>> {
        let sizes = tenweft_runtime::with_references(&inputs, |inputs| self.module.sizes(inputs)).map_err(exception)?;
        let types = self.module.signature().allocate_outputs(&sizes, |shape, dtype| Ok((shape.to_vec(), dtype)));
        let mut inputs: Vec<Option<NdArray>> = inputs.into_iter().map(Some).collect();
        let mut results = Vec::with_capacity(self.output_dtypes.len());
        let mut outputs = Vec::with_capacity(self.output_dtypes.len());
        for (position, (shape, dtype)) in types.map_err(exception)?.into_iter().enumerate() {
            if let Some(state) = self.states[position] {
                results.push(tensors[state].clone());
                outputs.extend(inputs[state].take());
            } else {
                let (tensor, array) = self.allocate(py, position, shape, dtype)?;
                results.push(tensor);
                outputs.push(array);
            }
        }
        let others = inputs.iter().flatten();
        if self.states.iter().any(Option::is_some) {
            detached(py, || self.module.run_in_place(others, &mut outputs))?;
        } else {
            detached(py, || self.module.run_into(others, &mut outputs))?;
        }
        Ok(results)
    }

    pub fn input_dtype(&self, position: usize) -> DType {
        self.module.signature().inputs[position].dtype
    }

    /// The arrays are valid for as long as the capsules beside them live.
    fn view_inputs<'py>(&self, tensors: &[Object<'py>]) -> PyResult<(Vec<NdArray>, Vec<Object<'py>>)> {
        let mut inputs = Vec::with_capacity(tensors.len());
        let mut capsules = Vec::with_capacity(tensors.len());
        for (position, tensor) in tensors.iter().enumerate() {
            if tensor.is_instance_of::<PyInt>() {
                inputs.push(NdArray::size(tensor.extract()?).map_err(exception)?);
                continue;
            }
            let order = self.input_orders.get(position).map_or(&[][..], Vec::as_slice);
            let (array, capsule) = match self.torch.view(tensor, order) {
                Ok(viewed) => viewed,
                // A change to a copy would be lost.
                Err(error) if self.states.contains(&Some(position)) => return Err(error),
                Err(_) => self.torch.view(&self.torch.dense_copy.bind(tensor.py()).call1((tensor, order))?, &[])?,
            };
            inputs.push(array);
            capsules.push(capsule);
        }
        Ok((inputs, capsules))
    }

    /// A new tensor for the output at `position`, and the array of `shape` that is valid while the tensor lives.
    fn allocate<'py>(
        &self,
        py: Python<'py>,
        position: usize,
        shape: Vec<usize>,
        dtype: DType,
    ) -> PyResult<(Object<'py>, NdArray)> {
        let order = self.output_orders.get(position).map_or(&[][..], Vec::as_slice);
        let mut sizes = vec![0; shape.len()];
        let mut strides = vec![0; shape.len()];
        let mut stride = 1_usize;
        for (place, &size) in shape.iter().enumerate().rev() {
            let axis = order.get(place).copied().unwrap_or(place);
            sizes[axis] = size;
            strides[axis] = stride;
            stride = stride.saturating_mul(size.max(1));
        }
        let arguments = (PyTuple::new(py, sizes)?, PyTuple::new(py, strides)?, &self.output_dtypes[position]);
        let tensor = self.torch.empty_strided.bind(py).call1(arguments)?;
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        // SAFETY: the tensor is new, has these elements without gaps, and is given out beside the array.
        let array = unsafe { NdArray::foreign(address, shape, dtype, Location::Host) };
        Ok((tensor, array.map_err(exception)?))
    }
}

/// Takes the addresses of the functions that the fields of [`OpenMp`] name.
#[pyfunction]
pub fn share_openmp(parallel: usize, max_threads: usize, thread_number: usize) {
    let function = std::ptr::with_exposed_provenance::<c_void>;
    // SAFETY: the package has found these functions by name in a library that PyTorch has loaded for good.
    #[allow(clippy::missing_transmute_annotations)]
    unsafe {
        OpenMp {
            parallel: std::mem::transmute(function(parallel)),
            max_threads: std::mem::transmute(function(max_threads)),
            thread_number: std::mem::transmute(function(thread_number)),
        }
        .share_threads();
    }
}
