//! What code is generated for.
//!
//! A [`Target`] holds every fact about a device that a schedule or generated source may depend on: a CPU's features (`cpu`), a
//! GPU's limits (`gpu`), its matrix instructions (`matrix`), and a CPU's instructions for narrow numbers (`dot`).
//! Exported modules and tuning records hold a target's
//! printed name, so every name that was ever printed must still parse.

mod cpu;
mod dot;
mod gpu;
mod matrix;
mod precision;
mod processors;

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

pub use cpu::{CpuFeature, InstructionSet};
pub use dot::{Dot, DotInstruction};
pub use gpu::Limits;
pub use matrix::{MatrixExtents, MatrixInstruction, MatrixTemplate, MatrixTile, TileLayout};
pub use precision::Precision;
use processors::PROCESSORS;

use crate::{DType, Error, list};

/// A way to run a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// Generated C.
    Cpu,
    /// The evaluator.
    Reference,
    /// Generated CUDA, for the architecture with this number: 90 for `sm_90`.
    Cuda(u32),
    /// Generated HIP, for the architecture with these hexadecimal digits: `0x90a` for `gfx90a`.
    Rocm(u32),
    /// Generated OpenCL C.
    OpenCl,
    /// Generated WGSL, run by Metal.
    Metal,
    /// Generated WGSL, run by Vulkan.
    Vulkan,
}

/// A backend and the facts about its hardware that schedules depend on.
///
/// Parses from `cpu` (or `llvm`) and `reference`. `cpu:avx2`, `cpu:x86-64-v3` and the like choose the instruction set.
/// `cpu:apple` and `cpu:graviton2` to `cpu:graviton4` also choose the size of the cache.
/// `cuda:sm_90` and the like choose a GPU's architecture; `cuda` alone is `sm_80`, and `rocm` alone `rocm:gfx90a`.
/// `opencl`, `metal` and `vulkan` have limits that most such devices meet. A device's own target describes it better.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    backend: Backend,
    /// A GPU has the empty set.
    instructions: InstructionSet,
    /// A CPU's threads, or a GPU's multiprocessors.
    threads: usize,
    /// A GPU has 0.
    l2_bytes: usize,
    /// A CPU has the default, in which everything is 0.
    limits: Limits,
    precision: Precision,
}

impl Target {
    /// Whether its schedules bind loops to blocks and threads.
    pub fn is_gpu(&self) -> bool {
        !matches!(self.backend, Backend::Cpu | Backend::Reference)
    }

    /// The width of a CPU's vector register. It says nothing of a GPU.
    pub fn vector_bytes(&self) -> usize {
        self.instructions.vector_bytes()
    }

    /// The number of a CPU's vector registers. It says nothing of a GPU.
    pub fn vector_registers(&self) -> usize {
        self.instructions.vector_registers()
    }

    /// How much accuracy the default schedules may give up in products. It is no part of the target's name.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The same target with another [`precision`](Self::precision).
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}

// These methods are for tenweft's own crates.
#[doc(hidden)]
impl Target {
    /// The names of GPU backends.
    pub const GPU_NAMES: [&str; 6] = ["cuda", "nvptx", "opencl", "metal", "vulkan", "rocm"];

    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Whether kernels are written in WGSL.
    pub fn is_wgsl(&self) -> bool {
        matches!(self.backend, Backend::Metal | Backend::Vulkan)
    }

    /// The number in a name like `cuda:1`, or 0 if it has none. `None` if it names an architecture instead.
    pub fn device_number(name: &str) -> Option<usize> {
        name.split_once(':').map_or(Some(0), |(_, detail)| detail.parse().ok())
    }

    /// The features of a CPU that kernels may use.
    pub fn instructions(&self) -> InstructionSet {
        self.instructions
    }

    /// The same target with other [`instructions`](Self::instructions).
    pub fn with_instructions(self, instructions: InstructionSet) -> Self {
        Self { instructions, ..self }
    }

    /// How many tasks run side by side: a CPU's threads, or a GPU's multiprocessors.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The same target with another number of [`threads`](Self::threads), which is at least 1.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: threads.max(1), ..self }
    }

    /// A GPU with these facts.
    pub fn gpu(backend: Backend, multiprocessors: usize, limits: Limits) -> Self {
        Self {
            backend,
            instructions: InstructionSet::PORTABLE,
            threads: multiprocessors.max(1),
            l2_bytes: 0,
            limits,
            precision: Precision::Exact,
        }
    }

    /// This GPU, restricted to what the target `named` allows. `None` if this GPU cannot run source for `named`.
    pub fn limited_to(&self, named: &Self) -> Option<Self> {
        if !self.runs(named) {
            return None;
        }
        let limits = Limits {
            shared_bytes: self.limits.shared_bytes.min(named.limits.shared_bytes),
            is_software: self.limits.is_software,
            cuts_loops: self.limits.cuts_loops,
            ..named.limits
        };
        Some(Self::gpu(named.backend, self.threads, limits))
    }

    /// A CUDA GPU, with the limits of its architecture.
    pub fn cuda(architecture: u32, multiprocessors: usize) -> Self {
        Self::gpu(Backend::Cuda(architecture), multiprocessors, Limits::cuda(architecture))
    }

    /// What a GPU allows a kernel. It says nothing of a CPU.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Whether a GPU's threads may write one element of this dtype at once.
    pub fn tolerates_collisions(&self, dtype: DType) -> bool {
        match dtype.bytes() {
            4 => true,
            // WGSL stores an element of any other size in parts.
            _ if self.is_wgsl() => false,
            8.. => self.limits.has_wide_atomics,
            _ => true,
        }
    }

    /// Whether the table of matrix instructions has a row for this target.
    pub fn has_matrix_instructions(&self) -> bool {
        self.matrix_instructions().next().is_some()
    }

    /// Whether a GPU has copies to shared memory that do not block.
    pub fn has_asynchronous_copies(&self) -> bool {
        matches!(self.backend, Backend::Cuda(80..))
    }

    /// Whether source for this GPU may use instructions that later architectures dropped, as they did `wgmma` of `sm_90`.
    pub fn is_architecture_specific(&self) -> bool {
        self.backend == Backend::Cuda(90)
    }

    /// Whether this GPU can run source that was written for `other`.
    ///
    /// Among CUDA's GPUs a later GPU may have less shared memory. Whether that is enough depends on the kernels.
    pub fn runs(&self, other: &Self) -> bool {
        match (self.backend, other.backend) {
            (Backend::Cuda(present), Backend::Cuda(wanted)) => {
                present == wanted || (present > wanted && !other.is_architecture_specific())
            }
            (present, wanted) => present == wanted && self.limits.cover(&other.limits),
        }
    }

    /// The shared memory that a block has on this GPU and on every other that [`runs`](Self::runs) its source.
    pub fn portable_shared_bytes(&self) -> usize {
        match self.backend {
            // No architecture after sm_80 has less than sm_86.
            Backend::Cuda(_) if !self.is_architecture_specific() => {
                self.limits.shared_bytes.min(Limits::cuda(86).shared_bytes)
            }
            _ => self.limits.shared_bytes,
        }
    }

    /// The size of the largest cache that a CPU's core has to itself.
    pub fn l2_bytes(&self) -> usize {
        self.l2_bytes
    }
}

/// This machine's CPU. Every CPU target starts from it, and may name another instruction set.
static HOST: LazyLock<Target> = LazyLock::new(|| Target {
    backend: Backend::Cpu,
    instructions: InstructionSet::native(),
    threads: std::thread::available_parallelism().map_or(1, usize::from),
    l2_bytes: processors::host_l2_bytes(),
    limits: Limits::default(),
    precision: Precision::Exact,
});

/// The instruction set that `detail` asks for, in the target `name:detail`. That is a set's name, or the number of a device.
fn named_instructions(name: &str, detail: &str) -> Result<InstructionSet, Error> {
    match detail.parse::<usize>() {
        Ok(0) => Ok(HOST.instructions),
        Ok(number) => Err(Error::unavailable(format!("there is no {name} device {number}, only 0"))),
        Err(_) => InstructionSet::named(detail).ok_or_else(|| {
            let names = list(InstructionSet::names());
            let processors = list(PROCESSORS.iter().map(|processor| processor.name));
            Error::invalid(format!("`{detail}` is not an instruction set"))
                .help(format!("use {names}, a level such as x86-64-v3, or a processor: {processors}"))
        }),
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, detail) = text.split_once(':').unwrap_or((text, "0"));
        let backend = match name {
            "cpu" | "llvm" => Backend::Cpu,
            "reference" => Backend::Reference,
            _ if Self::GPU_NAMES.contains(&name) => return gpu::named(name, detail),
            _ => {
                let names = ["cpu", "llvm", "reference"].into_iter().chain(Self::GPU_NAMES);
                let error = Error::invalid(format!("`{name}` is not a target")).help("`tenweft devices` lists them");
                return Err(error.suggest(name, names));
            }
        };
        let processor = PROCESSORS.iter().find(|processor| processor.name == detail);
        let (set, l2_bytes) = processor.map_or((detail, HOST.l2_bytes), |known| (known.instructions, known.l2_bytes));
        Ok(Self { backend, instructions: named_instructions(name, set)?, l2_bytes, ..HOST.clone() })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.backend {
            Backend::Cpu => write!(f, "cpu:{}", self.instructions.name()),
            Backend::Reference => f.write_str("reference"),
            Backend::Cuda(number) => write!(f, "cuda:sm_{number}"),
            Backend::Rocm(digits) => write!(f, "rocm:gfx{digits:x}"),
            Backend::OpenCl => f.write_str("opencl"),
            Backend::Metal => f.write_str("metal"),
            Backend::Vulkan => f.write_str("vulkan"),
        }
    }
}
