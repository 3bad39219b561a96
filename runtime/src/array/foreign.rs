//! Elements in memory that something else owns, such as PyTorch.

use std::sync::Arc;

use tenweft_abi::plan::GPU_ARRAY_ALIGNMENT;
use tenweft_abi::{DType, HostArray, Result, ensure};

use crate::device::Location;

/// Whoever makes this promises that a row-major array of this type is at the address.
#[derive(Clone)]
pub(super) struct Foreign {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub address: usize,
    pub location: Location,
    /// Set if the owner has promised that the elements stay as they are. Its address then stands for their values.
    pub steady_values: Option<Arc<()>>,
}

impl Foreign {
    /// Checks that kernels can use the elements where they are.
    pub fn check(&self) -> Result<()> {
        let alignment = match self.location {
            // Weights that PyTorch maps from a file may start at any byte, and no kernel for a CPU assumes an alignment.
            Location::Host => 1,
            Location::Gpu(gpu) => {
                ensure!(gpu.dlpack_device().is_some(), "{} cannot share arrays", self.location);
                GPU_ARRAY_ALIGNMENT
            }
        };
        if self.shape.contains(&0) {
            return Ok(());
        }
        ensure!(self.address != 0, "it has no data");
        ensure!(self.address.is_multiple_of(alignment), "it must start on a multiple of {alignment} bytes");
        Ok(())
    }

    pub fn copy(&self) -> Result<HostArray> {
        let mut copy = HostArray::zeros(&self.shape, self.dtype)?;
        // SAFETY: whoever made the array promised that so many bytes are there.
        unsafe { self.location.read(self.address, copy.bytes_mut()) }?;
        Ok(copy)
    }
}
