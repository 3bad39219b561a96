//! What GPUs can do, and what is assumed of one that is only named.

use super::{Backend, Target};
use crate::{Error, Result, ensure};

/// What a GPU allows a kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// The most threads in a block.
    pub block_threads: usize,
    /// The most along x, y and z.
    pub block_shape: [usize; 3],
    /// The most shared memory that a block can ask for.
    pub shared_bytes: usize,
    /// How many neighbouring threads can exchange values without memory. 1 if none can.
    pub warp: usize,
    /// The most buffers that a kernel can be given, beside its table of words.
    pub buffers: usize,
    /// The size of the largest one.
    pub buffer_bytes: usize,
    /// Whether it computes with `f64`.
    pub has_f64: bool,
    /// Whether it computes with `i64`.
    pub has_i64: bool,
    /// Whether it can add atomically to 8 bytes.
    pub has_wide_atomics: bool,
    /// Whether a CPU runs it, with the variables of all of a block's threads on one stack.
    pub is_software: bool,
    /// Whether its driver ends a thread's loops early once they have run for long, as lavapipe does. Kernels then report that.
    pub cuts_loops: bool,
}

impl Limits {
    /// Metal's from the Apple 4 and Mac 2 families on, with WebGPU's limit on a buffer. Desktop Vulkan has no less.
    const PORTABLE: Self = Self {
        block_threads: 256,
        block_shape: [256, 256, 64],
        // 32 KiB, less what an OpenCL compiler may take.
        shared_bytes: (32 << 10) - 64,
        warp: 1,
        // Of Metal's 31, wgpu keeps two, and one is the table.
        buffers: 28,
        buffer_bytes: 128 << 20,
        has_f64: false,
        has_i64: true,
        has_wide_atomics: false,
        is_software: false,
        cuts_loops: false,
    };

    /// By the CUDA programming guide's table of compute capabilities.
    pub(super) fn cuda(architecture: u32) -> Self {
        let kibibytes = match architecture {
            90..=119 => 227,
            80 | 87 => 163,
            86.. => 99,
            70.. => 64,
            _ => 48,
        };
        Self {
            block_threads: 1024,
            block_shape: [1024, 1024, 64],
            shared_bytes: kibibytes << 10,
            warp: 32,
            buffers: usize::MAX,
            buffer_bytes: usize::MAX,
            has_f64: true,
            has_i64: true,
            has_wide_atomics: true,
            is_software: false,
            cuts_loops: false,
        }
    }

    /// From gfx10 on, HIP's wavefronts have 32 threads. 500 pointers fit the 4 KiB that parameters may take.
    pub fn rocm(architecture: u32) -> Self {
        let warp = if architecture >= 0x1000 { 32 } else { 64 };
        Self { block_shape: [1024; 3], shared_bytes: 64 << 10, warp, buffers: 500, ..Self::cuda(0) }
    }

    /// Whether a block may have so many threads along x, y and z.
    pub fn allow_block(&self, shape: [usize; 3]) -> bool {
        shape.into_iter().fold(1, usize::saturating_mul) <= self.block_threads
            && shape.into_iter().zip(self.block_shape).all(|(count, most)| count <= most)
    }

    /// Whether a kernel that keeps to `other` keeps to these.
    pub(super) fn cover(&self, other: &Self) -> bool {
        let amounts = |it: &Self| {
            let ([x, y, z], abilities) = (it.block_shape, [it.has_f64, it.has_i64, it.has_wide_atomics]);
            let sizes = [x, y, z, it.block_threads, it.shared_bytes, it.warp, it.buffers, it.buffer_bytes];
            sizes.into_iter().chain(abilities.map(usize::from))
        };
        amounts(self).zip(amounts(other)).all(|(own, other)| own >= other)
    }
}

/// `detail` is a device's number or an architecture.
pub(super) fn named(name: &str, detail: &str) -> Result<Target> {
    let is_number = detail.parse::<usize>().is_ok();
    let neither = |example: &str| Error::invalid(format!("`{detail}` is neither a device's number nor {example}"));
    let backend = match name {
        "cuda" | "nvptx" => {
            let named = detail.strip_prefix("sm_").and_then(|number| number.parse().ok()).filter(|&it| it >= 50);
            let architecture =
                named.or(is_number.then_some(80)).ok_or_else(|| neither("an architecture like sm_90"))?;
            // The multiprocessors of an H100 and an A100.
            return Ok(Target::cuda(architecture, if architecture >= 90 { 132 } else { 108 }));
        }
        "rocm" => {
            let named = detail.strip_prefix("gfx").and_then(|digits| u32::from_str_radix(digits, 16).ok());
            ensure!(named.is_none_or(|it| it >= 0x900), "{detail} is too old: ROCm 6 needs gfx900 or later");
            let architecture = named.or(is_number.then_some(0x90a));
            let architecture = architecture.ok_or_else(|| neither("an architecture like gfx942"))?;
            // The compute units of an MI210.
            return Ok(Target::gpu(Backend::Rocm(architecture), 104, Limits::rocm(architecture)));
        }
        _ if !is_number && detail != "portable" => return Err(neither("`portable`")),
        "opencl" => Backend::OpenCl,
        "metal" => Backend::Metal,
        _ => Backend::Vulkan,
    };
    let mut limits = Limits::PORTABLE;
    if is_number {
        // Until a device says otherwise.
        (limits.has_f64, limits.buffer_bytes) = (backend != Backend::Metal, i32::MAX as usize);
    }
    Ok(Target::gpu(backend, 32, limits))
}
