//! What the backends share whose libraries hand out whole buffers, and no addresses: OpenCL, ROCm and wgpu.
//!
//! Such a backend implements [`Driver`], which is a few calls of its library. [`DriverGpu`] builds every trait of
//! `device` on those calls.

mod gpu;
mod interface;
mod launcher;
mod memory;

pub(crate) use gpu::{Description, DriverGpu};
#[cfg(feature = "wgpu")]
pub(crate) use interface::BUFFER_GRANULE;
pub(crate) use interface::{Command, Dispatch, Driver};
