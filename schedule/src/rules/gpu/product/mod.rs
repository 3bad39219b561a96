//! The loops of a kernel whose reductions are shaped like matrix products, convolutions among them, and of their epilogue.
//!
//! ```text
//! each block:   for each tile of the depth:    the operands' tiles are copied to shared memory, ahead of time
//!                 each thread or team:         its part of the results stays in registers
//!               all threads: the epilogue      reads the results from shared memory
//! ```
//!
//! [`geometry`] describes a product without naming its tensors. [`tiling`] fits each row of the table in [`shapes`] to the kernel,
//! and ranks the results. [`tile`] is one product under one tiling. [`loops`] gives that its loops, and [`operand`] its caches.
//! The tuner may take a [`pipeline`] instead.

mod geometry;
mod loops;
mod operand;
mod pipeline;
mod shapes;
mod tile;
mod tiling;

use tenweft_abi::{Result, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::Product;

use super::policy::instance_count;
use super::threads::{make_grid, spread};
use super::{Cluster, Member};
use crate::estimate::product_of;
use crate::gpu_facts::aligned_lanes;
use crate::rules::choices::Picker;
use crate::rules::fusion::Fusion;
use crate::rules::steps::reorder;
use crate::schedule::StageId;
use crate::{Loop, Schedule};
use geometry::BySide;
pub(super) use geometry::Geometry;
use tile::ProductTile;
use tiling::{Demand, PlacedProduct, Tiling};
pub(super) use tiling::{PartTimes, TilingRankings};

/// A reduction that is tiled as a product.
pub(super) struct TiledProduct {
    pub id: StageId,
    pub geometry: Geometry,
    /// The tensor of each of the geometry's operands.
    sources: Vec<Tensor>,
}

impl TiledProduct {
    /// `None` if the stage is no product, or if not even its smallest tile fits the GPU.
    ///
    /// This looks at the stage as it is defined, since a shared cache computes whatever is inlined into an operand.
    pub fn of(schedule: &Schedule, id: StageId, target: &Target) -> Option<Self> {
        let stage = schedule[id].stage();
        let term = stage.form.bodies().into_iter().next()?;
        let bare_term = stage.without_bounds_guards(term);
        let product = Product::with_body(stage, bare_term.as_ref().unwrap_or(term))?;
        let geometry = Geometry::of(stage, &product)?;
        if !tiling::is_possible(&geometry, target) {
            return None;
        }
        Some(Self { id, geometry, sources: product.operands().iter().map(|read| read.tensor.clone()).collect() })
    }
}

/// The root's axes along a member's rows and columns, if the member is a product.
pub(super) fn root_sides(member: &Member, shared: &[usize]) -> Option<BySide<Vec<usize>>> {
    let sides = &member.product.as_ref()?.geometry.sides;
    let of_root = |axes: &[usize]| axes.iter().filter_map(|&axis| member.root_axis(axis, shared)).collect();
    Some(BySide { rows: of_root(&sides.rows), columns: of_root(&sides.columns) })
}

/// Gives a kernel that has at least one product its loops.
pub(super) fn apply(
    schedule: &mut Schedule,
    cluster: &Cluster,
    fusion: &Fusion,
    picker: &Picker<'_>,
    rankings: &mut TilingRankings<'_>,
) -> Result<()> {
    let target = rankings.target();
    if pipeline::apply_if_picked(schedule, cluster, picker, target)? {
        return Ok(());
    }
    let root = schedule[cluster.root().id].tensor.clone();
    let products: Vec<&TiledProduct> = cluster.members.iter().filter_map(|member| member.product.as_ref()).collect();
    let demand = demand(cluster, fusion, &root);
    let ranked = rankings.ranked(&demand);
    let tiling = picker.pick(products[0].id, "tile", &ranked[0], &ranked[1..]);

    let mut root_loops = schedule.all_loops(&root)?;
    let kernel = schedule.whole(&root)?;
    let box_sizes: Vec<Option<usize>> = tiling.cuts.iter().map(|cut| Some(cut.size())).collect();
    let each_block = make_grid(schedule, &mut root_loops, &box_sizes, kernel)?;

    for (product, placed) in products.iter().zip(&demand.products) {
        let tile = ProductTile::new(&placed.geometry, &placed.root_axes, tiling, target);
        let tensor = schedule[product.id].tensor.clone();
        let product_loops = if tensor == root {
            root_loops.clone()
        } else {
            loops::compute_in_shared_memory(schedule, &tensor, &tile, each_block)?
        };
        let each_depth_tile = loops::apply(schedule, &tile, &product_loops)?;
        for (position, operand) in tile.geometry.operands.iter().enumerate() {
            if operand.first_of_tensor == position {
                let cache = operand::Cache { tile: &tile, operand };
                cache.apply(schedule, &tensor, &product.sources[position], each_depth_tile)?;
            }
        }
    }
    if cluster.root().product.is_none() {
        spread_epilogue(schedule, cluster, &root, &root_loops, tiling)?;
    }
    Ok(())
}

fn demand(cluster: &Cluster, fusion: &Fusion, root: &Tensor) -> Demand {
    let mut products = Vec::new();
    for member in &cluster.members {
        if let Some(TiledProduct { geometry, .. }) = &member.product {
            let root_axes = (0..geometry.rank).map(|axis| member.root_axis(axis, &cluster.shared)).collect();
            products.push(PlacedProduct { geometry: geometry.clone(), root_axes });
        }
    }
    Demand {
        extents: root.extents(),
        sides: cluster.members.iter().find_map(|member| root_sides(member, &cluster.shared)).unwrap_or_default(),
        products,
        result_tiles: cluster.producers().iter().map(|producer| instance_count(fusion, producer)).sum(),
    }
}

/// Shares a block's box of the root out among all of the block's threads. `loops` are the root's within that box.
fn spread_epilogue(
    schedule: &mut Schedule,
    cluster: &Cluster,
    root: &Tensor,
    loops: &[Loop],
    tiling: &Tiling,
) -> Result<()> {
    let last = cluster.shared[cluster.shared.len() - 1];
    let elements_per_thread = product_of(tiling.cuts.iter().map(|cut| cut.size())) / tiling.block.threads();
    let lanes = aligned_lanes(root.dtype().bytes(), &root.extents()[last]);
    let lanes = lanes.min(tiling.cuts[last].size()).min(elements_per_thread);

    // An axis of one iteration stays out, or the threads past the end would seem to read its next box.
    let mut once = Vec::new();
    let mut spread_loops = Vec::new();
    for (&handle, cut) in loops.iter().zip(&tiling.cuts) {
        if cut.size() > 1 {
            spread_loops.push(handle);
        } else {
            once.push(handle);
        }
    }
    reorder(schedule, &[&once[..], &spread_loops].concat())?;
    spread(schedule, &spread_loops, lanes, tiling.block)?;
    Ok(())
}
