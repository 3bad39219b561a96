//! The CUDA dialect of the C printer. Users import the `tenweft` crate instead.

use tenweft_abi::{Target, list};
use tenweft_codegen_c::{Dialect, Interface, Templates};
use tenweft_schedule::Program;

static TEMPLATES: Templates = Templates::new(&[include_str!("cuda.h")]);

/// A task is a block. The grid is one-dimensional, since its other axes end at 65,535.
static CUDA: Dialect = Dialect {
    templates: &TEMPLATES,
    math_prefix: "",
    opening,
    stack_suffix: "",
    shared_prefix: "__shared__ ",
    barrier: "__syncthreads();",
    thread_index: ["threadIdx.x", "threadIdx.y", "threadIdx.z"],
};

fn opening(interface: &Interface) -> (String, Vec<String>) {
    let buffers = interface.buffers.iter().map(|buffer| format!("{}__restrict__ {}", buffer.c_type, buffer.name));
    let parameters = list(buffers.chain(interface.sizes.iter().map(|size| format!("{}{}", size.c_type, size.name))));
    let threads: usize = interface.threads.iter().product();
    let signature =
        format!("extern \"C\" __global__ void __launch_bounds__({threads}) {}({parameters})", interface.symbol);
    (signature, interface.has_tasks.then(|| "i64 task = blockIdx.x;".to_owned()).into_iter().collect())
}

/// All kernels as one file for NVRTC, which must be given `--fmad=false`.
pub fn source(program: &Program, target: &Target) -> String {
    CUDA.source(program, target)
}
