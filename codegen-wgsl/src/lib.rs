//! The WGSL dialect of the C printer, for Metal and Vulkan. Users import the `tenweft` crate instead.
//!
//! WGSL has no pointers into memory and no narrow types. So all memory is 32-bit words with the host's layout, reached
//! through the routines that `routines` prints, and a narrow value is held in an `i32`.

mod memory;
mod routines;
mod syntax;

use tenweft_abi::{Target, list};
use tenweft_codegen_c::{Dialect, Gpu, Interface, MathNames, Opening, Templates};

use crate::syntax::Wgsl;

static TEMPLATES: Templates = Templates::new(&[
    include_str!("support/integers.wgsl"),
    include_str!("support/floats.wgsl"),
    include_str!("support/functions.wgsl"),
]);
static SOFT_F64: Templates = Templates::new(&[include_str!("support/soft_f64.wgsl")]);

static WITH_F64: Dialect = Dialect {
    syntax: &Wgsl { has_f64: true },
    directives: "enable wgpu_f64;\n",
    templates: &[&TEMPLATES],
    math_names: MathNames::OVERLOADED,
    opening,
    flags: |_| Vec::new(),
    gpu: Some(Gpu {
        closing: |target| target.limits().cuts_loops.then_some("check_loops();"),
        ..Gpu::plain(["i32(thread.x)", "i32(thread.y)", "i32(thread.z)"], "workgroupBarrier();")
    }),
};
static WITHOUT_F64: Dialect =
    Dialect { syntax: &Wgsl { has_f64: false }, directives: "", templates: &[&SOFT_F64, &TEMPLATES], ..WITH_F64 };

/// The dialect for a `metal` or `vulkan` target.
pub fn dialect(target: &Target) -> &'static Dialect {
    if target.limits().has_f64 { &WITH_F64 } else { &WITHOUT_F64 }
}

/// A task is a workgroup. An axis of the grid of workgroups ends at 65,535, so the grid has two, and its last row may be too long.
fn opening(interface: &Interface<'_>) -> Opening {
    // The first word has the number of tasks, whose upper half is a 0 that the compiler cannot see.
    let task_count = memory::table_word(interface, 0);
    let mut lines = vec![
        "let number = block.x + block.y * grid.x;".to_owned(),
        format!("if (number >= {task_count}.x) {{ return; }}"),
        format!("unknown_zero = {task_count}.y;"),
    ];
    if interface.has_tasks() {
        lines.push("var task = i32(number);".to_owned());
    }
    for (name, word) in interface.size_words() {
        lines.push(format!("let {name} = unpack_i64({});", memory::table_word(interface, word)));
    }
    lines.extend(memory::define_starts(interface));

    let builtins = [("workgroup_id", "block"), ("num_workgroups", "grid"), ("local_invocation_id", "thread")];
    let parameters = list(builtins.map(|(builtin, name)| format!("@builtin({builtin}) {name}: vec3u")));
    let shape = list(interface.kernel.block_shape());
    Opening { signature: format!("@compute @workgroup_size({shape})\nfn {}({parameters})", interface.symbol), lines }
}
