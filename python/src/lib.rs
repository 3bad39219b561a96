//! `tenweft._native`. `python/tenweft/_native.pyi` says what each function takes and gives.

mod builder;
mod dlpack;
mod graph;
mod module;
mod onnx;
mod shortcuts;
mod symbolic;
mod torch;
mod warnings;

use std::path::PathBuf;

use pyo3::prelude::*;
use tenweft::{ErrorKind, Precision};

pyo3::import_exception!(tenweft._errors, Error);
pyo3::import_exception!(tenweft._errors, InvalidError);
pyo3::import_exception!(tenweft._errors, UnavailableError);

fn exception(error: tenweft::Error) -> PyErr {
    match error.kind() {
        ErrorKind::Invalid => InvalidError::new_err(error.to_string()),
        ErrorKind::Unavailable => UnavailableError::new_err(error.to_string()),
        _ => Error::new_err(error.to_string()),
    }
}

/// Runs `work` while other Python threads do too.
fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> tenweft::Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(exception)
}

/// [`detached`], for work that may warn. Its warnings become Python's, and come before any error.
fn detached_with_warnings<T: Send>(py: Python<'_>, work: impl FnOnce() -> tenweft::Result<T> + Send) -> PyResult<T> {
    let (outcome, messages) = py.detach(|| warnings::collect(work));
    for message in messages {
        py.import("tenweft._warnings")?.call_method1("warn", (message,))?;
    }
    outcome.map_err(exception)
}

#[pyfunction]
fn identifier(stored: &str) -> String {
    tenweft_abi::plan::identifier(stored)
}

#[pyfunction]
fn check_precision(name: &str) -> PyResult<()> {
    name.parse::<Precision>().map(drop).map_err(exception)
}

#[pyfunction]
fn add_nvrtc_folders(folders: Vec<PathBuf>) {
    tenweft_runtime::add_nvrtc_folders(folders);
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::builder::{Expr, Tensor, call, compute, named, placeholder, reduce, scatter, size_placeholder, var};
    #[pymodule_export]
    use crate::graph::{Graph, Program};
    #[pymodule_export]
    use crate::module::{Module, Param};
    #[pymodule_export]
    use crate::onnx::Model;
    #[pymodule_export]
    use crate::shortcuts::Shortcuts;
    #[pymodule_export]
    use crate::torch::{TorchCall, share_openmp};
    #[pymodule_export]
    use crate::{add_nvrtc_folders, check_precision, identifier};
}
