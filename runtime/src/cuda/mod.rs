//! Runs plans on NVIDIA's GPUs, through `cudarc`. The driver and NVRTC are loaded when they are first needed.

mod device;
mod exported;
mod graph;
mod launch;
mod memory;
mod nvrtc;
mod nvrtc_files;
mod version;

pub use device::Cuda;
pub use exported::compiler_of;
pub(crate) use launch::Functions;
use memory::Allocation;
pub use nvrtc::{Image, Nvrtc};
pub use nvrtc_files::add_nvrtc_folders;
pub use version::CudaVersion;
