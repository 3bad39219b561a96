//! Finds a device, and its limits.

use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::error_codes::{ClError, DLOPEN_RUNTIME_LOAD_FAILED};
use opencl3::platform::get_platforms;
use tenweft_abi::{Backend, Error, Limits, Result, Target};

use crate::device::no_such_device;
use crate::driver::Description;

const ADVICE: &str =
    "install the OpenCL driver of your GPU's maker, or PoCL for a CPU (Debian: ocl-icd-libopencl1 and pocl-opencl-icd)";

/// NVIDIA's compiler takes a few bytes of local memory for itself.
const RESERVED_SHARED_BYTES: usize = 64;
/// Every kernel's first two parameters are the table and its row.
const RESERVED_PARAMETERS: usize = 2;
const PARAMETER_BYTES: usize = 8;

/// The devices of all platforms are numbered together, GPUs first.
pub(super) fn find(number: usize) -> Result<Device> {
    let platforms = match get_platforms() {
        Err(ClError(DLOPEN_RUNTIME_LOAD_FAILED)) => {
            return Err(Error::unavailable("no OpenCL: its library was not found").help(ADVICE));
        }
        // The loader calls it an error if there are no platforms.
        found => found.unwrap_or_default(),
    };
    let ids = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    let mut devices: Vec<Device> = ids.map(Device::new).filter(is_usable).collect();
    if devices.is_empty() {
        return Err(Error::unavailable("OpenCL sees no device").help(ADVICE));
    }
    devices.sort_by_key(|device| device.dev_type().unwrap_or(0) & CL_DEVICE_TYPE_GPU == 0);
    devices.get(number).copied().ok_or_else(|| no_such_device("OpenCL", number, devices.len()))
}

/// An embedded profile need not have 64-bit integers, so only the full profile will do.
fn is_usable(device: &Device) -> bool {
    device.compiler_available() == Ok(true) && device.profile().is_ok_and(|profile| profile == "FULL_PROFILE")
}

pub(super) fn describe(device: &Device) -> Result<Description, ClError> {
    Ok(Description {
        name: device.name()?,
        compiler: format!("its driver {}", device.driver_version()?),
        target: Target::gpu(Backend::OpenCl, device.max_compute_units()? as usize, limits(device)?),
    })
}

fn limits(device: &Device) -> Result<Limits, ClError> {
    let extensions = device.extensions()?;
    let has = |wanted: &str| extensions.split_whitespace().any(|extension| extension == wanted);
    let block_shape = device.max_work_item_sizes()?;
    Ok(Limits {
        block_threads: device.max_work_group_size()?,
        block_shape: [0, 1, 2].map(|axis| block_shape.get(axis).copied().unwrap_or(1)),
        shared_bytes: (device.local_mem_size()? as usize).saturating_sub(RESERVED_SHARED_BYTES),
        warp: 1,
        buffers: device.max_parameter_size()? / PARAMETER_BYTES - RESERVED_PARAMETERS,
        buffer_bytes: device.max_mem_alloc_size()? as usize,
        has_f64: has("cl_khr_fp64"),
        has_i64: true,
        has_wide_atomics: has("cl_khr_int64_base_atomics"),
        is_software: device.dev_type()? & CL_DEVICE_TYPE_GPU == 0,
        cuts_loops: false,
    })
}
