//! The loop IR as text.

use std::fmt;

use tenweft_abi::list;
use tenweft_abi::plan::Argument;
use tenweft_te::ir::{Atom, Index, Kind, Var};

use super::Program;
use super::ir::{Access, Block, BufferId, Kernel, Stmt, Sync, Teamwork};

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (number, kernel) in self.kernels.iter().enumerate() {
            let grid = list(kernel.grid.iter().map(|(var, extent)| format!("{} in 0..{extent}", kernel.var(*var))));
            let threads =
                list(kernel.threads.iter().flatten().map(|(var, count)| format!("{} in 0..{count}", kernel.var(*var))));
            let threads = if threads.is_empty() { threads } else { format!(", threads [{threads}]") };
            writeln!(f, "kernel {number} ({}), tasks [{grid}]{threads}:", kernel.name.0)?;
            kernel.print(f, &kernel.body, 2)?;
        }
        for (name, phase) in [("bind", &self.bind), ("call", &self.call)] {
            let arguments = |all: &[Argument]| list(all.iter().map(argument));
            let mut exchanges = phase.exchanges.iter().peekable();
            for position in 0..=phase.launches.len() {
                while let Some(exchange) = exchanges.next_if(|exchange| exchange.position == position) {
                    writeln!(f, "{name}: {}({})", exchange.collective, arguments(&exchange.arguments))?;
                }
                if let Some(launch) = phase.launches.get(position) {
                    writeln!(f, "{name}: kernel {}({})", launch.kernel, arguments(&launch.arguments))?;
                }
            }
        }
        Ok(())
    }
}

impl Kernel {
    fn var(&self, var: Var) -> String {
        format!("{}.{}", self.vars[var.0 as usize].0, var.0)
    }

    fn buffer(&self, id: BufferId) -> String {
        format!("{}.{}", self.buffers[id.0].name.0, id.0)
    }

    fn index(&self, index: &Index) -> String {
        index.print(&|atom| if let Atom::Var(var) = atom { Some(self.var(*var)) } else { None })
    }

    fn access(&self, access: &Access) -> String {
        let checks: String = access.checks.iter().map(|check| format!(" if {} >= 0", self.index(check))).collect();
        format!("{}[{}{checks}]", self.buffer(access.buffer), self.index(access.offset()))
    }

    fn print(&self, f: &mut fmt::Formatter<'_>, body: &[Stmt], indent: usize) -> fmt::Result {
        let mut section = |heading: String, body: &[Stmt]| {
            writeln!(f, "{:indent$}{heading}", "")?;
            self.print(f, body, indent + 2)
        };
        for stmt in body {
            match stmt {
                Stmt::For(own) => section(
                    format!("for {} in {}..{}:", self.var(own.var), self.index(&own.start), self.index(&own.end)),
                    &own.body,
                )?,
                Stmt::If { condition, then, otherwise } => {
                    section(format!("if {} >= 0:", self.index(condition)), then)?;
                    if !otherwise.is_empty() {
                        section("else:".to_owned(), otherwise)?;
                    }
                }
                Stmt::Allocate { buffers, body } => {
                    section(format!("with {}:", list(buffers.iter().map(|&id| self.buffer(id)))), body)?
                }
                Stmt::Define { var, from, .. } => {
                    section(format!("{} = {}[0]", self.var(*var), self.buffer(*from)), &[])?
                }
                Stmt::Sync(Sync::Barrier) => section("barrier".to_owned(), &[])?,
                Stmt::Sync(Sync::CommitCopies) => section("commit copies".to_owned(), &[])?,
                Stmt::Sync(Sync::AwaitCopies(left)) => section(format!("await copies but {left}"), &[])?,
                Stmt::Sync(Sync::AwaitProducts(left)) => section(format!("await products but {left}"), &[])?,
                Stmt::Block(block) => self.block(block).into_iter().try_for_each(|line| section(line, &[]))?,
            }
        }
        Ok(())
    }

    /// A value gets a line of its own if it is shared or long.
    fn block(&self, block: &Block) -> Vec<String> {
        let (mut lines, mut texts) = (Vec::new(), Vec::<String>::new());
        for (node, uses) in block.code.nodes.iter().zip(block.code.use_counts()) {
            let text = match &node.kind {
                Kind::Constant(value) => value.to_string(),
                Kind::Index(index) => self.index(index),
                Kind::Holds(condition) => format!("{} >= 0", self.index(condition)),
                Kind::Read(load) => self.access(load),
                Kind::Lookup(load, offset) => format!("lookup({}, {})", self.access(load), texts[offset.0]),
                Kind::Apply(op, operands) => format!("{}({})", op.name(), list(operands.iter().map(|it| &texts[it.0]))),
            };
            if text.len() > 120 || uses > 1 && !matches!(node.kind, Kind::Constant(_)) {
                lines.push(format!("%{}: {} = {text}", texts.len(), node.dtype));
                texts.push(format!("%{}", texts.len()));
            } else {
                texts.push(text);
            }
        }
        let lanes =
            block.lanes.map(|(var, count)| format!("  for {} in {count} lanes", self.var(var))).unwrap_or_default();
        let lanes = match block.teamwork {
            Teamwork::None => lanes,
            Teamwork::Shuffle(distance) => format!("  from thread ^ {distance}"),
            Teamwork::Atomic => "  added atomically".to_owned(),
            Teamwork::Matrix(matrix) => {
                format!(
                    "  as a matrix of {}",
                    list(matrix.axes().map(|axis| format!("{} in {}", self.var(axis.var), axis.count)))
                )
            }
        };
        let stores = block.stores.iter().zip(&block.code.results);
        lines.extend(stores.map(|(store, value)| format!("{} = {}{lanes}", self.access(store), texts[value.0])));
        lines
    }
}

/// `input(0)+64`. An offset that depends on run-time sizes shows as `+sizes`.
fn argument(argument: &Argument) -> String {
    let mut text = format!("{:?}", argument.storage).to_lowercase();
    if argument.offset != 0 {
        text += &format!("{:+}", argument.offset);
    }
    if argument.sized_offset.is_some() {
        text += "+sizes";
    }
    text
}
