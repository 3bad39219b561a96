//! The arrays that modules take and give.

use std::fmt;
use std::ops::Deref;

use ndarray::{ArrayBase, ArrayD, Data, Dimension};
use tenweft_abi::plan::Shaped;
use tenweft_abi::{DType, Element, Error, HostArray, Result, byte_count, ensure};

use crate::Location;
use crate::foreign::Foreign;
use crate::gpu::{Gpu, Memory};

/// A row-major array that owns its memory, on one device. `Device::upload`, `zeros` and `load` make one.
pub struct NdArray(pub(crate) Elements);

pub(crate) enum Elements {
    Host(HostArray),
    Gpu { dtype: DType, shape: Vec<usize>, memory: Box<dyn Memory> },
    Foreign(Foreign),
}

/// An array's elements in the host's memory: its own, or a copy.
enum OnHost<'a> {
    Own(&'a HostArray),
    Copy(HostArray),
}

impl NdArray {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        match &self.0 {
            Elements::Host(array) => array.dtype(),
            Elements::Gpu { dtype, .. } | Elements::Foreign(Foreign { dtype, .. }) => *dtype,
        }
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        match &self.0 {
            Elements::Host(array) => array.shape(),
            Elements::Gpu { shape, .. } | Elements::Foreign(Foreign { shape, .. }) => shape,
        }
    }

    /// A copy, or an error if the elements are not `T`. On a GPU it waits for the calls that compute them.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape(), self.host()?.to_vec()?).map_err(|error| Error::invalid(error.to_string()))
    }

    /// A copy on `device`.
    pub fn to_device(&self, device: impl AsRef<Location>) -> Result<NdArray> {
        let location = *device.as_ref();
        match (&self.0, location) {
            (Elements::Gpu { dtype, shape, memory }, _) if location == self.location() => {
                Ok(Self(Elements::Gpu { dtype: *dtype, shape: shape.clone(), memory: memory.try_clone()? }))
            }
            (_, Location::Gpu(gpu)) => Self::uploaded(&*self.host()?, gpu),
            (_, Location::Host) => Ok(Self::from_host(match self.on_host()? {
                OnHost::Own(array) => array.try_clone()?,
                OnHost::Copy(array) => array,
            })),
        }
    }

    /// The only element, or an error if there are more or it is not a `T`.
    pub fn item<T: Element>(&self) -> Result<T> {
        ensure!(self.shape().iter().all(|&size| size == 1), "`item` needs one element, and the array is {self:?}");
        Ok(self.host()?.to_vec()?[0])
    }

    fn on_host(&self) -> Result<OnHost<'_>> {
        match &self.0 {
            Elements::Host(array) => Ok(OnHost::Own(array)),
            Elements::Foreign(array) => array.copy().map(OnHost::Copy),
            Elements::Gpu { dtype, shape, memory } => {
                let mut copy = HostArray::zeros(shape, *dtype)?;
                memory.read(copy.bytes_mut()).map(|()| OnHost::Copy(copy))
            }
        }
    }

    fn uploaded(array: &HostArray, gpu: &'static dyn Gpu) -> Result<Self> {
        Self::on_gpu(array.shape(), array.dtype(), gpu, |memory| memory.write(array.bytes()))
    }

    fn on_gpu(
        shape: &[usize],
        dtype: DType,
        gpu: &'static dyn Gpu,
        fill: impl FnOnce(&mut dyn Memory) -> Result<()>,
    ) -> Result<Self> {
        let bytes = byte_count(shape, dtype).unwrap_or(usize::MAX);
        let mut memory = gpu.allocate(bytes).map_err(|error| error.context(format!("{dtype}{shape:?}")))?;
        fill(&mut *memory).map(|()| Self(Elements::Gpu { dtype, shape: shape.to_vec(), memory }))
    }

    /// An array that kernels are about to fill, so a GPU need not clear it.
    pub(crate) fn for_output(shape: &[usize], dtype: DType, location: Location) -> Result<Self> {
        match location {
            Location::Host => Self::zeros(shape, dtype, location),
            Location::Gpu(gpu) => Self::on_gpu(shape, dtype, gpu, |_| Ok(())),
        }
    }

    /// For reading only.
    pub(crate) fn address(&self) -> usize {
        match &self.0 {
            Elements::Host(array) => array.bytes().as_ptr().expose_provenance(),
            Elements::Gpu { memory, .. } => memory.address(),
            Elements::Foreign(array) => array.address,
        }
    }

    pub(crate) fn address_mut(&mut self) -> usize {
        match &mut self.0 {
            Elements::Host(array) => array.bytes_mut().as_mut_ptr().expose_provenance(),
            _ => self.address(),
        }
    }
}

// For tenweft's own crates.
#[doc(hidden)]
impl NdArray {
    pub fn from_ndarray<S: Data<Elem: Element>, D: Dimension>(array: &ArrayBase<S, D>) -> Result<Self> {
        host_copy(array).map(Self::from_host)
    }

    pub fn from_host(array: HostArray) -> Self {
        Self(Elements::Host(array))
    }

    pub fn zeros(shape: &[usize], dtype: DType, location: Location) -> Result<Self> {
        match location {
            Location::Host => HostArray::zeros(shape, dtype).map(Self::from_host),
            Location::Gpu(gpu) => Self::on_gpu(shape, dtype, gpu, |memory| memory.clear()),
        }
    }

    /// The array itself if it is there already, and else a copy.
    pub fn moved_to(self, location: impl AsRef<Location>) -> Result<Self> {
        if self.location() == *location.as_ref() { Ok(self) } else { self.to_device(location) }
    }

    pub fn host(&self) -> Result<impl Deref<Target = HostArray>> {
        self.on_host()
    }

    pub fn location(&self) -> Location {
        match &self.0 {
            Elements::Host(_) => Location::Host,
            Elements::Gpu { memory, .. } => Location::Gpu(memory.gpu()),
            Elements::Foreign(array) => array.location,
        }
    }
}

/// A row-major copy of an array of any layout.
pub fn host_copy<S: Data<Elem: Element>, D: Dimension>(array: &ArrayBase<S, D>) -> Result<HostArray> {
    match array.as_slice() {
        Some(elements) => HostArray::from_elements(array.shape(), elements.iter().copied()),
        None => HostArray::from_elements(array.shape(), array.iter().copied()),
    }
}

impl Deref for OnHost<'_> {
    type Target = HostArray;

    fn deref(&self) -> &HostArray {
        match self {
            Self::Own(array) => array,
            Self::Copy(array) => array,
        }
    }
}

impl Shaped for NdArray {
    fn dtype(&self) -> DType {
        self.dtype()
    }

    fn shape(&self) -> &[usize] {
        self.shape()
    }
}

impl AsRef<NdArray> for NdArray {
    fn as_ref(&self) -> &NdArray {
        self
    }
}

impl fmt::Debug for NdArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape())
    }
}
