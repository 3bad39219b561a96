//! Prints kernels as C with vector extensions. Users import the `tenweft` crate instead.

mod block;
mod kernel;
mod names;
mod support;
mod types;

use tenweft_abi::plan::{self, Unit};
use tenweft_abi::{InstructionSet, Plan, Target};
use tenweft_schedule::Program;

/// Less source than this compiles faster than another compiler starts.
const UNIT_BYTES: usize = 8 << 10;

/// All kernels as one C file.
pub fn source(program: &Program, target: &Target) -> String {
    support::prepend(&functions(program, target).concat(), target)
}

/// The plan that runs `program`, with its source cut into a unit for each thread.
pub fn plan(program: &Program, target: &Target) -> Plan {
    let functions = functions(program, target);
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
        units: sources
            .iter()
            .map(|source| Unit { source: support::prepend(source, target), flags: flags(target) })
            .collect(),
        kernels: kernels.collect(),
        bind: program.bind.clone(),
        call: program.call.clone(),
    }
}

fn functions(program: &Program, target: &Target) -> Vec<String> {
    program.kernels.iter().enumerate().map(|(number, own)| kernel::print(own, number, &program.graph, target)).collect()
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
