//! Views of the arrays in DLPack's capsules. A capsule is not consumed: it keeps its array alive, and frees it itself.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tenweft::{DType, Error, NdArray, Result};
use tenweft_runtime::{DlpackDevice, Location};

/// `kDLCPU`, and `kDLCUDAHost`, which is the host's pinned memory.
const HOST_KINDS: [i32; 2] = [1, 3];

/// `DLTensor`, with which a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: DlpackDevice,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    _minor: u32,
    _manager: [*mut c_void; 2],
    _flags: u64,
    tensor: Tensor,
}

/// The array in `capsule`, which must be contiguous and at `location`.
///
/// # Safety
/// The capsule must outlive the result, and the promises of [`NdArray::foreign`] about other users must hold.
pub unsafe fn view(capsule: &Bound<'_, PyCapsule>, location: Location) -> Result<NdArray> {
    // SAFETY: the caller's promises are passed on.
    unsafe { view_in_order(capsule, location, &[]) }
}

/// Like [`view`], for the array with its axes in this `order`. An empty order leaves the axes as they are.
///
/// # Safety
/// As for [`view`].
pub unsafe fn view_in_order(capsule: &Bound<'_, PyCapsule>, location: Location, order: &[usize]) -> Result<NdArray> {
    let tensor = tensor_in(capsule)?;
    if !tensor.is_at(location) {
        return Err(Error::invalid(format!("it is not on {location}")));
    }
    let dtype = tensor.dtype().ok_or_else(|| Error::invalid("its dtype is not one of tenweft's"))?;
    let rank = tensor.rank as usize;
    let can_reorder = order.len() == rank && order.iter().all(|&axis| axis < rank) && !tensor.strides.is_null();
    if !order.is_empty() && !can_reorder {
        return Err(Error::invalid("its axes are not in the expected order"));
    }
    // SAFETY: the shape has an element for each axis.
    let shape = unsafe { tensor.per_axis(tensor.shape, order) };
    if !tensor.strides.is_null() {
        // SAFETY: the strides, if there are any, have an element for each axis.
        let strides = unsafe { tensor.per_axis(tensor.strides, order) };
        if !is_row_major(&shape, &strides) {
            return Err(Error::invalid("it is not contiguous"));
        }
    }
    let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
    // SAFETY: the capsule describes the array truly, and the caller keeps it alive.
    unsafe { NdArray::foreign(address, shape, dtype, location) }
}

fn tensor_in<'a>(capsule: &'a Bound<'_, PyCapsule>) -> Result<&'a Tensor> {
    if let Some(pointer) = contents(capsule, c"dltensor") {
        // SAFETY: DLPack says that a capsule with this name points at a `DLManagedTensor`.
        return Ok(unsafe { pointer.cast::<Tensor>().as_ref() });
    }
    if let Some(pointer) = contents(capsule, c"dltensor_versioned") {
        let versioned = pointer.cast::<Versioned>().as_ptr();
        // SAFETY: DLPack says what a capsule with this name points at. Only the version is read before it is known.
        unsafe {
            if (*versioned).major == 1 {
                return Ok(&(*versioned).tensor);
            }
        }
    }
    Err(Error::invalid("it is not an unused DLPack capsule of version 0 or 1"))
}

/// What the capsule points at, if it has this name.
fn contents(capsule: &Bound<'_, PyCapsule>, name: &CStr) -> Option<NonNull<c_void>> {
    if capsule.is_valid_checked(Some(name)) { capsule.pointer_checked(Some(name)).ok() } else { None }
}

impl Tensor {
    fn is_at(&self, location: Location) -> bool {
        match location {
            Location::Gpu(gpu) => gpu.dlpack_device() == Some(self.device),
            _ => HOST_KINDS.contains(&self.device.kind),
        }
    }

    fn dtype(&self) -> Option<DType> {
        if self.lanes != 1 {
            return None;
        }
        DType::ALL.iter().copied().find(|dtype| dtype.dlpack() == (self.code, self.bits))
    }

    /// # Safety
    /// `list` must have an element for each axis, and `order` must be empty or have an axis for each axis.
    unsafe fn per_axis(&self, list: *const i64, order: &[usize]) -> Vec<usize> {
        let axes = (0..self.rank as usize).map(|position| order.get(position).copied().unwrap_or(position));
        // SAFETY: the caller's promise.
        axes.map(|axis| unsafe { *list.add(axis) } as usize).collect()
    }
}

/// An empty array may have any strides, and so may an axis of size 1.
fn is_row_major(shape: &[usize], strides: &[usize]) -> bool {
    let is_packed = |axis: usize| shape[axis] == 1 || strides[axis] == shape[axis + 1..].iter().product::<usize>();
    shape.contains(&0) || (0..shape.len()).all(is_packed)
}
