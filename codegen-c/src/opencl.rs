//! The OpenCL dialect: OpenCL C 1.2. A task is a work-group.

use tenweft_abi::list;

use crate::dialect::{Dialect, Gpu, MathNames, Opening};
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
    math_names: MathNames::OVERLOADED,
    opening,
    flags: |_| vec!["-w".to_owned()],
    gpu: Some(Gpu::plain(["get_local_id(0)", "get_local_id(1)", "get_local_id(2)"], "barrier(CLK_LOCAL_MEM_FENCE);")),
};

fn opening(interface: &Interface<'_>) -> Opening {
    let mut lines = interface.unpack_table("__global ");
    let shared_bytes = interface.kernel.scratch.constant();
    if shared_bytes > 0 {
        lines.push(format!("__local char shared[{shared_bytes}] __attribute__((aligned(16)));"));
    }
    if interface.has_tasks() {
        lines.push("i32 task = get_group_id(0);".to_owned());
    }
    let parameters = interface.table_parameters("__global ", "restrict");
    let signature = format!("KERNEL({}) void {}({parameters})", list(interface.kernel.block_shape()), interface.symbol);
    Opening { signature, lines }
}
