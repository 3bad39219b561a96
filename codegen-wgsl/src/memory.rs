//! Declares a kernel's bindings and shared memory, and the routines through which the kernel reaches each buffer in them.
//!
//! All memory is arrays of 32-bit words. For an argument `x` of kernel 0 that is read as `f32`:
//!
//! ```text
//! @group(0) @binding(1) var<storage, read> buffer0k0: array<u32>;
//! var<private> start_x_k0: i32;
//!
//! fn load_x_k0(offset: i32) -> f32 {
//!     let at = u32(start_x_k0 + offset);
//!     return bitcast<f32>(buffer0k0[at]);
//! }
//! ```

use std::collections::HashSet;

use tenweft_codegen_c::{Interface, Syntax, Type};
use tenweft_schedule::ir::{Buffer, Place};

use crate::routines::{Action, BufferView, WORD_BYTES, Words};

/// The lines that find where each argument starts in its binding, in elements.
pub(crate) fn define_starts(interface: &Interface<'_>) -> Vec<String> {
    let mut lines = Vec::new();
    for (buffer, name) in interface.kernel.buffers.iter().zip(&interface.names) {
        if let Place::Argument { position, .. } = buffer.place {
            let byte_offset = table_word(interface, interface.offset_word(position));
            lines.push(format!(
                "{} = elements_in({byte_offset}, {});",
                start_name(interface, name),
                buffer.dtype.bytes()
            ));
        }
    }
    lines
}

/// A word of the launch's table, as a `vec2u`.
pub(crate) fn table_word(interface: &Interface<'_>, number: usize) -> String {
    format!("table{}[{number}]", interface.number)
}

fn start_name(interface: &Interface<'_>, buffer: &str) -> String {
    format!("start_{buffer}k{}", interface.number)
}

/// All that must come before a kernel with this `text`.
pub(crate) fn declarations(syntax: &dyn Syntax, interface: &Interface<'_>, text: &str) -> String {
    let mut declarations = Declarations {
        syntax,
        interface,
        mentioned: text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_').collect(),
        variables: format!("@group(0) @binding(0) var<storage, read> table{}: array<vec2u>;\n", interface.number),
        routines: String::new(),
    };
    declarations.add_bindings();
    declarations.add_shared_memory();
    declarations.variables + &declarations.routines + "\n"
}

struct Declarations<'a> {
    syntax: &'a dyn Syntax,
    interface: &'a Interface<'a>,
    /// The identifiers in the kernel's text.
    mentioned: HashSet<&'a str>,
    variables: String,
    routines: String,
}

#[derive(Clone, Copy)]
struct NamedBuffer<'a> {
    buffer: &'a Buffer,
    name: &'a str,
}

impl<'a> Declarations<'a> {
    fn buffers(&self) -> impl Iterator<Item = NamedBuffer<'a>> + use<'a> {
        let interface = self.interface;
        interface.kernel.buffers.iter().zip(&interface.names).map(|(buffer, name)| NamedBuffer { buffer, name })
    }

    fn add_bindings(&mut self) {
        let arguments: Vec<NamedBuffer<'_>> = self.buffers().filter(|named| named.buffer.is_argument()).collect();
        for (number, binding) in self.interface.bindings.iter().enumerate() {
            // A binding that is written holds only one argument.
            let is_atomic = binding.is_written && self.needs_atomics(arguments[binding.arguments[0]]);
            let words = Words { name: format!("buffer{number}k{}", self.interface.number), is_atomic };
            // The table has slot 0.
            let slot = number + 1;
            let access = if binding.is_written { "read_write" } else { "read" };
            self.variables += &format!(
                "@group(0) @binding({slot}) var<storage, {access}> {}: array<{}>;\n",
                words.name,
                words.word_type()
            );
            for &position in &binding.arguments {
                let start = start_name(self.interface, arguments[position].name);
                self.variables += &format!("var<private> {start}: i32;\n");
                self.add_routines(&words, arguments[position], start);
            }
        }
    }

    fn add_shared_memory(&mut self) {
        let is_atomic =
            self.buffers().any(|named| matches!(named.buffer.place, Place::Shared { .. }) && self.needs_atomics(named));
        let words = Words { name: format!("shared{}", self.interface.number), is_atomic };
        let count = self.interface.kernel.scratch.constant() / WORD_BYTES as i128;
        if count > 0 {
            self.variables += &format!("var<workgroup> {}: array<{}, {count}>;\n", words.name, words.word_type());
        }
        for named in self.buffers() {
            if let Place::Shared { offset, .. } = named.buffer.place {
                self.add_routines(&words, named, (offset / named.buffer.dtype.bytes()).to_string());
            }
        }
    }

    /// Threads that share a word, or combine values into the same element, must write atomically.
    fn needs_atomics(&self, named: NamedBuffer<'_>) -> bool {
        let is_called =
            |action: Action| self.mentioned.contains(&*action.routine(None, named.name, self.interface.number));
        named.buffer.dtype.bytes() < WORD_BYTES || Action::ATOMIC.into_iter().any(is_called)
    }

    /// `start` is the buffer's position in the `words`, counted in its own elements.
    fn add_routines(&mut self, words: &Words, named: NamedBuffer<'_>, start: String) {
        let ty = Type::stored(named.buffer.dtype, None);
        let view = BufferView {
            words,
            ty,
            held_in: self.syntax.type_name(ty),
            name: named.name,
            kernel: self.interface.number,
            start,
        };
        self.routines += &view.routines(&self.mentioned);
    }
}
