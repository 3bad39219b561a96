//! The CUDA and HIP dialects of the C printer. Users import the `tenweft` crate instead.

mod cuda;
mod hip;

pub use cuda::CUDA;
pub use hip::HIP;
use tenweft_codegen_c::{Gpu, Interface, MathNames, Opening, Templates};

/// The templates that both dialects have.
static COMMON_TEMPLATES: Templates = Templates::new(&[include_str!("support/common.h")]);

const THREADS: Gpu = Gpu::plain(["threadIdx.x", "threadIdx.y", "threadIdx.z"], "__syncthreads();");
const MATH_NAMES: MathNames = MathNames { prefix: "", f32_suffix: "f" };

/// The opening of a kernel with these `parameters`. The `lines` define its arguments and sizes from them.
fn kernel_opening(interface: &Interface<'_>, parameters: &str, mut lines: Vec<String>) -> Opening {
    if interface.has_tasks() {
        lines.push("i32 task = blockIdx.x;".to_owned());
    }
    if !interface.kernel.scratch.is(0) {
        // A swizzle starts on a multiple of 1024.
        lines.push("extern __shared__ __align__(1024) char shared[];".to_owned());
    }
    let threads: usize = interface.kernel.block_shape().iter().product();
    let signature =
        format!("extern \"C\" __global__ void __launch_bounds__({threads}) {}({parameters})", interface.symbol);
    Opening { signature, lines }
}
