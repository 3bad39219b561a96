//! The OpenCL dialect: OpenCL C 1.2. A task is a work-group.

use tenweft_abi::list;

use crate::dialect::{Dialect, Gpu};
use crate::interface::Interface;
use crate::support::{C_TEMPLATES, GPU_TEMPLATES, Templates};
use crate::syntax::C;

static TEMPLATES: Templates = Templates::new(&[include_str!("support/opencl.h")]);

/// The dialect of OpenCL's devices.
pub static OPENCL: Dialect = Dialect {
    syntax: &C { global: "__global ", shared: "__local ", stack_suffix: "" },
    // Left to itself the compiler would fuse `a * b + c` in one copy of an expression and not in another.
    directives: "#pragma OPENCL FP_CONTRACT OFF\n",
    templates: &[&TEMPLATES, &GPU_TEMPLATES, &C_TEMPLATES],
    math_affixes: ["", ""],
    opening,
    flags: |_| vec!["-w".to_owned()],
    gpu: Some(Gpu::plain(["get_local_id(0)", "get_local_id(1)", "get_local_id(2)"], "barrier(CLK_LOCAL_MEM_FENCE);")),
};

fn opening(interface: &Interface<'_>) -> (String, Vec<String>) {
    let (parameters, mut lines) = interface.by_table("__global ", "restrict");
    let bytes = interface.kernel.scratch.constant();
    lines.extend((bytes > 0).then(|| format!("__local char shared[{bytes}] __attribute__((aligned(16)));")));
    lines.extend(interface.has_tasks().then(|| "i32 task = get_group_id(0);".to_owned()));
    (format!("KERNEL({}) void {}({parameters})", list(interface.kernel.block_shape()), interface.symbol), lines)
}
