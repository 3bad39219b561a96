//! What GPUs can do, and what is assumed of one that is only named.

use super::{Backend, Target};
use crate::{Error, Result, ensure};

/// What a GPU allows a kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// The most threads in a block.
    pub block_threads: usize,
    /// The most threads of a block along x, y and z.
    pub block_shape: [usize; 3],
    /// The most shared memory that a block can ask for.
    pub shared_bytes: usize,
    /// How many neighbouring threads can exchange values without memory. This is 1 if none can.
    pub warp: usize,
    /// The most buffers that a kernel can be given, beside its table of words.
    pub buffers: usize,
    /// The size of the largest buffer.
    pub buffer_bytes: usize,
    /// Whether the GPU computes with `f64`.
    pub has_f64: bool,
    /// Whether the GPU computes with `i64`.
    pub has_i64: bool,
    /// Whether the GPU can add atomically to 8 bytes.
    pub has_wide_atomics: bool,
    /// Whether a CPU stands in for the GPU, with the variables of all of a block's threads on one stack.
    pub is_software: bool,
    /// Whether the driver ends a thread's loops early once they have run for long, as lavapipe does. Kernels then report that.
    pub cuts_loops: bool,
}

impl Limits {
    /// The limits of Metal from the Apple 4 and Mac 2 families on, with WebGPU's limit on a buffer. Desktop Vulkan has no less.
    const PORTABLE: Self = Self {
        block_threads: 256,
        block_shape: [256, 256, 64],
        // This is 32 KiB, less what an OpenCL compiler may take.
        shared_bytes: (32 << 10) - 64,
        warp: 1,
        // Of Metal's 31 buffers, wgpu keeps two, and one is the table.
        buffers: 28,
        buffer_bytes: 128 << 20,
        has_f64: false,
        has_i64: true,
        has_wide_atomics: false,
        is_software: false,
        cuts_loops: false,
    };

    /// The limits of an architecture, by the CUDA programming guide's table of compute capabilities.
    pub(super) fn cuda(architecture: u32) -> Self {
        let shared_kibibytes = match architecture {
            90..=119 => 227,
            80 | 87 => 163,
            86.. => 99,
            70.. => 64,
            _ => 48,
        };
        Self {
            block_threads: 1024,
            block_shape: [1024, 1024, 64],
            shared_bytes: shared_kibibytes << 10,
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

    /// The limits of an AMD architecture. From gfx10 on, HIP's wavefronts have 32 threads. 500 pointers fit the 4 KiB that parameters may take.
    pub fn rocm(architecture: u32) -> Self {
        let warp = if architecture >= 0x1000 { 32 } else { 64 };
        Self { block_shape: [1024; 3], shared_bytes: 64 << 10, warp, buffers: 500, ..Self::cuda(0) }
    }

    /// Whether a block may have so many threads along x, y and z.
    pub fn allow_block(&self, shape: [usize; 3]) -> bool {
        shape.into_iter().fold(1, usize::saturating_mul) <= self.block_threads && self.allow_each_axis(shape)
    }

    fn allow_each_axis(&self, shape: [usize; 3]) -> bool {
        shape.into_iter().zip(self.block_shape).all(|(count, most)| count <= most)
    }

    /// Whether a kernel that keeps to the `other` limits keeps to these too.
    pub(super) fn cover(&self, other: &Self) -> bool {
        self.block_threads >= other.block_threads
            && self.allow_each_axis(other.block_shape)
            && self.shared_bytes >= other.shared_bytes
            && self.warp >= other.warp
            && self.buffers >= other.buffers
            && self.buffer_bytes >= other.buffer_bytes
            && (self.has_f64 || !other.has_f64)
            && (self.has_i64 || !other.has_i64)
            && (self.has_wide_atomics || !other.has_wide_atomics)
    }
}

// The multiprocessors that a GPU is assumed to have when it is only named.
const H100_MULTIPROCESSORS: usize = 132;
const A100_MULTIPROCESSORS: usize = 108;
const MI210_COMPUTE_UNITS: usize = 104;
const PORTABLE_MULTIPROCESSORS: usize = 32;

/// The target for `name:detail`, where `detail` is a device's number or an architecture.
pub(super) fn named(name: &str, detail: &str) -> Result<Target> {
    match name {
        "cuda" | "nvptx" => named_cuda(detail),
        "rocm" => named_rocm(detail),
        "opencl" => named_portable(Backend::OpenCl, detail),
        "metal" => named_portable(Backend::Metal, detail),
        _ => named_portable(Backend::Vulkan, detail),
    }
}

fn named_cuda(detail: &str) -> Result<Target> {
    let architecture = match detail.strip_prefix("sm_").and_then(|number| number.parse().ok()) {
        Some(architecture @ 50..) => architecture,
        _ if is_device_number(detail) => 80,
        _ => return Err(unknown_detail(detail, "an architecture like sm_90")),
    };
    Ok(Target::cuda(architecture, if architecture >= 90 { H100_MULTIPROCESSORS } else { A100_MULTIPROCESSORS }))
}

fn named_rocm(detail: &str) -> Result<Target> {
    let architecture = match detail.strip_prefix("gfx").and_then(|digits| u32::from_str_radix(digits, 16).ok()) {
        Some(architecture) => architecture,
        None if is_device_number(detail) => 0x90a,
        None => return Err(unknown_detail(detail, "an architecture like gfx942")),
    };
    ensure!(architecture >= 0x900, "{detail} is too old: ROCm 6 needs gfx900 or later");
    Ok(Target::gpu(Backend::Rocm(architecture), MI210_COMPUTE_UNITS, Limits::rocm(architecture)))
}

fn named_portable(backend: Backend, detail: &str) -> Result<Target> {
    let mut limits = Limits::PORTABLE;
    if is_device_number(detail) {
        // These hold until the device is opened and says otherwise.
        limits.has_f64 = backend != Backend::Metal;
        limits.buffer_bytes = i32::MAX as usize;
    } else if detail != "portable" {
        return Err(unknown_detail(detail, "`portable`"));
    }
    Ok(Target::gpu(backend, PORTABLE_MULTIPROCESSORS, limits))
}

fn is_device_number(detail: &str) -> bool {
    detail.parse::<usize>().is_ok()
}

fn unknown_detail(detail: &str, example: &str) -> Error {
    Error::invalid(format!("`{detail}` is neither a device's number nor {example}"))
}
