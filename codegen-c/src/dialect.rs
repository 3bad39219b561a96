//! What differs between members of the C family, and the plan that any of them makes.

use tenweft_abi::plan::{self, Formula, Unit};
use tenweft_abi::{Plan, Target};
use tenweft_schedule::Program;
use tenweft_schedule::ir::{BufferId, MatrixStep, Sync};
use tenweft_te::ir::Index;

use crate::kernel;
use crate::support::{Support, Templates};

/// Less source than this compiles faster than another compiler starts.
const UNIT_BYTES: usize = 8 << 10;

/// A few overrides of the one printer.
pub struct Dialect {
    /// Tried before the printer's own.
    pub templates: &'static Templates,
    /// Goes before the names of C's math functions.
    pub math_prefix: &'static str,
    /// A kernel's signature, and its first lines. After them the buffers, the sizes and any `task` must be defined.
    pub opening: fn(&Interface) -> (String, Vec<String>),
    /// What its compiler must be told.
    pub flags: fn(&Target) -> Vec<String>,
    /// Follows the declaration of an array on the stack.
    pub stack_suffix: &'static str,
    /// Set for a GPU's. It computes with scalars, so its vectors only move data, and prefers 32-bit indices.
    pub gpu: Option<Gpu>,
}

/// Prints the address of a buffer's element.
pub type Address<'a> = dyn Fn(BufferId, &Index) -> String + 'a;

/// What only GPUs' dialects have.
pub struct Gpu {
    /// A thread's position along x, y and z.
    pub thread_index: [&'static str; 3],
    /// Declares the bytes `shared`, which start on a multiple of 1024.
    pub shared: &'static str,
    /// A statement that waits, given whether a warpgroup's matrix products read the kernel's shared memory.
    pub sync: fn(Sync, bool) -> String,
    /// The lines of matrix instructions that follow each other.
    pub matrix: fn(&[MatrixStep], &Address<'_>) -> Vec<String>,
}

/// What a kernel is given.
pub struct Interface {
    /// The function's name.
    pub symbol: String,
    /// In the order of the launch's arguments.
    pub buffers: Vec<Parameter>,
    /// The run-time sizes that it uses.
    pub sizes: Vec<Parameter>,
    /// Whether it reads `task`.
    pub has_tasks: bool,
    /// The threads of a task along x, y and z.
    pub threads: [usize; 3],
}

/// A buffer or a size.
pub struct Parameter {
    /// Ends in a space or a `*`.
    pub c_type: String,
    /// Its identifier.
    pub name: String,
    /// Its position among the launch's arguments, or among the plan's sizes.
    pub position: usize,
    /// Whether the body mentions it.
    pub is_used: bool,
}

impl Dialect {
    /// All kernels as one file.
    pub fn source(&self, program: &Program, target: &Target) -> String {
        Support { dialect: self, target }.prepend(&self.functions(program, target).concat())
    }

    /// The plan that runs `program`, with its source cut into units for up to `compilers` at once, or else one for each kernel.
    pub fn plan(&self, program: &Program, target: &Target, compilers: Option<usize>) -> Plan {
        let (functions, graph) = (self.functions(program, target), &program.graph);
        let worthwhile = functions.iter().map(String::len).sum::<usize>().div_ceil(UNIT_BYTES);
        let count = compilers.map_or(usize::MAX, |compilers| compilers.min(worthwhile)).min(functions.len());
        let (mut sources, mut homes) = (vec![String::new(); count], vec![0; functions.len()]);
        let mut longest_first: Vec<usize> = (0..functions.len()).collect();
        longest_first.sort_by_key(|&number| std::cmp::Reverse(functions[number].len()));
        for number in longest_first {
            homes[number] = (0..count).min_by_key(|&unit| sources[unit].len()).unwrap_or(0);
            sources[homes[number]] += &functions[number];
        }
        let kernels = program.kernels.iter().zip(homes).enumerate().map(|(number, (kernel, unit))| plan::Kernel {
            name: kernel.name.0.clone(),
            symbol: kernel::symbol(kernel, number),
            unit,
            tasks: Formula::Product(kernel.grid.iter().map(|(_, extent)| graph.formula(extent)).collect()),
            scratch: graph.formula(&kernel.scratch),
            threads: kernel.block_shape(),
            sizes: kernel.sizes().iter().map(|size| graph.size_position(size)).collect(),
        });
        let unit = |source: &String| Unit {
            source: Support { dialect: self, target }.prepend(source),
            flags: (self.flags)(target),
        };
        Plan {
            target: target.to_string(),
            constants: graph.constant_values().cloned().collect(),
            signature: graph.signature(),
            units: sources.iter().map(unit).collect(),
            kernels: kernels.collect(),
            bind: program.bind.clone(),
            call: program.call.clone(),
        }
    }

    fn functions(&self, program: &Program, target: &Target) -> Vec<String> {
        let support = Support { dialect: self, target };
        program
            .kernels
            .iter()
            .enumerate()
            .map(|(number, own)| kernel::print(own, number, &program.graph, support))
            .collect()
    }
}
