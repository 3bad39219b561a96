//! Prints a kernel's signature, loops and buffers.

use std::fmt::Write;

use rustc_hash::FxHashSet;
use tenweft_schedule::ir::{BufferId, Kernel, MatrixStep, Place, Stmt, Teamwork};
use tenweft_te::ir::{Facts, Graph, Index, Int, Var};

use crate::dialect::{Gpu, Interface, Parameter};
use crate::names::{Names, sanitized};
use crate::rare;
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
        loops: Vec::new(),
        in_registers: vec![false; kernel.buffers.len()],
        magnitudes: vec![Int::MAX; kernel.vars.len()],
        facts: Facts::default(),
        text: String::from("\n"),
        depth: 0,
        temporaries: 0,
        is_rare: false,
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
    /// The loops around the line being printed, each with its most iterations, if there is a number for that.
    pub loops: Vec<(Var, Option<Int>)>,
    /// Whether each buffer is declared as an array of vectors.
    pub in_registers: Vec<bool>,
    pub sizes: Vec<(String, String)>,
    vars: Vec<String>,
    /// For each variable, a number that its size is never above.
    pub magnitudes: Vec<Int>,
    /// What is known at the line being printed.
    pub facts: Facts,
    /// Whether the line being printed is in a tail that runs seldom beside its loop's other versions.
    pub is_rare: bool,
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

    pub fn braces(&mut self, heading: &str, inside: impl FnOnce(&mut Self)) {
        self.line(format!("{heading} {{").trim_start());
        let outer = self.facts.clone();
        self.depth += 1;
        inside(self);
        self.depth -= 1;
        self.facts = outer;
        self.line("}");
    }

    /// Prints a loop, with what is known inside it.
    pub fn for_loop(&mut self, var: Var, start: &Index, end: &Index, inside: impl FnOnce(&mut Self)) {
        let c_type = self.limit_var(var, self.magnitude(start).max(self.magnitude(end)));
        let (name, first, last) = (self.var(var), self.index(start), self.index(end));
        self.braces(&format!("for ({c_type} {name} = {first}; {name} < {last}; {name}++)"), |printer| {
            printer.loops.push((var, printer.facts.maximum(end).filter(|&count| count > 0)));
            printer.facts.declare(var, start, end);
            inside(printer);
            printer.loops.pop();
        });
    }

    fn gpu(&self) -> &Gpu {
        self.support.dialect.gpu.as_ref().expect("`lower` gives threads only to a GPU's kernels")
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
        if self.kernel.buffers.iter().any(|buffer| matches!(buffer.place, Place::Shared { .. })) {
            self.line(self.gpu().shared);
        }
        for (axis, thread) in self.kernel.threads.iter().enumerate() {
            if let Some((var, count)) = *thread {
                let c_type = self.limit_var(var, count as Int);
                self.line(&format!("const {c_type} {} = {};", self.var(var), self.gpu().thread_index[axis]));
                self.facts.declare(var, &0.into(), &count.into());
            }
        }
        // There are tasks only if no extent is 0. A GPU has fewer than 2^31.
        for (position, (var, extent)) in self.kernel.grid.iter().enumerate().rev() {
            let c_type = self.limit_var(*var, self.magnitude(extent).min(i32::MAX.into()));
            let name = self.var(*var).to_owned();
            let extent =
                extent.as_constant().map_or_else(|| format!("({c_type})({})", self.index(extent)), |it| it.to_string());
            if position == 0 {
                self.line(&format!("const {c_type} {name} = task;"));
            } else {
                self.line(&format!("const {c_type} {name} = task % {extent};"));
                self.line(&format!("task /= {extent};"));
            }
        }
        self.kernel.grid.iter().for_each(|(var, extent)| self.facts.declare(*var, &0.into(), extent));
    }

    fn declare(&mut self, id: BufferId, body: &[Stmt]) {
        let vectors = self.as_vectors(id, body);
        self.in_registers[id.0] = vectors.is_some();
        let (buffer, name) = (&self.kernel.buffers[id.0], &self.buffers[id.0]);
        let element = Type::stored(buffer.dtype, None);
        self.line(&match &buffer.place {
            Place::Argument { .. } => return,
            _ if vectors.is_some() => {
                let (lanes, count) = vectors.unwrap_or_default();
                format!("{} {name}[{count}];", Type::stored(buffer.dtype, Some(lanes)))
            }
            Place::Shared { offset, .. } => format!("{element} *{name} = ({element} *)(shared + {offset});"),
            Place::Stack { elements } => format!("{element} {name}[{elements}]{};", self.support.dialect.stack_suffix),
            Place::Scratch { offset } => {
                format!("{element} *{name} = ({element} *)(scratch + {});", self.index(offset))
            }
        });
    }

    fn version(&mut self, body: &[Stmt], is_rare: bool) {
        let outer = self.is_rare;
        self.is_rare |= is_rare;
        self.body(body);
        self.is_rare = outer;
    }

    fn body(&mut self, body: &[Stmt]) {
        let is_matrix =
            |stmt: &Stmt| matches!(stmt, Stmt::Block(block) if matches!(block.teamwork, Teamwork::Matrix(_)));
        let is_cpu = self.support.dialect.gpu.is_none();
        let joins = |stmt: &Stmt| is_matrix(stmt) || is_cpu && matches!(stmt, Stmt::Block(_));
        for run in body.chunk_by(|a, b| joins(a) && joins(b)) {
            match &run[0] {
                first if is_matrix(first) => self.matrix(run),
                Stmt::For(own) => self.for_loop(own.var, &own.start, &own.end, |printer| {
                    printer.read_ahead(own).into_iter().for_each(|line| printer.line(&line));
                    printer.version(&own.body, rare::is_rare_loop(own, body));
                }),
                Stmt::If { condition, then, otherwise } => {
                    self.braces(&format!("if ({})", self.condition(condition)), |printer| printer.body(then));
                    if !otherwise.is_empty() {
                        self.braces("else", |printer| {
                            printer.version(otherwise, rare::seldom_fails(condition, &printer.facts))
                        });
                    }
                }
                Stmt::Allocate { buffers, body: inside } => {
                    let scope = |printer: &mut Self| {
                        buffers.iter().for_each(|&id| printer.declare(id, inside));
                        printer.body(inside);
                    };
                    if body.len() == 1 { scope(self) } else { self.braces("", scope) }
                }
                Stmt::Block(_) if is_cpu => self.blocks(&Stmt::blocks(run)),
                Stmt::Block(block) => self.block_by_lanes(block),
                Stmt::Define { var, from } => {
                    self.line(&format!("const i64 {} = {}[0];", self.var(*var), self.buffers[from.0]))
                }
                Stmt::Sync(sync) => {
                    self.line(&(self.gpu().sync)(*sync, self.kernel.buffers.iter().any(|it| it.swizzled)))
                }
            }
        }
    }

    fn matrix(&mut self, run: &[Stmt]) {
        let steps: Vec<MatrixStep> = Stmt::blocks(run).into_iter().filter_map(MatrixStep::of).collect();
        let lines = (self.gpu().matrix)(&steps, &|buffer, offset| {
            format!("&{}[{}]", self.buffers[buffer.0], self.index(offset))
        });
        self.braces("", |printer| lines.iter().for_each(|line| printer.line(line)));
    }
}
