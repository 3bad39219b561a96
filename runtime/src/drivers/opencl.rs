//! OpenCL 1.2, through `opencl3`. The loader is looked for when it is first needed.

use std::ptr;
use std::sync::{Mutex, PoisonError};

use opencl3::command_queue::{self, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, Device};
use opencl3::error_codes::{ClError, DLOPEN_RUNTIME_LOAD_FAILED};
use opencl3::event::Event;
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::platform::get_platforms;
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;
use tenweft_abi::plan::{self, Unit};
use tenweft_abi::{Backend, Error, Limits, Result, Target};

use super::{Command, Description, Driver, Launch, refused};
use crate::gpu::no_such_device;

const ADVICE: &str =
    "install the OpenCL driver of your GPU's maker, or PoCL for a CPU (Debian: ocl-icd-libopencl1 and pocl-opencl-icd)";

pub(super) struct OpenCl {
    queue: CommandQueue,
    context: Context,
    /// Without this flag, a division or a square root may be off by 3 ulp.
    rounding: &'static str,
}

/// The devices of all platforms are numbered together, GPUs first.
pub(super) fn open(number: usize) -> Result<(OpenCl, Description)> {
    let platforms = match get_platforms() {
        Err(ClError(DLOPEN_RUNTIME_LOAD_FAILED)) => {
            return Err(Error::unavailable("no OpenCL: libOpenCL.so.1 was not found").help(ADVICE));
        }
        // The loader calls it an error if there are none.
        found => found.unwrap_or_default(),
    };
    let ids = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    // An embedded profile need not have 64-bit integers.
    let is_usable =
        |it: &Device| it.compiler_available() == Ok(true) && it.profile().is_ok_and(|it| it == "FULL_PROFILE");
    let mut devices: Vec<Device> = ids.map(Device::new).filter(is_usable).collect();
    devices.sort_by_key(|device| device.dev_type().unwrap_or(0) & CL_DEVICE_TYPE_GPU == 0);
    match devices.get(number) {
        None if devices.is_empty() => Err(Error::unavailable("OpenCL sees no device").help(ADVICE)),
        None => Err(no_such_device("OpenCL", number, devices.len())),
        Some(device) => {
            start(device).map_err(|error| Error::unavailable(failure("open the device")(error).to_string()))
        }
    }
}

fn start(device: &Device) -> Result<(OpenCl, Description), ClError> {
    let (extensions, shape) = (device.extensions()?, device.max_work_item_sizes()?);
    let has = |extension: &str| extensions.split_whitespace().any(|own| own == extension);
    let limits = Limits {
        block_threads: device.max_work_group_size()?,
        block_shape: [0, 1, 2].map(|axis| shape.get(axis).copied().unwrap_or(1)),
        // NVIDIA's compiler takes a few bytes for itself.
        shared_bytes: (device.local_mem_size()? as usize).saturating_sub(64),
        warp: 1,
        // Two parameters are the table and its row.
        buffers: device.max_parameter_size()? / 8 - 2,
        buffer_bytes: device.max_mem_alloc_size()? as usize,
        has_f64: has("cl_khr_fp64"),
        has_i64: true,
        has_wide_atomics: has("cl_khr_int64_base_atomics"),
        is_software: device.dev_type()? & CL_DEVICE_TYPE_GPU == 0,
        cuts_loops: false,
    };
    let description = Description {
        name: device.name()?,
        compiler: format!("its driver {}", device.driver_version()?),
        target: Target::gpu(Backend::OpenCl, device.max_compute_units()? as usize, limits),
    };
    let can_round = device.single_fp_config()? & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0;
    let context = Context::from_device(device)?;
    #[allow(deprecated, reason = "its successor came with OpenCL 2.0")]
    let queue = CommandQueue::create_default(&context, 0)?;
    Ok((
        OpenCl { queue, context, rounding: if can_round { "-cl-fp32-correctly-rounded-divide-sqrt" } else { "" } },
        description,
    ))
}

impl OpenCl {
    /// # Safety
    /// As for [`Driver::submit`].
    unsafe fn launch(&self, launch: &Launch<'_, Self>) -> Result<Event, ClError> {
        let (kernel, [x, y, z]) = (launch.kernel.lock().unwrap_or_else(PoisonError::into_inner), launch.threads);
        let all = [launch.tasks * x, y, z];
        // SAFETY: these are the kernel's parameters, and both shapes have three axes.
        unsafe {
            kernel.set_arg(0, &launch.table.get())?;
            kernel.set_arg(1, &(launch.row.start as i64))?;
            (2..).zip(&launch.buffers).try_for_each(|(position, buffer)| kernel.set_arg(position, &buffer.get()))?;
            self.queue.enqueue_nd_range_kernel(kernel.get(), 3, ptr::null(), all.as_ptr(), launch.threads.as_ptr(), &[])
        }
    }
}

/// The event of a call that `opencl3` would want a `&mut` buffer for. Dropping it releases it.
fn event(status: Result<opencl3::types::cl_event, i32>) -> Result<Event, ClError> {
    status.map(Event::new).map_err(ClError)
}

impl Driver for OpenCl {
    type Buffer = Buffer<u8>;
    /// It holds its arguments until it is queued.
    type Kernel = Mutex<Kernel>;

    fn allocate(&self, bytes: usize) -> Result<Buffer<u8>> {
        // SAFETY: no memory of the host is involved.
        unsafe { Buffer::create(&self.context, CL_MEM_READ_WRITE, bytes, ptr::null_mut()) }
            .map_err(failure("allocate memory"))
    }

    fn write(&self, buffer: &Buffer<u8>, source: &[u8]) -> Result<()> {
        let (queue, bytes) = (self.queue.get(), source.as_ptr().cast());
        // SAFETY: it returns when it has read `source`, and refuses more bytes than the buffer has.
        let status = unsafe {
            command_queue::enqueue_write_buffer(
                queue,
                buffer.get(),
                CL_BLOCKING,
                0,
                source.len(),
                bytes,
                0,
                ptr::null(),
            )
        };
        event(status).map(drop).map_err(failure("copy to the device"))
    }

    fn read(&self, buffer: &Buffer<u8>, destination: &mut [u8]) -> Result<()> {
        // SAFETY: it returns when it has filled `destination`, and refuses more bytes than the buffer has.
        let status = unsafe { self.queue.enqueue_read_buffer(buffer, CL_BLOCKING, 0, destination, &[]) };
        status.map(drop).map_err(failure("copy from the device"))
    }

    fn compile(&self, unit: &Unit, kernels: &[&plan::Kernel]) -> Result<Vec<Self::Kernel>> {
        let flags = format!("{} {}", unit.flags.join(" "), self.rounding);
        let program = Program::create_and_build_from_source(&self.context, &unit.source, &flags)
            .map_err(|log| refused("the OpenCL driver", &log))?;
        let own = |kernel: &&plan::Kernel| Kernel::create(&program, &kernel.symbol).map(Mutex::new);
        kernels.iter().map(own).collect::<Result<_, _>>().map_err(failure("load the kernels"))
    }

    unsafe fn submit(&self, commands: &[Command<'_, Self>]) -> Result<()> {
        let (queue, none) = (self.queue.get(), ptr::null());
        for command in commands {
            // SAFETY: the caller's promise. The driver copies the pattern at once.
            let status = unsafe {
                match *command {
                    Command::Clear { buffer, bytes } => {
                        let zero = [0_u32].as_ptr().cast();
                        event(command_queue::enqueue_fill_buffer(queue, buffer.get(), zero, 4, 0, bytes, 0, none))
                    }
                    Command::Copy { from, to, offset, bytes } => event(command_queue::enqueue_copy_buffer(
                        queue,
                        from.get(),
                        to.get(),
                        0,
                        offset,
                        bytes,
                        0,
                        none,
                    )),
                    Command::Launch(ref launch) => self.launch(launch),
                }
            };
            status.map_err(failure("queue its work"))?;
        }
        self.queue.flush().map_err(failure("start its work"))
    }

    fn wait(&self) -> Result<()> {
        self.queue.finish().map_err(failure("finish its work"))
    }
}

fn failure(action: &str) -> impl Fn(ClError) -> Error {
    move |error| Error::system(format!("OpenCL cannot {action}: {error}"))
}
