//! CUDA C++ for NVRTC. A task is a block. The grid is one-dimensional, since its other axes end at 65,535.

use tenweft_abi::plan::MAX_GPU_PARAMETERS;
use tenweft_abi::{Target, list};
use tenweft_codegen_c::{C, C_TEMPLATES, Dialect, GPU_TEMPLATES, Gpu, Interface, Templates};
use tenweft_schedule::ir::Sync;

use crate::{COMMON, THREADS, kernel};

static TEMPLATES: Templates = Templates::new(&[
    include_str!("support/atomics.h"),
    include_str!("support/halves.h"),
    include_str!("support/threads.h"),
    include_str!("support/tensor_cores.h"),
]);

/// The dialect of NVIDIA's GPUs.
pub static CUDA: Dialect = Dialect {
    syntax: &C::PLAIN,
    directives: "",
    templates: &[&TEMPLATES, &COMMON, &GPU_TEMPLATES, &C_TEMPLATES],
    math_affixes: ["", "f"],
    opening,
    flags,
    gpu: Some(Gpu { sync, ..THREADS }),
};

fn opening(interface: &Interface<'_>) -> (String, Vec<String>) {
    let buffers = interface.arguments.iter().map(|buffer| (format!("{}__restrict__ ", buffer.c_type), &buffer.name));
    let all: Vec<_> = buffers.chain(interface.sizes.iter().map(|size| (size.c_type.clone(), &size.name))).collect();
    if all.len() <= MAX_GPU_PARAMETERS {
        return kernel(interface, &list(all.iter().map(|(c_type, name)| format!("{c_type}{name}"))), Vec::new());
    }
    let unpack = |(position, (c_type, name))| format!("{c_type}{name} = ({c_type})parameters[{position}];");
    kernel(interface, "const i64 *__restrict__ parameters", all.into_iter().enumerate().map(unpack).collect())
}

/// The runtime adds the architecture.
fn flags(_: &Target) -> Vec<String> {
    // Left to itself the compiler would fuse `a * b + c` in one copy of an expression and not in another.
    ["--std=c++17", "--fmad=false", "--disable-warnings"].map(String::from).to_vec()
}

fn sync(gpu: &Gpu, sync: Sync, has_warpgroups: bool) -> Option<String> {
    Some(match sync {
        Sync::Barrier if has_warpgroups => format!("publish_to_warpgroups(); {}", gpu.barrier),
        Sync::Barrier => gpu.barrier.to_owned(),
        Sync::CommitCopies => "commit_copies();".to_owned(),
        Sync::AwaitCopies(left) => format!("await_copies<{left}>();"),
        Sync::AwaitProducts(left) => format!("await_products<{left}>();"),
    })
}
