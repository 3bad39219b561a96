//! Runs plans on NVIDIA's GPUs, through `cudarc`. The driver and NVRTC are loaded when they are first needed.

mod device;
mod graph;
mod launch;
mod memory;
mod nvrtc;

pub use device::Cuda;
pub(crate) use launch::Functions;
use memory::Allocation;
pub use nvrtc::{Image, Nvrtc};
