//! What differs between members of the C family.

use tenweft_abi::Target;
use tenweft_schedule::Program;

use crate::kernel;
use crate::support::{Support, Templates};

/// A few overrides of the one printer.
pub struct Dialect {
    /// Tried before the printer's own.
    pub templates: &'static Templates,
    /// Goes before the names of C's math functions.
    pub math_prefix: &'static str,
    /// A kernel's signature, and its first lines. After them the buffers, the sizes and any `task` must be defined.
    pub opening: fn(&Interface) -> (String, Vec<String>),
    /// Follows the declaration of an array on the stack.
    pub stack_suffix: &'static str,
    /// Goes before the declaration of an array in shared memory.
    pub shared_prefix: &'static str,
    /// Waits for a block's threads.
    pub barrier: &'static str,
    /// A thread's position along x, y and z.
    pub thread_index: [&'static str; 3],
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

    pub(crate) fn functions(&self, program: &Program, target: &Target) -> Vec<String> {
        let support = Support { dialect: self, target };
        program
            .kernels
            .iter()
            .enumerate()
            .map(|(number, own)| kernel::print(own, number, &program.graph, support))
            .collect()
    }
}
