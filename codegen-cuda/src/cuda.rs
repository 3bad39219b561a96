//! CUDA C++ for NVRTC. A task is a block. The grid is one-dimensional, since its other axes end at 65,535.

use tenweft_abi::plan::MAX_GPU_PARAMETERS;
use tenweft_abi::{Target, list};
use tenweft_codegen_c::{C, C_TEMPLATES, Dialect, GPU_TEMPLATES, Gpu, Interface, Opening, Templates};
use tenweft_schedule::ir::{Kernel, Sync};

use crate::{COMMON_TEMPLATES, MATH_NAMES, THREADS, kernel_opening};

static TEMPLATES: Templates = Templates::new(&[
    include_str!("support/atomics.h"),
    include_str!("support/bulk_copies.h"),
    include_str!("support/functions.h"),
    include_str!("support/halves.h"),
    include_str!("support/threads.h"),
    include_str!("support/mma.h"),
    include_str!("support/wgmma.h"),
]);

/// The dialect of NVIDIA's GPUs.
pub static CUDA: Dialect = Dialect {
    syntax: &C::PLAIN,
    directives: "",
    templates: &[&TEMPLATES, &COMMON_TEMPLATES, &GPU_TEMPLATES, &C_TEMPLATES],
    math_names: MATH_NAMES,
    opening,
    flags,
    gpu: Some(Gpu { sync, ..THREADS }),
};

/// The arguments and the sizes are the function's parameters if they fit, and else words of a table in memory.
fn opening(interface: &Interface<'_>) -> Opening {
    let mut typed_names = Vec::new();
    for argument in &interface.arguments {
        typed_names.push((format!("{}__restrict__ ", argument.c_type), &argument.name));
    }
    for size in &interface.sizes {
        typed_names.push((size.c_type.clone(), &size.name));
    }

    if typed_names.len() <= MAX_GPU_PARAMETERS {
        let parameters = list(typed_names.iter().map(|(c_type, name)| format!("{c_type}{name}")));
        return kernel_opening(interface, &parameters, Vec::new());
    }
    let mut lines = Vec::new();
    for (position, (c_type, name)) in typed_names.iter().enumerate() {
        lines.push(format!("{c_type}{name} = ({c_type})parameters[{position}];"));
    }
    kernel_opening(interface, "const i64 *__restrict__ parameters", lines)
}

/// The runtime adds the architecture.
fn flags(_: &Target) -> Vec<String> {
    // Left to itself the compiler would fuse `a * b + c` in one copy of an expression and not in another.
    ["--std=c++17", "--fmad=false", "--disable-warnings"].map(String::from).to_vec()
}

fn sync(gpu: &Gpu, sync: Sync, kernel: &Kernel) -> Option<String> {
    // Swizzled buffers are read by warpgroups, which see what threads wrote only after a fence.
    let has_warpgroups = kernel.buffers.iter().any(|buffer| buffer.swizzled);
    Some(match sync {
        Sync::Barrier if has_warpgroups => format!("publish_to_warpgroups(); {}", gpu.barrier),
        Sync::Barrier => gpu.barrier.to_owned(),
        Sync::CommitCopies => "commit_copies();".to_owned(),
        Sync::AwaitCopies(left) => format!("await_copies<{left}>();"),
        Sync::AwaitProducts(left) => format!("await_products<{left}>();"),
    })
}
