//! A team's matrices in registers, and the loops in which each thread walks its own elements of them.

use tenweft_abi::{DType, Scalar};
use tenweft_te::ir::{Builder, Code, Index, Kind, Value, Var};

use crate::lower::draft::{Draft, DraftKernel};
use crate::lower::ir::{Access, Axis, Block, BufferId, For, LoopKind, Stmt};
use crate::schedule::StageId;
use crate::teams::Spread;

/// Makes the statements of one kernel. The threads of a team lie along x, and the teams along y.
pub(super) struct Writer<'w, 'a> {
    pub draft: &'w mut Draft<'a>,
    pub spread: Spread,
    thread: Axis,
    team: Axis,
}

/// A matrix with a team's rows, of which each thread holds its own elements.
#[derive(Clone, Copy)]
pub(super) struct Registers {
    pub buffer: BufferId,
    pub columns: usize,
}

/// One of a thread's elements of a matrix.
pub(super) struct Element {
    pub row_in_thread: Index,
    run_in_thread: Index,
    /// The position within the run.
    lane: Index,
    /// The row within the block.
    pub row: Index,
    pub column: Index,
}

impl<'w, 'a> Writer<'w, 'a> {
    pub fn new(draft: &'w mut Draft<'a>, spread: Spread, teams: usize) -> Self {
        let thread = Axis { var: draft.vars.add("thread", spread.threads.into()), count: spread.threads };
        let team = Axis { var: draft.vars.add("team", teams.into()), count: teams };
        Self { draft, spread, thread, team }
    }

    pub fn kernel(self, root: StageId, grid: Vec<Var>, body: Vec<Stmt>) -> DraftKernel {
        let teams = (self.team.count > 1).then_some(self.team);
        DraftKernel { stage: root, grid, threads: [Some(self.thread), teams, None], body }
    }

    /// The thread's number within its team.
    pub fn thread(&self) -> Index {
        self.thread.var.into()
    }

    pub fn team(&self) -> Index {
        if self.team.count > 1 { self.team.var.into() } else { 0.into() }
    }

    pub fn block_threads(&self) -> usize {
        self.team.count * self.thread.count
    }

    /// The team's first row within the block.
    pub fn first_row(&self) -> Index {
        self.team() * self.spread.rows
    }

    pub fn registers(&mut self, name: &str, dtype: DType, columns: usize) -> Registers {
        let elements = self.spread.elements_per_thread(columns) * self.spread.threads;
        let buffer = self.draft.buffers.add(name, dtype, vec![elements.into()]);
        self.draft.buffers[buffer].holders = self.spread.threads;
        Registers { buffer, columns }
    }

    /// A register for each of a thread's rows.
    pub fn row_registers(&mut self, name: &str, dtype: DType) -> BufferId {
        self.draft.buffers.add(name, dtype, vec![self.spread.rows_per_thread().into()])
    }

    pub fn at(&self, registers: Registers, element: &Element) -> Access {
        let position =
            self.spread.position(registers.columns, &element.row_in_thread, &element.run_in_thread) + &element.lane;
        at(registers.buffer, position)
    }

    /// A loop of this `kind` over `0..end`, around what `body` makes for its variable.
    pub fn repeat(
        &mut self,
        name: &str,
        end: Index,
        kind: LoopKind,
        body: impl FnOnce(&mut Self, Index) -> Vec<Stmt>,
    ) -> Stmt {
        let var = self.draft.vars.add(name, end.clone());
        Stmt::For(For::new(var, end, kind, body(self, var.into())))
    }

    /// A loop that is written out.
    pub fn each(&mut self, name: &str, count: usize, body: impl FnOnce(&mut Self, Index) -> Vec<Stmt>) -> Stmt {
        self.repeat(name, count.into(), LoopKind::Registers(count), body)
    }

    pub fn each_row(&mut self, body: impl FnOnce(&mut Self, Index) -> Vec<Stmt>) -> Stmt {
        self.each("row", self.spread.rows_per_thread(), body)
    }

    /// The loops over a thread's elements of a matrix with so many `columns`.
    pub fn each_element(&mut self, columns: usize, body: impl FnOnce(&mut Self, &Element) -> Vec<Stmt>) -> Stmt {
        self.each_run(columns, LoopKind::Registers(self.spread.run), body)
    }

    /// Like [`Self::each_element`], with a loop of this `kind` within each run.
    pub fn each_run(
        &mut self,
        columns: usize,
        kind: LoopKind,
        body: impl FnOnce(&mut Self, &Element) -> Vec<Stmt>,
    ) -> Stmt {
        let spread = self.spread;
        self.each("run", spread.runs_per_thread(columns), |writer, run_in_thread| {
            vec![writer.each_row(|writer, row_in_thread| {
                vec![writer.repeat("lane", spread.run.into(), kind, |writer, lane| {
                    let row = writer.first_row() + spread.row(&writer.thread(), &row_in_thread);
                    let column = spread.column(&writer.thread(), &run_in_thread) + &lane;
                    body(writer, &Element { row_in_thread, run_in_thread, lane, row, column })
                })]
            })]
        })
    }

    pub fn load(&self, builder: &mut Builder<Access>, access: Access) -> Value {
        builder.push(self.draft.buffers[access.buffer].dtype, Kind::Read(access))
    }

    /// The block that stores `value`.
    pub fn set(&self, access: Access, value: Scalar) -> Stmt {
        let mut builder = Builder::default();
        let value = builder.push(self.draft.buffers[access.buffer].dtype, Kind::Constant(value));
        store(builder, vec![(access, value)])
    }
}

/// The element at `offset` of a buffer with one dimension.
pub(super) fn at(buffer: BufferId, offset: impl Into<Index>) -> Access {
    Access::new(buffer, vec![offset.into()])
}

/// The block that stores each value in the place beside it.
pub(super) fn block(builder: Builder<Access>, stores: Vec<(Access, Value)>) -> Block {
    let (stores, values) = stores.into_iter().unzip();
    Block::new(builder.finish(values), stores, 0)
}

pub(super) fn store(builder: Builder<Access>, stores: Vec<(Access, Value)>) -> Stmt {
    Stmt::Block(block(builder, stores))
}

/// Adds `code` to `builder`, and gives the value of each node. `given` may add another value in place of a node.
pub(super) fn add_code(
    builder: &mut Builder<Access>,
    code: &Code<Access>,
    mut given: impl FnMut(&mut Builder<Access>, Value) -> Option<Value>,
) -> Vec<Value> {
    let mut values = Vec::new();
    for (position, node) in code.nodes.iter().enumerate() {
        let value = given(builder, Value(position));
        let value = value.unwrap_or_else(|| {
            builder.copy(node, &values, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone()))
        });
        values.push(value);
    }
    values
}
