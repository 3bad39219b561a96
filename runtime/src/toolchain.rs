//! Opens a device by its name, and takes a plan from source to loaded kernels there.

use std::fmt;
use std::sync::Arc;

use tenweft_abi::{Backend, Error, Plan, Result, Target};

use crate::backends::{self, cpu};
use crate::compile::compile_all;
use crate::device::{Kernels, Loader, Location};
use crate::threads::thread_count;

/// A device with its compiler. It prints as the hardware and the compiler.
pub struct Toolchain {
    location: Location,
    loader: Box<dyn Loader>,
}

impl Toolchain {
    /// What to schedule for on the device called `name`, and its toolchain. The evaluator has no toolchain.
    pub fn open(name: &str) -> Result<(Target, Option<Self>)> {
        let named: Target = name.parse()?;
        if named.is_gpu() { Self::open_gpu(name, &named) } else { Self::open_host(named) }
    }

    fn open_host(named: Target) -> Result<(Target, Option<Self>)> {
        if !named.instructions().is_present() {
            return Err(Error::unavailable(format!("this CPU cannot run {}", named.instructions().name())));
        }
        let toolchain = match named.backend() {
            Backend::Reference => None,
            _ => Some(Self { location: Location::Host, loader: cpu::loader()? }),
        };
        Ok((named.with_threads(thread_count()), toolchain))
    }

    fn open_gpu(name: &str, named: &Target) -> Result<(Target, Option<Self>)> {
        let number = Target::device_number(name);
        let gpu = backends::open_gpu(named.backend(), number.unwrap_or(0))?;
        let loader = gpu.loader(name)?;
        // A name with a number asks for all that the GPU has. Any other name may ask for an older architecture.
        let present = gpu.target();
        let target = if number.is_some() { Some(present.clone()) } else { present.limited_to(named) };
        let Some(target) = target else {
            let message = format!("the GPU is {present}, which lacks instructions or memory that {name} has");
            let advice = format!("use `{}`, which suits the GPU that is here", gpu.label());
            return Err(Error::unavailable(message).help(advice));
        };
        Ok((target, Some(Self { location: Location::Gpu(gpu), loader })))
    }

    /// Where the toolchain's modules run.
    pub fn location(&self) -> Location {
        self.location
    }

    /// Compiles the plan's source, or finds its binaries in the cache, and loads the kernels.
    pub(crate) fn load(&self, plan: &Plan) -> Result<Arc<dyn Kernels>> {
        let binaries = match self.loader.compiler() {
            Some(compiler) => compile_all(compiler, &plan.units)?,
            None => Vec::new(),
        };
        self.loader.load(plan, binaries)
    }
}

impl fmt::Display for Toolchain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.loader.fmt(f)
    }
}
