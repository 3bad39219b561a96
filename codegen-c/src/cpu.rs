//! The CPU dialect: C with vector extensions.

use tenweft_abi::{CpuFeature, Target};

use crate::dialect::Dialect;
use crate::interface::Interface;
use crate::support::C_TEMPLATES;
use crate::syntax::C;

/// The dialect of CPUs.
pub static CPU: Dialect = Dialect {
    syntax: &C { stack_suffix: " __attribute__((aligned(64)))", ..C::PLAIN },
    directives: "",
    templates: &[&C_TEMPLATES],
    math_affixes: ["__builtin_", "f"],
    opening,
    flags,
    gpu: None,
};

fn opening(interface: &Interface<'_>) -> (String, Vec<String>) {
    let lists = [("sizes", &interface.sizes), ("buffers", &interface.arguments)];
    let unpacked = lists.into_iter().flat_map(|(array, parameters)| {
        parameters
            .iter()
            .filter(|it| it.is_used)
            .map(move |it| format!("{}{} = {array}[{}];", it.c_type, it.name, it.position))
    });
    (
        format!("void {}(void *const *buffers, const i64 *sizes, i64 task, char *scratch)", interface.symbol),
        unpacked.collect(),
    )
}

fn flags(target: &Target) -> Vec<String> {
    // Left to itself the compiler would fuse `a * b + c` in one copy of an expression and not in another.
    let common = "-std=gnu11 -O2 -ffp-contract=off -fwrapv -fno-strict-aliasing -fno-math-errno -fno-tree-vectorize -w";
    let mut flags: Vec<&str> = common.split_whitespace().collect();
    flags.extend(target.instructions().features().filter_map(CpuFeature::compiler_flag));
    if target.instructions().has(CpuFeature::Avx512F) {
        flags.push("-mprefer-vector-width=512");
    }
    flags.into_iter().map(String::from).collect()
}
