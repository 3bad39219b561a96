//! The loops of an element-wise stage that reads a large operand across its rows. A tile in shared memory turns the operand around.
//!
//! ```text
//! for i, j: y[i, j] = x[j, i]         each block:   all threads: tile[jj, ii] = x[j + jj, i + ii]     along the rows of x
//!                                                   all threads: y[i + ii, j + jj] = tile[jj, ii]     along the rows of y
//! ```

use tenweft_abi::{Result, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Index};

use super::Cluster;
use super::threads::{BlockShape, make_grid, spread, usual_threads};
use crate::estimate::{elements, estimate, parallel_axes, var};
use crate::gpu_facts::WARP;
use crate::{Schedule, Scope};

/// The side of a tile. Each thread then has 16 elements in flight. Both ways, a warp's access is within a row.
const TILE_SIDE: usize = 64;
/// Along a shorter axis, most of a tile would be empty.
const MIN_EXTENT: usize = TILE_SIDE / 4;

/// A kernel of one map, and the operand that the map transposes.
pub(super) struct Transpose {
    root: Tensor,
    source: Tensor,
    /// The root's axis along which the root lies in memory.
    root_row: usize,
    /// The root's axis along which the source lies in memory.
    source_row: usize,
    /// The source's dimension that moves with `root_row`.
    crossed_dimension: usize,
}

impl Transpose {
    /// `None` unless the kernel is one map that reads a large tensor once, with its last axis and another axis swapped.
    pub fn of(schedule: &Schedule, cluster: &Cluster) -> Option<Self> {
        let root = &schedule[cluster.root().id];
        if !cluster.producers().is_empty() || !matches!(root.stage().form, Form::Map(_)) {
            return None;
        }
        let root_row = *parallel_axes(root.stage()).last()?;
        let extents = root.stage().extents();
        let body = cluster.root().body(schedule);
        if estimate(&extents[root_row]) < MIN_EXTENT || body.lookups().next().is_some() {
            return None;
        }
        for read in body.reads() {
            let is_axis = |index: &Index, axis: usize| index.as_var() == Some(var(axis));
            let Some(last_index) = read.indices.last() else { continue };
            let Some(source_row) = (0..root_row).find(|&axis| is_axis(last_index, axis)) else { continue };
            let Some(crossed_dimension) = read.indices.iter().position(|index| is_axis(index, root_row)) else {
                continue;
            };
            let moving = read.indices.iter().filter(|index| index.uses(var(source_row)) || index.uses(var(root_row)));
            let is_only_read = body.reads().filter(|other| other.tensor == read.tensor).count() == 1;
            let is_large = elements(&read.tensor) >= elements(&root.tensor) / 2;
            if moving.count() == 2 && is_only_read && is_large && estimate(&extents[source_row]) >= MIN_EXTENT {
                let source = read.tensor.clone();
                return Some(Self { root: root.tensor.clone(), source, root_row, source_row, crossed_dimension });
            }
        }
        None
    }

    pub fn apply(&self, schedule: &mut Schedule, target: &Target) -> Result<()> {
        let tile_bytes = TILE_SIDE * (TILE_SIDE + 1) * self.source.dtype().bytes();
        let side = if tile_bytes <= target.limits().shared_bytes { TILE_SIDE } else { TILE_SIDE / 2 };
        let mut sizes = vec![Some(1); self.root.rank()];
        sizes[self.root_row] = Some(side);
        sizes[self.source_row] = Some(side);

        let mut root_loops = schedule.all_loops(&self.root)?;
        let kernel = schedule.whole(&self.root)?;
        let each_block = make_grid(schedule, &mut root_loops, &sizes, kernel)?;
        let tile = schedule.cache_read(&self.root, &self.source, Scope::Shared, each_block)?;
        let tile_loops = schedule.all_loops(&tile)?;
        // With one element of padding, a column of the tile lies on different banks.
        schedule.storage_align(tile_loops[self.crossed_dimension], WARP, 1)?;

        let block = BlockShape { x: usual_threads(target), y: 1, z: 1 };
        for loops in [root_loops, tile_loops] {
            if let Some(rounds) = spread(schedule, &loops, 1, block)? {
                schedule.unroll(rounds)?;
            }
        }
        Ok(())
    }
}
