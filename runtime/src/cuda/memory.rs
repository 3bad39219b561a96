//! A GPU's memory, from the driver's pool. It is taken and released in the order of the stream, so neither waits.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaSlice, DevicePtr, DriverError};
use tenweft_abi::{Error, Result};

use super::gpu::{Gpu, failure};

/// Bytes on a GPU, aligned for any access.
pub(crate) struct Memory {
    gpu: &'static Gpu,
    /// `None` if there are no bytes.
    bytes: Option<CudaSlice<u8>>,
    address: usize,
}

impl Memory {
    /// It holds anything, until it is written.
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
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
                Error::system(message).help("use smaller batches, or drop arrays and modules that are no longer needed")
            }
            _ => failure("allocate memory")(error),
        })?;
        let address = bytes.as_ref().map_or(0, |bytes| bytes.device_ptr(&gpu.stream).0 as usize);
        Ok(Self { gpu, bytes, address })
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.bytes.as_ref().map_or(0, CudaSlice::len)
    }

    pub fn clear(&mut self) -> Result<()> {
        self.bytes.iter_mut().try_for_each(|own| self.gpu.stream.memset_zeros(own)).map_err(failure("clear memory"))
    }

    /// The driver has read pageable memory by the time that it returns, so `source` need not outlive the call.
    pub fn write(&mut self, source: &[u8]) -> Result<()> {
        self.bytes
            .iter_mut()
            .try_for_each(|own| self.gpu.stream.memcpy_htod(source, own))
            .map_err(failure("copy to the GPU"))
    }

    /// Waits for all work so far, and copies as many of the first bytes as `destination` has.
    pub fn read(&self, destination: &mut [u8]) -> Result<()> {
        let copy = |own: &CudaSlice<u8>| self.gpu.stream.memcpy_dtoh(&own.slice(..destination.len()), destination);
        self.bytes.iter().try_for_each(copy).map_err(failure("copy from the GPU"))?;
        self.gpu.synchronize()
    }

    pub fn try_clone(&self) -> Result<Self> {
        let mut copy = Self::new(self.gpu, self.len())?;
        if let (Some(source), Some(destination)) = (&self.bytes, &mut copy.bytes) {
            self.gpu.stream.memcpy_dtod(source, destination).map_err(failure("copy an array"))?;
        }
        Ok(copy)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // `cudarc` releases the bytes without making the context current, and this may be a new thread.
        let _ = self.gpu.enter();
    }
}
