//! The pass `transposes`: four vector accesses whose lanes lie apart, but which lie side by side in each lane, become one
//! transpose in registers. Each would otherwise go lane by lane.
//!
//! ```text
//! y[lane] = x[100 * lane]                     declare column.5, and .6, .7 and .8
//! y[8 + lane] = x[100 * lane + 1]             transpose column.5, .6, .7, .8 from rows 0..8 of x[0], 100 apart
//! y[16 + lane] = x[100 * lane + 2]            y[lane] = column.5[lane]
//! y[24 + lane] = x[100 * lane + 3]            y[8 + lane] = column.6[lane]
//!                                             ...
//! ```
//!
//! The pass looks at one run of blocks at a time. Loads move up to the first block that needs one of them, and stores down to
//! the end of the run, so it leaves alone a buffer that the run both reads and writes.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use tenweft_abi::{DType, Result, Target};
use tenweft_te::ir::{Index, Int, Kind};

use crate::lower::ir::{Access, Block, Buffer, BufferId, Kernel, Label, Mask, Place, Stmt, Transpose};

/// The shuffles work within pieces of 128 bits, so a vector must have at least one.
const MIN_VECTOR_BYTES: usize = 16;

pub(crate) fn run(kernel: &mut Kernel, target: &Target) -> Result<()> {
    Transposes { buffers: &mut kernel.buffers, target }.body(&mut kernel.body, false);
    Ok(())
}

/// What the accesses of a transpose have in common. Each lane is a row of a matrix, and each access a column.
#[derive(PartialEq, Eq, Hash)]
struct Rows {
    buffer: BufferId,
    is_store: bool,
    lanes: usize,
    /// The offset of lane 0, without its constant. That constant is the number of the column.
    start: Index,
    stride: Index,
    mask: Mask,
}

/// An access of the block at a `position` in the run.
struct Use {
    position: usize,
    access: Access,
}

/// The uses of each column, by the column's number.
type Columns = BTreeMap<Int, Vec<Use>>;

struct Transposes<'a> {
    buffers: &'a mut Vec<Buffer>,
    target: &'a Target,
}

/// Blocks that follow each other, perhaps with fences between them, and the statements to add around them.
struct Run {
    statements: Vec<Stmt>,
    /// What goes before each statement.
    before: Vec<Vec<Stmt>>,
    after: Vec<Stmt>,
    is_rare: bool,
}

impl Transposes<'_> {
    fn body(&mut self, body: &mut Vec<Stmt>, is_rare: bool) {
        let mut run = Vec::new();
        for mut stmt in std::mem::take(body) {
            if matches!(stmt, Stmt::Block(_) | Stmt::Fence(_)) {
                run.push(stmt);
                continue;
            }
            body.extend(self.rewrite_run(std::mem::take(&mut run), is_rare));
            match &mut stmt {
                Stmt::For(for_loop) => self.body(&mut for_loop.body, is_rare || for_loop.is_rare),
                Stmt::If(branch) => {
                    self.body(&mut branch.then, is_rare);
                    self.body(&mut branch.otherwise, is_rare || branch.seldom_fails);
                }
                Stmt::Allocate(allocate) => self.body(&mut allocate.body, is_rare),
                _ => {}
            }
            body.push(stmt);
        }
        body.extend(self.rewrite_run(run, is_rare));
    }

    fn rewrite_run(&mut self, statements: Vec<Stmt>, is_rare: bool) -> Vec<Stmt> {
        let matrices = self.strided_accesses(&statements);
        if matrices.is_empty() {
            return statements;
        }
        let mut run = Run { before: vec![Vec::new(); statements.len()], statements, after: Vec::new(), is_rare };
        for (rows, columns) in &matrices {
            self.transpose(&mut run, rows, columns);
        }
        let mut rewritten = Vec::new();
        for (before, stmt) in run.before.into_iter().zip(run.statements) {
            rewritten.extend(before);
            rewritten.push(stmt);
        }
        rewritten.extend(run.after);
        rewritten
    }

    /// The accesses whose lanes lie evenly apart, in buffers that the run only reads or only writes.
    fn strided_accesses(&self, run: &[Stmt]) -> IndexMap<Rows, Columns> {
        let mut matrices: IndexMap<Rows, Columns> = IndexMap::new();
        for (position, stmt) in run.iter().enumerate() {
            let Stmt::Block(block) = stmt else { continue };
            let loads = block.direct_loads().map(|load| (load, false));
            let stores = block.stores.iter().map(|store| (store, true));
            for (access, is_store) in loads.chain(stores) {
                if let Some((rows, column)) = self.as_column(block, access, is_store) {
                    let uses = matrices.entry(rows).or_default().entry(column).or_default();
                    uses.push(Use { position, access: access.clone() });
                }
            }
        }
        matrices.retain(|rows, _| {
            let blocks = || run.iter().filter_map(Stmt::as_block);
            !(blocks().any(|block| block.reads(rows.buffer)) && blocks().any(|block| block.writes(rows.buffer)))
        });
        matrices
    }

    /// The matrix that `access` is a column of, and the column's number, if a transpose can move that column.
    fn as_column(&self, block: &Block, access: &Access, is_store: bool) -> Option<(Rows, Int)> {
        let lanes = block.lanes?;
        let dtype = self.buffers[access.buffer.0].dtype;
        let fits_register = (MIN_VECTOR_BYTES..=self.target.vector_bytes()).contains(&(lanes.count * dtype.bytes()));
        if !matches!(dtype, DType::F32 | DType::I32) || !fits_register {
            return None;
        }
        let stride = access.offset().stride(lanes.var).filter(|stride| !stride.is(0) && !stride.is(1))?;
        let mask = Mask::of(&access.checks, lanes).filter(|mask| mask.uniform.is_empty())?;
        let first_lane = access.offset().with(lanes.var, 0);
        let column = first_lane.constant();
        Some((
            Rows { buffer: access.buffer, is_store, lanes: lanes.count, start: first_lane - column, stride, mask },
            column,
        ))
    }

    /// Adds the transposes of one matrix to `run`, and points the blocks at their vectors.
    fn transpose(&mut self, run: &mut Run, rows: &Rows, columns: &Columns) {
        let mut vector_of_column: BTreeMap<Int, BufferId> = BTreeMap::new();
        for first in first_columns(columns) {
            let numbers: [Int; Transpose::COLUMNS] = std::array::from_fn(|step| first + step as Int);
            let uses = numbers.iter().flat_map(|number| &columns[number]);
            let first_use = uses.map(|column_use| column_use.position).min().unwrap_or(0);

            // Where two transposes overlap, both store the same vector, and the second loads into a vector that nothing reads.
            let vectors = numbers.map(|number| match vector_of_column.get(&number) {
                Some(&vector) if rows.is_store => vector,
                _ => {
                    let vector = self.add_vector(rows);
                    run.before[first_use].push(Stmt::Declare(vector));
                    vector_of_column.entry(number).or_insert(vector);
                    vector
                }
            });
            let transpose = Stmt::Transpose(Box::new(Transpose {
                is_store: rows.is_store,
                buffer: rows.buffer,
                start: &rows.start + first,
                stride: rows.stride.clone(),
                mask: rows.mask.clone(),
                columns: vectors,
                is_rare: run.is_rare,
            }));
            if rows.is_store {
                run.after.push(transpose);
            } else {
                run.before[first_use].push(transpose);
            }
        }

        for (number, vector) in vector_of_column {
            for Use { position, access } in &columns[&number] {
                if let Stmt::Block(block) = &mut run.statements[*position] {
                    redirect(block, access, vector);
                }
            }
        }
    }

    fn add_vector(&mut self, rows: &Rows) -> BufferId {
        let dtype = self.buffers[rows.buffer.0].dtype;
        self.buffers.push(Buffer::new(Label("column".to_owned()), dtype, Place::Vector { lanes: rows.lanes }));
        BufferId(self.buffers.len() - 1)
    }
}

/// The first column of each transpose. The last transpose of a stretch of columns overlaps the one before, if it must.
fn first_columns(columns: &Columns) -> Vec<Int> {
    let numbers: Vec<Int> = columns.keys().copied().collect();
    let mut firsts = Vec::new();
    for stretch in numbers.chunk_by(|a, b| a + 1 == *b) {
        let Some(last_start) = stretch.len().checked_sub(Transpose::COLUMNS) else { continue };
        for start in (0..stretch.len()).step_by(Transpose::COLUMNS) {
            firsts.push(stretch[start.min(last_start)]);
        }
    }
    firsts
}

/// Makes the block use `vector` in place of the access `old`.
fn redirect(block: &mut Block, old: &Access, vector: BufferId) {
    let Some(lanes) = block.lanes else { unreachable!("only a vector block has columns") };
    let loads = block.code.nodes.iter_mut().filter_map(|node| match &mut node.kind {
        Kind::Read(load) => Some(load),
        _ => None,
    });
    for access in loads.chain(&mut block.stores) {
        if access == old {
            *access = Access::new(vector, vec![lanes.var.into()]);
        }
    }
}
