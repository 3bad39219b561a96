//! One OpenCL device, with the one queue in which its work runs in order.
//!
//! Where `opencl3`'s method wants a `&mut` buffer, its plain function is called instead.

use std::ptr;
use std::sync::Mutex;

use opencl3::command_queue::{self, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, Device};
use opencl3::error_codes::ClError;
use opencl3::event::Event;
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;
use opencl3::types::{CL_BLOCKING, cl_event};
use tenweft_abi::{Error, Result, plan};

use crate::compile::refused;
use crate::device::Code;
use crate::driver::{Command, Dispatch, Driver};
use crate::os::lock;

/// The empty list of events that a call is to wait for.
const NO_EVENTS: *const cl_event = ptr::null();

pub(super) struct OpenCl {
    queue: CommandQueue,
    context: Context,
    /// Without this flag, a division or a square root may be off by 3 ulp. It is empty if the device lacks it.
    rounding_flag: &'static str,
}

impl OpenCl {
    pub fn new(device: &Device) -> Result<Self, ClError> {
        let can_round = device.single_fp_config()? & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0;
        let rounding_flag = if can_round { "-cl-fp32-correctly-rounded-divide-sqrt" } else { "" };
        let context = Context::from_device(device)?;
        #[allow(deprecated, reason = "its successor came with OpenCL 2.0")]
        let queue = CommandQueue::create_default(&context, 0)?;
        Ok(Self { queue, context, rounding_flag })
    }

    /// # Safety
    /// As for [`Driver::submit`].
    unsafe fn enqueue(&self, command: &Command<'_, Self>) -> Result<(), ClError> {
        let queue = self.queue.get();
        // SAFETY: the caller's promise. The driver copies the pattern at once.
        unsafe {
            match *command {
                Command::Clear { buffer, bytes } => {
                    let pattern = [0_u8; 4];
                    let zeros = pattern.as_ptr().cast();
                    let buffer = buffer.get();
                    release(command_queue::enqueue_fill_buffer(
                        queue,
                        buffer,
                        zeros,
                        pattern.len(),
                        0,
                        bytes,
                        0,
                        NO_EVENTS,
                    ))
                }
                Command::Copy { from, to, offset, bytes } => {
                    let from = from.get();
                    release(command_queue::enqueue_copy_buffer(queue, from, to.get(), 0, offset, bytes, 0, NO_EVENTS))
                }
                Command::Dispatch(ref dispatch) => self.dispatch(dispatch),
            }
        }
    }

    /// # Safety
    /// As for [`Driver::submit`].
    unsafe fn dispatch(&self, dispatch: &Dispatch<'_, Self>) -> Result<(), ClError> {
        let kernel = lock(dispatch.kernel);
        let block = dispatch.threads;
        let grid = [dispatch.tasks * block[0], block[1], block[2]];
        // SAFETY: these are the kernel's parameters, and both shapes have three axes.
        unsafe {
            kernel.set_arg(0, &dispatch.table.get())?;
            kernel.set_arg(1, &(dispatch.row.start as i64))?;
            for (position, buffer) in (2..).zip(&dispatch.buffers) {
                kernel.set_arg(position, &buffer.get())?;
            }
            self.queue.enqueue_nd_range_kernel(kernel.get(), 3, ptr::null(), grid.as_ptr(), block.as_ptr(), &[])?;
        }
        Ok(())
    }
}

/// Releases the event that one of `opencl3`'s plain functions gave.
fn release(outcome: Result<cl_event, i32>) -> Result<(), ClError> {
    drop(Event::new(outcome.map_err(ClError)?));
    Ok(())
}

impl Driver for OpenCl {
    type Buffer = Buffer<u8>;
    /// A kernel holds its arguments until it is queued, so only one thread may use it at a time.
    type Kernel = Mutex<Kernel>;

    fn allocate(&self, bytes: usize) -> Result<Buffer<u8>> {
        // SAFETY: no memory of the host is involved.
        unsafe { Buffer::create(&self.context, CL_MEM_READ_WRITE, bytes, ptr::null_mut()) }
            .map_err(failure("allocate memory"))
    }

    fn write(&self, buffer: &Buffer<u8>, source: &[u8]) -> Result<()> {
        let queue = self.queue.get();
        let start = source.as_ptr().cast();
        // SAFETY: the call returns when it has read `source`, and refuses more bytes than the buffer has.
        let outcome = unsafe {
            command_queue::enqueue_write_buffer(queue, buffer.get(), CL_BLOCKING, 0, source.len(), start, 0, NO_EVENTS)
        };
        release(outcome).map_err(failure("copy to the device"))
    }

    fn read(&self, buffer: &Buffer<u8>, destination: &mut [u8]) -> Result<()> {
        // SAFETY: the call returns when it has filled `destination`, and refuses more bytes than the buffer has.
        unsafe { self.queue.enqueue_read_buffer(buffer, CL_BLOCKING, 0, destination, &[]) }
            .map_err(failure("copy from the device"))?;
        Ok(())
    }

    fn load(&self, code: Code<'_>, kernels: &[&plan::Kernel]) -> Result<Vec<Self::Kernel>> {
        let flags = format!("{} {}", code.source().flags.join(" "), self.rounding_flag);
        let program = Program::create_and_build_from_source(&self.context, &code.source().source, &flags)
            .map_err(|log| refused("the OpenCL driver", &log))?;
        let mut loaded = Vec::new();
        for kernel in kernels {
            loaded.push(Mutex::new(Kernel::create(&program, &kernel.symbol).map_err(failure("load the kernels"))?));
        }
        Ok(loaded)
    }

    unsafe fn submit(&self, commands: &[Command<'_, Self>]) -> Result<()> {
        for command in commands {
            // SAFETY: the caller's promise.
            unsafe { self.enqueue(command) }.map_err(failure("queue its work"))?;
        }
        self.queue.flush().map_err(failure("start its work"))
    }

    fn wait(&self) -> Result<()> {
        self.queue.finish().map_err(failure("finish its work"))
    }
}

/// Turns the library's error into ours. `action` is what the device was to do.
pub(super) fn failure(action: &str) -> impl Fn(ClError) -> Error {
    move |error| Error::system(format!("OpenCL cannot {action}: {error}"))
}
