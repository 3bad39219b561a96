//! HIP's runtime library: its functions, and what it tells of a GPU.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::offset_of;
use std::sync::LazyLock;

use tenweft_abi::{Backend, Error, Limits, Result, Target};

use super::libraries;
use crate::device::no_such_device;
use crate::os::dynamic::functions;

/// `hipSuccess`.
const SUCCESS: c_int = 0;

/// A pointer into the GPU's memory, or to one of HIP's objects.
pub(super) type Handle = usize;
pub(super) const DEFAULT_STREAM: Handle = 0;

functions! {
    pub(super) Api,
    hipGetErrorString(c_int) -> *const c_char;
    hipRuntimeGetVersion(*mut c_int) -> c_int;
    hipGetDeviceCount(*mut c_int) -> c_int;
    hipGetDevicePropertiesR0600(*mut Properties, c_int) -> c_int;
    hipSetDevice(c_int) -> c_int;
    hipStreamSynchronize(Handle) -> c_int;
    hipMalloc(*mut Handle, usize) -> c_int;
    hipFree(Handle) -> c_int;
    hipMemcpyHtoD(Handle, *const u8, usize) -> c_int;
    hipMemcpyDtoH(*mut u8, Handle, usize) -> c_int;
    hipMemcpyDtoDAsync(Handle, Handle, usize, Handle) -> c_int;
    hipMemsetD8Async(Handle, u8, usize, Handle) -> c_int;
    hipModuleLoadData(*mut Handle, *const u8) -> c_int;
    hipModuleUnload(Handle) -> c_int;
    hipModuleGetFunction(*mut Handle, Handle, *const c_char) -> c_int;
    hipModuleLaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void) -> c_int;
}

impl Api {
    fn load() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Api>> = LazyLock::new(|| libraries::load("libamdhip64", Api::find));
        LOADED.as_ref().map_err(Error::clone)
    }
}

/// `hipDeviceProp_tR0600`, with gaps for the fields that are not used.
#[repr(C)]
pub(super) struct Properties {
    name: [u8; 256],
    _identity_and_memory: [u64; 5],
    shared_bytes: usize,
    _registers: c_int,
    wavefront: c_int,
    _pitch: usize,
    block_threads: c_int,
    block_shape: [c_int; 3],
    _grid_and_clocks: [c_int; 13],
    compute_units: c_int,
    _abilities: [u64; 96],
    /// Such as `gfx90a:sramecc+:xnack-`.
    architecture: [u8; 256],
    _rest: [u64; 32],
}

const _: () = assert!(offset_of!(Properties, compute_units) == 388 && offset_of!(Properties, architecture) == 1160);

/// Enough to call HIP for one GPU.
#[derive(Clone, Copy)]
pub(super) struct Hip {
    pub api: &'static Api,
    number: c_int,
    /// HIP's version.
    pub version: c_int,
}

impl Hip {
    pub fn open(number: usize) -> Result<Self> {
        let api = Api::load()?;
        let mut present = 0;
        let mut version = 0;
        // SAFETY: each function writes one `int`.
        let has_started = unsafe {
            (api.hipGetDeviceCount)(&raw mut present) == SUCCESS
                && (api.hipRuntimeGetVersion)(&raw mut version) == SUCCESS
        };
        if !has_started {
            return Err(Error::unavailable("ROCm sees no GPU").help("check `rocminfo` and HIP_VISIBLE_DEVICES"));
        }
        if number >= present as usize {
            return Err(no_such_device("ROCm", number, present as usize));
        }
        Ok(Self { api, number: number as c_int, version })
    }

    /// Runs `call` with this GPU as the thread's current one, and checks its status. `action` is what `call` is to do.
    pub fn call(self, action: &str, call: impl FnOnce(&Api) -> c_int) -> Result<()> {
        // SAFETY: the function takes any number.
        let mut status = unsafe { (self.api.hipSetDevice)(self.number) };
        if status == SUCCESS {
            status = call(self.api);
        }
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: the function gives a constant text for any status.
        let cause = unsafe { CStr::from_ptr((self.api.hipGetErrorString)(status)) }.to_string_lossy();
        Err(Error::system(format!("HIP cannot {action}: {cause}")))
    }

    /// Waits for all work so far.
    pub fn wait(self) -> Result<()> {
        // SAFETY: the default stream always exists.
        self.call("finish its work", |api| unsafe { (api.hipStreamSynchronize)(DEFAULT_STREAM) })
    }

    /// The name of the GPU's model, and its target.
    pub fn describe(self) -> Result<(String, Target)> {
        // SAFETY: the struct is all integers.
        let mut properties: Properties = unsafe { std::mem::zeroed() };
        // SAFETY: our struct is no smaller than HIP's.
        self.call("describe the GPU", |api| unsafe {
            (api.hipGetDevicePropertiesR0600)(&raw mut properties, self.number)
        })?;
        let architecture = text(&properties.architecture);
        let Some(digits) = architecture_digits(&architecture) else {
            return Err(Error::unavailable(format!("the GPU's architecture, `{architecture}`, is unknown")));
        };
        let limits = Limits {
            block_threads: properties.block_threads as usize,
            block_shape: properties.block_shape.map(|count| count as usize),
            shared_bytes: properties.shared_bytes,
            warp: properties.wavefront as usize,
            ..Limits::rocm(digits)
        };
        Ok((text(&properties.name), Target::gpu(Backend::Rocm(digits), properties.compute_units as usize, limits)))
    }
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// `0x90a` for `gfx90a:sramecc+:xnack-`.
fn architecture_digits(architecture: &str) -> Option<u32> {
    let name = architecture.split(':').next()?;
    u32::from_str_radix(name.strip_prefix("gfx")?, 16).ok()
}
