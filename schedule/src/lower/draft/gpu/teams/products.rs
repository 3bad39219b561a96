//! Adds a product of two tiles to a team's registers: by matrix instructions, or else by each thread's own multiply-adds.

use tenweft_abi::{DType, MatrixInstruction, Scalar};
use tenweft_te::ir::{Builder, Digits, Index, Kind, Op, Value};

use super::tiles::SharedTile;
use super::writer::{Registers, Writer, at, block, store};
use crate::lower::ir::{Access, Axis, Block, LoopKind, MatrixLoops, Stmt, Sync, Teamwork};

/// Without instructions, a thread takes this much of the depth in each step, which is one vector of `f32`.
const STEP_DEPTH: usize = 4;

/// The left factor of a product, which has a block's or a team's rows.
pub(super) enum Left<'a> {
    /// Its lines are the block's rows.
    Tile(&'a SharedTile),
    /// Only a matrix instruction can take such a factor.
    Held(Registers),
}

/// `sums += left · right`.
pub(super) struct Product<'a> {
    pub sums: Registers,
    pub left: Left<'a>,
    pub right: &'a SharedTile,
    /// Whether the right factor's lines are the depth. Otherwise they are the columns.
    pub has_lines_along_depth: bool,
    pub depth: usize,
    pub digits: [Digits; 2],
    pub instruction: Option<&'static MatrixInstruction>,
}

/// One fragment of a team's matrix.
struct Fragment {
    loops: MatrixLoops,
    /// The fragment's first row within the team, and its first column.
    row: usize,
    column: usize,
}

impl Fragment {
    /// All fragments of `registers`, by columns.
    fn all(writer: &mut Writer<'_, '_>, registers: Registers, instruction: &'static MatrixInstruction) -> Vec<Self> {
        let mut axis = |name: &str, count: usize| Axis { var: writer.draft.vars.add(name, count.into()), count };
        let loops = MatrixLoops {
            instruction,
            rows: axis("row", instruction.rows.step),
            columns: axis("column", registers.columns.min(instruction.columns.most)),
            depth: axis("depth", instruction.depth.step),
            holds_left: false,
        };
        let mut fragments = Vec::new();
        for column in (0..registers.columns).step_by(loops.columns.count) {
            for row in (0..writer.spread.rows).step_by(loops.rows.count) {
                fragments.push(Self { loops, row, column });
            }
        }
        fragments
    }

    /// The matrix of `registers` that has this fragment's rows, and starts at `column`. It runs `across`.
    fn in_registers(&self, writer: &Writer<'_, '_>, registers: Registers, column: usize, across: Axis) -> Access {
        let spread = writer.spread;
        let row_in_thread = self.row * spread.row_threads / spread.threads;
        let start = spread.position(registers.columns, &row_in_thread.into(), &spread.runs_per_thread(column).into());
        at(registers.buffer, start * spread.threads + Index::from(self.loops.rows.var) * across.count + across.var)
    }

    fn of(&self, writer: &Writer<'_, '_>, registers: Registers) -> Access {
        self.in_registers(writer, registers, self.column, self.loops.columns)
    }
}

fn by_instruction(builder: Builder<Access>, fragment: Access, value: Value, loops: MatrixLoops) -> Stmt {
    Stmt::Block(Block { teamwork: Teamwork::Matrix(loops), ..block(builder, vec![(fragment, value)]) })
}

/// Sets all of `registers` to 0.
pub(super) fn clear(writer: &mut Writer<'_, '_>, registers: Registers) -> Stmt {
    writer.each_element(registers.columns, |writer, element| {
        vec![writer.set(writer.at(registers, element), Scalar::Int(0))]
    })
}

/// Keeps the compiler from moving the threads' own use of `registers` past an asynchronous instruction that uses them too.
pub(super) fn settle(
    writer: &mut Writer<'_, '_>,
    registers: Registers,
    instruction: &'static MatrixInstruction,
) -> Vec<Stmt> {
    let mut body = Vec::new();
    for fragment in Fragment::all(writer, registers, instruction) {
        let mut builder = Builder::default();
        let elements = fragment.of(writer, registers);
        let value = writer.load(&mut builder, elements.clone());
        body.push(by_instruction(builder, elements, value, fragment.loops));
    }
    body
}

/// Runs all `products`, and waits for them.
pub(super) fn complete(writer: &mut Writer<'_, '_>, products: &[Product<'_>]) -> Vec<Stmt> {
    let mut settled = Vec::new();
    for product in products {
        if let Some(instruction) = product.instruction.filter(|instruction| instruction.is_asynchronous) {
            settled.extend(settle(writer, product.sums, instruction));
        }
    }
    let mut body = settled.clone();
    for product in products {
        body.extend(product.start(writer));
    }
    if !settled.is_empty() {
        body.push(Stmt::Sync(Sync::AwaitProducts(0)));
    }
    body.extend(settled);
    body
}

impl Product<'_> {
    /// An asynchronous instruction goes on after these statements.
    pub fn start(&self, writer: &mut Writer<'_, '_>) -> Vec<Stmt> {
        match self.instruction {
            Some(instruction) => self.by_instructions(writer, instruction),
            None => vec![self.by_threads(writer)],
        }
    }

    fn by_instructions(&self, writer: &mut Writer<'_, '_>, instruction: &'static MatrixInstruction) -> Vec<Stmt> {
        let fragments = Fragment::all(writer, self.sums, instruction);
        let mut body = Vec::new();
        for first_term in (0..self.depth).step_by(instruction.depth.step) {
            for fragment in &fragments {
                let loops = MatrixLoops { holds_left: matches!(self.left, Left::Held(_)), ..fragment.loops };
                let term = Index::from(loops.depth.var) + first_term;
                let left = match self.left {
                    Left::Tile(tile) => tile.at(&(writer.first_row() + fragment.row + loops.rows.var), &term),
                    Left::Held(registers) => fragment.in_registers(writer, registers, first_term, loops.depth),
                };
                let right = self.right_at(&term, &(Index::from(loops.columns.var) + fragment.column));
                let sums = fragment.of(writer, self.sums);
                let mut builder = Builder::default();
                let sum = self.multiply_add(writer, &mut builder, [left, right], sums.clone());
                body.push(by_instruction(builder, sums, sum, loops));
            }
        }
        body
    }

    /// A tile has zeros from the end of the depth up to a whole step.
    fn by_threads(&self, writer: &mut Writer<'_, '_>) -> Stmt {
        let Left::Tile(left) = self.left else { unreachable!("only a matrix instruction takes a factor in registers") };
        writer.repeat("step", self.depth.div_ceil(STEP_DEPTH).into(), LoopKind::Serial, |writer, step| {
            vec![writer.each("depth", STEP_DEPTH, |writer, within_step| {
                let term = step * STEP_DEPTH + within_step;
                vec![writer.each_element(self.sums.columns, |writer, element| {
                    let factors = [left.at(&element.row, &term), self.right_at(&term, &element.column)];
                    let sums = writer.at(self.sums, element);
                    let mut builder = Builder::default();
                    let sum = self.multiply_add(writer, &mut builder, factors, sums.clone());
                    vec![store(builder, vec![(sums, sum)])]
                })]
            })]
        })
    }

    fn right_at(&self, term: &Index, column: &Index) -> Access {
        if self.has_lines_along_depth { self.right.at(term, column) } else { self.right.at(column, term) }
    }

    fn multiply_add(
        &self,
        writer: &Writer<'_, '_>,
        builder: &mut Builder<Access>,
        factors: [Access; 2],
        sum: Access,
    ) -> Value {
        let mut operands = Vec::new();
        for (factor, digits) in factors.into_iter().zip(self.digits) {
            let stored = writer.load(builder, factor);
            operands.push(match digits {
                Digits::Of(DType::F32) => builder.apply(Op::Tf32, DType::F32, &[stored]),
                _ => builder.cast(stored, DType::F32),
            });
        }
        operands.push(builder.push(DType::F32, Kind::Read(sum)));
        builder.apply(Op::Fma, DType::F32, &operands)
    }
}
