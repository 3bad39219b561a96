//! A GPU's memory, from the driver's pool. It is taken and released in the order of the stream, so neither waits.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaSlice, DevicePtr, DriverError};
use tenweft_abi::{Error, Result};

use super::context::{Context, failure};
use crate::device::{LESS_MEMORY, Memory};

/// Bytes on a GPU, aligned for any access.
pub(super) struct Allocation {
    context: &'static Context,
    /// `None` if there are no bytes.
    slice: Option<CudaSlice<u8>>,
    address: usize,
}

impl Allocation {
    /// Memory that holds anything, until it is written.
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self { context, slice: None, address: 0 });
        }
        // SAFETY: any bits are a `u8`.
        let slice = unsafe { context.stream.alloc::<u8>(bytes) }.map_err(|error| refusal(context, bytes, error))?;
        let address = slice.device_ptr(&context.stream).0 as usize;
        Ok(Self { context, slice: Some(slice), address })
    }
}

fn refusal(context: &Context, bytes: usize, error: DriverError) -> Error {
    // The driver calls an absurd size an invalid value.
    if !matches!(error, DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY | CUresult::CUDA_ERROR_INVALID_VALUE)) {
        return failure("allocate memory")(error);
    }
    let (free, total) = context.stream.context().mem_get_info().unwrap_or_default();
    let number = context.number();
    let message = format!("cuda:{number} is out of memory: {bytes} bytes are needed, and {free} of {total} are free");
    Error::system(message).help(LESS_MEMORY)
}

impl Memory for Allocation {
    fn address(&self) -> usize {
        self.address
    }

    fn clear(&mut self) -> Result<()> {
        if let Some(slice) = &mut self.slice {
            self.context.stream.memset_zeros(slice).map_err(failure("clear memory"))?;
        }
        Ok(())
    }

    fn try_clone(&self) -> Result<Box<dyn Memory>> {
        let mut copy = Self::new(self.context, self.slice.as_ref().map_or(0, CudaSlice::len))?;
        if let (Some(source), Some(destination)) = (&self.slice, &mut copy.slice) {
            self.context.stream.memcpy_dtod(source, destination).map_err(failure("copy an array"))?;
        }
        Ok(Box::new(copy))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // `cudarc` releases the bytes without making the context current, and this may be a new thread.
        let _ = self.context.enter();
    }
}
