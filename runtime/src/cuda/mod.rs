//! Runs plans on NVIDIA's GPUs, through `cudarc`. The driver and NVRTC are loaded when they are first needed.

mod gpu;
mod graph;
mod launch;
mod memory;
mod nvrtc;

pub use gpu::Gpu;
pub(crate) use launch::Functions;
pub(crate) use memory::Memory;
pub use nvrtc::{Image, Nvrtc};
