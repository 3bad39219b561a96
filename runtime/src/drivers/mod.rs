//! The GPUs other than CUDA's. Each is a [`Driver`]: a few calls of its library. [`Queue`] does the rest for all of them.

mod launch;
mod opencl;
mod queue;
mod rocm;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::ops::Range;

use queue::Queue;
pub use rocm::Hiprtc;
use tenweft_abi::plan::{Kernel, Unit};
use tenweft_abi::{Backend, Error, Result, Target};

use crate::gpu::{Compiling, Opened};

/// One device's library. Its work runs in the order of the calls, and a buffer or a kernel may be dropped while it is in use.
trait Driver: Sized + Send + Sync + 'static {
    type Buffer: Send + Sync;
    type Kernel: Send + Sync;

    /// `bytes` is a multiple of 16 other than 0, within the device's limit.
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;
    /// Fills the start of a buffer. `source` is not empty, and need not outlive the call.
    fn write(&self, buffer: &Self::Buffer, source: &[u8]) -> Result<()>;
    /// Waits for all work so far, and copies the start of a buffer. `destination` is not empty.
    fn read(&self, buffer: &Self::Buffer, destination: &mut [u8]) -> Result<()>;
    /// Compiles a unit, and gives these kernels of it.
    fn compile(&self, unit: &Unit, kernels: &[&Kernel]) -> Result<Vec<Self::Kernel>>;
    /// Queues the commands.
    ///
    /// # Safety
    /// No command may touch memory outside its buffers.
    unsafe fn submit(&self, commands: &[Command<'_, Self>]) -> Result<()>;
    /// Waits for all work so far.
    fn wait(&self) -> Result<()>;
}

/// Sizes and offsets are multiples of 16.
enum Command<'a, D: Driver> {
    Clear { buffer: &'a D::Buffer, bytes: usize },
    Copy { from: &'a D::Buffer, to: &'a D::Buffer, offset: usize, bytes: usize },
    Launch(Launch<'a, D>),
}

/// One or more tasks of a kernel.
struct Launch<'a, D: Driver> {
    kernel: &'a D::Kernel,
    tasks: usize,
    threads: [usize; 3],
    shared_bytes: usize,
    table: &'a D::Buffer,
    /// Its words of the table. They start on a multiple of 256 bytes.
    row: Range<usize>,
    buffers: Vec<&'a D::Buffer>,
}

/// What opening a device finds out.
struct Description {
    name: String,
    compiler: String,
    target: Target,
}

pub(crate) fn open(backend: Backend, number: usize) -> Result<&'static dyn Compiling> {
    static OPENCL: Opened<Queue<opencl::OpenCl>> = Opened::new();
    static ROCM: Opened<Queue<rocm::Rocm>> = Opened::new();
    Ok(match backend {
        Backend::OpenCl => OPENCL.get(number, || Queue::new("opencl", number, opencl::open(number)))?,
        Backend::Rocm(_) => ROCM.get(number, || Queue::new("rocm", number, rocm::open(number)))?,
        Backend::Metal if !cfg!(target_vendor = "apple") => {
            return Err(Error::unavailable("Metal runs only on Apple's systems").help("elsewhere use `vulkan`"));
        }
        _ => open_wgpu(backend, number)?,
    })
}

#[cfg(feature = "wgpu")]
fn open_wgpu(backend: Backend, number: usize) -> Result<&'static dyn Compiling> {
    static METAL: Opened<Queue<wgpu::Wgpu>> = Opened::new();
    static VULKAN: Opened<Queue<wgpu::Wgpu>> = Opened::new();
    let (opened, kind) = if backend == Backend::Metal { (&METAL, "metal") } else { (&VULKAN, "vulkan") };
    Ok(opened.get(number, || Queue::new(kind, number, wgpu::open(backend, number)))?)
}

#[cfg(not(feature = "wgpu"))]
fn open_wgpu(_: Backend, _: usize) -> Result<&'static dyn Compiling> {
    Err(Error::unavailable("this tenweft was built without Metal and Vulkan").help("build it with `--features wgpu`"))
}

/// The error for a compiler that refused a unit.
fn refused(compiler: &str, log: &str) -> Error {
    let complaint: String = log.trim().chars().take(2000).collect();
    Error::system(format!("{compiler} made no kernels\n{complaint}")).help("`tenweft show` prints the source")
}
