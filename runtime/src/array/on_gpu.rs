//! Elements in a GPU's memory.

use tenweft_abi::{DType, HostArray, Result, byte_count};

use crate::device::{Gpu, Location, Memory};

pub(super) struct OnGpu {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub gpu: &'static dyn Gpu,
    /// It has at least as many bytes as the dtype and the shape imply.
    memory: Box<dyn Memory>,
}

impl OnGpu {
    /// An array that holds anything, until it is written.
    pub fn uninitialized(shape: &[usize], dtype: DType, gpu: &'static dyn Gpu) -> Result<Self> {
        let bytes = byte_count(shape, dtype).unwrap_or(usize::MAX);
        let memory = gpu.allocate(bytes).map_err(|error| error.context(format!("{dtype}{shape:?}")))?;
        Ok(Self { dtype, shape: shape.to_vec(), gpu, memory })
    }

    pub fn zeros(shape: &[usize], dtype: DType, gpu: &'static dyn Gpu) -> Result<Self> {
        let mut array = Self::uninitialized(shape, dtype, gpu)?;
        array.memory.clear()?;
        Ok(array)
    }

    /// An array whose row-major elements are `bytes`.
    pub fn upload(shape: &[usize], dtype: DType, bytes: &[u8], gpu: &'static dyn Gpu) -> Result<Self> {
        assert_eq!(Some(bytes.len()), byte_count(shape, dtype), "only what is allocated is written");
        let array = Self::uninitialized(shape, dtype, gpu)?;
        // SAFETY: so many bytes are there, and nothing else knows of them.
        unsafe { Location::Gpu(gpu).write(array.address(), bytes) }?;
        Ok(array)
    }

    /// Waits for all of the GPU's work so far, even if there are no elements, and copies the array to the host.
    pub fn download(&self) -> Result<HostArray> {
        let mut copy = HostArray::zeros(&self.shape, self.dtype)?;
        if copy.bytes().is_empty() {
            self.gpu.synchronize()?;
        } else {
            // SAFETY: the copy has the same dtype and shape, so that many bytes are there.
            unsafe { self.gpu.read(self.address(), copy.bytes_mut()) }?;
        }
        Ok(copy)
    }

    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self { dtype: self.dtype, shape: self.shape.clone(), gpu: self.gpu, memory: self.memory.try_clone()? })
    }

    pub fn address(&self) -> usize {
        self.memory.address()
    }
}
