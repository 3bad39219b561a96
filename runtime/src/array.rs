//! The arrays that modules take and give.

use std::fmt;

use ndarray::{ArrayBase, ArrayD, Data, Dimension};
use tenweft_abi::{DType, Element, Error, HostArray, Result, Target, ensure};

/// A row-major array that owns its memory. `Device::upload`, `zeros` and `load` make one.
pub struct NdArray(HostArray);

impl NdArray {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// A copy, or an error if the elements are not `T`.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape(), self.0.to_vec()?).map_err(|error| Error::invalid(error.to_string()))
    }

    /// A copy on `device`. Every device that runs modules today keeps its arrays in the host's memory.
    pub fn to_device(&self, device: impl AsRef<Target>) -> Result<NdArray> {
        ensure!(!device.as_ref().is_gpu(), "arrays cannot be copied to {} yet", device.as_ref());
        self.0.try_clone().map(Self)
    }

    /// The only element, or an error if there are more or it is not a `T`.
    pub fn item<T: Element>(&self) -> Result<T> {
        ensure!(self.shape().iter().all(|&size| size == 1), "`item` needs one element, and the array is {self:?}");
        Ok(self.0.to_vec()?[0])
    }
}

// For tenweft's own crates.
#[doc(hidden)]
impl NdArray {
    pub fn from_ndarray<S: Data<Elem: Element>, D: Dimension>(array: &ArrayBase<S, D>) -> Result<Self> {
        match array.as_slice() {
            Some(elements) => HostArray::from_elements(array.shape(), elements.iter().copied()),
            None => HostArray::from_elements(array.shape(), array.iter().copied()),
        }
        .map(Self)
    }

    pub fn from_host(array: HostArray) -> Self {
        Self(array)
    }

    pub fn host(&self) -> &HostArray {
        &self.0
    }

    pub fn host_mut(&mut self) -> &mut HostArray {
        &mut self.0
    }
}

impl AsRef<NdArray> for NdArray {
    fn as_ref(&self) -> &NdArray {
        self
    }
}

impl fmt::Debug for NdArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
