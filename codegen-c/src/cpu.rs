//! The CPU dialect: C with GCC's vector extensions. A kernel is a function that runs one task.

use tenweft_abi::{CpuFeature, Target};

use crate::dialect::{Dialect, MathNames, Opening};
use crate::interface::{Interface, Parameter};
use crate::support::C_TEMPLATES;
use crate::syntax::C;

/// The dialect of CPUs.
pub static CPU: Dialect = Dialect {
    syntax: &C { stack_suffix: " __attribute__((aligned(64)))", ..C::PLAIN },
    directives: "",
    templates: &[&C_TEMPLATES],
    math_names: MathNames { prefix: "__builtin_", f32_suffix: "f" },
    opening,
    flags,
    gpu: None,
};

fn opening(interface: &Interface<'_>) -> Opening {
    let mut lines = Vec::new();
    for (array, parameters) in [("sizes", &interface.sizes), ("buffers", &interface.arguments)] {
        for Parameter { c_type, name, position, is_used } in parameters {
            if *is_used {
                lines.push(format!("{c_type}{name} = {array}[{position}];"));
            }
        }
    }
    let signature =
        format!("void {}(void *const *buffers, const i64 *sizes, i64 task, char *scratch)", interface.symbol);
    Opening { signature, lines }
}

fn flags(target: &Target) -> Vec<String> {
    // Left to itself the compiler would fuse `a * b + c` in one copy of an expression and not in another.
    let common = "-std=gnu11 -O2 -ffp-contract=off -fwrapv -fno-strict-aliasing -fno-math-errno -fno-tree-vectorize -w";
    let mut flags: Vec<&str> = common.split_whitespace().collect();
    let instructions = target.instructions().in_source();
    flags.extend(instructions.features().filter_map(CpuFeature::compiler_flag));
    if instructions.has(CpuFeature::Avx512F) {
        flags.push("-mprefer-vector-width=512");
    }
    if instructions != target.instructions() {
        // A twin is for tests, and its wide vectors would keep the optimizer busy for longer than a test runs.
        flags.push("-O0");
    }
    flags.into_iter().map(String::from).collect()
}
