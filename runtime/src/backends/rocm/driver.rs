//! One of AMD's GPUs. All of its work goes to the default stream, with which the copies to and from the host keep order.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::Arc;

use tenweft_abi::plan::{Kernel, Unit};
use tenweft_abi::{Error, Result};

use super::hip::{DEFAULT_STREAM, Handle, Hip};
use super::hiprtc::Hiprtc;
use crate::compile::{Compiler, c_symbol};
use crate::device::Code;
use crate::driver::{Command, Dispatch, Driver};

const LOADING: &str = "load the kernels";

pub(super) struct Rocm {
    pub hip: Hip,
    pub hiprtc: Hiprtc,
}

/// Memory or a module, which is released when its last work is done.
pub(super) struct Resource {
    hip: Hip,
    handle: Handle,
    release: unsafe extern "C" fn(Handle) -> c_int,
}

impl Drop for Resource {
    fn drop(&mut self) {
        if self.hip.wait().is_ok() {
            // SAFETY: nothing is queued that uses the resource, and nothing will be.
            let _ = self.hip.call("release", |_| unsafe { (self.release)(self.handle) });
        }
    }
}

struct Module {
    resource: Resource,
    /// HIP may read the code object only at the first launch.
    _code: Vec<u8>,
}

pub(super) struct Function {
    handle: Handle,
    _module: Arc<Module>,
}

impl Compiler for Rocm {
    /// HIP's version says more than hiprtc's does.
    fn identity(&self) -> String {
        format!("{} {} {}", self.hiprtc, self.hip.version, self.hiprtc.architecture)
    }

    fn extension(&self) -> &'static str {
        "hsaco"
    }

    fn translate(&self, unit: &Unit) -> Result<Vec<u8>> {
        self.hiprtc.compile(unit)
    }
}

impl Driver for Rocm {
    type Buffer = Resource;
    type Kernel = Function;

    fn allocate(&self, bytes: usize) -> Result<Resource> {
        let mut handle = 0;
        // SAFETY: the function writes one pointer.
        self.hip.call("allocate memory", |api| unsafe { (api.hipMalloc)(&raw mut handle, bytes) })?;
        Ok(Resource { hip: self.hip, handle, release: self.hip.api.hipFree })
    }

    fn write(&self, buffer: &Resource, source: &[u8]) -> Result<()> {
        let from = source.as_ptr();
        // SAFETY: the buffer was made for so many bytes, and the copy is over when the call returns.
        self.hip.call("copy to the GPU", |api| unsafe { (api.hipMemcpyHtoD)(buffer.handle, from, source.len()) })
    }

    fn read(&self, buffer: &Resource, destination: &mut [u8]) -> Result<()> {
        self.wait()?;
        let to = destination.as_mut_ptr();
        // SAFETY: as for `write`.
        self.hip.call("copy from the GPU", |api| unsafe { (api.hipMemcpyDtoH)(to, buffer.handle, destination.len()) })
    }

    fn compiler(&self) -> Option<&dyn Compiler> {
        Some(self)
    }

    fn load(&self, code: Code<'_>, kernels: &[&Kernel]) -> Result<Vec<Function>> {
        let module = self.load_module(code.binary().bytes.clone())?;
        kernels.iter().map(|kernel| self.find_function(&module, kernel)).collect()
    }

    unsafe fn submit(&self, commands: &[Command<'_, Self>]) -> Result<()> {
        for command in commands {
            // SAFETY: the caller's promise.
            unsafe { self.enqueue(command) }?;
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        self.hip.wait()
    }
}

impl Rocm {
    fn load_module(&self, code: Vec<u8>) -> Result<Arc<Module>> {
        let mut handle = 0;
        // SAFETY: hiprtc made the code, and the cache checks what it hands over.
        self.hip.call(LOADING, |api| unsafe { (api.hipModuleLoadData)(&raw mut handle, code.as_ptr()) })?;
        let resource = Resource { hip: self.hip, handle, release: self.hip.api.hipModuleUnload };
        Ok(Arc::new(Module { resource, _code: code }))
    }

    fn find_function(&self, module: &Arc<Module>, kernel: &Kernel) -> Result<Function> {
        let symbol = c_symbol(&kernel.symbol)?;
        let mut handle = 0;
        // SAFETY: the module is loaded.
        self.hip.call(LOADING, |api| unsafe {
            (api.hipModuleGetFunction)(&raw mut handle, module.resource.handle, symbol.as_ptr())
        })?;
        Ok(Function { handle, _module: module.clone() })
    }

    /// # Safety
    /// As for [`Driver::submit`].
    unsafe fn enqueue(&self, command: &Command<'_, Self>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match *command {
                Command::Clear { buffer, bytes } => {
                    self.hip.call("clear memory", |api| (api.hipMemsetD8Async)(buffer.handle, 0, bytes, DEFAULT_STREAM))
                }
                Command::Copy { from, to, offset, bytes } => self.hip.call("copy an array", |api| {
                    (api.hipMemcpyDtoDAsync)(to.handle + offset, from.handle, bytes, DEFAULT_STREAM)
                }),
                Command::Dispatch(ref dispatch) => self.dispatch(dispatch),
            }
        }
    }

    /// # Safety
    /// As for [`Driver::submit`].
    unsafe fn dispatch(&self, dispatch: &Dispatch<'_, Self>) -> Result<()> {
        let blocks = dispatch.tasks as c_uint;
        let [x, y, z] = dispatch.threads.map(|count| count as c_uint);
        if blocks.checked_mul(x).is_none() {
            let message =
                format!("a kernel needs {blocks} blocks of {x} threads, and HIP launches fewer than 2^32 threads");
            return Err(Error::invalid(message).help("give each thread more of the work"));
        }
        let mut parameters = vec![dispatch.table.handle, dispatch.row.start];
        parameters.extend(dispatch.buffers.iter().map(|buffer| buffer.handle));
        let mut pointers: Vec<*mut c_void> =
            parameters.iter_mut().map(|parameter| ptr::from_mut(parameter).cast()).collect();
        // SAFETY: these are the kernel's parameters, which HIP copies.
        self.hip.call("launch a kernel", |api| unsafe {
            (api.hipModuleLaunchKernel)(
                dispatch.kernel.handle,
                blocks,
                1,
                1,
                x,
                y,
                z,
                dispatch.shared_bytes as c_uint,
                DEFAULT_STREAM,
                pointers.as_mut_ptr(),
                ptr::null_mut(),
            )
        })
    }
}
