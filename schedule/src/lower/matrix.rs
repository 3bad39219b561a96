//! Reads a finished matrix block as an instruction, and checks its operands against the PTX manual's rules.

use tenweft_abi::{DType, Error, Result};
use tenweft_te::ir::{Index, Int, Kind, Var};

use super::ir::{Access, Block, BufferId, Kernel, Stmt, Teamwork};
use crate::schedule::half_factors;

pub(crate) const WARPGROUP: usize = 128;
/// The elements in a row of a warpgroup's operand: 128 bytes, the span of the swizzle.
pub(crate) const PANEL: usize = 64;

/// How many threads run an instruction with this many rows.
pub(crate) fn team_size(rows: usize) -> usize {
    if rows == 64 { WARPGROUP } else { 32 }
}

/// One instruction on one fragment of an accumulator.
pub struct MatrixStep {
    /// The accumulator.
    pub buffer: BufferId,
    /// Where the fragment starts among each thread's elements.
    pub start: Index,
    /// How many of the fragment's elements each thread holds.
    pub length: usize,
    /// Whether a warpgroup runs it, rather than a warp.
    pub is_warpgroup: bool,
    /// What it does.
    pub operation: Operation,
}

/// What is done to a fragment.
pub enum Operation {
    /// Sets it to 0.
    Clear,
    /// Adds the product of a tile of rows by depth and one of depth by columns.
    Multiply([Tile; 2], DType),
    /// Stores it.
    Store(Tile),
}

/// A matrix in shared memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Tile {
    /// Its buffer.
    pub buffer: BufferId,
    /// The offset of its first element.
    pub start: Index,
    /// Whether neighbours in a row, rather than in a column, are neighbours in memory.
    pub is_row_major: bool,
    /// The elements from one row or column to the next. For a warpgroup's operand, from one panel to the next.
    pub stride: usize,
}

/// The axes of a tile: its rows, and its columns.
type Axes = [(Var, usize); 2];

impl MatrixStep {
    /// `None` if it is no matrix block. `lower` has refused those that are no instruction.
    pub fn of(block: &Block) -> Option<Self> {
        let Teamwork::Matrix([rows, columns, depth]) = block.teamwork else { return None };
        let (team, store, result) = (team_size(rows.1), &block.stores[0], block.code.results[0]);
        let (fragment, operation) = match &block.code.nodes[result.0].kind {
            Kind::Constant(_) => (store, Operation::Clear),
            // A warp's rows start on multiples of a thread's part of the fragment. A warpgroup stores pairs.
            Kind::Read(fragment) if team == WARPGROUP => {
                (fragment, Operation::Store(Tile::strided(store, [rows, columns], 2).filter(|it| it.is_row_major)?))
            }
            Kind::Read(fragment) => (fragment, Operation::Store(Tile::strided(store, [rows, columns], 8)?)),
            _ => {
                let (mut factors, dtype) = half_factors(&block.code, result)?;
                factors.sort_by_key(|factor| factor.offset().uses(columns.0));
                let tile = |factor, axes| match dtype {
                    _ if team == WARPGROUP => Tile::paneled(factor, axes, depth.0),
                    DType::F16 => Tile::strided(factor, axes, 16),
                    _ => Tile::strided(factor, axes, 8),
                };
                let tiles = [tile(factors[0], [rows, depth])?, tile(factors[1], [depth, columns])?];
                let is_fixed = |tile: &Tile| [rows, columns].iter().all(|axis| !tile.start.uses(axis.0));
                (tiles.iter().all(is_fixed).then_some(store)?, Operation::Multiply(tiles, dtype))
            }
        };
        Some(Self {
            buffer: fragment.buffer,
            start: first(fragment, [rows, columns]).floor_div(team),
            length: rows.1 * columns.1 / team,
            is_warpgroup: team == WARPGROUP,
            operation,
        })
    }
}

fn first(access: &Access, [rows, columns]: Axes) -> Index {
    access.offset().with(rows.0, 0).with(columns.0, 0)
}

impl Tile {
    /// Each row or column must be contiguous, and start on a multiple of `unit`.
    fn strided(access: &Access, axes: Axes, unit: usize) -> Option<Self> {
        let stride = |(var, _)| usize::try_from(access.offset().stride(var)?.as_constant()?).ok();
        let (start, down, across) = (first(access, axes), stride(axes[0])?, stride(axes[1])?);
        let stride = down.max(across);
        let is_aligned = stride % unit == 0 && stride >= 16 && start.floor_mod(unit).is(0);
        (down.min(across) == 1 && is_aligned && access.checks.is_empty()).then_some(Self {
            buffer: access.buffer,
            start,
            is_row_major: across == 1,
            stride,
        })
    }

    /// Its rows or columns must be cut into panels, in which they follow each other, from a multiple of 8 on.
    fn paneled(access: &Access, axes: Axes, depth: Var) -> Option<Self> {
        let (start, offset) = (first(access, axes), access.offset());
        let is_row_major = offset.stride(axes[0].0).is_some_and(|stride| stride.is(PANEL as Int));
        let [(major, _), (minor, length)] = if is_row_major { axes } else { [axes[1], axes[0]] };
        let along = |position: usize| {
            usize::try_from((offset.with(major, 0).with(minor, position) - &start).as_constant()?).ok()
        };
        let stride = if length > PANEL { along(PANEL)? } else { 0 };
        // Only the depth may start inside a panel.
        let within = start.floor_mod(8 * PANEL).as_constant()? as usize;
        let is_aligned =
            stride % (8 * PANEL) == 0 && (within == 0 || minor == depth && within.is_multiple_of(16) && within < PANEL);
        let is_regular = offset.stride(major)?.is(PANEL as Int)
            && (0..length).all(|position| along(position) == Some(position / PANEL * stride + position % PANEL));
        (is_aligned && is_regular && access.checks.is_empty()).then_some(Self {
            buffer: access.buffer,
            start,
            is_row_major,
            stride,
        })
    }
}

/// Refuses a kernel with a matrix block that is no instruction.
pub(super) fn check(kernel: &Kernel) -> Result<()> {
    let blocks = Stmt::blocks(&kernel.body);
    let is_wrong = |block: &&&Block| matches!(block.teamwork, Teamwork::Matrix(_)) && MatrixStep::of(block).is_none();
    let Some(block) = blocks.iter().find(is_wrong) else { return Ok(()) };
    let names = tenweft_abi::list(block.code.reads().map(|load| &kernel.buffers[load.buffer.0].name.0));
    let message =
        format!("tensorize: in the kernel of `{}`, the tiles for {names} do not suit tensor cores", kernel.name.0);
    Err(Error::invalid(message).help("`Schedule::tensorize` lists the layouts; `storage_align` fixes one"))
}
