//! The CPU dialect: C with vector extensions, and the plan that runs it.

use tenweft_abi::plan::{self, Unit};
use tenweft_abi::{InstructionSet, Plan, Target};
use tenweft_schedule::Program;

use crate::dialect::{Dialect, Interface};
use crate::kernel;
use crate::support::{Support, Templates};

static TEMPLATES: Templates = Templates::new(&[]);

/// A CPU's kernels have no threads of their own, so nothing is shared and nothing waits.
static CPU: Dialect = Dialect {
    templates: &TEMPLATES,
    math_prefix: "__builtin_",
    opening,
    stack_suffix: " __attribute__((aligned(64)))",
    shared_prefix: "",
    barrier: "",
    thread_index: ["0"; 3],
};

fn opening(interface: &Interface) -> (String, Vec<String>) {
    let lists = [("sizes", &interface.sizes), ("buffers", &interface.buffers)];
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

/// Less source than this compiles faster than another compiler starts.
const UNIT_BYTES: usize = 8 << 10;

/// All kernels as one C file.
pub fn source(program: &Program, target: &Target) -> String {
    CPU.source(program, target)
}

/// The plan that runs `program`, with its source cut into a unit for each thread.
pub fn plan(program: &Program, target: &Target) -> Plan {
    let (functions, support) = (CPU.functions(program, target), Support { dialect: &CPU, target });
    let count = functions
        .iter()
        .map(String::len)
        .sum::<usize>()
        .div_ceil(UNIT_BYTES)
        .min(target.threads())
        .min(functions.len());
    let (mut sources, mut homes) = (vec![String::new(); count], vec![0; functions.len()]);
    let mut longest_first: Vec<usize> = (0..functions.len()).collect();
    longest_first.sort_by_key(|&number| std::cmp::Reverse(functions[number].len()));
    for number in longest_first {
        homes[number] = (0..count).min_by_key(|&unit| sources[unit].len()).unwrap_or(0);
        sources[homes[number]] += &functions[number];
    }
    let kernels = program.kernels.iter().zip(homes).enumerate().map(|(number, (kernel, unit))| plan::Kernel {
        symbol: kernel::symbol(kernel, number),
        unit,
        tasks: plan::Formula::Product(kernel.grid.iter().map(|(_, extent)| program.graph.formula(extent)).collect()),
        scratch: program.graph.formula(&kernel.scratch),
    });
    Plan {
        signature: program.graph.signature(),
        units: sources.iter().map(|source| Unit { source: support.prepend(source), flags: flags(target) }).collect(),
        kernels: kernels.collect(),
        bind: program.bind.clone(),
        call: program.call.clone(),
    }
}

fn flags(target: &Target) -> Vec<String> {
    // Left to itself the compiler would fuse `a * b + c` in one copy of an expression and not in another.
    let common = "-std=gnu11 -O2 -ffp-contract=off -fwrapv -fno-strict-aliasing -fno-math-errno -fno-tree-vectorize -w";
    let instructions = match target.instructions() {
        InstructionSet::Avx512 => "-mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c -mprefer-vector-width=512",
        InstructionSet::Avx2 => "-mavx2 -mfma -mf16c",
        InstructionSet::Neon | InstructionSet::Portable => "",
    };
    common.split_whitespace().chain(instructions.split_whitespace()).map(String::from).collect()
}
