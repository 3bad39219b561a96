//! Prints a kernel's signature, loops and buffers.

use std::fmt::Write;

use rustc_hash::FxHashSet;
use tenweft_abi::DType;
use tenweft_schedule::ir::{BufferId, Kernel, Place, Stmt, Teamwork};
use tenweft_te::ir::{Facts, Graph, Index, Int, Var};

use crate::dialect::Gpu;
use crate::interface::{Interface, Parameter};
use crate::names::{Names, sanitized};
use crate::rare;
use crate::support::Support;
use crate::syntax::{Element, Syntax};
use crate::types::Type;

pub(crate) fn symbol(kernel: &Kernel, number: usize) -> String {
    format!("tenweft_{}_{number}", sanitized(&kernel.name.0.replace(", ", "_")))
}

pub(crate) fn print(kernel: &Kernel, number: usize, graph: &Graph, support: Support<'_>) -> String {
    let mut names = Names::default();
    let mut printer = Printer {
        kernel,
        number,
        support,
        syntax: support.dialect.syntax,
        buffers: kernel.buffers.iter().map(|buffer| names.fresh(&buffer.name.0)).collect(),
        sizes: kernel.sizes().iter().map(|size| (size.to_string(), names.fresh(size))).collect(),
        vars: kernel.vars.iter().map(|var| names.fresh(&var.0)).collect(),
        loops: Vec::new(),
        in_registers: vec![false; kernel.buffers.len()],
        magnitudes: vec![Int::MAX; kernel.vars.len()],
        facts: Facts::default(),
        text: String::new(),
        depth: 0,
        temporaries: 0,
        is_rare: false,
    };
    let interface = printer.interface(graph);
    let (signature, first_lines) = (support.dialect.opening)(&interface);
    printer.braces(&signature, |printer| {
        first_lines.iter().for_each(|line| printer.line(line));
        printer.prologue();
        printer.body(&kernel.body);
        support.dialect.gpu.iter().filter_map(|gpu| (gpu.closing)(support.target)).for_each(|line| printer.line(line));
    });
    format!("\n{}{}", printer.syntax.declarations(&interface, &printer.text), printer.text)
}

pub(crate) struct Printer<'a> {
    pub kernel: &'a Kernel,
    number: usize,
    pub support: Support<'a>,
    pub syntax: &'static dyn Syntax,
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

impl<'a> Printer<'a> {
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
        let dtype = self.limit_var(var, self.magnitude(start).max(self.magnitude(end)));
        let (name, last) = (self.var(var), self.index_as(end, dtype));
        let first = self.syntax.variable(dtype.into(), name, Some(&self.index_as(start, dtype)));
        self.braces(&format!("for ({first} {name} < {last}; {name}++)"), |printer| {
            printer.loops.push((var, printer.facts.maximum(end).filter(|&count| count > 0)));
            printer.facts.declare(var, start, end);
            inside(printer);
            printer.loops.pop();
        });
    }

    /// The element of a buffer at a `position` of this dtype, or so many `lanes` from there on.
    pub fn element_at(&self, id: BufferId, (position, index): (String, DType), lanes: Option<usize>) -> Element<'_> {
        let (buffer, name) = (&self.kernel.buffers[id.0], &self.buffers[id.0]);
        Element { kernel: self.number, buffer, name, position, index, own: Type::stored(buffer.dtype, lanes) }
    }

    pub fn element(&self, id: BufferId, offset: &Index, lanes: Option<usize>) -> Element<'_> {
        self.element_at(id, (self.position(id, offset), self.dtype_of(offset)), lanes)
    }

    /// Prints a name for a value.
    pub fn define(&mut self, own: Type, name: &str, value: &str) {
        self.line(&self.syntax.define(own, name, value));
    }

    fn gpu(&self) -> &'a Gpu {
        self.support.dialect.gpu.as_ref().expect("`lower` gives threads only to a GPU's kernels")
    }

    fn interface(&self, graph: &Graph) -> Interface<'a> {
        let blocks = Stmt::blocks(&self.kernel.body);
        let used: FxHashSet<BufferId> = blocks.iter().flat_map(|block| block.accesses()).map(|it| it.buffer).collect();
        let buffers = self.kernel.buffers.iter().zip(&self.buffers).enumerate();
        let arguments = buffers.filter_map(|(id, (it, name))| Parameter::of(it, name, used.contains(&BufferId(id))));
        let sizes = self.sizes.iter().map(|(size, name)| Parameter {
            c_type: "const i64 ".to_owned(),
            name: name.clone(),
            position: graph.size_position(size),
            is_used: true,
        });
        Interface {
            kernel: self.kernel,
            number: self.number,
            symbol: symbol(self.kernel, self.number),
            names: self.buffers.clone(),
            arguments: arguments.collect(),
            sizes: sizes.collect(),
            bindings: self.kernel.bindings(self.support.target.limits().buffers),
        }
    }

    fn define_var(&mut self, var: Var, dtype: DType, value: &str) {
        self.line(&self.syntax.define(dtype.into(), self.var(var), value));
    }

    fn prologue(&mut self) {
        for (axis, thread) in self.kernel.threads.iter().enumerate() {
            if let Some((var, count)) = *thread {
                let dtype = self.limit_var(var, count as Int);
                self.define_var(var, dtype, self.gpu().thread_index[axis]);
                self.facts.declare(var, &0.into(), &count.into());
            }
        }
        // There are tasks only if no extent is 0. A GPU has fewer than 2^31.
        for (position, (var, extent)) in self.kernel.grid.iter().enumerate().rev() {
            let dtype = self.limit_var(*var, self.magnitude(extent).min(i32::MAX.into()));
            let extent = match extent.as_constant() {
                // WGSL refuses a division by 0 even where it never runs.
                Some(number) => number.max(1).to_string(),
                None => self.syntax.convert(dtype.into(), &self.index(extent)),
            };
            if position == 0 {
                self.define_var(*var, dtype, "task");
            } else {
                self.define_var(*var, dtype, &format!("task % {extent}"));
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
        let line = match (&buffer.place, vectors) {
            (_, Some((lanes, count))) => Some(format!("{} {name}[{count}];", Type::stored(buffer.dtype, Some(lanes)))),
            (Place::Scratch { offset }, _) => {
                Some(format!("{element} *{name} = ({element} *)(scratch + {});", self.index(offset)))
            }
            _ => self.syntax.allocate(buffer, name),
        };
        line.iter().for_each(|line| self.line(line));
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
                first if is_matrix(first) => self.matrix_blocks(run),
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
                Stmt::Define { var, from, is_usually_zero } => {
                    let mut value = self.syntax.load(&self.element(*from, &0.into(), None));
                    if *is_usually_zero && is_cpu {
                        value = format!("__builtin_expect({value}, 0)");
                    }
                    self.define_var(*var, DType::I64, &value)
                }
                Stmt::Sync(sync) => {
                    let has_warpgroups = self.kernel.buffers.iter().any(|it| it.swizzled);
                    (self.gpu().sync)(self.gpu(), *sync, has_warpgroups).iter().for_each(|line| self.line(line))
                }
            }
        }
    }
}
