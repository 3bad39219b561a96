//! Reads a finished matrix block as one step of a matrix instruction, and checks its tiles against the instruction's layouts.
//!
//! With `i`, `j` and `k` as the rows, columns and depth, the kinds of step are:
//!
//! ```text
//! tile[16 * i + j] = 0                                                      clear
//! tile[16 * i + j] = fma(a[40 * i + k], b[24 * k + j], tile[16 * i + j])    multiply: both row-major, strides 40 and 24
//! c[16 * i + j] = tile[16 * i + j]                                          store
//! tile[16 * i + j] = tile[16 * i + j]                                       settle
//! ```
//!
//! A buffer of fragments is shared out among a team's threads. An ordinary block may touch it too, and then counts only the
//! elements that its own thread holds.

use tenweft_abi::{MatrixInstruction, TileLayout};
use tenweft_te::ir::{Factor, Index, Int, Kind, Op};

use super::{Access, Axis, Block, BufferId, MatrixLoops};

/// One instruction on one fragment of an accumulator.
pub struct MatrixStep {
    /// The row of the target's table.
    pub instruction: &'static MatrixInstruction,
    /// The accumulator.
    pub buffer: BufferId,
    /// Where the fragment starts among each thread's elements.
    pub start: Index,
    /// How many of the fragment's elements each thread holds.
    pub length: usize,
    /// How many columns the fragment has.
    pub columns: usize,
    /// What is done to the fragment.
    pub operation: Operation,
}

/// What is done to a fragment.
pub enum Operation {
    /// Sets the fragment to 0.
    Clear,
    /// Changes no value, but keeps the GPU's compiler from moving a use of the fragment past an asynchronous product.
    Settle,
    /// Adds a product to the fragment.
    Multiply {
        /// The tile of rows by depth.
        left: Tile,
        /// Whether that tile is a fragment. Its start then counts a thread's own elements.
        holds_left: bool,
        /// The tile of depth by columns.
        right: Tile,
    },
    /// Stores the fragment.
    Store(Tile),
}

/// A matrix in memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Tile {
    /// The buffer that holds the matrix.
    pub buffer: BufferId,
    /// The offset of the first element.
    pub start: Index,
    /// Whether neighbours in a row, rather than in a column, are neighbours in memory.
    pub is_row_major: bool,
    /// The elements from one row or column to the next, or in a layout with panels from one panel to the next.
    pub stride: usize,
}

impl MatrixStep {
    /// Returns `None` if the block is no matrix block, or does not suit its instruction. `lower` refuses the latter.
    pub fn of(block: &Block) -> Option<Self> {
        let loops = block.teamwork.matrix()?;
        let MatrixLoops { instruction, rows, columns, .. } = loops;
        let store = &block.stores[0];
        let (fragment, operation) = match &block.code.nodes[block.code.results[0].0].kind {
            Kind::Constant(_) => (store, Operation::Clear),
            Kind::Read(fragment) if fragment == store => (store, Operation::Settle),
            Kind::Read(fragment) => {
                let destination = TileAccess { access: store, down: rows, across: columns };
                (fragment, Operation::Store(destination.tile(instruction.result.layout, loops.depth)?))
            }
            _ => (store, multiplication(block, loops)?),
        };
        Some(Self {
            instruction,
            buffer: fragment.buffer,
            start: TileAccess { access: fragment, down: rows, across: columns }.start().floor_div(instruction.team),
            length: rows.count * columns.count / instruction.team,
            columns: columns.count,
            operation,
        })
    }
}

fn multiplication(block: &Block, loops: MatrixLoops) -> Option<Operation> {
    let MatrixLoops { instruction, rows, columns, depth, holds_left } = loops;
    // Integers have no multiply-add, so their step is a sum that ends in the product.
    let product = match &block.code.nodes[block.code.results[0].0].kind {
        Kind::Apply(Op::Add, operands) => operands[1],
        _ => block.code.results[0],
    };
    let mut factors = Factor::cast_pair(&block.code, product)?;
    factors.sort_by_key(|(load, _)| load.offset().uses(columns.var));
    let [(left, left_dtype), (right, right_dtype)] = factors;
    let sum_dtype = block.code.nodes[block.code.results[0].0].dtype;
    if !instruction.multiplies(left_dtype, right_dtype) || sum_dtype != instruction.result.dtype {
        return None;
    }
    let left = TileAccess { access: left, down: rows, across: depth };
    let left = if holds_left { left.held(instruction.team) } else { left.tile(instruction.left.layout, depth)? };
    let right = TileAccess { access: right, down: depth, across: columns }.tile(instruction.right.layout, depth)?;
    // Each factor may use only its own two axes.
    if left.start.uses(columns.var) || right.start.uses(rows.var) {
        return None;
    }
    Some(Operation::Multiply { left, holds_left, right })
}

/// An access that covers a matrix as two variables run.
struct TileAccess<'a> {
    access: &'a Access,
    /// The variable that chooses a row.
    down: Axis,
    /// The variable that chooses a column.
    across: Axis,
}

impl TileAccess<'_> {
    fn start(&self) -> Index {
        self.access.offset().with(self.down.var, 0).with(self.across.var, 0)
    }

    fn stride(&self, axis: Axis) -> Option<usize> {
        usize::try_from(self.access.offset().stride(axis.var)?.as_constant()?).ok()
    }

    /// The matrix, if it lies as `layout` demands. An instruction cannot test checks.
    fn tile(&self, layout: TileLayout, depth: Axis) -> Option<Tile> {
        if !self.access.checks.is_empty() {
            return None;
        }
        match layout {
            TileLayout::Strided { alignment, least_stride, may_be_column_major } => {
                let tile = self.strided()?;
                let is_aligned = tile.stride.is_multiple_of(alignment) && tile.start.floor_mod(alignment).is(0);
                let has_allowed_order = tile.is_row_major || may_be_column_major;
                (is_aligned && has_allowed_order && tile.stride >= least_stride).then_some(tile)
            }
            TileLayout::SwizzledPanels { width, period } => self.in_panels(width, period, depth),
        }
    }

    /// The matrix as a fragment that so many threads hold.
    fn held(&self, team: usize) -> Tile {
        Tile { buffer: self.access.buffer, start: self.start().floor_div(team), is_row_major: true, stride: 0 }
    }

    fn strided(&self) -> Option<Tile> {
        let down = self.stride(self.down)?;
        let across = self.stride(self.across)?;
        if down.min(across) != 1 {
            return None;
        }
        Some(Tile {
            buffer: self.access.buffer,
            start: self.start(),
            is_row_major: across == 1,
            stride: down.max(across),
        })
    }

    fn in_panels(&self, width: usize, period: usize, depth: Axis) -> Option<Tile> {
        let is_row_major = self.stride(self.down) == Some(width);
        let (between_lines, along_line) =
            if is_row_major { (self.down, self.across) } else { (self.across, self.down) };
        if self.stride(between_lines)? != width {
            return None;
        }

        let start = self.start();
        let first_line = self.access.offset().with(between_lines.var, 0) - &start;
        let distance = |position: usize| usize::try_from(first_line.with(along_line.var, position).as_constant()?).ok();
        let stride = if along_line.count > width { distance(width)? } else { 0 };
        for position in 0..along_line.count {
            if distance(position)? != position / width * stride + position % width {
                return None;
            }
        }

        // Only the depth may start inside a panel, and then after a whole number of instructions.
        let past_period = start.floor_mod(period * width).as_constant()?;
        let is_later_step = along_line == depth && past_period % depth.count as Int == 0 && past_period < width as Int;
        let is_aligned = stride.is_multiple_of(period * width) && (past_period == 0 || is_later_step);
        is_aligned.then_some(Tile { buffer: self.access.buffer, start, is_row_major, stride })
    }
}
