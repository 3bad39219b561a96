//! Prints a kernel's signature, loops and buffers.

use std::fmt::Write;

use rustc_hash::FxHashSet;
use tenweft_schedule::ir::{BufferId, Kernel, Place, Stmt};
use tenweft_te::ir::{Atom, Facts, Graph, Index, Var};

use crate::dialect::{Interface, Parameter};
use crate::names::{Names, sanitized};
use crate::support::Support;
use crate::types::Type;

pub(crate) fn symbol(kernel: &Kernel, number: usize) -> String {
    format!("tenweft_{}_{number}", sanitized(&kernel.name.0.replace(", ", "_")))
}

pub(crate) fn print(kernel: &Kernel, number: usize, graph: &Graph, support: Support<'_>) -> String {
    let mut names = Names::default();
    let mut printer = Printer {
        kernel,
        support,
        buffers: kernel.buffers.iter().map(|buffer| names.fresh(&buffer.name.0)).collect(),
        sizes: kernel.sizes().iter().map(|size| (size.to_string(), names.fresh(size))).collect(),
        vars: kernel.vars.iter().map(|var| names.fresh(&var.0)).collect(),
        facts: Facts::default(),
        text: String::from("\n"),
        depth: 0,
        temporaries: 0,
    };
    let (signature, first_lines) = (support.dialect.opening)(&printer.interface(symbol(kernel, number), graph));
    printer.braces(&signature, |printer| {
        first_lines.iter().for_each(|line| printer.line(line));
        printer.prologue();
        printer.body(&kernel.body);
    });
    printer.text
}

pub(crate) struct Printer<'a> {
    pub kernel: &'a Kernel,
    pub support: Support<'a>,
    pub buffers: Vec<String>,
    sizes: Vec<(String, String)>,
    vars: Vec<String>,
    /// What is known at the line being printed.
    pub facts: Facts,
    text: String,
    depth: usize,
    temporaries: usize,
}

impl Printer<'_> {
    pub fn line(&mut self, line: &str) {
        let _ = writeln!(self.text, "{:indent$}{line}", "", indent = 4 * self.depth);
    }

    pub fn temporary(&mut self) -> String {
        self.temporaries += 1;
        format!("t{}", self.temporaries)
    }

    pub fn var(&self, var: Var) -> &str {
        &self.vars[var.0 as usize]
    }

    pub fn index(&self, index: &Index) -> String {
        index.print(&|atom| match atom {
            Atom::Var(var) => Some(self.var(*var).to_owned()),
            Atom::Size(name) => self.sizes.iter().find(|size| size.0 == **name).map(|size| size.1.clone()),
            Atom::Div(a, b) => Some(self.division(a, b, '/', "floordiv_i64")),
            Atom::Mod(a, b) => Some(self.division(a, b, '%', "floormod_i64")),
            Atom::Min(_) => None,
        })
    }

    /// C's operator rounds toward 0, so it serves only where nothing is negative.
    fn division(&self, a: &Index, b: &Index, operator: char, routine: &str) -> String {
        let operand = |index: &Index| {
            if index.as_atom().is_some() || index.terms().is_empty() {
                self.index(index)
            } else {
                format!("({})", self.index(index))
            }
        };
        if self.facts.proves(a) && self.facts.proves(&(b - 1)) {
            format!("({} {operator} {})", operand(a), operand(b))
        } else {
            format!("{routine}({}, {})", self.index(a), self.index(b))
        }
    }

    /// `condition >= 0`.
    pub fn condition(&self, condition: &Index) -> String {
        let (variable, constant) = (condition - condition.constant(), condition.constant());
        if variable.terms().iter().all(|term| term.coefficient < 0) {
            format!("{} <= {constant}", self.index(&-variable))
        } else {
            format!("{} >= {}", self.index(&variable), -constant)
        }
    }

    fn braces(&mut self, heading: &str, inside: impl FnOnce(&mut Self)) {
        self.line(format!("{heading} {{").trim_start());
        let outer = self.facts.clone();
        self.depth += 1;
        inside(self);
        self.depth -= 1;
        self.facts = outer;
        self.line("}");
    }

    fn interface(&self, symbol: String, graph: &Graph) -> Interface {
        let blocks = Stmt::blocks(&self.kernel.body);
        let used: FxHashSet<BufferId> = blocks.iter().flat_map(|block| block.accesses()).map(|it| it.buffer).collect();
        let buffers = self.kernel.buffers.iter().enumerate().filter_map(|(id, buffer)| {
            let Place::Argument { position, written } = buffer.place else { return None };
            let c_type = format!("{}{} *", if written { "" } else { "const " }, Type::stored(buffer.dtype, None));
            Some(Parameter { c_type, name: self.buffers[id].clone(), position, is_used: used.contains(&BufferId(id)) })
        });
        let sizes = self.sizes.iter().map(|(size, name)| Parameter {
            c_type: "const i64 ".to_owned(),
            name: name.clone(),
            position: graph.size_position(size),
            is_used: true,
        });
        let (has_tasks, threads) = (!self.kernel.grid.is_empty(), self.kernel.block_shape());
        Interface { symbol, buffers: buffers.collect(), sizes: sizes.collect(), has_tasks, threads }
    }

    fn prologue(&mut self) {
        // Once each, however many copies of their scope unrolling made.
        for (id, buffer) in self.kernel.buffers.iter().enumerate() {
            if let Place::Shared { elements } = buffer.place {
                let (prefix, element) = (self.support.dialect.shared_prefix, Type::stored(buffer.dtype, None));
                self.line(&format!("{prefix}{element} {}[{elements}];", self.buffers[id]));
            }
        }
        for (thread, index) in self.kernel.threads.iter().zip(self.support.dialect.thread_index) {
            if let Some((var, count)) = *thread {
                self.line(&format!("const i64 {} = {index};", self.var(var)));
                self.facts.declare(var, &0.into(), &count.into());
            }
        }
        // There are tasks only if no extent is 0.
        for (position, (var, extent)) in self.kernel.grid.iter().enumerate().rev() {
            let (name, extent) = (self.var(*var).to_owned(), self.index(extent));
            if position == 0 {
                self.line(&format!("const i64 {name} = task;"));
            } else {
                self.line(&format!("const i64 {name} = task % ({extent});"));
                self.line(&format!("task /= {extent};"));
            }
        }
        self.kernel.grid.iter().for_each(|(var, extent)| self.facts.declare(*var, &0.into(), extent));
    }

    fn declare(&mut self, id: BufferId) {
        let (buffer, name) = (&self.kernel.buffers[id.0], &self.buffers[id.0]);
        let element = Type::stored(buffer.dtype, None);
        self.line(&match &buffer.place {
            Place::Argument { .. } | Place::Shared { .. } => return,
            Place::Stack { elements } => format!("{element} {name}[{elements}]{};", self.support.dialect.stack_suffix),
            Place::Scratch { offset } => {
                format!("{element} *{name} = ({element} *)(scratch + {});", self.index(offset))
            }
        });
    }

    fn body(&mut self, body: &[Stmt]) {
        for stmt in body {
            match stmt {
                Stmt::For(own) => {
                    let (name, start, end) = (self.var(own.var), self.index(&own.start), self.index(&own.end));
                    self.braces(&format!("for (i64 {name} = {start}; {name} < {end}; {name}++)"), |printer| {
                        printer.facts.declare(own.var, &own.start, &own.end);
                        printer.body(&own.body);
                    });
                }
                Stmt::If { condition, then, otherwise } => {
                    self.braces(&format!("if ({})", self.condition(condition)), |printer| printer.body(then));
                    if !otherwise.is_empty() {
                        self.braces("else", |printer| printer.body(otherwise));
                    }
                }
                Stmt::Allocate { buffers, body: inside } => {
                    let scope = |printer: &mut Self| {
                        buffers.iter().for_each(|&id| printer.declare(id));
                        printer.body(inside);
                    };
                    if body.len() == 1 { scope(self) } else { self.braces("", scope) }
                }
                Stmt::Block(block) => self.block(block),
                Stmt::Define { var, from } => {
                    self.line(&format!("const i64 {} = {}[0];", self.var(*var), self.buffers[from.0]))
                }
                Stmt::Barrier => self.line(self.support.dialect.barrier),
            }
        }
    }
}
