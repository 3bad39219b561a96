//! One GPU's context, and the one stream in which all of its work runs in order.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute, CUevent_flags, CUmemPool_attribute, CUresult, CUstream};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};
use tenweft_abi::{Error, Result, Target};

use super::version::CudaVersion;
use crate::device::no_such_device;

pub(super) struct Context {
    pub stream: Arc<CudaStream>,
    /// The name of the GPU's model.
    pub name: String,
    pub target: Target,
    /// The latest version that the driver supports.
    pub driver: CudaVersion,
}

impl Context {
    /// Opens the GPU with this number among those that `CUDA_VISIBLE_DEVICES` leaves.
    pub fn open(number: usize) -> Result<Self> {
        let driver = start_driver()?;
        let present = CudaContext::device_count().map_err(failure("count the GPUs"))? as usize;
        if number >= present {
            return Err(no_such_device("CUDA", number, present));
        }
        Self::new(number, driver).map_err(|error| Error::unavailable(failure("open the GPU")(error).to_string()))
    }

    fn new(number: usize, driver: CudaVersion) -> Result<Self, DriverError> {
        let context = CudaContext::new(number)?;
        // SAFETY: all work goes to one stream, which orders it without events.
        unsafe { context.disable_event_tracking() };
        if context.has_async_alloc() {
            keep_free_memory(&context)?;
        }
        let (major, minor) = context.compute_capability()?;
        let multiprocessors = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let target = Target::cuda((10 * major + minor) as u32, multiprocessors as usize);
        Ok(Self { stream: context.new_stream()?, name: context.name()?, target, driver })
    }

    /// The GPU's number.
    pub fn number(&self) -> usize {
        self.stream.context().ordinal()
    }

    /// Makes the context this thread's, as every call of the driver needs.
    pub fn enter(&self) -> Result<(), DriverError> {
        self.stream.context().bind_to_thread()
    }

    /// Waits for all work so far.
    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().map_err(failure("finish its work"))
    }

    /// # Safety
    /// `address` must be that of memory on this GPU with as many bytes as `destination` has.
    pub unsafe fn read(&self, address: usize, destination: &mut [u8]) -> Result<()> {
        let failed = failure("copy from the GPU");
        self.enter().map_err(&failed)?;
        // SAFETY: the caller's promise, and the copy is over before `destination` is given back.
        unsafe { result::memcpy_dtoh_async(destination, address as u64, self.stream.cu_stream()) }.map_err(&failed)?;
        self.synchronize()
    }

    /// # Safety
    /// As for [`Self::read`], and nothing else may use the memory.
    pub unsafe fn write(&self, address: usize, source: &[u8]) -> Result<()> {
        let failed = failure("copy to the GPU");
        self.enter().map_err(&failed)?;
        // SAFETY: the caller's promise. The driver has read pageable memory by the time that it returns.
        unsafe { result::memcpy_htod_async(address as u64, source, self.stream.cu_stream()) }.map_err(&failed)
    }

    /// Runs `work` as if it were queued in another library's `stream`.
    ///
    /// A stream that is being captured into a CUDA graph is refused. The graph would hold the addresses of temporary
    /// arrays that later calls reuse or release, and the capture would take in all threads' work on this GPU.
    ///
    /// # Safety
    /// `stream` must be a stream of this GPU's primary context, or null for the default stream.
    pub unsafe fn in_stream(&self, stream: CUstream, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.enter().map_err(failure("enter its context"))?;
        // SAFETY: the caller's promise.
        let capture = unsafe { result::stream::is_capturing(stream) }.map_err(failure("look at a stream"))?;
        if capture != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            let error = Error::invalid("tenweft's kernels cannot be captured into another library's CUDA graph");
            return Err(error.help("make this call outside the capture"));
        }
        // SAFETY: the caller's promise.
        unsafe { self.order(stream, self.stream.cu_stream()) }.map_err(failure("wait for a stream"))?;
        let outcome = work();
        // SAFETY: the caller's promise.
        unsafe { self.order(self.stream.cu_stream(), stream) }.map_err(failure("hold up a stream"))?;
        outcome
    }

    /// Makes later work in `second` wait for the work so far in `first`.
    ///
    /// # Safety
    /// Both must be streams of this context.
    unsafe fn order(&self, first: CUstream, second: CUstream) -> Result<(), DriverError> {
        let event = self.stream.context().new_event(None)?;
        // SAFETY: the handles are valid, and the driver keeps a destroyed event until it has happened.
        unsafe {
            result::event::record(event.cu_event(), first)?;
            result::stream::wait_event(second, event.cu_event(), sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
        }
    }

    /// Times what `work` queues, by events in the stream.
    pub fn time(&self, work: Box<dyn FnOnce() -> Result<()> + '_>) -> Result<Duration> {
        let failed = failure("time its work");
        let start = self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).map_err(&failed)?;
        work()?;
        let end = self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).map_err(&failed)?;
        self.synchronize()?;
        time_between(&start, &end).map_err(&failed)
    }
}

/// By default the driver's pool gives all free memory back at each wait, and is slow to get it again.
fn keep_free_memory(context: &CudaContext) -> Result<(), DriverError> {
    let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut kept_bytes = u64::MAX;
    // SAFETY: the device is valid, and the attribute is a `u64`.
    unsafe {
        let pool = result::device::get_mem_pool(context.cu_device())?;
        result::mem_pool::set_attribute(pool, attribute, (&raw mut kept_bytes).cast())
    }
}

/// Both events must have happened. `cudarc` has only a newer form of this function, which drivers before CUDA 12.8 lack.
fn time_between(start: &CudaEvent, end: &CudaEvent) -> Result<Duration, DriverError> {
    type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
    let mut milliseconds = 0.0_f32;
    // SAFETY: that is the function's signature, and the events are alive.
    unsafe {
        let elapsed = sys::culib().get::<Elapsed>(b"cuEventElapsedTime");
        let elapsed = elapsed.map_err(|_| DriverError(CUresult::CUDA_ERROR_NOT_FOUND))?;
        elapsed(&raw mut milliseconds, start.cu_event(), end.cu_event()).result()?;
    }
    Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
}

/// Starts the driver, and gives the latest version of CUDA that it supports.
fn start_driver() -> Result<CudaVersion> {
    let advice = format!("install {}, or use the `cpu` target", CudaVersion::OLDEST.driver());
    // SAFETY: this only tries to load NVIDIA's library. `cudarc` would panic at any other call without it.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::unavailable("no CUDA driver was found").help(advice));
    }
    let mut number = 0;
    // SAFETY: the function writes one `int`, and needs no context.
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
