//! One [`Stream`] under one tile: which instructions its products use, and the memory and the registers that it takes.

use std::fmt;

use tenweft_abi::{DType, MatrixInstruction, Result, Target, ensure};
use tenweft_te::ir::{Body, Digits, Stream, StreamResult};

use super::{PANEL_WIDTH, Spread, TileShape};
use crate::Schedule;
use crate::estimate::is_contiguous;
use crate::schedule::StageId;

/// The next tile of each operand is copied while this one is read.
pub(crate) const STREAM_SLOTS: usize = 2;
/// A transposed tile with fewer lines would be half padding.
const MIN_TRANSPOSED_LINES: usize = 32;
/// Each buffer starts on a whole cache line, or on a whole swizzle.
const ALIGNMENT_SLACK_BYTES: usize = 1024;

/// A block has so many `teams`, each with so many `rows`, and takes so many `terms` in each step.
#[derive(Clone, Copy, Hash)]
pub(crate) struct StreamTile {
    pub teams: usize,
    pub rows: usize,
    pub terms: usize,
}

impl StreamTile {
    pub fn spread(self) -> Spread {
        Spread::of_rows(self.rows)
    }

    pub fn block_rows(self) -> usize {
        self.teams * self.rows
    }
}

/// `4x32x64` gives the teams, the rows and the terms. Tuning records hold this form.
impl fmt::Display for StreamTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.teams, self.rows, self.terms)
    }
}

pub(crate) struct StreamLayout<'a> {
    pub stream: &'a Stream<'a>,
    pub tile: StreamTile,
    target: &'a Target,
    /// For each of the stream's operands, the code of an element as it will run, and the shape of a tile.
    pub operands: Vec<(Body, TileShape)>,
}

impl<'a> StreamLayout<'a> {
    /// `stream` is that of the stage `id`. It is an error if the target lacks what the tile needs, apart from memory.
    pub fn new(
        schedule: &Schedule,
        id: StageId,
        stream: &'a Stream<'a>,
        tile: StreamTile,
        target: &'a Target,
    ) -> Result<Self> {
        ensure!(target.has_matrix_instructions(), "it needs a CUDA GPU from sm_80 on, and the target is {target}");
        let spread = tile.spread();
        let mut layout = Self { stream, tile, target, operands: Vec::new() };
        if spread.is_warpgroup() {
            let has_instructions =
                stream.digits_of_products().into_iter().all(|digits| layout.instruction(digits).is_some());
            ensure!(has_instructions, "teams of 64 rows need sm_90, and products of two `f16` or two `bf16`");
        }

        let feature_axis = stream.extents.len();
        for operand in &stream.operands {
            let element = schedule.resolve(id, &operand.element);
            let (lines, line_axis) = if operand.moves_with_terms {
                (tile.terms, Some(stream.terms))
            } else {
                (tile.block_rows(), stream.rows)
            };
            let lies_along = |axis: usize| element.reads().any(|read| is_contiguous(read, axis));
            let may_transpose = lines >= MIN_TRANSPOSED_LINES && !spread.is_warpgroup();
            let shape = TileShape {
                dtype: element.dtype(),
                lines,
                features: layout.padded(operand.features),
                is_transposed: may_transpose && !lies_along(feature_axis) && line_axis.is_some_and(lies_along),
                has_panels: spread.is_warpgroup(),
            };
            layout.operands.push((element, shape));
        }
        Ok(layout)
    }

    /// So many features, and the zeros that fill their last fragment or panel.
    fn padded(&self, features: usize) -> usize {
        let spread = self.tile.spread();
        features.next_multiple_of(if spread.is_warpgroup() { PANEL_WIDTH } else { spread.column_unit() })
    }

    /// The columns of an outer product's sums.
    pub fn width(&self) -> usize {
        if self.stream.width.is_some() { self.padded(self.stream.width_extent()) } else { 1 }
    }

    /// The instruction that multiplies factors with these digits. Without one, each thread multiplies its own elements.
    pub fn instruction(&self, digits: [Digits; 2]) -> Option<&'static MatrixInstruction> {
        let spread = self.tile.spread();
        let [Digits::Of(left), Digits::Of(right)] = digits else { return None };
        let mut instructions = self.target.matrix_instructions().filter(|_| spread.has_fragments());
        instructions.find(|instruction| instruction.team == spread.threads && instruction.multiplies(left, right))
    }

    /// The tile through which a block's weights reach the threads that need them, where no instruction takes them from registers.
    pub fn weights_shape(&self) -> TileShape {
        TileShape {
            dtype: DType::F32,
            lines: self.tile.block_rows(),
            features: self.tile.terms,
            is_transposed: false,
            has_panels: false,
        }
    }

    pub fn shared_bytes(&self) -> usize {
        let mut bytes = ALIGNMENT_SLACK_BYTES;
        for (operand, (_, shape)) in self.stream.operands.iter().zip(&self.operands) {
            bytes += shape.bytes() * if operand.moves_with_terms { STREAM_SLOTS } else { 1 };
        }
        for result in &self.stream.results {
            if let &StreamResult::Product { digits, right, .. } = result
                && self.instruction([digits, right.digits]).is_none()
            {
                bytes += self.weights_shape().bytes();
            }
        }
        bytes
    }

    /// The registers that a thread needs for its elements of the products.
    pub fn product_registers(&self) -> usize {
        let spread = self.tile.spread();
        self.stream.inner_products.len() * spread.elements_per_thread(self.tile.terms)
            + self.stream.outer_product_count() * spread.elements_per_thread(self.width())
    }
}
