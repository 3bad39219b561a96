//! Chooses the tiles of a kernel's products: a block's, and within it each thread's or each warp's.

use std::fmt;

use tenweft_abi::Target;
use tenweft_te::ir::Index;

use super::product::Product;
use crate::estimate::{estimate, product};
use crate::lower::{PANEL, team_size};

/// One way to tile a product. Pairs are for the rows and the columns.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// What one instruction computes: an element, or a fragment on tensor cores.
    pub instruction: [usize; 2],
    /// The threads of a block, or its teams of threads on tensor cores.
    pub threads: [usize; 2],
    /// The instructions of each.
    pub repeats: [usize; 2],
    /// The depth of the operands' tiles.
    pub depth: usize,
    /// How many threads share that depth out.
    pub depth_threads: usize,
    /// For how many iterations the operands' tiles have room.
    pub slots: usize,
    /// Its TFLOP/s at 4096³ on an H200. Only the ratios matter.
    rate: usize,
}

const fn shape(
    instruction: [usize; 2],
    threads: [usize; 2],
    repeats: [usize; 2],
    [depth, depth_threads, slots, rate]: [usize; 4],
) -> Shape {
    Shape { instruction, threads, repeats, depth, depth_threads, slots, rate }
}

const SHAPES: [Shape; 13] = [
    shape([64, 256], [2, 1], [1, 1], [PANEL, 1, 4, 690]),
    shape([64, 128], [2, 1], [1, 1], [PANEL, 1, 3, 560]),
    shape([64, 64], [1, 1], [1, 1], [PANEL, 1, 4, 390]),
    shape([16, 16], [2, 2], [4, 4], [32, 1, 3, 330]),
    shape([16, 16], [2, 2], [2, 2], [64, 1, 3, 180]),
    shape([16, 16], [2, 2], [1, 1], [64, 1, 3, 90]),
    shape([16, 16], [1, 1], [1, 1], [64, 1, 3, 36]),
    shape([1, 1], [16, 16], [16, 8], [16, 1, 3, 47]),
    shape([1, 1], [16, 16], [8, 8], [16, 1, 3, 46]),
    shape([1, 1], [16, 16], [4, 4], [16, 1, 3, 33]),
    shape([1, 1], [8, 8], [4, 4], [64, 4, 3, 28]),
    shape([1, 1], [8, 8], [2, 2], [128, 4, 3, 14]),
    // The last resort. What this has no room for is not taken for a product.
    shape([1, 1], [8, 8], [1, 1], [8, 1, 1, 1]),
];

/// How a block's part of one axis is shared out: `outer` times, each of `threads` takes `inner` elements in a row.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub outer: usize,
    pub threads: usize,
    pub inner: usize,
}

impl Cut {
    pub const SINGLE: Self = Self { outer: 1, threads: 1, inner: 1 };

    pub fn size(self) -> usize {
        self.outer * self.threads * self.inner
    }
}

/// A shape, fitted to a kernel.
pub(super) struct Tiling {
    pub shape: Shape,
    /// For each axis of the root.
    pub cuts: Vec<Cut>,
    /// The threads along x, y and z.
    pub block: [usize; 3],
}

/// A kernel's products, as far as their tiles go.
pub(super) struct Demand<'a> {
    /// The root's.
    pub extents: &'a [Index],
    /// The root's axes along the rows, and along the columns.
    pub sides: &'a [Vec<usize>; 2],
    /// Each product, with the root's axis for each of its own.
    pub products: &'a [(&'a Product, Vec<Option<usize>>)],
    /// How many tiles of results a block keeps in shared memory for its root.
    pub instances: usize,
}

/// The results that a thread has registers for. Only CUDA's and ROCm's GPUs are known to have 255, and software has none.
fn most_results(target: &Target) -> usize {
    match target.limits() {
        limits if limits.is_software => 16,
        limits if limits.warp == 1 => 64,
        _ => 128,
    }
}

impl Shape {
    pub fn uses_tensor_cores(&self) -> bool {
        self.instruction[0] > 1
    }

    pub fn uses_warpgroups(&self) -> bool {
        team_size(self.instruction[0]) > team_size(16)
    }
}

/// The instruction, the threads and the repeats.
impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shape { instruction, threads, repeats, .. } = self.shape;
        f.write_str(&[instruction, threads, repeats].map(|[rows, columns]| format!("{rows}x{columns}")).join(","))
    }
}

impl Demand<'_> {
    /// The tiling whose waves of blocks should finish first, and the rest in that order.
    ///
    /// Those that need more shared memory than some later GPU has come last, so that only the tuner picks them.
    pub fn rank(&self, target: &Target) -> (Tiling, Vec<Tiling>) {
        let time = |tiling: &Tiling| {
            let blocks = product(
                self.extents.iter().zip(&tiling.cuts).map(|(extent, cut)| estimate(extent).div_ceil(cut.size())),
            );
            // A tile that a short axis has cut down is no faster for it.
            let Shape { instruction, threads, repeats, rate, .. } = tiling.shape;
            let area = product([instruction, threads, repeats].concat());
            blocks.max(1).div_ceil(target.threads()).saturating_mul((area << 10) / rate)
        };
        let tilings = SHAPES.into_iter().map(|shape| self.fit(shape));
        let mut ranked: Vec<Tiling> =
            tilings.filter(|tiling| self.suits(tiling, target, target.limits().shared_bytes)).collect();
        ranked.sort_by_key(|tiling| (!self.suits(tiling, target, target.portable_shared_bytes()), time(tiling)));
        (if ranked.is_empty() { self.fit(SHAPES[SHAPES.len() - 1]) } else { ranked.remove(0) }, ranked)
    }

    fn fit(&self, shape: Shape) -> Tiling {
        let (mut cuts, mut used) = (vec![Cut::SINGLE; self.extents.len()], [1, 1]);
        for (side, axes) in self.sides.iter().enumerate() {
            let (mut threads, mut repeats) = (shape.threads[side], shape.repeats[side]);
            for (position, &axis) in axes.iter().rev().enumerate() {
                let wanted = estimate(&self.extents[axis]).clamp(1, 1 << 20).next_power_of_two();
                let cut = &mut cuts[axis];
                if shape.uses_tensor_cores() {
                    *cut = Cut { outer: 1, threads, inner: repeats * shape.instruction[side] };
                    used[side] = threads;
                    break;
                }
                // Runs of 4 make the widest loads, and neighbouring threads' runs hit different banks.
                cut.inner = if position == 0 { repeats.min(4).min(wanted) } else { 1 };
                cut.threads = threads.min(wanted / cut.inner);
                cut.outer = (repeats / cut.inner).min(wanted / cut.inner / cut.threads);
                (threads, repeats) = (threads / cut.threads, repeats / cut.inner / cut.outer);
                used[side] *= cut.threads;
            }
        }
        let block = if shape.uses_tensor_cores() {
            [team_size(shape.instruction[0]), used[0], used[1]]
        } else {
            [used[1], used[0], shape.depth_threads]
        };
        Tiling { shape, cuts, block }
    }

    fn suits(&self, tiling: &Tiling, target: &Target, shared_bytes: usize) -> bool {
        let (shape, area) = (&tiling.shape, product(tiling.cuts.iter().map(|cut| cut.size())));
        let fits_axes = || {
            let is_long =
                |(extent, cut): (&Index, &Cut)| extent.as_constant().is_none() || estimate(extent) >= cut.size();
            self.extents.iter().zip(&tiling.cuts).all(is_long)
        };
        self.products.iter().all(|(own, axes)| {
            let has_instructions = if shape.uses_tensor_cores() {
                let is_present =
                    target.matrix_instructions().any(|instruction| instruction.team == team_size(shape.instruction[0]));
                is_present && fits_axes() && own.suits_tensor_cores(shape)
            } else {
                shape.repeats[0] * shape.repeats[1] <= own.max_registers(shape).min(most_results(target))
            };
            let (operands, result) =
                (own.operand_bytes(shape, &tiling.sizes(own, axes)) * shape.slots, area * own.result_bytes);
            // A row of fragments is padded to 8 more than a multiple of 32.
            let columns = shape.instruction[1] * shape.threads[1] * shape.repeats[1];
            let result =
                if shape.uses_tensor_cores() { result / columns * (columns.next_multiple_of(32) + 8) } else { result };
            // One tile of results may take the room of the operands. Buffers start on whole lines.
            let bytes = match (self.instances, own.is_chunked(shape)) {
                (0 | 1, false) => {
                    operands.max(result * shape.depth_threads) + result * usize::from(shape.depth_threads > 1)
                }
                _ => operands.max(result * shape.depth_threads) + result * self.instances,
            };
            has_instructions && bytes + 2048 <= shared_bytes && target.limits().allow_block(tiling.block)
        })
    }
}

impl Tiling {
    /// Whether the GPU allows the smallest block, and its operands' tiles leave half of the shared memory, and of CUDA's least.
    pub fn is_possible(own: &Product, target: &Target) -> bool {
        let rank = own.rank;
        let demand = Demand { extents: &own.extents[..rank], sides: &own.sides, products: &[], instances: 0 };
        let (smallest, limits) = (demand.fit(SHAPES[SHAPES.len() - 1]), target.limits());
        let sizes = smallest.sizes(own, &(0..rank).map(Some).collect::<Vec<_>>());
        own.operand_bytes(&smallest.shape, &sizes) <= limits.shared_bytes.min(48 << 10) / 2
            && limits.allow_block(smallest.block)
    }

    /// The extent of a tile along each of a product's axes. `axes` has the root's axis for those that it does not reduce.
    pub fn sizes(&self, own: &Product, axes: &[Option<usize>]) -> Vec<usize> {
        let size = |axis: usize| match axes.get(axis) {
            Some(root_axis) => root_axis.map_or(1, |root_axis| self.cuts[root_axis].size()),
            None if axis == own.depth => own.tile_depth(&self.shape),
            None if own.window.contains(&axis) => estimate(&own.extents[axis]),
            None => 1,
        };
        (0..own.extents.len()).map(size).collect()
    }
}
