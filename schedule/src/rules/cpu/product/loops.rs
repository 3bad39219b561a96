//! Gives a product the loops of its tile, within one block of its kernel.
//!
//! ```text
//! for each batch:
//!   for each panel of columns:
//!     for each block of the depth:         the upper levels of a tree, if the depth is long
//!       for each tile of rows:
//!         for each step of the block:      in runs, each with an accumulator, if the block is long
//!           the unrolled steps, the unrolled rows, and the vectors
//! ```

use tenweft_abi::Result;
use tenweft_te::ir::{Index, Int};

use super::{PackingLoops, TiledProduct, matrix_unit, panels};
use crate::estimate::{estimate, is_run_time, limit, product_of};
use crate::rules::cpu::Context;
use crate::rules::cpu::kernel::MemberLoops;
use crate::rules::steps::{
    FAN_IN, SizedLoop, Tree, TreeShape, add_accumulators, handles, order_matters, reorder, unroll_all,
};
use crate::{Loop, Schedule};

/// The most terms in a block of the depth.
const MAX_BLOCK_TERMS: usize = 1024;
/// The most terms that a tile sums in order. With 1,024, a sum of equal `f32` terms is already off by 1e-5.
const MAX_RUN_TERMS: usize = 512;
/// The blocks of the depth in each partial sum, if a run-time size decides the depth.
/// Each level costs a pass over the tile even when the depth is short, so there are few and wide levels.
const WIDE_FAN_IN: usize = 256;
/// Windows jump about in memory, so that the processor cannot fetch ahead. Their part and the panel then share L1.
const WINDOW_PANEL_BYTES: usize = 16 << 10;
/// A reduction of no more terms is written out, since its loops would cost as much as its arithmetic.
const MAX_UNROLLED_TERMS: usize = 9;
/// Writing out steps of the depth gains about 5%, and doubles the C compiler's time.
const MIN_UNROLLED_POINTS: usize = 1 << 20;
/// One step of a larger tile hides the cost of its loop.
const MAX_UNROLLED_VECTORS: usize = 16;

/// The reduced loops outside a tile, from the outside in.
struct DepthLoops {
    /// The upper levels walk the blocks of the depth, and the leaf walks one block.
    tree: Tree,
    /// The loop of the leaf that is directly around a run, if a block has several runs.
    around_run: Option<Loop>,
    unrolled: Vec<Loop>,
}

/// The innermost reduced loops, which are written out, or which a matrix instruction runs.
struct UnrolledDepth {
    loops: Vec<Loop>,
    /// The terms that each iteration of the remaining reduced loops stands for.
    terms: usize,
}

impl TiledProduct {
    pub fn apply(
        &self,
        schedule: &mut Schedule,
        context: &Context<'_>,
        nest: &MemberLoops,
        packing_loops: &PackingLoops,
    ) -> Result<()> {
        let rank = self.tensor(schedule).rank();
        let rows: Vec<usize> = self.rows().collect();
        let batch: Vec<usize> = (0..rank).filter(|&axis| axis != self.tile.column && !rows.contains(&axis)).collect();

        // Once the tile is split off, these loops run over the tiles along each axis.
        let mut over_tiles = SizedLoop::zip(&nest.loops, &nest.extents);
        let mut tile_axes = [&rows[..], &batch, &[self.tile.column]].concat();
        if self.tile.is_along_depth() {
            tile_axes.push(self.tile.vector);
        }
        let mut within_tile = Vec::new();
        for axis in tile_axes {
            if self.tile.sizes[axis] > 1 {
                within_tile.push(over_tiles[axis].split_off(schedule, self.tile.sizes[axis])?);
            }
        }
        let mut depth = self.split_depth(schedule, context, over_tiles.split_off(rank))?;

        let each_panel = over_tiles[self.tile.column].handle;
        let mut order: Vec<Loop> = batch.iter().map(|&axis| over_tiles[axis].handle).collect();
        order.push(each_panel);
        order.extend(depth.tree.upper.concat());
        let each_depth_block = order[order.len() - 1];
        order.extend(rows.iter().map(|&axis| over_tiles[axis].handle));
        let each_tile = order[order.len() - 1];
        if self.is_tensorized {
            within_tile.append(&mut depth.unrolled);
        }
        reorder(schedule, &[&order[..], &depth.tree.leaf, &depth.unrolled, &within_tile].concat())?;

        add_accumulators(schedule, &self.accumulator_loops(&depth, each_panel, each_tile))?;
        if self.is_tensorized {
            schedule.tensorize(within_tile[0])?;
        } else {
            if let Some(lanes) = within_tile.pop() {
                schedule.vectorize(lanes)?;
            }
            unroll_all(schedule, &depth.unrolled)?;
            unroll_all(schedule, &within_tile)?;
        }

        self.pack_panels(schedule, context, packing_loops, each_panel, each_depth_block)?;
        self.pack_left_operands(schedule, context, packing_loops, each_tile)
    }

    fn accumulator_loops(&self, depth: &DepthLoops, each_panel: Loop, each_tile: Loop) -> Vec<Loop> {
        let mut loops = vec![each_tile];
        loops.extend(depth.around_run);
        loops.extend(depth.tree.ends_of_outer_levels());
        // Blocks of the depth gather in the tile's own layout, so that the tile is transposed once.
        // The passes of a run-time depth's levels stay out of the result too, whose rows lie far apart.
        let is_transposed = self.tile.vector != self.demand.last_spatial();
        if !depth.tree.upper.is_empty() && (is_transposed || self.demand.has_run_time_depth()) {
            loops.push(each_panel);
        }
        loops
    }

    /// Cuts the `reduced` loops into blocks whose panel stays in the cache, and into runs that are short enough to be accurate.
    fn split_depth(
        &self,
        schedule: &mut Schedule,
        context: &Context<'_>,
        mut reduced: Vec<SizedLoop>,
    ) -> Result<DepthLoops> {
        let block_terms = self.block_terms(context);
        let unrolled = self.split_off_unrolled(schedule, context, &mut reduced)?;
        let block_steps = (block_terms / unrolled.terms).max(1);
        let shape = TreeShape {
            leaf: block_steps,
            fan_in: if self.demand.has_run_time_depth() { WIDE_FAN_IN } else { FAN_IN },
            assumed_extent: block_steps * WIDE_FAN_IN * WIDE_FAN_IN,
        };
        let mut tree = Tree::split(schedule, reduced, shape)?;

        let mut around_run = None;
        if order_matters(schedule, self.id) {
            let runs = split_into_runs(schedule, &tree.leaf, MAX_RUN_TERMS / unrolled.terms)?;
            let over_runs = runs.upper.concat();
            around_run = over_runs.last().copied();
            tree.leaf = [over_runs, runs.leaf].concat();
        }
        Ok(DepthLoops { tree, around_run, unrolled: unrolled.loops })
    }

    /// The terms in a block of the depth.
    fn block_terms(&self, context: &Context<'_>) -> usize {
        let step_bytes = self.tile.width() * context.target.vector_bytes() / self.demand.lanes;
        let panel_bytes =
            if self.has_windows && !self.is_tensorized { WINDOW_PANEL_BYTES } else { context.target.l2_bytes() / 2 };
        let terms = (panel_bytes / step_bytes).clamp(FAN_IN, MAX_BLOCK_TERMS);
        context.picker.pick(self.id, "depth", terms, [512, 256, MAX_BLOCK_TERMS])
    }

    /// Takes the loops that are written out from the end of `reduced`.
    fn split_off_unrolled(
        &self,
        schedule: &mut Schedule,
        context: &Context<'_>,
        reduced: &mut Vec<SizedLoop>,
    ) -> Result<UnrolledDepth> {
        let has_constant_depth = !reduced.iter().any(|sized| is_run_time(&sized.extent));
        let terms = product_of(reduced.iter().map(|sized| estimate(&sized.extent)));
        if self.is_tensorized {
            return split_off_instruction(schedule, reduced);
        }
        if self.reads.iter().any(|read| panels::column_axis(read).is_some()) {
            return Ok(UnrolledDepth { loops: Vec::new(), terms: 1 });
        }
        if has_constant_depth && terms <= MAX_UNROLLED_TERMS {
            return Ok(UnrolledDepth { loops: handles(&std::mem::take(reduced)), terms: 1 });
        }
        let last = reduced.len() - 1;
        let factor = self.unroll_factor(context, &reduced[last].extent, has_constant_depth);
        if factor < 2 {
            return Ok(UnrolledDepth { loops: Vec::new(), terms: 1 });
        }
        Ok(UnrolledDepth { loops: vec![reduced[last].split_off(schedule, factor)?], terms: factor })
    }

    /// How many steps of the innermost reduced loop are written out. That loop has `extent` iterations.
    fn unroll_factor(&self, context: &Context<'_>, extent: &Index, has_constant_depth: bool) -> usize {
        let is_window = estimate(extent) <= MAX_UNROLLED_TERMS;
        let mut factors: Vec<usize> = if is_window {
            vec![estimate(extent)]
        } else {
            [4, 2].into_iter().filter(|&factor| self.seams_are_multiples_of(factor)).collect()
        };
        factors.push(1);

        let is_small = is_window || self.demand.accumulators(&self.tile, &self.tile.sizes) <= MAX_UNROLLED_VECTORS;
        let pays =
            self.points() >= MIN_UNROLLED_POINTS && has_constant_depth && is_small && self.demand.instructions == 1;
        // A tile along a run-time size has a tail for each length, and each would repeat a window's taps.
        let has_any_tail =
            (0..self.tile.sizes.len()).any(|axis| self.tile.sizes[axis] > 1 && self.demand.is_run_time[axis]);
        let default = if pays && !(is_window && has_any_tail) { factors[0] } else { 1 };
        context.picker.pick(self.id, "unroll", default, factors)
    }

    /// A loop can be cut at a seam only between its iterations.
    fn seams_are_multiples_of(&self, factor: usize) -> bool {
        self.seams.iter().all(|seam| seam.as_constant().is_some_and(|place| place % factor as Int == 0))
    }
}

/// Takes the depth of a matrix instruction from the innermost of the `reduced` loops.
fn split_off_instruction(schedule: &mut Schedule, reduced: &mut [SizedLoop]) -> Result<UnrolledDepth> {
    let innermost = reduced.last_mut().expect("a product has a depth");
    let terms = limit(&innermost.extent).unwrap_or(usize::MAX).clamp(1, matrix_unit::DEPTH);
    Ok(UnrolledDepth { loops: vec![innermost.split_off(schedule, terms)?], terms })
}

/// Cuts the loops of a block of the depth into runs of up to `most_steps` iterations. The leaf of the result is one run.
fn split_into_runs(schedule: &mut Schedule, block: &[Loop], most_steps: usize) -> Result<Tree> {
    let mut loops = Vec::new();
    if let Some(first) = block.first() {
        let scheduled = &schedule[first.stage];
        let extents = scheduled.nest.extents(&scheduled.stage().extents());
        loops.extend(block.iter().map(|&handle| SizedLoop { handle, extent: extents[handle.id.0].clone() }));
    }
    Tree::split(schedule, loops, TreeShape { leaf: most_steps, fan_in: usize::MAX, assumed_extent: MAX_BLOCK_TERMS })
}
