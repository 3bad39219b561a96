//! What a kernel is given, for a dialect to print its opening from.
//!
//! A CPU or CUDA kernel gets an address for each argument. The other GPUs have no addresses, so their kernels get a few
//! *bindings*, which are buffers that hold the arguments, and a *table* of 64-bit words:
//!
//! ```text
//! the number of tasks | each argument's byte offset in its binding | each run-time size that the kernel uses
//! ```

use tenweft_abi::list;
use tenweft_abi::plan::Binding;
use tenweft_schedule::ir::{Buffer, Kernel, Place};

use crate::types::Type;

/// A kernel, with its identifiers.
pub struct Interface<'a> {
    /// The kernel.
    pub kernel: &'a Kernel,
    /// The kernel's position in its plan.
    pub number: usize,
    /// The function's name.
    pub symbol: String,
    /// The identifier of each of the kernel's buffers.
    pub names: Vec<String>,
    /// In the order of the launch's arguments.
    pub arguments: Vec<Parameter>,
    /// The run-time sizes that the kernel uses.
    pub sizes: Vec<Parameter>,
    /// The buffers that hold the arguments, where a GPU has no addresses.
    pub bindings: Vec<Binding>,
}

/// An argument or a size.
pub struct Parameter {
    /// The type in C, which ends in a space or a `*`.
    pub c_type: String,
    /// The identifier.
    pub name: String,
    /// The position among the launch's arguments, or among the plan's sizes.
    pub position: usize,
    /// Whether the kernel's body mentions the parameter.
    pub is_used: bool,
}

impl Parameter {
    /// Returns `None` unless the buffer is an argument.
    pub(crate) fn argument(buffer: &Buffer, name: &str, is_used: bool) -> Option<Self> {
        let Place::Argument { position, written } = buffer.place else { return None };
        let qualifier = if written { "" } else { "const " };
        let c_type = format!("{qualifier}{} *", Type::stored(buffer.dtype, None));
        Some(Self { c_type, name: name.to_owned(), position, is_used })
    }

    pub(crate) fn size(name: &str, position: usize) -> Self {
        Self { c_type: "const i64 ".to_owned(), name: name.to_owned(), position, is_used: true }
    }
}

impl Interface<'_> {
    /// Whether the kernel reads the variable `task`.
    pub fn has_tasks(&self) -> bool {
        !self.kernel.grid.is_empty()
    }

    /// The word of the launch's table that has an argument's offset.
    pub fn offset_word(&self, argument: usize) -> usize {
        1 + argument
    }

    /// Each size's identifier, and its word of the table.
    pub fn size_words(&self) -> impl Iterator<Item = (&str, usize)> {
        self.sizes.iter().map(|size| &*size.name).zip(1 + self.arguments.len()..)
    }

    /// In C, the parameters of a kernel that takes a table and bindings. The launch's words start at `table[row]`.
    ///
    /// `global` and `restrict` are the dialect's qualifiers for a pointer to a GPU's memory.
    pub fn table_parameters(&self, global: &str, restrict: &str) -> String {
        let mut parameters = vec![format!("{global}const i64 *{restrict} table, i64 row")];
        for (number, binding) in self.bindings.iter().enumerate() {
            let qualifier = if binding.is_written { "" } else { "const " };
            parameters.push(format!("{global}{qualifier}char *{restrict} buffer{number}"));
        }
        list(parameters)
    }

    /// The lines that define the arguments and the sizes from [`Self::table_parameters`].
    pub fn unpack_table(&self, global: &str) -> Vec<String> {
        let mut lines = Vec::new();
        for (number, binding) in self.bindings.iter().enumerate() {
            for &position in &binding.arguments {
                let Parameter { c_type, name, is_used, .. } = &self.arguments[position];
                if *is_used {
                    let word = self.offset_word(position);
                    lines.push(format!(
                        "{global}{c_type}{name} = ({global}{c_type})(buffer{number} + table[row + {word}]);"
                    ));
                }
            }
        }
        for (name, word) in self.size_words() {
            lines.push(format!("const i64 {name} = table[row + {word}];"));
        }
        lines
    }
}
