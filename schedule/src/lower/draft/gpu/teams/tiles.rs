//! Tiles of operands in shared memory, and the loops in which all of a block's threads fill one.

use tenweft_te::ir::{Body, Index};

use super::writer::{Writer, at};
use crate::lower::draft::instance::place;
use crate::lower::ir::{Access, Block, BufferId, LoopKind, Stmt};
use crate::teams::TileShape;

/// One slot of a buffer in shared memory.
#[derive(Clone)]
pub(super) struct SharedTile {
    pub buffer: BufferId,
    pub shape: TileShape,
    pub slot: Index,
}

impl SharedTile {
    /// The first slot of a new buffer that has so many `slots`.
    pub fn new(writer: &mut Writer<'_, '_>, name: &str, shape: TileShape, slots: usize) -> Self {
        let buffer = writer.draft.buffers.add(name, shape.dtype, vec![(slots * shape.elements()).into()]);
        writer.draft.buffers[buffer].is_shared = true;
        Self { buffer, shape, slot: 0.into() }
    }

    pub fn in_slot(&self, slot: Index) -> Self {
        Self { slot, ..self.clone() }
    }

    pub fn at(&self, line: &Index, feature: &Index) -> Access {
        at(self.buffer, &self.slot * self.shape.elements() + self.shape.offset(line, feature))
    }

    /// Starts to fill the tile, in vectors of so many `lanes`. A plain copy has landed only after the next wait for copies.
    ///
    /// `axes` gives the axes of `element` for a line and a feature.
    pub fn fill(
        &self,
        writer: &mut Writer<'_, '_>,
        element: &Body,
        lanes: usize,
        axes: &dyn Fn(&Index, &Index) -> Vec<Index>,
    ) -> Stmt {
        writer.draft.buffers[self.buffer].prefetched = true;
        let [majors, minors] = self.shape.in_memory_order(self.shape.lines, self.shape.features);
        let row_vectors = minors / lanes;
        let vectors = majors * row_vectors;
        let threads = writer.block_threads();
        let thread = writer.team() * writer.spread.threads + writer.thread();

        let rounds = vectors.div_ceil(threads);
        let kind = if rounds <= MAX_UNROLLED_ROUNDS { LoopKind::Registers(rounds) } else { LoopKind::Serial };
        writer.repeat("round", rounds.into(), kind, |writer, round| {
            let vector = round * threads + thread;
            let lane_kind = if lanes > 1 { LoopKind::Lanes(lanes) } else { LoopKind::Registers(1) };
            let copy = writer.repeat("lane", lanes.into(), lane_kind, |writer, lane| {
                let major = vector.floor_div(row_vectors);
                let minor = vector.floor_mod(row_vectors) * lanes + lane;
                let [line, feature] = self.shape.in_memory_order(major, minor);
                let code = place(writer.draft, element, &axes(&line, &feature));
                vec![Stmt::Block(Block::new(code, vec![self.at(&line, &feature)], 0))]
            });
            Stmt::guarded([-&vector + (vectors - 1)], vec![copy])
        })
    }
}

/// The compiler keeps the address of each copy that is written out in registers.
const MAX_UNROLLED_ROUNDS: usize = 8;
