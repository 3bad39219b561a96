//! The WGSL dialect of the C printer, for Metal and Vulkan. Users import the `tenweft` crate instead.
//!
//! WGSL has no pointers into memory and no narrow types. So all memory is 32-bit words with the host's layout, reached
//! through routines that `memory` prints, and a narrow value is held in an `i32`.

mod memory;
mod syntax;

use tenweft_abi::{Target, list};
use tenweft_codegen_c::{Dialect, Gpu, Interface, Templates};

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
    math_affixes: ["", ""],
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

/// A task is a workgroup. An axis of their grid ends at 65,535, so it has two, and its last row may be too long.
fn opening(interface: &Interface<'_>) -> (String, Vec<String>) {
    let word = |number: usize| format!("table{}[{number}]", interface.number);
    let mut lines = vec![
        "let number = block.x + block.y * grid.x;".to_owned(),
        format!("if (number >= {}.x) {{ return; }}", word(0)),
        format!("unknown_zero = {}.y;", word(0)),
    ];
    lines.extend(interface.has_tasks().then(|| "var task = i32(number);".to_owned()));
    lines.extend(interface.size_words().map(|(name, number)| format!("let {name} = unpack_i64({});", word(number))));
    lines.extend(memory::starts(interface, |argument| word(interface.offset_word(argument))));
    let builtins = [("workgroup_id", "block"), ("num_workgroups", "grid"), ("local_invocation_id", "thread")];
    let parameters = list(builtins.map(|(builtin, name)| format!("@builtin({builtin}) {name}: vec3u")));
    let shape = list(interface.kernel.block_shape());
    (format!("@compute @workgroup_size({shape})\nfn {}({parameters})", interface.symbol), lines)
}
