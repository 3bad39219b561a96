//! A driver as a [`Gpu`] and as a [`Loader`].

use std::fmt;
use std::sync::Arc;

use tenweft_abi::plan::Kernel;
use tenweft_abi::{Result, Target};

use super::interface::Driver;
use super::launcher::DriverKernels;
use super::memory::{Allocation, Pool};
use crate::compile::Compiler;
use crate::device::{Code, Gpu, Kernels, Loader, Memory};

/// What opening a device finds out.
pub(crate) struct Description {
    /// The name of the device's model.
    pub name: String,
    /// The compiler's name and version.
    pub compiler: String,
    pub target: Target,
}

pub(crate) struct DriverGpu<D: Driver> {
    pool: Pool<D>,
    description: Description,
}

impl<D: Driver> DriverGpu<D> {
    /// `label` is the name that opens the device, such as `opencl:0`.
    pub fn new(label: String, driver: D, description: Description) -> Self {
        Self { pool: Pool::new(driver, label, description.target.limits().buffer_bytes), description }
    }
}

impl<D: Driver> Gpu for DriverGpu<D> {
    fn label(&self) -> String {
        self.pool.label.clone()
    }

    fn name(&self) -> &str {
        &self.description.name
    }

    fn target(&self) -> &Target {
        &self.description.target
    }

    fn loader(&'static self, _device_name: &str) -> Result<Box<dyn Loader>> {
        Ok(Box::new(DriverLoader { gpu: self }))
    }

    fn allocate(&'static self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.pool.allocate(bytes)?))
    }

    fn synchronize(&self) -> Result<()> {
        self.pool.driver.wait()
    }

    unsafe fn read(&self, address: usize, destination: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.pool.driver.read(unsafe { Allocation::<D>::at(address) }.buffer(), destination)
    }

    unsafe fn write(&self, address: usize, source: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.pool.driver.write(unsafe { Allocation::<D>::at(address) }.buffer(), source)
    }
}

struct DriverLoader<D: Driver> {
    gpu: &'static DriverGpu<D>,
}

impl<D: Driver> Loader for DriverLoader<D> {
    fn compiler(&self) -> Option<&dyn Compiler> {
        self.gpu.pool.driver.compiler()
    }

    fn load(&self, kernels: &[Kernel], units: &[Code<'_>]) -> Result<Arc<dyn Kernels>> {
        Ok(Arc::new(DriverKernels::load(&self.gpu.pool, kernels, units)?))
    }
}

impl<D: Driver> fmt::Display for DriverLoader<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Description { name, compiler, target } = &self.gpu.description;
        write!(f, "{name}, compiled by {compiler}")?;
        if !target.limits().has_f64 {
            f.write_str(", without f64")?;
        }
        if !target.limits().has_i64 {
            f.write_str(", without i64")?;
        }
        Ok(())
    }
}
