//! Views of the arrays in DLPack's capsules. A capsule is not consumed: it keeps its array alive, and frees it itself.

use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tenweft::{DType, Error, NdArray, Result};
use tenweft_runtime::Location;

/// `DLTensor`, with which a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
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
    let pointer =
        |name| capsule.is_valid_checked(Some(name)).then(|| capsule.pointer_checked(Some(name)).ok()).flatten();
    // SAFETY: DLPack says what capsules with these names point at. Only the version is read before it is known.
    let tensor = unsafe {
        match (pointer(c"dltensor"), pointer(c"dltensor_versioned").map(|it| it.cast::<Versioned>().as_ptr())) {
            (Some(plain), _) => plain.cast::<Tensor>().as_ref(),
            (_, Some(versioned)) if (*versioned).major == 1 => &(*versioned).tensor,
            _ => return Err(Error::invalid("it is not an unused DLPack capsule of version 0 or 1")),
        }
    };
    let is_there = match location {
        // Type 3 is the host's pinned memory.
        Location::Host => matches!(tensor.device_type, 1 | 3),
        _ => tensor.device_type == 2 && location.cuda().is_some_and(|gpu| tensor.device_id as usize == gpu.index()),
    };
    if !is_there {
        return Err(Error::invalid(format!("it is not on {location}")));
    }
    let dtype = DType::ALL.iter().find(|dtype| dtype.dlpack() == (tensor.code, tensor.bits) && tensor.lanes == 1);
    let dtype = *dtype.ok_or_else(|| Error::invalid("its dtype is not one of tenweft's"))?;
    // SAFETY: both lists have an element for each axis.
    let at = |list: *const i64, axis: usize| unsafe { *list.add(axis) };
    let shape: Vec<usize> = (0..tensor.rank as usize).map(|axis| at(tensor.shape, axis) as usize).collect();
    let is_packed = |axis: usize| {
        shape[axis] == 1 || at(tensor.strides, axis) as usize == shape[axis + 1..].iter().product::<usize>()
    };
    if !(tensor.strides.is_null() || shape.contains(&0) || (0..shape.len()).all(is_packed)) {
        return Err(Error::invalid("it is not contiguous"));
    }
    // SAFETY: the capsule describes the array truly, and the caller keeps it alive.
    unsafe { NdArray::foreign(tensor.data.expose_provenance() + tensor.byte_offset as usize, shape, dtype, location) }
}
