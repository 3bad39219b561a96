//! Prints one kernel as a function.
//!
//! [`Printer`] has the text so far, and what is in scope there. The other files are functions of it:
//!
//! | file | prints |
//! |---|---|
//! | [`statement`] | loops, branches, buffers and the other statements |
//! | [`block`], [`operation`] | straight-line code, as scalars or as a CPU's vectors |
//! | [`lanes`] | a GPU's vector blocks |
//! | [`matrix`] | matrix instructions |
//! | [`index`] | indices and conditions |

mod block;
mod index;
mod lanes;
mod matrix;
mod names;
mod operation;
mod pattern;
mod round_trips;
mod statement;
mod tiles;
mod wide_masks;

use std::fmt::Write;

use index::Indices;
use names::{Names, sanitized};
use rustc_hash::FxHashSet;
use tenweft_abi::DType;
use tenweft_schedule::ir::{BufferId, Kernel, Place, Stmt};
use tenweft_te::ir::{Graph, Index, Int, Var};

use crate::dialect::Gpu;
use crate::interface::{Interface, Parameter};
use crate::support::Support;
use crate::syntax::{Element, Syntax};
use crate::types::Type;

/// The name of the function for the kernel at position `number` of its plan.
pub(crate) fn symbol(kernel: &Kernel, number: usize) -> String {
    format!("tenweft_{}_{number}", sanitized(&kernel.name.0.replace(", ", "_")))
}

/// The kernel's function, without the support routines that it calls.
pub(crate) fn print(kernel: &Kernel, number: usize, graph: &Graph, support: Support<'_>) -> String {
    let mut printer = Printer::new(kernel, number, support);
    let interface = printer.interface(graph);
    let opening = (support.dialect.opening)(&interface);
    printer.braces(&opening.signature, |printer| {
        for line in &opening.lines {
            printer.line(line);
        }
        let start_of_body = printer.text.len();
        printer.define_threads();
        printer.define_grid();
        statement::print_body(printer, &kernel.body);
        printer.define_shorthands_at(start_of_body);
        if let Some(gpu) = &support.dialect.gpu
            && let Some(closing) = (gpu.closing)(support.target)
        {
            printer.line(closing);
        }
    });
    format!("\n{}{}", printer.syntax.declarations(&interface, &printer.text), printer.text)
}

struct Printer<'a> {
    kernel: &'a Kernel,
    /// The kernel's position in its plan.
    number: usize,
    support: Support<'a>,
    syntax: &'static dyn Syntax,
    /// The identifier of each buffer.
    buffers: Vec<String>,
    /// Whether each buffer's latest declaration made it an array of vectors.
    in_registers: Vec<bool>,
    /// The variables of the enclosing loops that the GPU's compiler writes out.
    unrolled: Vec<Var>,
    indices: Indices,
    text: String,
    depth: usize,
    temporaries: usize,
}

impl<'a> Printer<'a> {
    fn new(kernel: &'a Kernel, number: usize, support: Support<'a>) -> Self {
        let mut names = Names::default();
        let mut buffers = Vec::new();
        for buffer in &kernel.buffers {
            buffers.push(match buffer.place {
                // A single vector gets the name of a temporary, where it is declared.
                Place::Vector { .. } => String::new(),
                _ => names.fresh(&buffer.name.0),
            });
        }
        Self {
            kernel,
            number,
            support,
            syntax: support.dialect.syntax,
            buffers,
            in_registers: vec![false; kernel.buffers.len()],
            unrolled: Vec::new(),
            indices: Indices::new(kernel, support.dialect, &mut names),
            text: String::new(),
            depth: 0,
            temporaries: 0,
        }
    }

    fn interface(&self, graph: &Graph) -> Interface<'a> {
        let mut used: FxHashSet<BufferId> = FxHashSet::default();
        Stmt::walk(&self.kernel.body, &mut |stmt| match stmt {
            Stmt::Block(block) => used.extend(block.accesses().map(|access| access.buffer)),
            Stmt::Call(call) => used.extend(call.accesses().map(|access| access.buffer)),
            Stmt::Transpose(transpose) => _ = used.insert(transpose.buffer),
            _ => {}
        });
        let mut arguments = Vec::new();
        for (position, buffer) in self.kernel.buffers.iter().enumerate() {
            arguments.extend(Parameter::argument(buffer, &self.buffers[position], used.contains(&BufferId(position))));
        }
        let sizes = self.indices.sizes().map(|(size, name)| Parameter::size(name, graph.size_position(size)));
        Interface {
            kernel: self.kernel,
            number: self.number,
            symbol: symbol(self.kernel, self.number),
            names: self.buffers.clone(),
            arguments,
            sizes: sizes.collect(),
            bindings: self.kernel.bindings(self.support.target.limits().buffers),
        }
    }

    /// Inserts the definitions at a `position` in the text. They are known only once all indices are printed.
    fn define_shorthands_at(&mut self, position: usize) {
        let body = self.text.split_off(position);
        for (name, value) in self.indices.take_shorthands() {
            self.define(DType::I64.into(), &name, &value);
        }
        self.text += &body;
    }

    fn define_threads(&mut self) {
        for (axis, threads) in self.kernel.threads.into_iter().enumerate() {
            if let Some(threads) = threads {
                let dtype = self.indices.set_magnitude(threads.var, threads.count as Int);
                self.define_var(threads.var, dtype, self.gpu().thread_index[axis]);
                threads.declare(&mut self.indices.facts);
            }
        }
    }

    /// Takes the variables of the grid out of `task`, fastest first.
    fn define_grid(&mut self) {
        for (position, axis) in self.kernel.grid.iter().enumerate().rev() {
            // A GPU has fewer than 2^31 tasks, and there are tasks only if no extent is 0.
            let magnitude = self.indices.magnitude(&axis.extent).min(i32::MAX.into());
            let dtype = self.indices.set_magnitude(axis.var, magnitude);
            if position == 0 {
                self.define_var(axis.var, dtype, "task");
                continue;
            }
            let extent = match axis.extent.as_constant() {
                // WGSL refuses a division by 0 even where it never runs.
                Some(number) => number.max(1).to_string(),
                None => self.syntax.convert(dtype.into(), &self.indices.print(&axis.extent)),
            };
            self.define_var(axis.var, dtype, &format!("task % {extent}"));
            self.line(&format!("task /= {extent};"));
        }
        for axis in &self.kernel.grid {
            self.indices.facts.declare(axis.var, &0.into(), &axis.extent);
        }
    }

    fn gpu(&self) -> &'a Gpu {
        self.support.dialect.gpu.as_ref().expect("`lower` gives threads only to a GPU's kernels")
    }

    fn line(&mut self, line: &str) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.text, "{:indent$}{line}", "", indent = 4 * self.depth);
    }

    /// Prints `statement`, to run where all `conditions` hold.
    fn guarded_line(&mut self, conditions: &[Index], statement: String) {
        self.line(&self.indices.guarded(conditions, statement));
    }

    /// A new identifier.
    fn temporary(&mut self) -> String {
        self.temporaries += 1;
        format!("t{}", self.temporaries)
    }

    /// Prints a name for a value.
    fn define(&mut self, ty: Type, name: &str, value: &str) {
        self.line(&self.syntax.define(ty, name, value));
    }

    fn define_var(&mut self, var: Var, dtype: DType, value: &str) {
        self.line(&self.syntax.define(dtype.into(), self.indices.var(var), value));
    }

    /// Prints `heading {`, what `inside` prints, and `}`.
    fn braces(&mut self, heading: &str, inside: impl FnOnce(&mut Self)) {
        self.line(format!("{heading} {{").trim_start());
        let outer_facts = self.indices.facts.clone();
        self.depth += 1;
        inside(self);
        self.depth -= 1;
        self.indices.facts = outer_facts;
        self.line("}");
    }

    /// Prints a loop. `inside` prints its body, and knows the range of `var`.
    fn for_loop(&mut self, var: Var, start: &Index, end: &Index, inside: impl FnOnce(&mut Self)) {
        let magnitude = self.indices.magnitude(start).max(self.indices.magnitude(end));
        let dtype = self.indices.set_magnitude(var, magnitude);
        let name = self.indices.var(var);
        let declaration = self.syntax.variable(dtype.into(), name, Some(&self.indices.print_as(start, dtype)));
        let heading = format!("for ({declaration} {name} < {}; {name}++)", self.indices.print_as(end, dtype));
        self.braces(&heading, |printer| {
            printer.indices.facts.declare(var, start, end);
            inside(printer);
        });
    }

    /// The element of a buffer at `offset`, or so many `lanes` from there on.
    fn element(&self, id: BufferId, offset: &Index, lanes: Option<usize>) -> Element<'_> {
        let position =
            if self.kernel.buffer(id).swizzled { self.indices.swizzled(offset) } else { self.indices.print(offset) };
        self.element_at(id, position, self.indices.dtype(offset), lanes)
    }

    /// As [`Self::element`], at a position that is printed already.
    fn element_at(&self, id: BufferId, position: String, position_dtype: DType, lanes: Option<usize>) -> Element<'_> {
        let buffer = self.kernel.buffer(id);
        let ty = Type::stored(buffer.dtype, lanes);
        Element { kernel: self.number, buffer, name: &self.buffers[id.0], position, position_dtype, ty }
    }
}
