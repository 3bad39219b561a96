//! Lists every register tile that fits a product, and ranks the tiles by their predicted cycles.
//!
//! A tile has up to [`MAX_VECTORS`] vectors along one axis, and spans up to [`MAX_FURTHER_AXES`] other axes of the result. A run
//! with `tenweft tune -v` times the tiles that were ranked next.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tenweft_abi::Target;
use tenweft_te::ir::Reuse;

use super::cost_model::CostModel;
use super::demand::{Demand, Operand, Tile};

/// The most vectors that lowering writes out.
const MAX_VECTORS: usize = 8;
/// The axes that a tile may span beside the vectorized one.
const MAX_FURTHER_AXES: usize = 2;
/// Only this many of the result's innermost axes are tried.
const SEARCHED_AXES: usize = 4;
/// Rows that lie further apart than this many elements count as far.
const MAX_NEAR_STRIDE: usize = 4;
/// Rows that lie far apart need a pointer each, or fall into one set of an 8-way L1.
const MAX_FAR_ROWS: usize = 8;
/// How many tiles a tuner is offered.
const KEPT_TILES: usize = 10;

/// The result of each search so far. A search times hundreds of tiles, and the steps of a recurrence all ask for the same one.
#[derive(Default)]
pub(in crate::rules::cpu) struct TileRankings {
    by_demand: RefCell<FxHashMap<Demand, Rc<[Tile]>>>,
}

impl TileRankings {
    /// The best few tiles, best first. There are none if no axis can be vectorized.
    pub(super) fn best_tiles(&self, demand: &Demand, target: &Target) -> Rc<[Tile]> {
        let mut by_demand = self.by_demand.borrow_mut();
        if let Some(tiles) = by_demand.get(demand) {
            return Rc::clone(tiles);
        }
        // The tuner is offered the best tiles for each kind of core, and its records may name any of them.
        let tiles: Rc<[Tile]> = CostModel::of(target).iter().flat_map(|model| rank(demand, model)).collect();
        by_demand.insert(demand.clone(), Rc::clone(&tiles));
        tiles
    }
}

fn rank(demand: &Demand, model: &CostModel) -> Vec<Tile> {
    // Among tiles that are predicted to be equally fast, those along inner axes come first.
    let inner_first: Vec<usize> = demand.spatial.iter().rev().take(SEARCHED_AXES).copied().collect();
    let reuses_an_operand =
        |&axis: &usize| demand.operands.iter().any(|operand| operand.motions[axis].reuse != Reuse::None);
    let is_dot_product = |&axis: &usize| demand.operands.iter().all(|operand| operand.motions[axis].stride == Some(1));
    let mut vector_axes: Vec<usize> = inner_first.iter().copied().filter(reuses_an_operand).collect();
    // A filter for each channel reuses nothing along the channels. If those lie last, every load is a whole vector even so.
    let last = demand.last_spatial();
    let gives_vectors = |operand: &Operand| {
        let motion = operand.motions[last];
        motion.stride == Some(1) || (operand.is_lasting && motion.dimension.is_some())
    };
    if !vector_axes.contains(&last) && demand.operands.iter().all(gives_vectors) {
        vector_axes.insert(0, last);
    }
    vector_axes.extend(demand.reduced.iter().copied().filter(is_dot_product));

    let mut search = Search { demand, model, candidates: Vec::new() };
    for vector in vector_axes {
        let other_axes: Vec<usize> = inner_first.iter().copied().filter(|&axis| axis != vector).collect();
        let mut tile = Tile { sizes: vec![1; demand.extents.len()], vector, column: vector };
        for vectors in 1..=demand.extents[vector].div_ceil(demand.lanes).min(MAX_VECTORS) {
            tile.sizes[vector] = vectors * demand.lanes;
            search.grow(&mut tile, &other_axes, MAX_FURTHER_AXES);
        }
    }
    search.candidates.sort_by(|a, b| a.cycles.total_cmp(&b.cycles));
    search.candidates.into_iter().take(KEPT_TILES).map(|candidate| candidate.tile).collect()
}

struct Candidate {
    tile: Tile,
    cycles: f64,
}

struct Search<'a> {
    demand: &'a Demand,
    model: &'a CostModel,
    candidates: Vec<Candidate>,
}

impl Search<'_> {
    /// Adds `tile` if it fits, and each tile that spans up to `further_axes` of `axes` too. It leaves the sizes of `tile` unchanged.
    fn grow(&mut self, tile: &mut Tile, axes: &[usize], further_axes: usize) {
        let demand = self.demand;
        if demand.reduced.contains(&tile.vector) {
            let innermost_spanned = demand.spatial.iter().copied().rfind(|&axis| tile.sizes[axis] > 1);
            tile.column = innermost_spanned.unwrap_or(demand.last_spatial());
        }
        if !demand.fits(tile) {
            return;
        }
        self.candidates.push(Candidate { tile: tile.clone(), cycles: self.model.cycles(demand, tile) });
        if further_axes == 0 {
            return;
        }
        for (position, &axis) in axes.iter().enumerate() {
            for size in 2..=self.most_rows(axis) {
                tile.sizes[axis] = size;
                self.grow(tile, &axes[position + 1..], further_axes - 1);
            }
            tile.sizes[axis] = 1;
        }
    }

    /// The most iterations of an axis that is not vectorized.
    fn most_rows(&self, axis: usize) -> usize {
        let demand = self.demand;
        let mut strides = demand.operands.iter().map(|operand| operand.motions[axis].stride);
        let is_near = strides.all(|stride| stride.is_some_and(|stride| stride <= MAX_NEAR_STRIDE));
        let limit = if is_near && !demand.is_run_time[axis] { demand.registers } else { MAX_FAR_ROWS };
        demand.extents[axis].min(limit)
    }
}

#[cfg(test)]
mod tests {
    use tenweft_abi::Result;

    use super::*;
    use crate::rules::choices::Picker;
    use crate::rules::cpu::Context;
    use crate::rules::cpu::policy::CpuPolicy;
    use crate::rules::{Level, cluster, testing};

    #[test]
    fn equal_products_share_one_search() -> Result<()> {
        let target = &"cpu:avx2".parse()?;
        let (schedule, fusion) = &testing::layers(&[256, 256, 256, 256, 32], target)?;
        let context = &Context { fusion, picker: &Picker::default(), target, rankings: TileRankings::default() };
        let policy = CpuPolicy { schedule, context, level: Level::Auto };
        let clusters = cluster::choose(schedule, fusion, &policy, context.picker, Level::Auto);
        let members = clusters.iter().flat_map(|cluster| &cluster.members);
        assert_eq!(members.filter(|member| member.product.is_some()).count(), 4);
        assert_eq!(context.rankings.by_demand.borrow().len(), 2);
        Ok(())
    }
}
