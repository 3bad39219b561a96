//! What code is generated for.

mod cpu;
mod gpu;
mod matrix;

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

pub use cpu::{CpuFeature, InstructionSet};
pub use gpu::Limits;
pub use matrix::{MatrixExtents, MatrixInstruction, MatrixTemplate, MatrixTile, TileLayout};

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
/// `cuda:sm_90` and the like choose a GPU's architecture; `cuda` alone is `sm_80`, and `rocm` alone `rocm:gfx90a`.
/// `opencl`, `metal` and `vulkan` have limits that most such devices meet. A device's own target describes it better.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    backend: Backend,
    instructions: InstructionSet,
    threads: usize,
    l2_bytes: usize,
    limits: Limits,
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
}

// For tenweft's own crates.
#[doc(hidden)]
impl Target {
    /// The names of GPU backends.
    pub const GPU_NAMES: [&str; 6] = ["cuda", "nvptx", "opencl", "metal", "vulkan", "rocm"];

    pub fn backend(&self) -> Backend {
        self.backend
    }

    pub fn is_wgsl(&self) -> bool {
        matches!(self.backend, Backend::Metal | Backend::Vulkan)
    }

    /// The number in a name like `cuda:1`, or 0 if it has none. `None` if it names an architecture instead.
    pub fn device_number(name: &str) -> Option<usize> {
        name.split_once(':').map_or(Some(0), |(_, detail)| detail.parse().ok())
    }

    pub fn instructions(&self) -> InstructionSet {
        self.instructions
    }

    /// How many tasks run side by side: a CPU's threads, or a GPU's multiprocessors.
    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads: threads.max(1), ..self }
    }

    pub fn gpu(backend: Backend, multiprocessors: usize, limits: Limits) -> Self {
        Self { backend, instructions: InstructionSet::PORTABLE, threads: multiprocessors.max(1), l2_bytes: 0, limits }
    }

    /// The part of this GPU that `named` describes, if it has that.
    pub fn limited_to(&self, named: &Self) -> Option<Self> {
        let Limits { is_software, cuts_loops, .. } = self.limits;
        let shared_bytes = self.limits.shared_bytes.min(named.limits.shared_bytes);
        let limits = Limits { is_software, cuts_loops, shared_bytes, ..named.limits };
        self.runs(named).then(|| Self::gpu(named.backend, self.threads, limits))
    }

    pub fn cuda(architecture: u32, multiprocessors: usize) -> Self {
        Self::gpu(Backend::Cuda(architecture), multiprocessors, Limits::cuda(architecture))
    }

    /// A GPU's.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Whether a GPU's threads may write one element of this dtype at once. WGSL stores all but 4 bytes in parts.
    pub fn tolerates_collisions(&self, dtype: DType) -> bool {
        dtype.bytes() == 4 || !self.is_wgsl() && (dtype.bytes() < 8 || self.limits.has_wide_atomics)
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
    /// Among CUDA's GPUs a later one may have less shared memory. Whether that is enough depends on the kernels.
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

static HOST: LazyLock<Target> = LazyLock::new(host);

fn host() -> Target {
    let l2_kibibytes = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size")
        .ok()
        .and_then(|text| text.trim().strip_suffix('K')?.parse::<usize>().ok());
    Target {
        backend: Backend::Cpu,
        instructions: InstructionSet::native(),
        threads: std::thread::available_parallelism().map_or(1, usize::from),
        // Larger ones are shared between cores.
        l2_bytes: l2_kibibytes.unwrap_or(512).clamp(256, 2048) * 1024,
        limits: Limits::default(),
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
        let instructions = match (detail.parse::<usize>(), InstructionSet::named(detail)) {
            (Ok(0), _) => HOST.instructions,
            (Ok(index), _) => return Err(Error::unavailable(format!("there is no {name} device {index}, only 0"))),
            (_, Some(set)) => set,
            _ => {
                let names = list(InstructionSet::names());
                return Err(Error::invalid(format!("`{detail}` is not an instruction set"))
                    .help(format!("use {names}, or a level such as x86-64-v3")));
            }
        };
        Ok(Self { backend, instructions, ..HOST.clone() })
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
