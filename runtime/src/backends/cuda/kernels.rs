//! Loads a plan's kernels on a GPU.

use cudarc::driver::result;
use cudarc::driver::sys::{CUfunction, CUfunction_attribute, CUmodule};
use tenweft_abi::plan::Kernel;
use tenweft_abi::{Error, Result};

use super::context::{Context, failure};
use crate::compile::c_symbol;

/// A kernel must ask for more shared memory than this before it is launched.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

const LOADING: &str = "load the kernels";

/// A plan's kernels.
pub(super) struct CudaKernels {
    pub context: &'static Context,
    /// The module of each unit.
    modules: Vec<CUmodule>,
    /// The function of each kernel.
    pub functions: Vec<CUfunction>,
}

// SAFETY: the driver's handles belong to the context, not to a thread, and are not changed after `load`.
unsafe impl Send for CudaKernels {}
// SAFETY: as above.
unsafe impl Sync for CudaKernels {}

impl CudaKernels {
    /// `images` has one or more images for each unit, of which the first that the driver takes is used.
    pub fn load(context: &'static Context, kernels: &[Kernel], images: &[Vec<Vec<u8>>]) -> Result<Self> {
        // The struct exists from the start, so that a failure unloads the modules so far.
        let mut loaded = Self { context, modules: Vec::new(), functions: Vec::new() };
        context.enter().map_err(failure(LOADING))?;
        for choices in images {
            loaded.modules.push(load_first(choices)?);
        }
        for kernel in kernels {
            loaded.functions.push(loaded.find_function(kernel)?);
        }
        Ok(loaded)
    }

    fn find_function(&self, kernel: &Kernel) -> Result<CUfunction> {
        let symbol = c_symbol(&kernel.symbol)?;
        // SAFETY: the module is loaded.
        let function =
            unsafe { result::module::get_function(self.modules[kernel.unit], symbol) }.map_err(failure(LOADING))?;
        let shared_bytes = kernel.scratch.count(&[])?;
        if shared_bytes > DEFAULT_SHARED_BYTES {
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is valid.
            unsafe { result::function::set_function_attribute(function, attribute, shared_bytes as i32) }
                .map_err(failure(LOADING))?;
        }
        Ok(function)
    }
}

/// The module of the first image that the driver takes, or else the last image's error.
fn load_first(images: &[Vec<u8>]) -> Result<CUmodule> {
    let mut last_error = Error::invalid("the module has no code for a GPU");
    for image in images {
        // SAFETY: NVRTC made the image, and the cache and a package check what they hand over.
        match unsafe { result::module::load_data(image.as_ptr().cast()) } {
            Ok(module) => return Ok(module),
            Err(error) => last_error = failure(LOADING)(error),
        }
    }
    Err(last_error)
}

impl Drop for CudaKernels {
    fn drop(&mut self) {
        if self.context.synchronize().is_err() {
            return;
        }
        for &module in &self.modules {
            // SAFETY: no launch of the module is still running, and every launcher that could start one is gone.
            let _ = unsafe { result::module::unload(module) };
        }
    }
}
