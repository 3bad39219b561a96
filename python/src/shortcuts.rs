//! Finds a `CustomOp`'s module from the types of its arguments. Python would take longer for that than a small call takes.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};
use tenweft::{DType, NdArray};
use tenweft_abi::{HostArray, Scalar};

use crate::exception;
use crate::torch::{Functions, TorchCall};

type Object<'py> = Bound<'py, PyAny>;

/// When there are this many shortcuts, all are forgotten. Each then costs one slower call.
const MOST_SHORTCUTS: usize = 1024;

/// The calls that have served plain, contiguous tensors on the CPU, and Python's numbers.
#[pyclass(frozen)]
pub struct Shortcuts {
    torch: Functions,
    /// The classes of the tensors that nothing else has to see a call of.
    plain_classes: Vec<Py<PyAny>>,
    calls: Mutex<HashMap<Vec<Kind>, Py<TorchCall>>>,
}

/// All that decides, of one argument, which module serves a call.
#[derive(PartialEq, Eq, Hash)]
enum Kind {
    Tensor(DType, Vec<usize>),
    Integer,
    Float,
}

enum Argument<'py> {
    /// The array is valid while the capsule lives.
    Tensor {
        array: NdArray,
        capsule: Object<'py>,
    },
    Number(Scalar),
}

impl Argument<'_> {
    fn kind(&self) -> Kind {
        match self {
            Self::Tensor { array, .. } => Kind::Tensor(array.dtype(), array.shape().to_vec()),
            Self::Number(Scalar::Float(_)) => Kind::Float,
            Self::Number(_) => Kind::Integer,
        }
    }
}

#[pymethods]
impl Shortcuts {
    #[new]
    fn new(torch: Functions, plain_classes: Vec<Py<PyAny>>) -> Self {
        Self { torch, plain_classes, calls: Mutex::default() }
    }

    fn add(&self, arguments: Vec<Object<'_>>, call: Py<TorchCall>) {
        let Some(arguments) = self.read(&arguments) else { return };
        let mut calls = self.calls();
        if calls.len() == MOST_SHORTCUTS {
            calls.clear();
        }
        calls.insert(arguments.iter().map(Argument::kind).collect(), call);
    }

    fn clear(&self) {
        self.calls().clear();
    }

    fn run<'py>(&self, py: Python<'py>, objects: Vec<Object<'py>>) -> PyResult<Option<Vec<Object<'py>>>> {
        let Some(arguments) = self.read(&objects) else { return Ok(None) };
        let kinds: Vec<Kind> = arguments.iter().map(Argument::kind).collect();
        let Some(call) = self.calls().get(&kinds).map(|call| call.clone_ref(py)) else { return Ok(None) };
        let mut inputs = Vec::with_capacity(arguments.len());
        let mut capsules = Vec::with_capacity(arguments.len());
        for (position, argument) in arguments.into_iter().enumerate() {
            match argument {
                Argument::Tensor { array, capsule } => {
                    inputs.push(array);
                    capsules.push(capsule);
                }
                Argument::Number(number) => {
                    let dtype = call.get().input_dtype(position);
                    // The slower way has the error for an integer that its dtype cannot hold.
                    if !dtype.is_float() && number.cast(dtype) != number {
                        return Ok(None);
                    }
                    let mut array = HostArray::zeros(&[], dtype).map_err(exception)?;
                    array.set(0, number.cast(dtype));
                    inputs.push(NdArray::from_host(array));
                }
            }
        }
        call.get().run(py, &objects, inputs).map(Some)
    }
}

impl Shortcuts {
    fn calls(&self) -> MutexGuard<'_, HashMap<Vec<Kind>, Py<TorchCall>>> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if one of the arguments needs more than a shortcut does.
    fn read<'py>(&self, arguments: &[Object<'py>]) -> Option<Vec<Argument<'py>>> {
        arguments.iter().map(|argument| self.read_one(argument)).collect()
    }

    fn read_one<'py>(&self, argument: &Object<'py>) -> Option<Argument<'py>> {
        if self.plain_classes.iter().any(|class| argument.get_type().is(class)) {
            let (array, capsule) = self.torch.view(argument, &[]).ok()?;
            Some(Argument::Tensor { array, capsule })
        } else if argument.is_exact_instance_of::<PyFloat>() {
            Some(Argument::Number(Scalar::Float(argument.extract().ok()?)))
        } else if argument.is_exact_instance_of::<PyInt>() {
            Some(Argument::Number(Scalar::Int(argument.extract().ok()?)))
        } else {
            None
        }
    }
}
