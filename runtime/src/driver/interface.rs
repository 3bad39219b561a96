//! The calls of a GPU's library that the runtime needs.

use std::ops::Range;

use tenweft_abi::Result;
use tenweft_abi::plan::Kernel;

use crate::compile::Compiler;
use crate::device::Code;

/// The size of every buffer is a multiple of this many bytes.
pub(crate) const BUFFER_GRANULE: usize = 16;

/// One device's library. Its work runs in the order of the calls, and a buffer or a kernel may be dropped while it is in use.
pub(crate) trait Driver: Sized + Send + Sync + 'static {
    type Buffer: Send + Sync;
    type Kernel: Send + Sync;

    /// `bytes` is a multiple of [`BUFFER_GRANULE`] other than 0, within the device's limit.
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;

    /// Fills the start of a buffer. `source` is not empty, and need not outlive the call.
    fn write(&self, buffer: &Self::Buffer, source: &[u8]) -> Result<()>;

    /// Waits for all work so far, and copies the start of a buffer. `destination` is not empty.
    fn read(&self, buffer: &Self::Buffer, destination: &mut [u8]) -> Result<()>;

    /// `None` if [`Self::load`] takes the source itself.
    fn compiler(&self) -> Option<&dyn Compiler> {
        None
    }

    /// Loads one unit, and gives these kernels of it, in order.
    fn load(&self, code: Code<'_>, kernels: &[&Kernel]) -> Result<Vec<Self::Kernel>>;

    /// Queues the commands.
    ///
    /// # Safety
    /// No command may touch memory outside its buffers.
    unsafe fn submit(&self, commands: &[Command<'_, Self>]) -> Result<()>;

    /// Waits for all work so far.
    fn wait(&self) -> Result<()>;
}

/// Sizes and offsets are multiples of [`BUFFER_GRANULE`].
pub(crate) enum Command<'a, D: Driver> {
    /// Fills the start of a buffer with zeros.
    Clear {
        buffer: &'a D::Buffer,
        bytes: usize,
    },
    /// Copies the start of `from` to `offset` in `to`.
    Copy {
        from: &'a D::Buffer,
        to: &'a D::Buffer,
        offset: usize,
        bytes: usize,
    },
    Dispatch(Dispatch<'a, D>),
}

/// One or more tasks of a kernel.
pub(crate) struct Dispatch<'a, D: Driver> {
    pub kernel: &'a D::Kernel,
    pub tasks: usize,
    /// A task's threads along x, y and z.
    pub threads: [usize; 3],
    pub shared_bytes: usize,
    /// A buffer of 64-bit words. [`Kernel`] says what the words are.
    pub table: &'a D::Buffer,
    /// The words of the table that are for this dispatch. They start on a multiple of 256 bytes.
    pub row: Range<usize>,
    /// The buffer of each of the kernel's bindings.
    pub buffers: Vec<&'a D::Buffer>,
}
