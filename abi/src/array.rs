//! Arrays in the host's memory.

use std::fmt;
use std::sync::LazyLock;

use crate::element::sealed::Stored;
use crate::element::with_element;
use crate::{DType, Element, Error, Result, Scalar, ensure};

/// The size of a cache line, so that no vector at the start of an array straddles two lines.
const ALIGNMENT: usize = 64;

/// A row-major array in the host's memory, aligned to a cache line.
pub struct HostArray {
    dtype: DType,
    shape: Vec<usize>,
    memory: Vec<u8>,
    /// The part of `memory` that holds the elements. The bytes before that part only align it.
    range: std::ops::Range<usize>,
}

/// The size of an array in bytes, or `None` if that size overflows.
pub fn byte_count(shape: &[usize], dtype: DType) -> Option<usize> {
    // Zeros are left out of the product, so that every stride of an empty array fits too.
    let bytes = shape.iter().try_fold(dtype.bytes(), |bytes, &size| bytes.checked_mul(size.max(1)))?;
    isize::try_from(bytes).ok()?;
    Some(if shape.contains(&0) { 0 } else { bytes })
}

/// Allocates zeroed memory.
///
/// More than the installed memory is refused, since the system may promise more than it has, and kill the process
/// later.
fn allocate_zeroed(bytes: usize) -> Result<Vec<u8>> {
    static INSTALLED: LazyLock<usize> = LazyLock::new(|| installed_memory().unwrap_or(usize::MAX));
    let memory = if bytes <= *INSTALLED { bytemuck::try_zeroed_vec(bytes).ok() } else { None };
    memory.ok_or_else(|| Error::system(format!("there is not enough memory for {bytes} bytes")))
}

/// The bytes of memory and swap, if the system tells them.
fn installed_memory() -> Option<usize> {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    usize::try_from(system.total_memory() + system.total_swap()).ok().filter(|&bytes| bytes > 0)
}

impl HostArray {
    /// Makes an array of zeros, or gives an error if there is not enough memory.
    pub fn zeros(shape: &[usize], dtype: DType) -> Result<Self> {
        let too_large = || Error::system(format!("an array of {dtype}{shape:?} is larger than any memory"));
        let bytes = byte_count(shape, dtype).ok_or_else(too_large)?;
        let allocate = |bytes| allocate_zeroed(bytes).map_err(|error| error.context(format!("{dtype}{shape:?}")));
        // The exact size is tried first: AddressSanitizer's allocator aligns by itself, and slack would hide overruns
        // from it.
        let mut memory = allocate(bytes)?;
        if memory.as_ptr().addr() % ALIGNMENT != 0 {
            drop(memory);
            memory = allocate(bytes + ALIGNMENT)?;
        }
        let start = memory.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self { dtype, shape: shape.to_vec(), memory, range: start..start + bytes })
    }

    /// Makes an array from `elements`, in row-major order. If there are too few elements, zeros fill the rest.
    pub fn from_elements<T: Element>(shape: &[usize], elements: impl IntoIterator<Item = T>) -> Result<Self> {
        let mut array = Self::zeros(shape, T::DTYPE)?;
        let slots: &mut [T::Bits] = bytemuck::cast_slice_mut(array.bytes_mut());
        for (slot, element) in slots.iter_mut().zip(elements) {
            *slot = element.into_bits();
        }
        Ok(array)
    }

    /// Makes a copy of the array, or gives an error if there is not enough memory.
    pub fn try_clone(&self) -> Result<Self> {
        let mut copy = Self::zeros(&self.shape, self.dtype)?;
        copy.bytes_mut().copy_from_slice(self.bytes());
        Ok(copy)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The bytes of the elements, in row-major order.
    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }

    /// The bytes of the elements, in row-major order, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.range.clone()]
    }

    /// The elements in row-major order, or an error if `T` is not the array's dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(T::DTYPE == self.dtype, "the array holds {}, not {}", self.dtype, T::DTYPE);
        Ok(bytemuck::cast_slice(self.bytes()).iter().map(|&bits| T::from_bits(bits)).collect())
    }

    /// The element at a row-major position.
    pub fn get(&self, position: usize) -> Scalar {
        with_element!(self.dtype, T => {
            let bits = bytemuck::cast_slice(self.bytes())[position];
            <T as Stored>::from_bits(bits).into_scalar()
        })
    }

    /// Casts `value` to the array's dtype, and stores the result at a row-major position.
    pub fn set(&mut self, position: usize, value: Scalar) {
        let value = value.cast(self.dtype);
        with_element!(self.dtype, T => {
            let bits = T::from_scalar(value).into_bits();
            bytemuck::cast_slice_mut(self.bytes_mut())[position] = bits;
        })
    }
}

impl fmt::Debug for HostArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
