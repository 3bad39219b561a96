//! The arrays that modules take and give.
//!
//! Modules share the memory of the arrays that they are bound to. Shared memory is never written: an array that is about
//! to be filled gets new memory instead.

mod foreign;
mod mapped;
mod on_gpu;

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};

use foreign::Foreign;
use mapped::Mapped;
use ndarray::{ArrayBase, ArrayD, Data, Dimension};
use on_gpu::OnGpu;
use tenweft_abi::plan::{Port, Shaped};
use tenweft_abi::{DType, Element, Error, HostArray, Result, ensure};

use crate::device::Location;
use crate::os::mapping::Mapping;

/// A row-major array on one device. `Device::upload`, `zeros` and `load` make one.
pub struct NdArray(Elements);

#[derive(Clone)]
enum Elements {
    Host(Arc<HostArray>),
    Mapped(Arc<Mapped>),
    Gpu(Arc<OnGpu>),
    Foreign(Foreign),
    /// One `i64` on the host, which needs no allocation.
    Number(i64),
}

/// Stands for an array's present values, without keeping them. While it lives, no other values get its address.
pub(crate) type Identity = Weak<dyn Any + Send + Sync>;

impl NdArray {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        match &self.0 {
            Elements::Host(array) => array.dtype(),
            Elements::Mapped(array) => array.dtype,
            Elements::Gpu(array) => array.dtype,
            Elements::Foreign(array) => array.dtype,
            Elements::Number(_) => DType::I64,
        }
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        match &self.0 {
            Elements::Host(array) => array.shape(),
            Elements::Mapped(array) => &array.shape,
            Elements::Gpu(array) => &array.shape,
            Elements::Foreign(array) => &array.shape,
            Elements::Number(_) => &[],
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
            (Elements::Gpu(array), _) if location == self.location() => array.try_clone().map(Self::from_gpu),
            (_, Location::Gpu(gpu)) => {
                self.with_bytes(|bytes| OnGpu::upload(self.shape(), self.dtype(), bytes, gpu).map(Self::from_gpu))
            }
            (Elements::Host(array), Location::Host) => array.try_clone().map(Self::from_host),
            (_, Location::Host) => self.host().map(Self::from_shared_host),
        }
    }

    /// The only element, or an error if there are more or it is not a `T`.
    pub fn item<T: Element>(&self) -> Result<T> {
        ensure!(self.shape().iter().all(|&size| size == 1), "`item` needs one element, and the array is {self:?}");
        Ok(self.host()?.to_vec()?[0])
    }

    /// The value of an input that is a size, for a module on any device.
    pub fn size(size: usize) -> Result<NdArray> {
        let size = i64::try_from(size).map_err(|_| Error::invalid(format!("the size {size} is too large")))?;
        Ok(Self(Elements::Number(size)))
    }

    fn from_gpu(array: OnGpu) -> Self {
        Self(Elements::Gpu(Arc::new(array)))
    }

    /// The array at `place` in a file that nothing can write to. `place` must be aligned to the elements.
    pub(crate) fn in_mapping(mapping: Arc<Mapping>, place: Range<usize>, shape: &[usize], dtype: DType) -> Self {
        Self(Elements::Mapped(Arc::new(Mapped { dtype, shape: shape.to_vec(), mapping, place })))
    }

    /// An array that kernels are about to fill, so a GPU need not clear it.
    pub(crate) fn for_output(shape: &[usize], dtype: DType, location: Location) -> Result<Self> {
        match location {
            Location::Host => Self::zeros(shape, dtype, location),
            Location::Gpu(gpu) => OnGpu::uninitialized(shape, dtype, gpu).map(Self::from_gpu),
        }
    }

    /// Calls `work` with the elements as stored, which are copied only if the host cannot read them where they are.
    pub(crate) fn with_bytes<T>(&self, work: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let Elements::Mapped(array) = &self.0 else { return work(self.host()?.bytes()) };
        let outcome = work(array.bytes());
        array.release();
        outcome
    }

    /// The address of the elements, for reading only.
    pub(crate) fn address(&self) -> usize {
        match &self.0 {
            Elements::Host(array) => array.bytes().as_ptr().expose_provenance(),
            Elements::Mapped(array) => array.bytes().as_ptr().expose_provenance(),
            Elements::Gpu(array) => array.address(),
            Elements::Foreign(array) => array.address,
            Elements::Number(number) => std::ptr::from_ref(number).expose_provenance(),
        }
    }

    /// The address at which to write all elements. The present values may be lost.
    pub(crate) fn address_to_fill(&mut self) -> Result<usize> {
        if let Some(address) = self.unshared_address() {
            return Ok(address);
        }
        *self = Self::for_output(self.shape(), self.dtype(), self.location())?;
        self.address_to_fill()
    }

    /// The address at which to change the elements. If anything shares them, the array first becomes a copy.
    pub(crate) fn address_to_change(&mut self) -> Result<usize> {
        if let Some(address) = self.unshared_address() {
            return Ok(address);
        }
        *self = self.to_device(self.location())?;
        self.address_to_fill()
    }

    fn unshared_address(&mut self) -> Option<usize> {
        match &mut self.0 {
            Elements::Host(array) => {
                Arc::get_mut(array).map(|array| array.bytes_mut().as_mut_ptr().expose_provenance())
            }
            Elements::Mapped(_) | Elements::Number(_) => None,
            Elements::Gpu(array) => Arc::get_mut(array).map(|array| array.address()),
            Elements::Foreign(array) => Some(array.address),
        }
    }

    /// Takes the values of `source`, which must have the same dtype, shape and location.
    #[doc(hidden)]
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        assert!(self.dtype() == source.dtype() && self.shape() == source.shape(), "only equal types are copied");
        if matches!(self.0, Elements::Gpu(_)) {
            *self = source.to_device(self.location())?;
            return Ok(());
        }
        let address = self.address_to_fill()?;
        // SAFETY: the array has as many bytes as the source, and is borrowed exclusively.
        source.with_bytes(|bytes| unsafe { self.location().write(address, bytes) })
    }

    /// The same memory, if it stays where it is and nothing outside tenweft can change it.
    pub(crate) fn share(&self) -> Option<Self> {
        match self.0 {
            Elements::Foreign(Foreign { steady_values: None, .. }) | Elements::Number(_) => None,
            _ => Some(Self(self.0.clone())),
        }
    }

    /// `None` for a number, and for memory that something else owns and may have changed since it was last seen.
    pub(crate) fn identity(&self) -> Option<Identity> {
        match &self.0 {
            Elements::Host(array) => Some(Arc::<HostArray>::downgrade(array)),
            Elements::Mapped(array) => Some(Arc::<Mapped>::downgrade(array)),
            Elements::Gpu(array) => Some(Arc::<OnGpu>::downgrade(array)),
            Elements::Foreign(array) => Some(Arc::<()>::downgrade(array.steady_values.as_ref()?)),
            Elements::Number(_) => None,
        }
    }

    /// Whether the array is mapped, and so small that a copy takes less memory than the pages that reading it would map.
    pub(crate) fn is_small_and_mapped(&self) -> bool {
        matches!(&self.0, Elements::Mapped(array) if array.is_small())
    }

    /// If the array is mapped, lets the system take back the memory that reading it took.
    pub(crate) fn release_pages(&self) {
        if let Elements::Mapped(array) = &self.0 {
            array.release();
        }
    }
}

// For tenweft's other crates.
#[doc(hidden)]
impl NdArray {
    pub fn from_ndarray<S: Data<Elem: Element>, D: Dimension>(array: &ArrayBase<S, D>) -> Result<Self> {
        host_copy(array).map(Self::from_host)
    }

    pub fn from_host(array: HostArray) -> Self {
        Self(Elements::Host(Arc::new(array)))
    }

    pub fn from_shared_host(array: Arc<HostArray>) -> Self {
        Self(Elements::Host(array))
    }

    /// Another handle to the same elements, or a copy if they belong to another library.
    pub fn shared_or_copied(&self) -> Result<Self> {
        self.share().map_or_else(|| self.to_device(self.location()), Ok)
    }

    /// An array that does not own its elements. An error if they are not aligned as kernels need.
    ///
    /// # Safety
    /// While the array lives, `address` must be that of a row-major array of this type at `location`. Nothing else may
    /// write to the elements during a call that uses them, nor read them during a call that fills them.
    pub unsafe fn foreign(address: usize, shape: Vec<usize>, dtype: DType, location: Location) -> Result<Self> {
        let array = Foreign { dtype, shape, address, location, steady_values: None };
        array.check()?;
        Ok(Self(Elements::Foreign(array)))
    }

    /// A [foreign](Self::foreign) array that modules bind as they do their own arrays: with no copy, and sharing its packed forms.
    ///
    /// # Safety
    /// A module that is bound to the array must not be called after the elements have changed, or have been freed.
    pub unsafe fn into_steady(mut self) -> Self {
        if let Elements::Foreign(array) = &mut self.0 {
            array.steady_values = Some(Arc::default());
        }
        self
    }

    pub fn zeros(shape: &[usize], dtype: DType, location: Location) -> Result<Self> {
        match location {
            Location::Host => HostArray::zeros(shape, dtype).map(Self::from_host),
            Location::Gpu(gpu) => OnGpu::zeros(shape, dtype, gpu).map(Self::from_gpu),
        }
    }

    /// The array itself if it is there already, and else a copy.
    pub fn moved_to(self, location: impl AsRef<Location>) -> Result<Self> {
        if self.location() == *location.as_ref() { Ok(self) } else { self.to_device(location) }
    }

    /// Like [`Self::moved_to`], but an array that is still in its file is copied too.
    pub fn held_on(self, location: impl AsRef<Location>) -> Result<Self> {
        if matches!(self.0, Elements::Mapped(_)) { self.to_device(location) } else { self.moved_to(location) }
    }

    /// The elements in the host's memory. They are copied unless they are there already.
    pub fn host(&self) -> Result<Arc<HostArray>> {
        match &self.0 {
            Elements::Host(array) => Ok(array.clone()),
            Elements::Mapped(array) => array.copy().map(Arc::new),
            Elements::Gpu(array) => array.download().map(Arc::new),
            Elements::Foreign(array) => array.copy().map(Arc::new),
            Elements::Number(number) => HostArray::from_elements(&[], [*number]).map(Arc::new),
        }
    }

    pub fn location(&self) -> Location {
        match &self.0 {
            Elements::Host(_) | Elements::Mapped(_) | Elements::Number(_) => Location::Host,
            Elements::Gpu(array) => Location::Gpu(array.gpu),
            Elements::Foreign(array) => array.location,
        }
    }
}

impl Location {
    /// A copy of an array of any layout.
    pub fn upload<S: Data<Elem: Element>, D: Dimension>(self, array: &ArrayBase<S, D>) -> Result<NdArray> {
        NdArray::from_ndarray(array)?.moved_to(self)
    }

    /// An array of zeros, such as [`Module::run_into`](crate::Module::run_into) fills.
    pub fn zeros(self, shape: &[usize], dtype: DType) -> Result<NdArray> {
        NdArray::zeros(shape, dtype, self)
    }

    /// Checks that a module here can use `arrays` for its `ports`.
    #[doc(hidden)]
    pub fn check<'a>(self, role: &str, ports: &[Port], arrays: impl Iterator<Item = &'a NdArray>) -> Result<()> {
        for (port, array) in ports.iter().zip(arrays) {
            let found = array.location();
            if found != self && port.gives_size.is_none() {
                let message = format!("{role} `{}` is on {found}, and the module runs on {self}", port.name);
                return Err(Error::invalid(message).help("copy it with `to_device`"));
            }
        }
        Ok(())
    }
}

/// A row-major copy of an array of any layout.
pub fn host_copy<S: Data<Elem: Element>, D: Dimension>(array: &ArrayBase<S, D>) -> Result<HostArray> {
    match array.as_slice() {
        Some(elements) => HostArray::from_elements(array.shape(), elements.iter().copied()),
        None => HostArray::from_elements(array.shape(), array.iter().copied()),
    }
}

impl Shaped for NdArray {
    fn dtype(&self) -> DType {
        self.dtype()
    }

    fn shape(&self) -> &[usize] {
        self.shape()
    }

    fn number(&self) -> Option<i64> {
        if self.dtype() != DType::I64 || !self.shape().is_empty() {
            return None;
        }
        let mut bytes = [0; size_of::<i64>()];
        // SAFETY: the array holds one `i64`.
        unsafe { self.location().read(self.address(), &mut bytes) }.ok()?;
        Some(i64::from_ne_bytes(bytes))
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
