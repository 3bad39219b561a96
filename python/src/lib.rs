//! `tenweft._native`. `python/tenweft/_native.pyi` says what each function takes and gives.

mod dlpack;
mod graph;
mod module;

use pyo3::prelude::*;
use tenweft::ErrorKind;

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

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::graph::{Graph, Program};
    #[pymodule_export]
    use crate::module::Module;
}
