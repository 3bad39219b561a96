//! The table of ways to tile a product.
//!
//! A *worker* is a thread, or the team of threads that runs a matrix instruction. Along each side, a block computes
//! `workers · repeats · fragment` results.
//!
//! A row with fragments of more than one element is for whichever of the target's matrix instructions has that shape and the
//! product's dtypes. So a new instruction is used once a row here has its shape.

use super::geometry::{BySide, Side};

/// One way to tile a product.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// What one instruction computes.
    pub fragment: BySide<usize>,
    /// The workers of a block.
    pub workers: BySide<usize>,
    /// The fragments of each worker.
    pub repeats: BySide<usize>,
    /// The depth of the operands' tiles. For an instruction, tiles have the bytes of that many elements of 16 bits. If the
    /// instruction reads panels, this must be a panel's width.
    pub depth: usize,
    /// How many threads share that depth out.
    pub depth_threads: usize,
    /// For how many iterations the operands' tiles have room.
    pub slots: usize,
    /// Its TFLOP/s at 4096³ on an H200. Fragments of 16 x 16 were timed with `wmma`.
    pub rate: usize,
}

/// The multiprocessors of the GPU on which the rates were measured.
pub(super) const RATED_MULTIPROCESSORS: usize = 132;

const fn by(rows: usize, columns: usize) -> BySide<usize> {
    BySide { rows, columns }
}

/// Among shapes that are predicted to be equally fast, the earlier is taken.
#[rustfmt::skip]
pub(super) const SHAPES: [Shape; 13] = [
    Shape { fragment: by(64, 256), workers: by(2, 1),   repeats: by(1, 1),  depth: 64,  depth_threads: 1, slots: 4, rate: 690 },
    Shape { fragment: by(64, 128), workers: by(2, 1),   repeats: by(1, 1),  depth: 64,  depth_threads: 1, slots: 3, rate: 560 },
    Shape { fragment: by(64, 64),  workers: by(1, 1),   repeats: by(1, 1),  depth: 64,  depth_threads: 1, slots: 4, rate: 390 },
    Shape { fragment: by(16, 16),  workers: by(2, 2),   repeats: by(4, 4),  depth: 32,  depth_threads: 1, slots: 3, rate: 330 },
    Shape { fragment: by(16, 16),  workers: by(2, 2),   repeats: by(2, 2),  depth: 64,  depth_threads: 1, slots: 3, rate: 180 },
    Shape { fragment: by(16, 16),  workers: by(2, 2),   repeats: by(1, 1),  depth: 64,  depth_threads: 1, slots: 3, rate: 90 },
    Shape { fragment: by(16, 16),  workers: by(1, 1),   repeats: by(1, 1),  depth: 64,  depth_threads: 1, slots: 3, rate: 36 },
    Shape { fragment: by(1, 1),    workers: by(16, 16), repeats: by(16, 8), depth: 16,  depth_threads: 1, slots: 3, rate: 47 },
    Shape { fragment: by(1, 1),    workers: by(16, 16), repeats: by(8, 8),  depth: 16,  depth_threads: 1, slots: 3, rate: 46 },
    Shape { fragment: by(1, 1),    workers: by(16, 16), repeats: by(4, 4),  depth: 16,  depth_threads: 1, slots: 3, rate: 33 },
    Shape { fragment: by(1, 1),    workers: by(8, 8),   repeats: by(4, 4),  depth: 64,  depth_threads: 4, slots: 3, rate: 28 },
    Shape { fragment: by(1, 1),    workers: by(8, 8),   repeats: by(2, 2),  depth: 128, depth_threads: 4, slots: 3, rate: 14 },
    SMALLEST_SHAPE,
];

/// The last resort. A reduction for which this has no room is not taken for a product.
pub(super) const SMALLEST_SHAPE: Shape =
    Shape { fragment: by(1, 1), workers: by(8, 8), repeats: by(1, 1), depth: 8, depth_threads: 1, slots: 1, rate: 1 };

impl Shape {
    pub fn needs_matrix_instruction(&self) -> bool {
        self.fragment != by(1, 1)
    }

    /// The results of a block along one side.
    pub fn length(&self, side: Side) -> usize {
        self.workers[side] * self.repeats[side] * self.fragment[side]
    }
}
