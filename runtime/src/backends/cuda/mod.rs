//! Runs plans on NVIDIA's GPUs, through `cudarc`. The driver and NVRTC are loaded when they are first needed.
//!
//! `gpu.rs` ties the rest together. `launcher.rs` and `graph.rs` queue kernels, and `nvrtc.rs` compiles them.

mod context;
mod exported;
mod gpu;
mod graph;
mod kernels;
mod launcher;
mod memory;
#[cfg(feature = "mpi")]
mod nccl;
mod nvrtc;
mod nvrtc_files;
mod version;

pub use exported::compiler_of;
pub use gpu::Cuda;
pub use nvrtc::Nvrtc;
pub use nvrtc_files::add_nvrtc_folders;
pub use version::{CudaVersion, Image};
