//! Fits each [`Shape`] to a kernel's products, and ranks the shapes that suit the GPU by their predicted time.
//!
//! All products of a kernel get the same tiling, since they hand the same box of results to the epilogue.

use std::fmt;

use rustc_hash::FxHashMap;
use tenweft_abi::Target;
use tenweft_te::ir::Index;

use super::geometry::{BySide, Geometry, Side};
use super::shapes::{RATED_MULTIPROCESSORS, SHAPES, SMALLEST_SHAPE, Shape};
use super::tile::{ProductTile, instruction_for};
use crate::estimate::{estimate, is_run_time, product_of};
use crate::rules::gpu::threads::BlockShape;

/// A thread's results lie in runs of this many, which make the widest loads. Neighbouring threads' runs hit different banks.
const RUN_LENGTH: usize = 4;
/// The bound keeps the next power of two from overflowing.
const MAX_COUNTED_EXTENT: usize = 1 << 20;
/// Buffers start on whole lines, and this much shared memory is left for the gaps between them.
const ALIGNMENT_SLACK_BYTES: usize = 2048;
/// The shared memory that every CUDA GPU gives a block.
const LEAST_CUDA_SHARED_BYTES: usize = 48 << 10;
/// Times are integers, in which this keeps three digits of a quotient.
const TIME_SCALE: usize = 1 << 10;

/// How a block's part of one axis is shared out: `outer` times, each of the `workers` takes `inner` elements in a row.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub outer: usize,
    pub workers: usize,
    pub inner: usize,
}

impl Cut {
    /// A block has one iteration of the axis.
    pub const SINGLE: Self = Self { outer: 1, workers: 1, inner: 1 };

    pub fn size(self) -> usize {
        self.outer * self.workers * self.inner
    }
}

/// A shape, fitted to a kernel.
pub(super) struct Tiling {
    pub shape: Shape,
    /// For each axis of the root.
    pub cuts: Vec<Cut>,
    pub block: BlockShape,
}

/// `16x16,2x2,4x4` gives the fragment, the workers and the repeats. Tuning records hold this form.
impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shape { fragment, workers, repeats, .. } = self.shape;
        f.write_str(&[fragment, workers, repeats].map(|BySide { rows, columns }| format!("{rows}x{columns}")).join(","))
    }
}

impl Tiling {
    /// Fits a shape in which each thread works alone to a root of these `extents` and `sides`.
    ///
    /// A side's threads and repeats go to its innermost axis first, and what is left of them goes to the next.
    fn for_threads(shape: Shape, extents: &[Index], sides: &BySide<Vec<usize>>) -> Self {
        let mut cuts = vec![Cut::SINGLE; extents.len()];
        let mut used_threads = BySide { rows: 1, columns: 1 };
        for side in Side::BOTH {
            let mut threads = shape.workers[side];
            let mut repeats = shape.repeats[side];
            let mut longest_run = RUN_LENGTH;
            for &axis in sides[side].iter().rev() {
                let wanted = estimate(&extents[axis]).clamp(1, MAX_COUNTED_EXTENT).next_power_of_two();
                let inner = repeats.min(longest_run).min(wanted);
                let workers = threads.min(wanted / inner);
                let outer = (repeats / inner).min(wanted / inner / workers);
                cuts[axis] = Cut { outer, workers, inner };
                used_threads[side] *= workers;
                threads /= workers;
                repeats /= inner * outer;
                longest_run = 1;
            }
        }
        Self {
            shape,
            cuts,
            block: BlockShape { x: used_threads.columns, y: used_threads.rows, z: shape.depth_threads },
        }
    }

    /// Fits a shape for teams of `team` threads, which lie along x. All of a side goes to its innermost axis.
    fn for_teams(shape: Shape, team: usize, rank: usize, sides: &BySide<Vec<usize>>) -> Self {
        let mut cuts = vec![Cut::SINGLE; rank];
        let mut teams = BySide { rows: 1, columns: 1 };
        for side in Side::BOTH {
            if let Some(&axis) = sides[side].last() {
                teams[side] = shape.workers[side];
                cuts[axis] = Cut { outer: 1, workers: teams[side], inner: shape.repeats[side] * shape.fragment[side] };
            }
        }
        Self { shape, cuts, block: BlockShape { x: team, y: teams.rows, z: teams.columns } }
    }
}

/// Whether the GPU allows the smallest block, and its operands' tiles leave half of the shared memory, and of CUDA's least.
pub(super) fn is_possible(geometry: &Geometry, target: &Target) -> bool {
    let smallest = Tiling::for_threads(SMALLEST_SHAPE, &geometry.extents[..geometry.rank], &geometry.sides);
    let as_root: Vec<Option<usize>> = (0..geometry.rank).map(Some).collect();
    let operand_bytes = ProductTile::new(geometry, &as_root, &smallest, target).operand_bytes();
    operand_bytes <= target.limits().shared_bytes.min(LEAST_CUDA_SHARED_BYTES) / 2
        && smallest.block.is_allowed_on(target)
}

/// All that the choice of a kernel's tiling depends on, beside the target.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Demand {
    /// The extents of the root.
    pub extents: Vec<Index>,
    /// The root's axes along the rows and along the columns.
    pub sides: BySide<Vec<usize>>,
    /// There is at least one product.
    pub products: Vec<PlacedProduct>,
    /// How many tiles of results a block keeps in shared memory for its root. That is 0 if the root is the product itself.
    pub result_tiles: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct PlacedProduct {
    pub geometry: Geometry,
    /// For each axis of the product's result, the root's axis that moves with it.
    pub root_axes: Vec<Option<usize>>,
}

/// The ranking for each demand so far, on one target. The steps of a recurrence all ask for the same one.
pub(in crate::rules::gpu) struct TilingRankings<'a> {
    target: &'a Target,
    by_demand: FxHashMap<Demand, Vec<Tiling>>,
}

impl<'a> TilingRankings<'a> {
    pub fn new(target: &'a Target) -> Self {
        Self { target, by_demand: FxHashMap::default() }
    }

    pub(super) fn target(&self) -> &'a Target {
        self.target
    }

    /// The tilings that suit `demand`, best first. There is at least one.
    pub(super) fn ranked(&mut self, demand: &Demand) -> &[Tiling] {
        if !self.by_demand.contains_key(demand) {
            self.by_demand.insert(demand.clone(), demand.rank(self.target));
        }
        &self.by_demand[demand]
    }
}

/// Predicts the time of a product whose depth is split into parts, each of which has blocks of its own.
pub(in crate::rules::gpu) struct PartTimes<'a> {
    target: &'a Target,
    demand: Demand,
    tilings: Vec<Tiling>,
}

impl<'a> PartTimes<'a> {
    pub fn of(geometry: &Geometry, target: &'a Target) -> Self {
        let demand = Demand {
            extents: geometry.extents[..geometry.rank].to_vec(),
            sides: geometry.sides.clone(),
            products: vec![PlacedProduct {
                geometry: geometry.clone(),
                root_axes: (0..geometry.rank).map(Some).collect(),
            }],
            result_tiles: 0,
        };
        let candidates = SHAPES.iter().filter_map(|&shape| demand.candidate(shape, target));
        let tilings =
            candidates.filter(|candidate| !candidate.is_unportable).map(|candidate| candidate.tiling).collect();
        Self { target, demand, tilings }
    }

    /// The time of the best tiling for so many `parts` of this `depth` each.
    pub fn microseconds(&self, parts: usize, depth: usize) -> f64 {
        let geometry = &self.demand.products[0].geometry;
        let other_axes = (geometry.rank..geometry.extents.len()).filter(|&axis| axis != geometry.depth);
        let terms = depth as f64 * product_of(other_axes.map(|axis| estimate(&geometry.extents[axis]))) as f64;
        let least = self.tilings.iter().map(|tiling| self.demand.time(tiling, parts, self.target)).min();
        let operations_per_result = 2.0 * terms * RATED_MULTIPROCESSORS as f64;
        least.map_or(0.0, |time| time as f64 / TIME_SCALE as f64 * operations_per_result / 1e6)
    }
}

/// A tiling that suits the GPU.
struct Candidate {
    tiling: Tiling,
    /// Whether it needs more shared memory than some later GPU has.
    is_unportable: bool,
    time: usize,
}

impl Demand {
    /// The tilings in the order in which their waves of blocks should finish.
    ///
    /// Those that are not portable come last, so that only the tuner picks them.
    fn rank(&self, target: &Target) -> Vec<Tiling> {
        let mut candidates: Vec<Candidate> = SHAPES.iter().filter_map(|&shape| self.candidate(shape, target)).collect();
        if candidates.is_empty() {
            return vec![Tiling::for_threads(SMALLEST_SHAPE, &self.extents, &self.sides)];
        }
        candidates.sort_by_key(|candidate| (candidate.is_unportable, candidate.time));
        candidates.into_iter().map(|candidate| candidate.tiling).collect()
    }

    /// `None` if the GPU cannot run the shape for every product.
    fn candidate(&self, shape: Shape, target: &Target) -> Option<Candidate> {
        let tiling = self.fit(shape, target)?;
        let mut shared_bytes = 0;
        for product in &self.products {
            let tile = ProductTile::new(&product.geometry, &product.root_axes, &tiling, target);
            if !tile.can_be_computed(target) {
                return None;
            }
            shared_bytes = shared_bytes.max(tile.shared_bytes(self.result_tiles) + ALIGNMENT_SLACK_BYTES);
        }
        if shared_bytes > target.limits().shared_bytes || !tiling.block.is_allowed_on(target) {
            return None;
        }
        let time = self.time(&tiling, 1, target);
        Some(Candidate { tiling, is_unportable: shared_bytes > target.portable_shared_bytes(), time })
    }

    /// `None` if the shape needs a matrix instruction that the target lacks, or is larger than the root.
    fn fit(&self, shape: Shape, target: &Target) -> Option<Tiling> {
        if !shape.needs_matrix_instruction() {
            return Some(Tiling::for_threads(shape, &self.extents, &self.sides));
        }
        let instruction = instruction_for(&self.products[0].geometry, &shape, target)?;
        let tiling = Tiling::for_teams(shape, instruction.team, self.extents.len(), &self.sides);
        let mut axes = self.extents.iter().zip(&tiling.cuts);
        if axes.all(|(extent, cut)| is_run_time(extent) || estimate(extent) >= cut.size()) {
            Some(tiling)
        } else {
            None
        }
    }

    /// The time until the last wave of blocks finishes, if the depth has so many `parts`. It is for one term, in units of its own.
    fn time(&self, tiling: &Tiling, parts: usize, target: &Target) -> usize {
        let blocks_along =
            self.extents.iter().zip(&tiling.cuts).map(|(extent, cut)| estimate(extent).div_ceil(cut.size()));
        let waves = product_of(blocks_along.chain([parts])).max(1).div_ceil(target.threads());
        // A tile that a short axis has cut down is no faster for it, so this is the shape's full area.
        let area = tiling.shape.length(Side::Rows) * tiling.shape.length(Side::Columns);
        waves.saturating_mul(area * TIME_SCALE / tiling.shape.rate)
    }
}

#[cfg(test)]
mod tests {
    use tenweft_abi::Result;

    use super::*;
    use crate::rules::choices::Picker;
    use crate::rules::gpu::policy::GpuPolicy;
    use crate::rules::gpu::product;
    use crate::rules::{Level, cluster, testing};

    #[test]
    fn equal_kernels_share_one_ranking() -> Result<()> {
        let target = &"cuda:sm_90".parse()?;
        let (mut schedule, fusion) = testing::layers(&[256, 256, 256, 256, 32], target)?;
        let picker = Picker::default();
        let policy = GpuPolicy { schedule: &schedule, fusion: &fusion, target };
        let clusters = cluster::choose(&schedule, &fusion, &policy, &picker, Level::Auto);
        let mut rankings = TilingRankings::new(target);
        for cluster in &clusters {
            product::apply(&mut schedule, cluster, &fusion, &picker, &mut rankings)?;
        }
        assert_eq!(clusters.len(), 4);
        assert_eq!(rankings.by_demand.len(), 2);
        Ok(())
    }

    #[test]
    fn every_matrix_instruction_has_a_shape() -> Result<()> {
        for instruction in "cuda:sm_90".parse::<Target>()?.matrix_instructions() {
            let suits = |shape: &Shape| {
                instruction.has_shape(shape.fragment.rows, shape.fragment.columns, instruction.depth.step)
                    && instruction.left.layout.panel_width().is_none_or(|width| width == shape.depth)
            };
            assert!(SHAPES.iter().any(suits), "{}", instruction.name);
        }
        Ok(())
    }
}
