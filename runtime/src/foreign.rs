//! Arrays in memory that something else owns, such as PyTorch.

use tenweft_abi::plan::GPU_ARRAY_ALIGNMENT;
use tenweft_abi::{DType, HostArray, Result, ensure};

use crate::array::Elements;
use crate::{Location, NdArray};

#[derive(Clone)]
pub(crate) struct Foreign {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub address: usize,
    pub location: Location,
}

impl NdArray {
    /// An array that does not own its elements. An error if they are not aligned as kernels need.
    ///
    /// # Safety
    /// While it lives, `address` must be that of a row-major array of this type at `location`. Nothing else may write
    /// to it during a call that uses it, nor read it during one that fills it.
    #[doc(hidden)]
    pub unsafe fn foreign(address: usize, shape: Vec<usize>, dtype: DType, location: Location) -> Result<Self> {
        ensure!(location == Location::Host || location.cuda().is_some(), "{location} cannot share arrays");
        ensure!(address != 0 || shape.contains(&0), "it has no data");
        let alignment = if location == Location::Host { dtype.bytes() } else { GPU_ARRAY_ALIGNMENT };
        ensure!(
            address.is_multiple_of(alignment) || shape.contains(&0),
            "it must start on a multiple of {alignment} bytes"
        );
        Ok(Self(Elements::Foreign(Foreign { dtype, shape, address, location })))
    }
}

impl Foreign {
    pub fn copy(&self) -> Result<HostArray> {
        let mut copy = HostArray::zeros(&self.shape, self.dtype)?;
        // SAFETY: whoever made the array promised that so many bytes are there.
        unsafe { self.location.read(self.address, copy.bytes_mut()) }.map(|()| copy)
    }
}
