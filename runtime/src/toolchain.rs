//! Opens a device by its name, and takes a plan from source to loaded kernels there.

use std::fmt;
use std::sync::Arc;

use tenweft_abi::{Backend, Error, Plan, Result, Target};

use crate::backends::{self, cpu};
use crate::device::{Code, Kernels, Loader, Location};
use crate::link::Linked;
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

    /// Finds each of the plan's kernels in the cache or compiles it, and loads them all.
    pub(crate) fn load(&self, plan: &Plan) -> Result<Arc<dyn Kernels>> {
        let Some(compiler) = self.loader.compiler() else {
            return self.loader.load(&plan.kernels, &plan.units.iter().map(Code::Source).collect::<Vec<_>>());
        };
        let linked = Linked::new(compiler, plan)?;
        match self.load_binaries(&linked) {
            // An entry may be intact and yet not load, and the cache is disposable.
            Err(_) if linked.binaries.iter().any(|binary| binary.was_cached) => {
                self.load_binaries(&Linked::afresh(compiler, plan)?)
            }
            outcome => outcome,
        }
    }

    fn load_binaries(&self, linked: &Linked) -> Result<Arc<dyn Kernels>> {
        self.loader.load(&linked.kernels, &linked.binaries.iter().map(Code::Binary).collect::<Vec<_>>())
    }
}

impl fmt::Display for Toolchain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.loader.fmt(f)
    }
}
