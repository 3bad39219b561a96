//! What compiles a plan's source, and where the result runs.

use std::fmt;
use std::sync::Arc;

use tenweft_abi::{Backend, Error, Plan, Result, Target, count};

use crate::compile::compile_all;
use crate::gpu::{Compiling, Gpu};
use crate::kernels::Kernels;
use crate::{Compiler, Cuda, Image, Location, Nvrtc, cpu, cuda, drivers, thread_count};

/// A device with its compiler.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Toolchain {
    Cpu(Compiler),
    Cuda(&'static Cuda, Nvrtc),
    Driver(&'static dyn Compiling),
}

impl Toolchain {
    /// What to schedule for on the device called `name`, and its toolchain. The evaluator has none.
    pub fn open(name: &str) -> Result<(Target, Option<Self>)> {
        let (named, number): (Target, _) = (name.parse()?, Target::device_number(name));
        let (gpu, toolchain): (&dyn Gpu, _) = match named.backend() {
            Backend::Cpu | Backend::Reference => {
                if !named.instructions().is_present() {
                    return Err(Error::unavailable(format!("this CPU cannot run {}", named.instructions().name())));
                }
                let compiler = (named.backend() == Backend::Cpu).then(Compiler::find).transpose()?;
                return Ok((named.with_threads(thread_count()), compiler.map(Self::Cpu)));
            }
            Backend::Cuda(_) => {
                let gpu = Cuda::open(number.unwrap_or(0))?;
                let image = if name.starts_with("nvptx") { Image::Ptx } else { Image::Cubin };
                (gpu, Self::Cuda(gpu, Nvrtc::for_gpu(gpu, image)?))
            }
            backend => drivers::open(backend, number.unwrap_or(0)).map(|gpu| (gpu as _, Self::Driver(gpu)))?,
        };
        let own = gpu.target();
        let target = if number.is_some() { Some(own.clone()) } else { own.limited_to(&named) };
        let target = target.ok_or_else(|| {
            Error::unavailable(format!("the GPU is {own}, which lacks instructions or memory that {name} has"))
                .help(format!("use `{}`, which suits the GPU that is here", gpu.label()))
        })?;
        Ok((target, Some(toolchain)))
    }

    /// Where its modules run.
    pub fn location(&self) -> Location {
        match *self {
            Self::Cpu(_) => Location::Host,
            Self::Cuda(gpu, _) => Location::Gpu(gpu),
            Self::Driver(gpu) => Location::Gpu(gpu),
        }
    }

    /// Compiles the plan's source, or finds it in a cache, and loads it.
    pub(crate) fn load(&self, plan: &Plan) -> Result<Arc<dyn Kernels>> {
        Ok(match self {
            Self::Cpu(compiler) => Arc::new(cpu::Functions::load(plan, compiler)?),
            Self::Cuda(gpu, nvrtc) => {
                let images = compile_all(&plan.units, |unit| Ok(vec![nvrtc.cached(unit)?]))?;
                Arc::new(cuda::Functions::load(plan, gpu, &images)?)
            }
            Self::Driver(gpu) => gpu.load(plan)?,
        })
    }
}

/// The hardware and the compiler.
impl fmt::Display for Toolchain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(compiler) => {
                write!(f, "{}, compiled by {}", count(thread_count(), "thread"), compiler.program().display())
            }
            Self::Cuda(gpu, nvrtc) => {
                write!(f, "{}, {}, compiled by {nvrtc}", gpu.name(), count(gpu.target().threads(), "multiprocessor"))
            }
            Self::Driver(gpu) => {
                let limits = gpu.target().limits();
                write!(f, "{}, compiled by {}", gpu.name(), gpu.compiler())?;
                let dtypes = [("f64", limits.has_f64), ("i64", limits.has_i64)];
                dtypes.iter().filter(|(_, has)| !has).try_for_each(|(dtype, _)| write!(f, ", without {dtype}"))
            }
        }
    }
}
