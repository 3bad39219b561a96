//! The loop IR as text, which `tenweft show --emit ir` prints. A variable or a buffer shows as its name and its number: `row.0`.

use tenweft_abi::list;
use tenweft_te::ir::{Atom, Index, Kind, Var};

use super::{
    Access, Allocate, Block, BufferId, Fence, For, If, Kernel, LoopKind, Place, Stmt, Sync, Teamwork, Transpose,
};

/// A longer value gets a line of its own.
const MAX_VALUE_CHARS: usize = 120;

/// The text of all `kernels`, numbered from 0.
pub(crate) fn listing(kernels: &[Kernel]) -> String {
    let mut text = String::new();
    for (number, kernel) in kernels.iter().enumerate() {
        let mut printer = Printer { kernel, text: &mut text, depth: 0 };
        let heading = printer.heading(number);
        printer.section(&heading, &kernel.body);
    }
    text
}

struct Printer<'a> {
    kernel: &'a Kernel,
    text: &'a mut String,
    depth: usize,
}

impl Printer<'_> {
    fn line(&mut self, line: &str) {
        self.text.extend([&"  ".repeat(self.depth), line, "\n"]);
    }

    fn section(&mut self, heading: &str, body: &[Stmt]) {
        self.line(&format!("{heading}:"));
        self.depth += 1;
        for stmt in body {
            self.stmt(stmt);
        }
        self.depth -= 1;
    }

    fn heading(&self, number: usize) -> String {
        let kernel = self.kernel;
        let grid = list(kernel.grid.iter().map(|axis| format!("{} in 0..{}", self.var(axis.var), axis.extent)));
        let mut heading = format!("kernel {number} ({}), tasks [{grid}]", kernel.name.0);
        let threads =
            kernel.threads.iter().flatten().map(|axis| format!("{} in 0..{}", self.var(axis.var), axis.count));
        let threads = list(threads);
        if !threads.is_empty() {
            heading += &format!(", threads [{threads}]");
        }
        heading
    }

    fn var(&self, var: Var) -> String {
        let name = self.kernel.vars.get(var.0 as usize).map_or("?", |label| &label.0);
        format!("{name}.{}", var.0)
    }

    fn buffer(&self, id: BufferId) -> String {
        let name = self.kernel.buffers.get(id.0).map_or("?", |buffer| &buffer.name.0);
        format!("{name}.{}", id.0)
    }

    fn index(&self, index: &Index) -> String {
        index.print(&|atom| match atom {
            Atom::Var(var) => Some(self.var(*var)),
            _ => None,
        })
    }

    fn access(&self, access: &Access) -> String {
        let indices = list(access.indices.iter().map(|index| self.index(index)));
        let checks: String = access.checks.iter().map(|check| format!(" if {} >= 0", self.index(check))).collect();
        format!("{}[{indices}{checks}]", self.buffer(access.buffer))
    }

    fn stmt(&mut self, stmt: &Stmt) {
        match stmt {
            Stmt::For(for_loop) => self.section(&self.loop_heading(for_loop), &for_loop.body),
            Stmt::If(If { condition, then, otherwise, seldom_fails }) => {
                self.section(&format!("if {} >= 0", self.index(condition)), then);
                if !otherwise.is_empty() {
                    self.section(if *seldom_fails { "else, rarely" } else { "else" }, otherwise);
                }
            }
            Stmt::Allocate(allocate) => {
                let buffers = list(allocate.buffers.iter().map(|&id| self.allocated(id, allocate)));
                self.section(&format!("with {buffers}"), &allocate.body);
            }
            Stmt::Block(block) => self.block(block),
            Stmt::Define { var, from, .. } => self.line(&format!("{} = {}[0]", self.var(*var), self.buffer(*from))),
            Stmt::Sync(Sync::Barrier) => self.line("barrier"),
            Stmt::Sync(Sync::CommitCopies) => self.line("commit copies"),
            Stmt::Sync(Sync::AwaitCopies(left)) => self.line(&format!("await copies but {left}")),
            Stmt::Sync(Sync::AwaitProducts(left)) => self.line(&format!("await products but {left}")),
            Stmt::Call(call) => {
                let addresses = call.accesses().map(|access| self.access(access));
                let numbers = call.numbers.iter().map(|number| self.index(number));
                self.line(&format!("{}({})", call.routine, list(addresses.chain(numbers))));
            }
            Stmt::Fetch { buffer, offset } => {
                self.line(&format!("fetch {}[{}]", self.buffer(*buffer), self.index(offset)))
            }
            Stmt::Fence(Fence::KeepOrder) => self.line("keep order"),
            Stmt::Fence(Fence::ForgetLoads) => self.line("forget loads"),
            Stmt::Declare(vector) => self.line(&format!("declare {}", self.buffer(*vector))),
            Stmt::Transpose(transpose) => self.transpose(transpose),
        }
    }

    fn loop_heading(&self, for_loop: &For) -> String {
        let For { var, start, end, kind, is_rare, .. } = for_loop;
        let mut heading = format!("for {} in {}..{}", self.var(*var), self.index(start), self.index(end));
        match kind {
            LoopKind::Serial => {}
            LoopKind::Unrolled(_) | LoopKind::Registers(_) => heading += ", unrolled",
            LoopKind::Tensorized(_) => heading += ", tensorized",
            LoopKind::Lanes(count) => heading += &format!(", as {count} lanes"),
        }
        if *is_rare {
            heading += ", rarely";
        }
        heading
    }

    fn allocated(&self, id: BufferId, allocate: &Allocate) -> String {
        let name = self.buffer(id);
        if let Some(array) = allocate.in_registers.iter().find(|array| array.buffer == id) {
            return format!("{name} in {}", tenweft_abi::count(array.length, "register"));
        }
        match self.kernel.buffers.get(id.0).map(|buffer| &buffer.place) {
            Some(Place::Shared { offset, bytes }) => format!("{name} in shared[{offset}..{}]", offset + bytes),
            _ => name,
        }
    }

    fn transpose(&mut self, transpose: &Transpose) {
        let columns = list(transpose.columns.map(|column| self.buffer(column)));
        let rows = format!(
            "rows {}..{} of {}[{}], {} apart",
            self.index(&transpose.mask.first),
            self.index(&transpose.mask.end),
            self.buffer(transpose.buffer),
            self.index(&transpose.start),
            self.index(&transpose.stride),
        );
        let direction = if transpose.is_store { "into" } else { "from" };
        let rarity = if transpose.is_rare { ", rarely" } else { "" };
        self.line(&format!("transpose {columns} {direction} {rows}{rarity}"));
    }

    /// A value gets a line of its own if it is long or has several uses.
    fn block(&mut self, block: &Block) {
        let mut values: Vec<String> = Vec::new();
        for (node, uses) in block.code.nodes.iter().zip(block.code.use_counts()) {
            let mut text = self.value(&node.kind, &values);
            let is_shared = uses > 1 && !matches!(node.kind, Kind::Constant(_));
            if is_shared || text.len() > MAX_VALUE_CHARS {
                let name = format!("%{}", values.len());
                self.line(&format!("{name}: {} = {text}", node.dtype));
                text = name;
            }
            values.push(text);
        }
        let manner = self.manner(block);
        for (store, result) in block.stores.iter().zip(&block.code.results) {
            self.line(&format!("{} = {}{manner}", self.access(store), values[result.0]));
        }
    }

    fn value(&self, kind: &Kind<Access>, earlier: &[String]) -> String {
        match kind {
            Kind::Constant(value) => value.to_string(),
            Kind::Index(index) => self.index(index),
            Kind::Holds(condition) => format!("{} >= 0", self.index(condition)),
            Kind::Read(load) => self.access(load),
            Kind::Lookup(load, offset) => format!("lookup({}, {})", self.access(load), earlier[offset.0]),
            Kind::Apply(op, operands) => {
                format!("{}({})", op.name(), list(operands.iter().map(|operand| &earlier[operand.0])))
            }
        }
    }

    /// Says how lanes or threads run the block.
    fn manner(&self, block: &Block) -> String {
        match (block.teamwork, block.lanes) {
            (Teamwork::None, None) => String::new(),
            (Teamwork::None, Some(lanes)) => format!("  for {} in {} lanes", self.var(lanes.var), lanes.count),
            (Teamwork::Shuffle(distance), _) => format!("  from thread ^ {distance}"),
            (Teamwork::Colliding, _) => "  whichever thread is last".to_owned(),
            (Teamwork::Atomic(reducer), _) => format!("  {} atomically", reducer.verb()),
            (Teamwork::Tile(axes), _) => {
                format!(
                    "  as a matrix of {}",
                    list(axes.map(|axis| format!("{} in {}", self.var(axis.var), axis.count)))
                )
            }
            (Teamwork::Matrix(matrix), _) => {
                let axes = list(matrix.axes().map(|axis| format!("{} in {}", self.var(axis.var), axis.count)));
                format!("  by {}, as a matrix of {axes}", matrix.instruction.name)
            }
        }
    }
}
