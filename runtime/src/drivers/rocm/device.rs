//! One of AMD's GPUs. All of its work goes to the default stream, with which the copies to and from the host keep order.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::{Arc, LazyLock};

use tenweft_abi::plan::{self, Unit};
use tenweft_abi::{Backend, Error, Limits, Result, Target};

use super::Hiprtc;
use crate::drivers::{Command, Description, Driver, Launch};
use crate::dynamic::functions;
use crate::gpu::no_such_device;

/// A pointer into the GPU's memory, or to one of HIP's objects.
type Handle = usize;
const DEFAULT_STREAM: Handle = 0;

functions! {
    Api,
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
        static LOADED: LazyLock<Result<Api>> = LazyLock::new(|| super::load("libamdhip64", Api::find));
        LOADED.as_ref().map_err(Error::clone)
    }
}

/// `hipDeviceProp_tR0600`, with gaps for the fields that are not used.
#[repr(C)]
struct Properties {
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
struct Hip {
    api: &'static Api,
    number: c_int,
}

impl Hip {
    /// Each thread has its own current GPU. `action` is what `call` is to do.
    fn call(self, action: &str, call: impl FnOnce(&Api) -> c_int) -> Result<()> {
        // SAFETY: it takes any number.
        let status = match unsafe { (self.api.hipSetDevice)(self.number) } {
            0 => call(self.api),
            status => status,
        };
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a constant text for any status.
        let cause = unsafe { CStr::from_ptr((self.api.hipGetErrorString)(status)) }.to_string_lossy();
        Err(Error::system(format!("HIP cannot {action}: {cause}")))
    }

    fn wait(self) -> Result<()> {
        // SAFETY: the default stream always exists.
        self.call("finish its work", |api| unsafe { (api.hipStreamSynchronize)(DEFAULT_STREAM) })
    }
}

/// Memory or a module, which is released when its last work is done.
pub(in crate::drivers) struct Owned {
    hip: Hip,
    handle: Handle,
    release: unsafe extern "C" fn(Handle) -> c_int,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: nothing is queued that uses it, and nothing will be.
        let _ = self.hip.wait().and_then(|()| self.hip.call("release", |_| unsafe { (self.release)(self.handle) }));
    }
}

pub(in crate::drivers) struct Function {
    handle: Handle,
    /// With its code object, which HIP may read only at the first launch.
    _module: Arc<(Owned, Vec<u8>)>,
}

pub(in crate::drivers) struct Rocm {
    hip: Hip,
    version: c_int,
    hiprtc: Hiprtc,
}

pub(in crate::drivers) fn open(number: usize) -> Result<(Rocm, Description)> {
    let (api, mut present, mut version) = (Api::load()?, 0, 0);
    // SAFETY: each writes one `int`.
    if unsafe { (api.hipGetDeviceCount)(&raw mut present) != 0 || (api.hipRuntimeGetVersion)(&raw mut version) != 0 } {
        return Err(Error::unavailable("ROCm sees no GPU").help("check `rocminfo` and HIP_VISIBLE_DEVICES"));
    }
    if number >= present as usize {
        return Err(no_such_device("ROCm", number, present as usize));
    }
    let hip = Hip { api, number: number as c_int };
    // SAFETY: it is all integers.
    let mut own: Properties = unsafe { std::mem::zeroed() };
    // SAFETY: ours is no smaller than HIP's.
    hip.call("describe the GPU", |api| unsafe { (api.hipGetDevicePropertiesR0600)(&raw mut own, hip.number) })?;
    let text = |bytes: &[u8]| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
    let architecture = text(&own.architecture);
    let digits =
        architecture.split(':').next().and_then(|name| u32::from_str_radix(name.strip_prefix("gfx")?, 16).ok());
    let digits =
        digits.ok_or_else(|| Error::unavailable(format!("the GPU's architecture, `{architecture}`, is unknown")))?;
    let limits = Limits {
        block_threads: own.block_threads as usize,
        block_shape: own.block_shape.map(|count| count as usize),
        shared_bytes: own.shared_bytes,
        warp: own.wavefront as usize,
        ..Limits::rocm(digits)
    };
    let target = Target::gpu(Backend::Rocm(digits), own.compute_units as usize, limits);
    let hiprtc = Hiprtc::find(&target)?;
    let description = Description { name: text(&own.name), compiler: hiprtc.to_string(), target };
    Ok((Rocm { hip, version, hiprtc }, description))
}

impl Rocm {
    /// # Safety
    /// As for [`Driver::submit`].
    unsafe fn launch(&self, launch: &Launch<'_, Self>) -> Result<()> {
        let (tasks, [x, y, z]) = (launch.tasks as c_uint, launch.threads.map(|count| count as c_uint));
        if tasks.checked_mul(x).is_none() {
            let message =
                format!("a kernel needs {tasks} blocks of {x} threads, and HIP launches fewer than 2^32 threads");
            return Err(Error::invalid(message).help("give each thread more of the work"));
        }
        let buffers = launch.buffers.iter().map(|buffer| buffer.handle);
        let mut words: Vec<usize> = [launch.table.handle, launch.row.start].into_iter().chain(buffers).collect();
        let mut pointers: Vec<*mut c_void> = words.iter_mut().map(|word| ptr::from_mut(word).cast()).collect();
        let (function, shared, parameters) =
            (launch.kernel.handle, launch.shared_bytes as c_uint, pointers.as_mut_ptr());
        // SAFETY: these are the kernel's parameters, which HIP copies.
        self.hip.call("launch a kernel", |api| unsafe {
            (api.hipModuleLaunchKernel)(
                function,
                tasks,
                1,
                1,
                x,
                y,
                z,
                shared,
                DEFAULT_STREAM,
                parameters,
                ptr::null_mut(),
            )
        })
    }
}

impl Driver for Rocm {
    type Buffer = Owned;
    type Kernel = Function;

    fn allocate(&self, bytes: usize) -> Result<Owned> {
        let mut handle = 0;
        // SAFETY: it writes one pointer.
        self.hip.call("allocate memory", |api| unsafe { (api.hipMalloc)(&raw mut handle, bytes) })?;
        Ok(Owned { hip: self.hip, handle, release: self.hip.api.hipFree })
    }

    fn write(&self, buffer: &Owned, source: &[u8]) -> Result<()> {
        // SAFETY: the buffer was made for so many bytes, and the copy is over when it returns.
        self.hip
            .call("copy to the GPU", |api| unsafe { (api.hipMemcpyHtoD)(buffer.handle, source.as_ptr(), source.len()) })
    }

    fn read(&self, buffer: &Owned, destination: &mut [u8]) -> Result<()> {
        let (to, bytes) = (destination.as_mut_ptr(), destination.len());
        self.wait()?;
        // SAFETY: as for `write`.
        self.hip.call("copy from the GPU", |api| unsafe { (api.hipMemcpyDtoH)(to, buffer.handle, bytes) })
    }

    fn compile(&self, unit: &Unit, kernels: &[&plan::Kernel]) -> Result<Vec<Function>> {
        let (code, mut handle, action) = (self.hiprtc.cached(unit, self.version)?, 0, "load the kernels");
        // SAFETY: hiprtc made the code, and the cache checks what it hands over.
        self.hip.call(action, |api| unsafe { (api.hipModuleLoadData)(&raw mut handle, code.as_ptr()) })?;
        let module = Arc::new((Owned { hip: self.hip, handle, release: self.hip.api.hipModuleUnload }, code));
        let function = |kernel: &&plan::Kernel| {
            let symbol = CString::new(&*kernel.symbol).map_err(|_| Error::invalid("a kernel's name holds a 0 byte"))?;
            let mut own = 0;
            // SAFETY: the module is loaded.
            let find = |api: &Api| unsafe { (api.hipModuleGetFunction)(&raw mut own, handle, symbol.as_ptr()) };
            self.hip.call(action, find)?;
            Ok(Function { handle: own, _module: module.clone() })
        };
        kernels.iter().map(function).collect()
    }

    unsafe fn submit(&self, commands: &[Command<'_, Self>]) -> Result<()> {
        // SAFETY: the caller's promise.
        commands.iter().try_for_each(|command| unsafe {
            match *command {
                Command::Clear { buffer, bytes } => {
                    self.hip.call("clear memory", |api| (api.hipMemsetD8Async)(buffer.handle, 0, bytes, DEFAULT_STREAM))
                }
                Command::Copy { from, to, offset, bytes } => self.hip.call("copy an array", |api| {
                    (api.hipMemcpyDtoDAsync)(to.handle + offset, from.handle, bytes, DEFAULT_STREAM)
                }),
                Command::Launch(ref launch) => self.launch(launch),
            }
        })
    }

    fn wait(&self) -> Result<()> {
        self.hip.wait()
    }
}
