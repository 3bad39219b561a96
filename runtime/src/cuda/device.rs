//! One GPU: its context, and the one stream in which all of its work runs in order.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute, CUevent_flags, CUmemPool_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use tenweft_abi::{Error, Result, Target};

use super::{Allocation, CudaVersion};
use crate::gpu::{Gpu, Memory, Opened, no_such_device};

/// A GPU that is open. It stays so until the process ends.
pub struct Cuda {
    pub(super) stream: Arc<CudaStream>,
    name: String,
    target: Target,
    /// The latest that its driver supports.
    pub(super) driver: CudaVersion,
}

impl Cuda {
    /// The GPU with this number among those that `CUDA_VISIBLE_DEVICES` leaves.
    pub fn open(index: usize) -> Result<&'static Self> {
        static OPENED: Opened<Cuda> = Opened::new();
        OPENED.get(index, || {
            let driver = start_driver()?;
            let present = CudaContext::device_count().map_err(failure("count the GPUs"))? as usize;
            if index >= present {
                return Err(no_such_device("CUDA", index, present));
            }
            Self::new(index, driver).map_err(|error| Error::unavailable(failure("open the GPU")(error).to_string()))
        })
    }

    fn new(index: usize, driver: CudaVersion) -> Result<Self, DriverError> {
        let context = CudaContext::new(index)?;
        // SAFETY: all work goes to one stream, which orders it without events.
        unsafe { context.disable_event_tracking() };
        if context.has_async_alloc() {
            // By default the driver's pool gives all free memory back at each wait, and is slow to get it again.
            let (attribute, mut kept) = (CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
            // SAFETY: the device is valid, and the attribute is a `u64`.
            unsafe {
                let pool = result::device::get_mem_pool(context.cu_device())?;
                result::mem_pool::set_attribute(pool, attribute, (&raw mut kept).cast())?;
            }
        }
        let (major, minor) = context.compute_capability()?;
        let multiprocessors = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let target = Target::cuda((10 * major + minor) as u32, multiprocessors as usize);
        Ok(Self { stream: context.new_stream()?, name: context.name()?, target, driver })
    }

    /// Its number.
    pub fn index(&self) -> usize {
        self.stream.context().ordinal()
    }

    /// Runs `work` as if it were queued in another library's `stream`: after what is there, and before what follows.
    ///
    /// A stream that is being captured into a CUDA graph is refused. The graph would hold the addresses of temporary
    /// arrays that later calls reuse or release, and the capture would take in all threads' work on this GPU.
    ///
    /// # Safety
    /// `stream` must be a stream of this GPU's primary context, or 0 for the default one.
    pub unsafe fn in_stream<T>(&self, stream: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (own, other) = (self.stream.cu_stream(), std::ptr::with_exposed_provenance_mut(stream));
        self.enter().map_err(failure("enter its context"))?;
        // SAFETY: the caller's promise.
        let capture = unsafe { result::stream::is_capturing(other) }.map_err(failure("look at a stream"))?;
        if capture != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            let error = Error::invalid("tenweft's kernels cannot be captured into another library's CUDA graph");
            return Err(error.help("make this call outside the capture"));
        }
        let order = |first, second| {
            let event = self.stream.context().new_event(None)?;
            // SAFETY: the handles are valid, and the driver keeps a destroyed event until it has happened.
            unsafe {
                result::event::record(event.cu_event(), first)?;
                result::stream::wait_event(second, event.cu_event(), sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
            }
        };
        order(other, own).map_err(failure("wait for a stream"))?;
        let outcome = work();
        order(own, other).map_err(failure("hold up a stream")).and(outcome)
    }

    /// Its stream, for NCCL, with its context made this thread's.
    #[cfg(feature = "mpi")]
    pub(crate) fn stream_handle(&self) -> Result<usize> {
        self.enter().map_err(failure("enter its context")).map(|()| self.stream.cu_stream().expose_provenance())
    }

    /// # Safety
    /// As for [`Gpu::write`], and the context must be this thread's.
    #[cfg(feature = "mpi")]
    pub(crate) unsafe fn clear(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let clear = || unsafe { result::memset_d8_async(address as u64, 0, bytes, self.stream.cu_stream()) };
        if bytes == 0 { Ok(()) } else { clear().map_err(failure("clear memory")) }
    }

    /// Makes its context this thread's, as every call of the driver needs.
    pub(super) fn enter(&self) -> Result<(), DriverError> {
        self.stream.context().bind_to_thread()
    }
}

impl Gpu for Cuda {
    fn label(&self) -> String {
        format!("cuda:{}", self.index())
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn allocate(&'static self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Allocation::new(self, bytes)?))
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().map_err(failure("finish its work"))
    }

    unsafe fn read(&self, address: usize, destination: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise, and the copy is over before `destination` is given back.
        let copy = |()| unsafe { result::memcpy_dtoh_async(destination, address as u64, self.stream.cu_stream()) };
        self.enter().and_then(copy).map_err(failure("copy from the GPU"))?;
        self.synchronize()
    }

    unsafe fn write(&self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise. The driver has read pageable memory by the time that it returns.
        let copy = |()| unsafe { result::memcpy_htod_async(address as u64, source, self.stream.cu_stream()) };
        self.enter().and_then(copy).map_err(failure("copy to the GPU"))
    }

    /// By events in its stream.
    fn time(&self, work: Box<dyn FnOnce() -> Result<()> + '_>) -> Result<Duration> {
        let record =
            || self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).map_err(failure("time its work"));
        let start = record()?;
        work()?;
        let (end, mut milliseconds) = (record()?, 0.0_f32);
        self.synchronize()?;
        // `cudarc` has only a newer form of this function, which drivers before CUDA 12.8 lack.
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        // SAFETY: that is its signature, and both events are complete.
        let status = unsafe {
            let elapsed = sys::culib().get::<Elapsed>(b"cuEventElapsedTime");
            elapsed.map_or(CUresult::CUDA_ERROR_NOT_FOUND, |elapsed| {
                elapsed(&raw mut milliseconds, start.cu_event(), end.cu_event())
            })
        };
        status.result().map_err(failure("time its work")).map(|()| Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}

/// Gives its version.
fn start_driver() -> Result<CudaVersion> {
    let advice = format!("install {}, or use the `cpu` target", CudaVersion::OLDEST.driver());
    // SAFETY: this only tries to load NVIDIA's library. `cudarc` would panic at any other call without it.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::unavailable("no CUDA driver: libcuda.so.1 was not found").help(advice));
    }
    let mut number = 0;
    // SAFETY: it writes one `int`, and needs no context.
    let status = unsafe { sys::cuDriverGetVersion(&raw mut number) };
    let version = CudaVersion::of_driver(number);
    if status == CUresult::CUDA_SUCCESS && version < CudaVersion::OLDEST {
        let message = format!("the CUDA driver is too old: it supports CUDA {version}");
        return Err(Error::unavailable(message).help(advice));
    }
    match status.result().and_then(|()| result::init()) {
        Ok(()) => Ok(version),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            Err(Error::unavailable("the CUDA driver sees no GPU").help("check `nvidia-smi` and CUDA_VISIBLE_DEVICES"))
        }
        Err(DriverError(code)) => {
            Err(Error::unavailable(format!("the CUDA driver cannot start: {code:?}")).help(advice))
        }
    }
}

/// Turns the driver's error into ours. `action` is what the GPU was to do.
pub(super) fn failure(action: &str) -> impl Fn(DriverError) -> Error {
    move |error| {
        let cause =
            error.error_string().map_or_else(|_| format!("{:?}", error.0), |text| text.to_string_lossy().into_owned());
        Error::system(format!("CUDA cannot {action}: {cause}"))
    }
}
