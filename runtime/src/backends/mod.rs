//! The backends. Each implements the traits of `device`, and nothing outside this folder has a case for a particular GPU.
//!
//! | backend | compiler | launches |
//! |---|---|---|
//! | `cpu` | the system's C compiler | on a team of threads |
//! | `cuda` | NVRTC | in one stream, as a graph when a call repeats |
//! | `rocm` | hiprtc | through `driver` |
//! | `opencl` | the driver's | through `driver` |
//! | `wgpu`, for Metal and Vulkan | naga and the driver's | through `driver` |

pub(crate) mod cpu;
pub(crate) mod cuda;
mod opencl;
pub(crate) mod rocm;
#[cfg_attr(not(feature = "wgpu"), path = "without_wgpu.rs")]
mod wgpu;

use tenweft_abi::{Backend, Error, Result, Target};

use crate::device::{Gpu, Location};

impl Location {
    /// `cpu`, a GPU such as `cuda`, or `cuda:1` for the second. If it is absent, the error [`is_unavailable`](Error::is_unavailable).
    pub fn open(name: &str) -> Result<Self> {
        let target: Target = name.parse()?;
        if !target.is_gpu() {
            return Ok(Self::Host);
        }
        open_gpu(target.backend(), Target::device_number(name).unwrap_or(0)).map(Self::Gpu)
    }
}

/// The GPU of a backend with this number.
pub(crate) fn open_gpu(backend: Backend, number: usize) -> Result<&'static dyn Gpu> {
    match backend {
        Backend::Cuda(_) => Ok(cuda::Cuda::open(number)?),
        Backend::Rocm(_) => rocm::open(number),
        Backend::OpenCl => opencl::open(number),
        Backend::Metal if !cfg!(target_vendor = "apple") => {
            Err(Error::unavailable("Metal runs only on Apple's systems").help("elsewhere use `vulkan`"))
        }
        Backend::Metal | Backend::Vulkan => wgpu::open(backend, number),
        Backend::Cpu | Backend::Reference => unreachable!("the host is not opened as a GPU"),
    }
}
