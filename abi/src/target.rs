//! What code is generated for.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use crate::{Error, list};

/// A way to run a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// Generated C.
    Cpu,
    /// The evaluator.
    Reference,
    /// Generated CUDA, for the architecture with this number: 90 for `sm_90`.
    Cuda(u32),
}

/// A CPU's vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum InstructionSet {
    /// Whatever the C compiler makes of 128-bit vectors.
    Portable,
    Neon,
    Avx2,
    Avx512,
}

impl InstructionSet {
    const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// The name that follows `cpu:` in a target.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    /// By its own name, or that of the x86-64 level that has it.
    fn named(name: &str) -> Option<Self> {
        match name {
            "x86-64" | "x86-64-v1" | "x86-64-v2" => Some(Self::Portable),
            "x86-64-v3" => Some(Self::Avx2),
            "x86-64-v4" => Some(Self::Avx512),
            "native" => Some(HOST.instructions),
            _ => Self::ALL.into_iter().find(|set| set.name() == name),
        }
    }

    /// Whether this machine runs it.
    pub fn is_present(self) -> bool {
        match self {
            Self::Portable => true,
            Self::Neon => cfg!(target_arch = "aarch64"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => {
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_present()
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx2 | Self::Avx512 => false,
        }
    }
}

/// A backend and the facts about its hardware that schedules depend on.
///
/// Parses from `cpu` (or `llvm`) and `reference`. `cpu:avx2`, `cpu:x86-64-v3` and the like choose the instruction set.
/// `cuda:sm_90` and the like choose a GPU's architecture; `cuda` alone is `sm_80`. A device's own target describes it better.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    backend: Backend,
    instructions: InstructionSet,
    threads: usize,
    l2_bytes: usize,
}

impl Target {
    /// The width of a vector register.
    pub fn vector_bytes(&self) -> usize {
        match self.instructions {
            InstructionSet::Avx512 => 64,
            InstructionSet::Avx2 => 32,
            InstructionSet::Neon | InstructionSet::Portable => 16,
        }
    }

    /// The number of vector registers.
    pub fn vector_registers(&self) -> usize {
        match self.instructions {
            InstructionSet::Avx512 | InstructionSet::Neon => 32,
            InstructionSet::Avx2 | InstructionSet::Portable => 16,
        }
    }
}

// For tenweft's own crates.
#[doc(hidden)]
impl Target {
    /// The names of GPU backends. Only the first two have devices yet.
    pub const GPU_NAMES: [&str; 6] = ["cuda", "nvptx", "opencl", "metal", "vulkan", "rocm"];

    pub fn backend(&self) -> Backend {
        self.backend
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.backend, Backend::Cuda(_))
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

    pub fn cuda(architecture: u32, multiprocessors: usize) -> Self {
        Self {
            backend: Backend::Cuda(architecture),
            instructions: InstructionSet::Portable,
            threads: multiprocessors,
            l2_bytes: 0,
        }
    }

    /// The most shared memory that a block can ask for, by the CUDA programming guide's table of compute capabilities.
    pub fn shared_bytes(&self) -> usize {
        1024 * match self.backend {
            Backend::Cuda(90..=119) => 227,
            Backend::Cuda(80 | 87) => 163,
            Backend::Cuda(86..) => 99,
            Backend::Cuda(70..) => 64,
            _ => 48,
        }
    }

    /// Whether it has tensor cores for `f16` and `bf16`, and copies to shared memory that do not block.
    pub fn has_tensor_cores(&self) -> bool {
        matches!(self.backend, Backend::Cuda(80..))
    }

    /// Whether four warps can multiply matrices together, with `wgmma`. Later architectures dropped it.
    pub fn has_warpgroups(&self) -> bool {
        self.backend == Backend::Cuda(90)
    }

    /// Whether this GPU can run source that was written for `other`.
    pub fn runs(&self, other: &Self) -> bool {
        let is_later =
            matches!((self.backend, other.backend), (Backend::Cuda(own), Backend::Cuda(other)) if own >= other);
        is_later && self.shared_bytes() >= other.shared_bytes() && (self.has_warpgroups() || !other.has_warpgroups())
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
        instructions: InstructionSet::ALL.into_iter().find(|set| set.is_present()).unwrap_or(InstructionSet::Portable),
        threads: std::thread::available_parallelism().map_or(1, usize::from),
        // Larger ones are shared between cores.
        l2_bytes: l2_kibibytes.unwrap_or(512).clamp(256, 2048) * 1024,
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, detail) = text.split_once(':').unwrap_or((text, "0"));
        let backend = match name {
            "cpu" | "llvm" => Backend::Cpu,
            "reference" => Backend::Reference,
            "cuda" | "nvptx" => {
                let named = detail.strip_prefix("sm_").and_then(|number| number.parse().ok()).filter(|&it| it >= 50);
                let architecture = named.or(detail.parse::<usize>().ok().map(|_| 80)).ok_or_else(|| {
                    Error::invalid(format!("`{detail}` is neither a device's number nor an architecture like sm_90"))
                })?;
                // Those of an H100 and an A100.
                return Ok(Self::cuda(architecture, if architecture >= 90 { 132 } else { 108 }));
            }
            _ if Self::GPU_NAMES.contains(&name) => {
                return Err(Error::unavailable(format!("this version of tenweft cannot run on {name}")));
            }
            _ => {
                let names = ["cpu", "llvm", "reference"].into_iter().chain(Self::GPU_NAMES);
                let error =
                    Error::invalid(format!("`{name}` is not a target")).help("use `cpu`, `cuda` or `reference`");
                return Err(error.suggest(name, names));
            }
        };
        let instructions = match (detail.parse::<usize>(), InstructionSet::named(detail)) {
            (Ok(0), _) => HOST.instructions,
            (Ok(index), _) => return Err(Error::unavailable(format!("there is no {name} device {index}, only 0"))),
            (_, Some(set)) => set,
            _ => {
                let names = list(InstructionSet::ALL.map(InstructionSet::name));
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
        }
    }
}
