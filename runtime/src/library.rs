//! Loaded kernels.

use std::path::Path;

use tenweft_abi::{Error, Result};

/// See [`tenweft_abi::plan::Kernel`].
pub(crate) type Function =
    unsafe extern "C" fn(buffers: *const *mut u8, sizes: *const i64, task: i64, scratch: *mut u8);

pub(crate) struct Library(libloading::Library);

impl Library {
    /// `path` must hold a library that was compiled from a plan's source.
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: generated source has no initializers, and the cache checks what it hands over.
        let library = unsafe { libloading::Library::new(path.as_os_str()) };
        library.map(Self).map_err(|error| load_error(&path.display().to_string(), &error))
    }

    /// The function is valid while the library lives.
    pub fn function(&self, symbol: &str) -> Result<Function> {
        // SAFETY: every kernel has this signature.
        let function = unsafe { self.0.get::<Function>(symbol) };
        function.map(|function| *function).map_err(|error| load_error(symbol, &error))
    }
}

fn load_error(what: &str, error: &libloading::Error) -> Error {
    let cause = std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string);
    Error::system(format!("cannot load {what}: {cause}"))
}
