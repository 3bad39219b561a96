//! The CUDA dialect of the C printer. Users import the `tenweft` crate instead.

mod tensor_cores;

use tenweft_abi::plan::MAX_GPU_PARAMETERS;
use tenweft_abi::{Target, list};
use tenweft_codegen_c::{Dialect, Gpu, Interface, Templates};
use tenweft_schedule::ir::Sync;

static TEMPLATES: Templates = Templates::new(&[
    include_str!("support/scalars.h"),
    include_str!("support/threads.h"),
    include_str!("support/tensor_cores.h"),
]);

/// CUDA C++ for NVRTC. A task is a block. The grid is one-dimensional, since its other axes end at 65,535.
pub static CUDA: Dialect = Dialect {
    templates: &TEMPLATES,
    math_prefix: "",
    opening,
    flags,
    stack_suffix: "",
    gpu: Some(Gpu {
        thread_index: ["threadIdx.x", "threadIdx.y", "threadIdx.z"],
        shared: "extern __shared__ __align__(1024) char shared[];",
        sync,
        matrix: tensor_cores::print,
    }),
};

fn opening(interface: &Interface) -> (String, Vec<String>) {
    let buffers = interface.buffers.iter().map(|buffer| (format!("{}__restrict__ ", buffer.c_type), &buffer.name));
    let all: Vec<_> = buffers.chain(interface.sizes.iter().map(|size| (size.c_type.clone(), &size.name))).collect();
    let mut lines = Vec::from_iter(interface.has_tasks.then(|| "i32 task = blockIdx.x;".to_owned()));
    let parameters = if all.len() > MAX_GPU_PARAMETERS {
        let unpack = |(position, (c_type, name))| format!("{c_type}{name} = ({c_type})parameters[{position}];");
        lines.extend(all.into_iter().enumerate().map(unpack));
        "const i64 *__restrict__ parameters".to_owned()
    } else {
        list(all.iter().map(|(c_type, name)| format!("{c_type}{name}")))
    };
    let threads: usize = interface.threads.iter().product();
    (format!("extern \"C\" __global__ void __launch_bounds__({threads}) {}({parameters})", interface.symbol), lines)
}

/// The runtime adds the architecture.
fn flags(_: &Target) -> Vec<String> {
    // Left to itself the compiler would fuse `a * b + c` in one copy of an expression and not in another.
    ["--std=c++17", "--fmad=false", "--disable-warnings"].map(String::from).to_vec()
}

fn sync(sync: Sync, has_warpgroups: bool) -> String {
    match sync {
        Sync::Barrier if has_warpgroups => "publish_to_warpgroups(); __syncthreads();".to_owned(),
        Sync::Barrier => "__syncthreads();".to_owned(),
        Sync::CommitCopies => "commit_copies();".to_owned(),
        Sync::AwaitCopies(left) => format!("await_copies<{left}>();"),
        Sync::AwaitProducts(left) => format!("await_products<{left}>();"),
    }
}
