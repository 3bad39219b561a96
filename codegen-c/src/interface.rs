//! What a kernel is given, for a dialect to print its signature from.

use tenweft_abi::list;
use tenweft_abi::plan::Binding;
use tenweft_schedule::ir::{Buffer, Kernel, Place};

use crate::types::Type;

/// A kernel, with its identifiers.
pub struct Interface<'a> {
    /// The kernel.
    pub kernel: &'a Kernel,
    /// Its position in the plan.
    pub number: usize,
    /// The function's name.
    pub symbol: String,
    /// The identifier of each of its buffers.
    pub names: Vec<String>,
    /// In the order of the launch's arguments.
    pub arguments: Vec<Parameter>,
    /// The run-time sizes that it uses.
    pub sizes: Vec<Parameter>,
    /// The buffers that hold the arguments, where a GPU has no addresses.
    pub bindings: Vec<Binding>,
}

/// An argument or a size.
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

impl Parameter {
    /// `None` unless the buffer is an argument.
    pub(crate) fn of(buffer: &Buffer, name: &str, is_used: bool) -> Option<Self> {
        let Place::Argument { position, written } = buffer.place else { return None };
        let c_type = format!("{}{} *", if written { "" } else { "const " }, Type::stored(buffer.dtype, None));
        Some(Self { c_type, name: name.to_owned(), position, is_used })
    }
}

impl Interface<'_> {
    /// Whether it reads `task`.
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

    /// In C, the parameters of a kernel that takes a table and bindings, and the lines that unpack them.
    pub fn by_table(&self, global: &str, restrict: &str) -> (String, Vec<String>) {
        let mut parameters = vec![format!("{global}const i64 *{restrict} table, i64 row")];
        let mut lines = Vec::new();
        for (number, binding) in self.bindings.iter().enumerate() {
            let access = if binding.is_written { "" } else { "const " };
            parameters.push(format!("{global}{access}char *{restrict} buffer{number}"));
            let used = binding.arguments.iter().map(|&position| &self.arguments[position]).filter(|it| it.is_used);
            lines.extend(used.map(|Parameter { c_type, name, position, .. }| {
                let word = self.offset_word(*position);
                format!("{global}{c_type}{name} = ({global}{c_type})(buffer{number} + table[row + {word}]);")
            }));
        }
        lines.extend(self.size_words().map(|(name, word)| format!("const i64 {name} = table[row + {word}];")));
        (list(parameters), lines)
    }
}
