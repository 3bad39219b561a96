//! Metal and Vulkan, through `wgpu`.

mod adapter;
mod connection;
mod driver;
mod loop_alarm;

use driver::Wgpu;
use tenweft_abi::{Backend, Result};

use crate::device::{Gpu, Opened};
use crate::driver::DriverGpu;

/// `backend` is Metal or Vulkan.
pub(super) fn open(backend: Backend, number: usize) -> Result<&'static dyn Gpu> {
    static METAL: Opened<DriverGpu<Wgpu>> = Opened::new();
    static VULKAN: Opened<DriverGpu<Wgpu>> = Opened::new();
    let (opened, kind) = if backend == Backend::Metal { (&METAL, "metal") } else { (&VULKAN, "vulkan") };
    let gpu = opened.get(number, || {
        let (connection, description) = adapter::open(backend, number)?;
        let driver = Wgpu::new(connection, description.target.limits().cuts_loops);
        Ok(DriverGpu::new(format!("{kind}:{number}"), driver, description))
    })?;
    Ok(gpu)
}
