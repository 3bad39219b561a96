//! What the rest of the runtime knows of a GPU, whichever driver it has.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tenweft_abi::{Backend, Error, Plan, Result, Target, count};

use crate::kernels::Kernels;
use crate::{Cuda, drivers};

/// A GPU that is open. It stays so until the process ends, and all of its work runs in order.
pub trait Gpu: Any + Send + Sync {
    /// What opens it, such as `cuda:0`.
    fn label(&self) -> String;
    /// The name of its model.
    fn name(&self) -> &str;
    /// Its own architecture and limits.
    fn target(&self) -> &Target;
    /// Memory that holds anything, until it is written.
    fn allocate(&'static self, bytes: usize) -> Result<Box<dyn Memory>>;
    /// Waits for all work so far.
    fn synchronize(&self) -> Result<()>;
    /// Waits for all work so far, and copies from the start of some device memory.
    ///
    /// # Safety
    /// `address` must be that of memory on this GPU with so many bytes.
    unsafe fn read(&self, address: usize, destination: &mut [u8]) -> Result<()>;
    /// Copies to it. `source` need not outlive the call.
    ///
    /// # Safety
    /// As for [`Self::read`], and nothing else may use the memory.
    unsafe fn write(&self, address: usize, source: &[u8]) -> Result<()>;

    /// How long it takes over what `work` queues.
    fn time(&self, work: Box<dyn FnOnce() -> Result<()> + '_>) -> Result<Duration> {
        self.synchronize()?;
        let start = Instant::now();
        work()?;
        self.synchronize().map(|()| start.elapsed())
    }
}

/// A GPU whose driver brings its own compiler.
pub trait Compiling: Gpu {
    /// The compiler's name and version.
    fn compiler(&self) -> &str;
    /// Compiles and loads a plan's kernels.
    fn load(&'static self, plan: &Plan) -> Result<Arc<dyn Kernels>>;
}

/// Bytes on a GPU, aligned for any access.
pub trait Memory: Send + Sync {
    fn gpu(&self) -> &'static dyn Gpu;
    /// What the GPU's [`Kernels`] find it by, while it lives.
    fn address(&self) -> usize;
    /// At least as many as were asked for.
    fn bytes(&self) -> usize;
    fn clear(&mut self) -> Result<()>;
    fn try_clone(&self) -> Result<Box<dyn Memory>>;

    /// `source` need not outlive the call.
    fn write(&mut self, source: &[u8]) -> Result<()> {
        assert!(source.len() <= self.bytes(), "only what was allocated is written");
        // SAFETY: so many bytes are there, and they are borrowed exclusively.
        if source.is_empty() { Ok(()) } else { unsafe { self.gpu().write(self.address(), source) } }
    }

    /// Waits for all work so far, and copies as many of the first bytes as `destination` has.
    fn read(&self, destination: &mut [u8]) -> Result<()> {
        assert!(destination.len() <= self.bytes(), "only what was allocated is read");
        if destination.is_empty() {
            return self.gpu().synchronize();
        }
        // SAFETY: so many bytes are there.
        unsafe { self.gpu().read(self.address(), destination) }
    }
}

/// The GPU of a backend with this number.
pub(crate) fn open(backend: Backend, number: usize) -> Result<&'static dyn Gpu> {
    Ok(if let Backend::Cuda(_) = backend { Cuda::open(number)? } else { drivers::open(backend, number)? })
}

/// The GPUs of one backend that are open, by number.
pub(crate) struct Opened<T: 'static>(Mutex<Vec<(usize, &'static T)>>);

impl<T> Opened<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn get(&self, number: usize, open: impl FnOnce() -> Result<T>) -> Result<&'static T> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, gpu)) = all.iter().find(|(own, _)| *own == number) {
            return Ok(gpu);
        }
        let gpu = &*Box::leak(Box::new(open()?));
        all.push((number, gpu));
        Ok(gpu)
    }
}

/// The error for a number past the devices that are `present`.
pub(crate) fn no_such_device(kind: &str, number: usize, present: usize) -> Error {
    Error::unavailable(format!("there is no {kind} device {number}: the driver sees {}", count(present, "device")))
}

pub(crate) const LESS_MEMORY: &str = "use smaller batches, or drop arrays and modules that are no longer needed";
