//! A matrix product whose operands the *tensor memory accelerator* of `sm_90` can fetch, a whole tile for one instruction.

use std::fmt;

use tenweft_abi::{DType, MatrixInstruction, Result, Target, bail, ensure};
use tenweft_te::ir::{Factor, Index, Product, Read};

use super::spread::WARPGROUP_ROWS;
use super::{PANEL_WIDTH, Spread, TileShape};
use crate::Schedule;
use crate::estimate::var;
use crate::schedule::StageId;

/// The accelerator needs each row of an operand to start on a multiple of this many bytes.
const ROW_ALIGNMENT_BYTES: usize = 16;
/// This is room for the barriers, for a description of each operand, and for the gaps between buffers.
const OTHER_SHARED_BYTES: usize = 2048;

/// A block has so many `teams` that multiply, a tile of so many `columns`, and `slots` for that many steps of the depth.
#[derive(Clone, Copy, Hash)]
pub(crate) struct PipelineTile {
    pub teams: usize,
    pub columns: usize,
    pub slots: usize,
}

impl PipelineTile {
    pub fn spread(self) -> Spread {
        Spread::of_rows(WARPGROUP_ROWS)
    }

    pub fn block_rows(self) -> usize {
        self.teams * WARPGROUP_ROWS
    }
}

/// `2x256x4` gives the teams, the columns and the slots. Tuning records hold this form.
impl fmt::Display for PipelineTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.teams, self.columns, self.slots)
    }
}

pub(crate) struct Pipeline {
    pub instruction: &'static MatrixInstruction,
    /// The operand along the rows, and the one along the columns.
    pub operands: [PipelineOperand; 2],
    /// The extent of each axis: first those of the result, and then that of the depth.
    pub extents: Vec<Index>,
}

/// A stored tensor, whose last two dimensions are those of the depth and of one axis of the result, in either order.
pub(crate) struct PipelineOperand {
    pub read: Read,
    /// That axis of the result.
    pub axis: usize,
    /// Its lines are along that axis, and its features along the depth.
    pub shape: TileShape,
}

impl Pipeline {
    /// The stage `id` under `tile`, or an error that says why it cannot be a pipeline.
    pub fn new(schedule: &Schedule, id: StageId, tile: PipelineTile, target: &Target) -> Result<Self> {
        let stage = schedule[id].stage();
        let bodies = schedule.resolved(id);
        let factors =
            Product::with_body(stage, &bodies[0]).filter(Product::is_dense).and_then(|product| product.factors());
        let Some([Factor::Cast { read: first, from: dtype }, Factor::Cast { read: second, from: other_dtype }]) =
            factors
        else {
            bail!("it is not a sum of products of two stored tensors of 16 bits")
        };
        let is_of_warpgroup = |instruction: &&MatrixInstruction| {
            instruction.team == tile.spread().threads && instruction.multiplies(dtype, other_dtype)
        };
        let Some(instruction) = target.matrix_instructions().find(is_of_warpgroup) else {
            bail!("it needs sm_90, and two `f16` or two `bf16` factors")
        };
        let extents = stage.extents();
        let depth = stage.shape.len();
        let has_fixed_depth =
            extents.len() == depth + 1 && extents[depth].as_constant().is_some_and(|extent| extent > 0);
        ensure!(has_fixed_depth, "it must reduce one axis, whose extent is fixed");

        let mut operands = [PipelineOperand::new(first, dtype, depth)?, PipelineOperand::new(second, dtype, depth)?];
        operands.sort_by_key(|operand| operand.axis);
        let [left, right] = &mut operands;
        ensure!(
            !left.read.moves_with(right.axis) && !right.read.moves_with(left.axis),
            "it needs both rows and columns"
        );
        left.shape.lines = tile.block_rows();
        right.shape.lines = tile.columns;

        let shared_bytes = (left.shape.bytes() + right.shape.bytes()) * tile.slots + OTHER_SHARED_BYTES;
        let available = target.limits().shared_bytes;
        ensure!(
            shared_bytes <= available,
            "it needs {shared_bytes} bytes of shared memory, and a block has {available}"
        );
        Ok(Self { instruction, operands, extents })
    }
}

impl PipelineOperand {
    /// The tile has no lines yet.
    fn new(read: &Read, dtype: DType, depth: usize) -> Result<Self> {
        let name = read.tensor.name();
        let [leading @ .., second_last, last] = &read.indices[..] else { bail!("`{name}` is not a matrix") };
        let is_transposed = *last != Index::axis(depth);
        let (line, feature) = if is_transposed { (last, second_last) } else { (second_last, last) };
        let axis = line.as_var().filter(|&axis| {
            let moves_leading = leading.iter().any(|index| index.uses(axis) || index.uses(var(depth)));
            axis != var(depth) && *feature == Index::axis(depth) && !moves_leading && read.checks.is_empty()
        });
        let Some(axis) = axis else { bail!("`{name}` is not read as a plain matrix") };

        let row_bytes = &read.tensor.extents()[leading.len() + 1] * dtype.bytes();
        ensure!(
            row_bytes.floor_mod(ROW_ALIGNMENT_BYTES).is(0),
            "a row of `{name}` must have a multiple of {ROW_ALIGNMENT_BYTES} bytes"
        );
        let shape = TileShape { dtype, lines: 0, features: PANEL_WIDTH, is_transposed, has_panels: true };
        Ok(Self { read: read.clone(), axis: axis.0 as usize, shape })
    }
}
