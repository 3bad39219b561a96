//! The CUDA and HIP dialects of the C printer. Users import the `tenweft` crate instead.

mod cuda;
mod hip;

pub use cuda::CUDA;
pub use hip::HIP;
use tenweft_codegen_c::{Gpu, Interface, Templates};

static COMMON: Templates = Templates::new(&[include_str!("support/common.h")]);

const THREADS: Gpu = Gpu::plain(["threadIdx.x", "threadIdx.y", "threadIdx.z"], "__syncthreads();");

/// The signature and the first lines, given the `parameters` and the `lines` that unpack them.
fn kernel(interface: &Interface<'_>, parameters: &str, mut lines: Vec<String>) -> (String, Vec<String>) {
    lines.extend(interface.has_tasks().then(|| "i32 task = blockIdx.x;".to_owned()));
    // A swizzle starts on a multiple of 1024.
    let shared = "extern __shared__ __align__(1024) char shared[];";
    lines.extend((!interface.kernel.scratch.is(0)).then(|| shared.to_owned()));
    let threads: usize = interface.kernel.block_shape().iter().product();
    (format!("extern \"C\" __global__ void __launch_bounds__({threads}) {}({parameters})", interface.symbol), lines)
}
