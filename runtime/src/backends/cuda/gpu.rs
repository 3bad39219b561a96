//! A CUDA GPU as the rest of the runtime sees it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tenweft_abi::plan::Kernel;
use tenweft_abi::{Result, Target, count};

use super::context::Context;
use super::exported;
use super::kernels::CudaKernels;
use super::memory::Allocation;
use super::nvrtc::Nvrtc;
use super::version::Image;
use crate::compile::Compiler;
use crate::device::{Code, DlpackDevice, Gpu, Kernels, Loader, Memory, Opened};
use crate::package::Package;

/// DLPack's `kDLCUDA`.
const DLPACK_KIND: i32 = 2;

/// A CUDA GPU that is open. It stays open until the process ends.
pub struct Cuda {
    context: Context,
}

impl Cuda {
    /// The GPU with this number among those that `CUDA_VISIBLE_DEVICES` leaves.
    pub fn open(number: usize) -> Result<&'static Self> {
        static OPENED: Opened<Cuda> = Opened::new();
        OPENED.get(number, || Ok(Self { context: Context::open(number)? }))
    }
}

impl Gpu for Cuda {
    fn label(&self) -> String {
        format!("cuda:{}", self.context.number())
    }

    fn name(&self) -> &str {
        &self.context.name
    }

    fn target(&self) -> &Target {
        &self.context.target
    }

    fn loader(&'static self, device_name: &str) -> Result<Box<dyn Loader>> {
        let image = if device_name.starts_with("nvptx") { Image::Ptx } else { Image::Cubin };
        let nvrtc = Nvrtc::for_driver(&self.context.target, image, self.context.driver)?;
        Ok(Box::new(CudaLoader { context: &self.context, nvrtc }))
    }

    fn allocate(&'static self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Allocation::new(&self.context, bytes)?))
    }

    fn synchronize(&self) -> Result<()> {
        self.context.synchronize()
    }

    unsafe fn read(&self, address: usize, destination: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context.read(address, destination) }
    }

    unsafe fn write(&self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context.write(address, source) }
    }

    fn time(&self, work: Box<dyn FnOnce() -> Result<()> + '_>) -> Result<Duration> {
        self.context.time(work)
    }

    fn load_exported(&'static self, package: &Package<'_>, target: &Target) -> Result<Arc<dyn Kernels>> {
        Ok(Arc::new(exported::load(&self.context, package, target)?))
    }

    fn dlpack_device(&self) -> Option<DlpackDevice> {
        Some(DlpackDevice { kind: DLPACK_KIND, number: self.context.number() as i32 })
    }

    /// The stream must be of the GPU's primary context.
    unsafe fn in_stream(&self, stream: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context.in_stream(std::ptr::with_exposed_provenance_mut(stream), work) }
    }

    #[cfg(feature = "mpi")]
    fn interconnect(&self) -> Option<&dyn crate::device::Interconnect> {
        Some(&self.context)
    }
}

struct CudaLoader {
    context: &'static Context,
    nvrtc: Nvrtc,
}

impl Loader for CudaLoader {
    fn compiler(&self) -> Option<&dyn Compiler> {
        Some(&self.nvrtc)
    }

    fn load(&self, kernels: &[Kernel], units: &[Code<'_>]) -> Result<Arc<dyn Kernels>> {
        let images: Vec<Vec<Vec<u8>>> = units.iter().map(|code| vec![code.binary().bytes.clone()]).collect();
        Ok(Arc::new(CudaKernels::load(self.context, kernels, &images)?))
    }
}

impl fmt::Display for CudaLoader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let multiprocessors = count(self.context.target.threads(), "multiprocessor");
        write!(f, "{}, {multiprocessors}, compiled by {}", self.context.name, self.nvrtc)
    }
}
