//! A GPU's memory, from the driver's pool. It is taken and released in the order of the stream, so neither waits.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaSlice, DevicePtr, DriverError};
use tenweft_abi::{Error, Result};

use super::device::{Cuda, failure};
use crate::gpu::{Gpu, LESS_MEMORY, Memory};

/// Bytes on a GPU, aligned for any access.
pub(crate) struct Allocation {
    gpu: &'static Cuda,
    /// `None` if there are no bytes.
    bytes: Option<CudaSlice<u8>>,
    address: usize,
}

impl Allocation {
    /// It holds anything, until it is written.
    pub fn new(gpu: &'static Cuda, bytes: usize) -> Result<Self> {
        // SAFETY: any bits are a `u8`.
        let allocated = (bytes > 0).then(|| unsafe { gpu.stream.alloc::<u8>(bytes) }).transpose();
        let bytes = allocated.map_err(|error| match error {
            // The driver calls an absurd size an invalid value.
            DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY | CUresult::CUDA_ERROR_INVALID_VALUE) => {
                let (free, total) = gpu.stream.context().mem_get_info().unwrap_or_default();
                let message = format!(
                    "cuda:{} is out of memory: {bytes} bytes are needed, and {free} of {total} are free",
                    gpu.index()
                );
                Error::system(message).help(LESS_MEMORY)
            }
            _ => failure("allocate memory")(error),
        })?;
        let address = bytes.as_ref().map_or(0, |bytes| bytes.device_ptr(&gpu.stream).0 as usize);
        Ok(Self { gpu, bytes, address })
    }
}

impl Memory for Allocation {
    fn gpu(&self) -> &'static dyn Gpu {
        self.gpu
    }

    fn address(&self) -> usize {
        self.address
    }

    fn bytes(&self) -> usize {
        self.bytes.as_ref().map_or(0, CudaSlice::len)
    }

    fn clear(&mut self) -> Result<()> {
        self.bytes.iter_mut().try_for_each(|own| self.gpu.stream.memset_zeros(own)).map_err(failure("clear memory"))
    }

    fn try_clone(&self) -> Result<Box<dyn Memory>> {
        let mut copy = Self::new(self.gpu, self.bytes())?;
        if let (Some(source), Some(destination)) = (&self.bytes, &mut copy.bytes) {
            self.gpu.stream.memcpy_dtod(source, destination).map_err(failure("copy an array"))?;
        }
        Ok(Box::new(copy))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // `cudarc` releases the bytes without making the context current, and this may be a new thread.
        let _ = self.gpu.enter();
    }
}
