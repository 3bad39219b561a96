//! One product under one tiling: the tile's sizes, whether the GPU can compute the tile, and the shared memory that it takes.

use tenweft_abi::{MatrixInstruction, Target, TileLayout};
use tenweft_te::ir::Int;

use super::geometry::{Geometry, Operand, Side};
use super::operand::Cache;
use super::shapes::Shape;
use super::tiling::{Cut, Tiling};
use crate::estimate::{estimate, is_run_time, product_of, var};

/// A term that costs more is bound by arithmetic, and a large tile of it would only be more code.
const MAX_TERM_COST: usize = 4;
/// The most terms that a thread sums in a row. A longer depth, or a run-time one, goes through a tree.
const MAX_RUN_TERMS: usize = 8192;
/// The bound keeps sums and small multiples of sizes from overflowing.
const MAX_COUNTED_BYTES: usize = 1 << 40;

/// A fragment is stored 8 rows at a time, which must be on different banks. So a row of results has [`RESULT_ROW_PADDING`] more
/// elements than a multiple of this.
pub(super) const BANKS: usize = 32;
pub(super) const RESULT_ROW_PADDING: usize = 8;

pub(super) struct ProductTile<'a> {
    pub geometry: &'a Geometry,
    pub tiling: &'a Tiling,
    /// `None` if each thread works alone.
    pub instruction: Option<&'static MatrixInstruction>,
    /// The cut of each axis of the product's result.
    pub cuts: Vec<Cut>,
    /// The extent of a block's tile along each of the product's axes, the reduced ones included.
    pub sizes: Vec<usize>,
}

/// The target's matrix instruction that computes a fragment of `shape` for this product.
pub(super) fn instruction_for(
    geometry: &Geometry,
    shape: &Shape,
    target: &Target,
) -> Option<&'static MatrixInstruction> {
    let mut instructions = geometry.matrix_instructions(target);
    instructions
        .find(|instruction| instruction.has_shape(shape.fragment.rows, shape.fragment.columns, instruction.depth.step))
}

impl<'a> ProductTile<'a> {
    /// `root_axes` has the root's axis for each axis of the product's result.
    pub fn new(geometry: &'a Geometry, root_axes: &[Option<usize>], tiling: &'a Tiling, target: &Target) -> Self {
        let shape = &tiling.shape;
        let instruction = instruction_for(geometry, shape, target);
        let cuts: Vec<Cut> = root_axes.iter().map(|axis| axis.map_or(Cut::SINGLE, |axis| tiling.cuts[axis])).collect();

        let mut sizes: Vec<usize> = cuts.iter().map(|cut| cut.size()).collect();
        sizes.resize(geometry.extents.len(), 1);
        for &axis in &geometry.window {
            sizes[axis] = estimate(&geometry.extents[axis]);
        }
        // The shape's depth counts the points of the window too.
        let usual_depth =
            instruction.map_or(shape.depth, |instruction| shape.depth * 2 / instruction.left.dtype.bytes());
        let whole_depth = estimate(&geometry.extents[geometry.depth]).clamp(1, usual_depth);
        let least_depth = instruction.map_or(shape.depth_threads, |instruction| instruction.depth.step);
        sizes[geometry.depth] =
            (usual_depth / geometry.window_points()).min(whole_depth).next_power_of_two().max(least_depth);
        Self { geometry, tiling, instruction, cuts, sizes }
    }

    /// The extent of the tile along the depth axis.
    pub fn depth(&self) -> usize {
        self.sizes[self.geometry.depth]
    }

    /// The layout in which the matrix instruction needs an operand.
    pub fn layout_of(&self, operand: &Operand) -> Option<TileLayout> {
        let instruction = self.instruction?;
        Some(match operand.side {
            Side::Rows => instruction.left.layout,
            Side::Columns => instruction.right.layout,
        })
    }

    /// Whether each thread's sum is so long that it must go through more than one accumulator.
    pub fn is_chunked(&self) -> bool {
        let depth = &self.geometry.extents[self.geometry.depth];
        self.instruction.is_none() && (is_run_time(depth) || estimate(depth) > MAX_RUN_TERMS)
    }

    /// Whether the target has the instruction that the tile needs, or else the registers.
    pub fn can_be_computed(&self, target: &Target) -> bool {
        let shape = &self.tiling.shape;
        match self.instruction {
            Some(instruction) => instruction.team == self.tiling.block.x && self.suits(instruction),
            None if shape.needs_matrix_instruction() => false,
            None => {
                shape.repeats.rows * shape.repeats.columns <= self.results_per_thread().min(result_registers(target))
            }
        }
    }

    /// The most results that a thread should hold, if it has all the registers of a CUDA thread.
    fn results_per_thread(&self) -> usize {
        let geometry = self.geometry;
        if geometry.term_cost > MAX_TERM_COST || geometry.result_bytes > 4 {
            return 16;
        }
        let results = if geometry.window.is_empty() { 128 } else { 64 };
        // A chunk's sums and a group's are both in registers.
        if self.is_chunked() { results / 2 } else { results }
    }

    /// Whether the operands' tiles can be laid out as `instruction` needs them.
    fn suits(&self, instruction: &MatrixInstruction) -> bool {
        let geometry = self.geometry;
        let depth = &geometry.extents[geometry.depth];
        if !is_run_time(depth) && estimate(depth) < instruction.depth.step {
            return false;
        }
        // Two reads of one tensor get one layout, which suits both only if both read it as a matrix.
        let reads_one_tensor = geometry.operands.iter().all(|operand| operand.first_of_tensor == 0);
        geometry.operands.iter().all(|operand| {
            let suits_layout = match self.layout_of(operand).and_then(TileLayout::panel_width) {
                Some(width) => geometry.window_points() == 1 && self.depth() == width && geometry.is_matrix(operand),
                None => !reads_one_tensor || geometry.is_matrix(operand),
            };
            suits_layout && self.has_harmless_tail(operand) && self.moves_forward(operand)
        })
    }

    /// Whether the last tile of the depth adds only zeros past the end. An instruction has no guards, and a cache is filled with
    /// zeros only past the end of its tensor.
    fn has_harmless_tail(&self, operand: &Operand) -> bool {
        let geometry = self.geometry;
        let has_whole_tiles = geometry.extents[geometry.depth].floor_mod(self.depth()).is(0);
        geometry.reads_whole_depth(operand) || (has_whole_tiles && geometry.depth_dimension(operand).is_some())
    }

    /// Whether exactly one of the operand's indices moves with the innermost axis of its side, and that index grows.
    fn moves_forward(&self, operand: &Operand) -> bool {
        let axis = var(self.geometry.innermost(operand.side));
        let steps = operand.indices.iter().filter_map(|index| index.stride(axis)?.as_constant());
        let steps: Vec<Int> = steps.filter(|&step| step != 0).collect();
        matches!(steps[..], [step] if step > 0)
    }

    /// The most bytes of the operands' tiles in one slot.
    pub fn operand_bytes(&self) -> usize {
        let of_operands = self.geometry.operands.iter().map(|operand| Cache { tile: self, operand }.most_bytes());
        of_operands.fold(0, usize::saturating_add).min(MAX_COUNTED_BYTES)
    }

    /// The shared memory that a block needs for this product, if it keeps `result_tiles` tiles of results for its root.
    pub fn shared_bytes(&self, result_tiles: usize) -> usize {
        let shape = &self.tiling.shape;
        let mut result_bytes = product_of(self.tiling.cuts.iter().map(|cut| cut.size())) * self.geometry.result_bytes;
        if self.instruction.is_some() {
            let columns = shape.length(Side::Columns);
            result_bytes = result_bytes / columns * (columns.next_multiple_of(BANKS) + RESULT_ROW_PADDING);
        }
        // Once the operands are used up, their room serves the threads that share the depth, to combine their results.
        let working_bytes = (self.operand_bytes() * shape.slots).max(result_bytes * shape.depth_threads);
        let further_tiles = if result_tiles > 1 || self.is_chunked() {
            result_tiles
        } else if shape.depth_threads > 1 {
            1
        } else {
            // A single tile of results may take the room of the operands too.
            0
        };
        working_bytes + further_tiles * result_bytes
    }
}

/// The results that a thread has registers for. Only CUDA's and ROCm's GPUs are known to have 255, and software has none.
fn result_registers(target: &Target) -> usize {
    let limits = target.limits();
    if limits.is_software {
        16
    } else if limits.warp == 1 {
        64
    } else {
        128
    }
}
