//! A product's axes and operands, as far as tiles depend on them.
//!
//! A [`Geometry`] names no tensor. So all steps of a recurrence have equal geometries, and share one ranking of tilings.

use std::ops;

use tenweft_abi::{DType, MatrixInstruction, Target};
use tenweft_te::ir::{Index, Int, Product, Read, Stage};

use crate::estimate::{estimate, is_in_step, is_run_time, only_dimension, product_of, var};
use crate::schedule::suits_matrix_instruction;

/// The most points of a convolution's window that one tile covers.
const MAX_WINDOW_POINTS: usize = 49;
/// A tile has all elements between those that are read, so a larger stride or dilation would leave most of it unused.
const MAX_STEP: Int = 16;
/// Each operand needs a tile in shared memory.
const MAX_OPERANDS: usize = 4;

/// One of the two directions of a product's result. The left operands move with the rows, and the right ones with the columns.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::rules::gpu) enum Side {
    Rows,
    Columns,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Rows, Self::Columns];
}

/// One value for each [`Side`].
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(in crate::rules::gpu) struct BySide<T> {
    pub rows: T,
    pub columns: T,
}

impl<T> ops::Index<Side> for BySide<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Rows => &self.rows,
            Side::Columns => &self.columns,
        }
    }
}

impl<T> ops::IndexMut<Side> for BySide<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Rows => &mut self.rows,
            Side::Columns => &mut self.columns,
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::rules::gpu) struct Geometry {
    /// The extent of each axis: first those of the result, and then those that are reduced.
    pub extents: Vec<Index>,
    /// The number of the result's axes.
    pub rank: usize,
    /// The axes of the result that belong to neither side.
    pub batch: Vec<usize>,
    /// The axes of the rows and of the columns. Neither list is empty.
    pub sides: BySide<Vec<usize>>,
    /// The reduced axis that is cut into tiles, which is the longest.
    pub depth: usize,
    /// The short reduced axes that a tile covers whole. Any other reduced axes are outside the tiles.
    pub window: Vec<usize>,
    pub operands: Vec<Operand>,
    /// The bytes of one result, which may be a tuple.
    pub result_bytes: usize,
    /// The instructions that compute a term and combine it.
    pub term_cost: usize,
    /// Whether its terms are bare products of two unguarded operands, in dtypes that some matrix instruction takes.
    has_matrix_terms: bool,
    /// Whether it is a sum of floats, and each term is the bare product of two elements.
    sums_floats: bool,
}

/// A read that moves with the reduction.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::rules::gpu) struct Operand {
    pub indices: Vec<Index>,
    /// The shape of its tensor.
    pub shape: Vec<Index>,
    pub dtype: DType,
    /// The side that it moves with.
    pub side: Side,
    /// The position of the first operand that reads the same tensor. All such operands share one cache.
    pub first_of_tensor: usize,
}

impl Geometry {
    /// `None` unless `product`, which is that of `stage`, has rows, columns and a depth along which its operands' tiles are small.
    pub fn of(stage: &Stage, product: &Product<'_>) -> Option<Self> {
        let reads = product.operands();
        if !product.is_dense() || product.has_lookups() || reads.len() > MAX_OPERANDS {
            return None;
        }
        let axes = product.axes(&|axis| has_small_steps(product, axis));
        let first_row = *axes.rows.first()?;

        // A tile covers short reduced axes whole, whether or not an operand slides along them.
        let extents = product.extents();
        let mut reduced = [axes.depth, axes.windows].concat();
        reduced.retain(|&axis| has_small_steps(product, axis));
        reduced.sort_unstable();
        let depth = reduced.iter().rev().copied().max_by_key(|&axis| estimate(&extents[axis]))?;
        reduced.retain(|&axis| axis != depth);

        let operand = |read: &&Read| Operand {
            indices: read.indices.clone(),
            shape: read.tensor.extents(),
            dtype: read.tensor.dtype(),
            side: if read.moves_with(first_row) { Side::Rows } else { Side::Columns },
            first_of_tensor: reads.iter().take_while(|other| other.tensor != read.tensor).count(),
        };
        Some(Self {
            extents: extents.to_vec(),
            rank: stage.shape.len(),
            batch: axes.batch,
            sides: BySide { rows: axes.rows, columns: axes.columns },
            depth,
            window: window_axes(&reduced, extents),
            operands: reads.iter().map(operand).collect(),
            result_bytes: stage.dtypes.iter().map(|dtype| dtype.bytes()).sum(),
            term_cost: product.term().cost() + product.combiner().code.cost(),
            has_matrix_terms: suits_matrix_instruction(product)
                && reads.len() == 2
                && reads.iter().all(|read| read.checks.is_empty()),
            sums_floats: product.dtype().is_float()
                && product.factors().is_some()
                && product.term().multiplies_two_elements()
                && reads.iter().all(|read| read.checks.is_empty()),
        })
    }

    /// The target's instructions that multiply the dtypes of this product's terms.
    pub fn matrix_instructions(&self, target: &Target) -> impl Iterator<Item = &'static MatrixInstruction> {
        target.matrix_instructions().filter(|instruction| {
            self.has_matrix_terms && instruction.multiplies(self.dtype_on(Side::Rows), self.dtype_on(Side::Columns))
        })
    }

    /// The dtype of the first operand on a side. Each side has at least one operand.
    fn dtype_on(&self, side: Side) -> DType {
        self.operands.iter().find(|operand| operand.side == side).unwrap_or(&self.operands[0]).dtype
    }

    /// Whether a last part of the depth that is short needs no guards, since a tile has zeros where it leaves the operands.
    pub fn has_harmless_short_part(&self) -> bool {
        self.sums_floats && self.operands.iter().all(|operand| self.reads_whole_depth(operand))
    }

    /// Whether the depth runs along all of one of the operand's dimensions.
    pub fn reads_whole_depth(&self, operand: &Operand) -> bool {
        self.depth_dimension(operand).is_some_and(|dimension| {
            operand.indices[dimension] == var(self.depth).into() && operand.shape[dimension] == self.extents[self.depth]
        })
    }

    pub fn window_points(&self) -> usize {
        product_of(self.window.iter().map(|&axis| estimate(&self.extents[axis])))
    }

    /// The innermost axis of a side.
    pub fn innermost(&self, side: Side) -> usize {
        let axes = &self.sides[side];
        axes[axes.len() - 1]
    }

    /// The axes of both sides.
    pub fn side_axes(&self) -> impl Iterator<Item = usize> {
        self.sides.rows.iter().chain(&self.sides.columns).copied()
    }

    /// The operand's one dimension that moves with `axis`, if it moves by 1, and with no other axis of a tile.
    pub fn plain_dimension(&self, operand: &Operand, axis: usize) -> Option<usize> {
        let dimension = only_dimension(&operand.indices, axis)?;
        let index = &operand.indices[dimension];
        let mut tiled_axes = self.side_axes().chain(self.window.iter().copied()).chain([self.depth]);
        let is_alone = tiled_axes.all(|other| other == axis || !index.uses(var(other)));
        if is_alone && is_in_step(index, axis) { Some(dimension) } else { None }
    }

    /// The operand's [plain dimension](Self::plain_dimension) along the depth.
    pub fn depth_dimension(&self, operand: &Operand) -> Option<usize> {
        self.plain_dimension(operand, self.depth)
    }

    /// The operand's [plain dimension](Self::plain_dimension) along the innermost axis of its side.
    pub fn side_dimension(&self, operand: &Operand) -> Option<usize> {
        self.plain_dimension(operand, self.innermost(operand.side))
    }

    /// Whether the operand's last two dimensions are, in either order, those of the depth and of its side.
    pub fn is_matrix(&self, operand: &Operand) -> bool {
        let is_among_last_two = |dimension: usize| dimension + 2 >= operand.indices.len();
        self.depth_dimension(operand).is_some_and(is_among_last_two)
            && self.side_dimension(operand).is_some_and(is_among_last_two)
    }
}

/// Whether every index of the cached tensors moves by a small constant along `axis`.
///
/// Only along such an axis is an operand's tile of a known and modest size.
fn has_small_steps(product: &Product<'_>, axis: usize) -> bool {
    let cached_reads = product.operands().iter().flat_map(|operand| product.reads_of(&operand.tensor));
    cached_reads.flat_map(|read| &read.indices).all(|index| {
        let step = index.stride(var(axis)).and_then(|step| step.as_constant());
        step.is_some_and(|step| step.abs() <= MAX_STEP)
    })
}

/// Those of the `candidates` that fit into one window together, taken from the innermost out.
fn window_axes(candidates: &[usize], extents: &[Index]) -> Vec<usize> {
    let mut window = Vec::new();
    let mut room = MAX_WINDOW_POINTS;
    for &axis in candidates.iter().rev() {
        let extent = estimate(&extents[axis]);
        if !is_run_time(&extents[axis]) && (1..=room).contains(&extent) {
            window.insert(0, axis);
            room /= extent;
        }
    }
    window
}
