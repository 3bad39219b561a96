//! What the rest of the runtime knows of a GPU, whichever backend it has.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tenweft_abi::plan::Members;
use tenweft_abi::{Error, Result, Target, bail, count};

use super::launch::{Kernels, Loader};
use crate::os::lock;
use crate::package::Package;
use crate::ranks::Transfer;

/// The advice for a GPU that is out of memory.
pub(crate) const LESS_MEMORY: &str = "use smaller batches, or drop arrays and modules that are no longer needed";

/// A GPU that is open. It stays open until the process ends, and all of its work runs in order.
///
/// The methods with a default are abilities that only some backends have.
pub trait Gpu: Send + Sync {
    /// The name that opens this GPU, such as `cuda:0`.
    fn label(&self) -> String;

    /// The name of the GPU's model.
    fn name(&self) -> &str;

    /// The GPU's architecture and limits.
    fn target(&self) -> &Target;

    /// Finds the GPU's compiler. `device_name` is what the user asked for, which may choose among compilers.
    fn loader(&'static self, device_name: &str) -> Result<Box<dyn Loader>>;

    /// Memory that holds anything, until it is written.
    fn allocate(&'static self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Waits for all work so far.
    fn synchronize(&self) -> Result<()>;

    /// Waits for all work so far, and copies from the GPU. `destination` is not empty.
    ///
    /// # Safety
    /// `address` must be that of memory on this GPU with as many bytes as `destination` has.
    unsafe fn read(&self, address: usize, destination: &mut [u8]) -> Result<()>;

    /// Copies to the GPU. `source` is not empty, and need not outlive the call.
    ///
    /// # Safety
    /// As for [`Self::read`], and nothing else may use the memory.
    unsafe fn write(&self, address: usize, source: &[u8]) -> Result<()>;

    /// How long the GPU takes over what `work` queues.
    fn time(&self, work: Box<dyn FnOnce() -> Result<()> + '_>) -> Result<Duration> {
        self.synchronize()?;
        let start = Instant::now();
        work()?;
        self.synchronize()?;
        Ok(start.elapsed())
    }

    /// Loads the kernels of a package that was exported for the GPU `target`.
    fn load_exported(&'static self, _package: &Package<'_>, target: &Target) -> Result<Arc<dyn Kernels>> {
        bail!("it is for {target}, and cannot run on {}", self.label())
    }

    /// What DLPack calls this GPU, if its kernels can use another library's arrays by their addresses.
    fn dlpack_device(&self) -> Option<DlpackDevice> {
        None
    }

    /// Runs `work` as if it were queued in another library's `stream`: after what is there, and before what follows.
    ///
    /// # Safety
    /// `stream` must be a stream of this GPU, or 0 for the default one.
    unsafe fn in_stream(&self, _stream: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        work()
    }

    /// The GPU's way to run collectives without the host. Without one they go through the host's memory.
    fn interconnect(&self) -> Option<&dyn Interconnect> {
        None
    }
}

/// DLPack's `DLDevice`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct DlpackDevice {
    /// A `DLDeviceType`.
    pub kind: i32,
    /// The device's number among those of its kind.
    pub number: i32,
}

/// Bytes on a GPU, aligned for any access.
pub trait Memory: Send + Sync {
    /// What the GPU finds the memory by. It need not be a pointer that a kernel could use.
    fn address(&self) -> usize;

    /// Fills the memory with zeros.
    fn clear(&mut self) -> Result<()>;

    /// A copy on the same GPU.
    fn try_clone(&self) -> Result<Box<dyn Memory>>;
}

/// Runs collectives directly between GPUs.
pub trait Interconnect {
    /// The kind of GPU that every rank of a collective must then have.
    fn kind(&self) -> &'static str;

    /// Checks that this GPU may take part in the collectives of `members`. It involves no other rank.
    fn check(&self, members: &Members) -> Result<()>;

    /// Queues the transfer, and says whether it could. All ranks get the same answer.
    ///
    /// # Safety
    /// The transfer's arrays must be on this GPU, nothing else may use its result, and all ranks must be running it.
    unsafe fn try_run(&self, transfer: &Transfer<'_>) -> Result<bool>;
}

/// The GPUs of one backend that are open, each with its number.
pub(crate) struct Opened<T: 'static>(Mutex<Vec<(usize, &'static T)>>);

impl<T> Opened<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// The GPU with this number. `open` runs only if that GPU is not open yet.
    pub fn get(&self, number: usize, open: impl FnOnce() -> Result<T>) -> Result<&'static T> {
        let mut gpus = lock(&self.0);
        if let Some(&(_, gpu)) = gpus.iter().find(|&&(opened, _)| opened == number) {
            return Ok(gpu);
        }
        let gpu = &*Box::leak(Box::new(open()?));
        gpus.push((number, gpu));
        Ok(gpu)
    }
}

/// The error for a number past the devices that are `present`.
pub(crate) fn no_such_device(kind: &str, number: usize, present: usize) -> Error {
    Error::unavailable(format!("there is no {kind} device {number}: the driver sees {}", count(present, "device")))
}
