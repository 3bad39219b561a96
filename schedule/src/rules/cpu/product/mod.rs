//! Register tiles for a reduction that is shaped like a matrix product, whatever it multiplies and adds with.
//!
//! ```text
//! for each panel of columns, and block of the depth:   the panel, packed, stays in L2
//!   for each few rows:                                 their tile stays in registers
//!     for k: tile[rows, columns] += left[rows, k] * panel[k, columns]
//! ```
//!
//! A convolution is such a reduction too. Its columns are usually the filters, and its rows the places. Any axis may be the
//! vectorized one, so which axes are rows and columns is known only once a tile is chosen.
//!
//! [`demand`] describes a product by numbers alone, [`search`] ranks its tiles by the [`cost_model`], [`loops`] applies the chosen
//! tile, and [`packing`] copies the operands into the order in which the tile reads them. Two kinds of product need no search:
//! those that decode [`panels`], and those for a [`matrix_unit`].

mod cost_model;
mod demand;
mod loops;
mod matrix_unit;
mod packing;
mod panels;
mod search;

use tenweft_te::Tensor;
use tenweft_te::ir::{Body, Index, Kind, Product, Read, Reuse};

use super::reduction::MAX_PHASES;
use super::{Context, Member};
use crate::Schedule;
use crate::estimate::{elements, is_contiguous, is_in_step, product_of, var};
use crate::schedule::StageId;
use demand::{Demand, Tile};
pub(super) use demand::{MAX_EXTENT, PACKING_ROWS, Side};
pub(super) use packing::PackingLoops;
pub(super) use search::TileRankings;

/// A product, and the tile that was chosen for it.
pub(super) struct TiledProduct {
    pub id: StageId,
    pub tile: Tile,
    /// Whether several results read each element of an operand at different terms, as a convolution's do its image.
    pub has_windows: bool,
    /// Whether the tile and the innermost loop of the depth are one matrix instruction.
    is_tensorized: bool,
    demand: Demand,
    /// The read of each of the demand's operands.
    reads: Vec<Read>,
    /// The places along the innermost axis where a condition changes, as between the pieces of a concatenation.
    seams: Vec<Index>,
}

impl TiledProduct {
    /// `None` if the member is no reduction, or reuses its operands too little to gain from a tile.
    pub fn of(schedule: &Schedule, context: &Context<'_>, member: &Member) -> Option<Self> {
        let stage = schedule[member.id].stage();
        let as_defined = Product::of(stage)?;
        if !as_defined.is_dense() {
            return None;
        }
        let product = Product::with_body(stage, member.body(schedule))?.along(&as_defined.reduced_axes());
        let axes_with_reuse = product.axes_with_reuse();
        // An operand that stays in place only over the phases of a stride is not used often enough for a tile.
        if axes_with_reuse.is_empty() || product.best_reuse() <= Reuse::Runs(MAX_PHASES) {
            return None;
        }

        // The maximum of masked scores reuses its mask, but reads each score once. Its rows are fused like any others.
        let is_streamed =
            |operand: &&Read| product.result_axes().iter().all(|&axis| operand.reuse_along(axis) == Reuse::None);
        if !product.combiner().is_sum() && product.operands().iter().any(is_streamed) {
            return None;
        }

        // Rows that are each weighted by one number are summed along themselves. A tile would have to transpose them.
        let is_along_weighted_rows = |axis: usize| {
            let mut moving = product.operands().iter().filter(|operand| operand.moves_with(axis)).peekable();
            moving.peek().is_some() && moving.all(|operand| is_streamed(operand) && is_contiguous(operand, axis))
        };
        if product.reduced_axes().into_iter().any(is_along_weighted_rows) {
            return None;
        }

        let term = product.term();
        let demand = Demand::of(schedule, context, stage, &product, &term);
        let matrix_tile = matrix_unit::tile(&product, &demand, context.target);
        let is_tensorized = matrix_tile.is_some();
        let tiles = match (matrix_tile, product.operands().iter().find_map(|read| panels::column_axis(read))) {
            (Some(tile), _) => [tile].into(),
            (None, Some(column)) => panels::tiles(&demand, column, stage.dtypes[0].is_float()).into(),
            (None, None) => context.rankings.best_tiles(&demand, context.target),
        };
        let (best, others) = tiles.split_first()?;
        // Rows that are summed against one vector are fused with their neighbours as any other rows are.
        if best.is_along_depth() && axes_with_reuse.len() == 1 {
            return None;
        }
        Some(Self {
            id: member.id,
            tile: context.picker.pick(member.id, "tile", best, others).clone(),
            has_windows: product.operands().iter().any(|read| product.has_window(read) && overlaps(read, &demand)),
            reads: product.operands().iter().map(|&read| read.clone()).collect(),
            seams: seams(&term, demand.extents.len() - 1),
            is_tensorized,
            demand,
        })
    }

    pub fn points(&self) -> usize {
        product_of(self.demand.extents.iter().copied())
    }

    /// The axes along which no right operand moves.
    pub fn rows(&self) -> impl Iterator<Item = usize> {
        self.demand.rows(&self.tile)
    }

    /// The points of those axes.
    pub fn row_count(&self) -> usize {
        self.demand.row_count(&self.tile)
    }

    /// The bytes of the operands on one side, for one iteration of the axes that are neither rows nor the column.
    pub fn bytes(&self, side: Side) -> usize {
        let rows: Vec<usize> = self.rows().collect();
        let mut batch_axes = self.demand.spatial.clone();
        batch_axes.retain(|&axis| axis != self.tile.column && !rows.contains(&axis));

        let mut bytes: usize = 0;
        for (position, (operand, read)) in self.demand.operands.iter().zip(&self.reads).enumerate() {
            // A long term reads each layout several times.
            let is_counted =
                read.tensor.stage().is_layout && self.reads[..position].iter().any(|other| other.tensor == read.tensor);
            if operand.side(&self.tile) == side && !is_counted {
                let moving = batch_axes.iter().filter(|&&axis| operand.motions[axis].reuse == Reuse::None);
                let batches = product_of(moving.map(|&axis| self.demand.extents[axis]));
                bytes = bytes.saturating_add((operand.elements / batches).saturating_mul(read.tensor.dtype().bytes()));
            }
        }
        bytes
    }

    /// Whether each task packs its panel anew.
    pub fn packs_in_each_task(&self) -> bool {
        self.demand.operands.iter().any(|operand| !operand.is_lasting && self.demand.is_packed(operand, &self.tile))
    }

    fn tensor(&self, schedule: &Schedule) -> Tensor {
        schedule[self.id].tensor.clone()
    }
}

/// Whether the windows of `read` overlap so much that it visits each element more than twice.
fn overlaps(read: &Read, demand: &Demand) -> bool {
    let moving = (0..demand.extents.len()).filter(|&axis| read.moves_with(axis));
    let visits = product_of(moving.map(|axis| demand.extents[axis]));
    visits / 2 > elements(&read.tensor)
}

/// For each condition of `term` on `axis`, the first iteration after the condition changes, up to its sign.
fn seams(term: &Body, axis: usize) -> Vec<Index> {
    let mut seams = Vec::new();
    for node in &term.nodes {
        if let Kind::Holds(condition) = &node.kind
            && condition.uses(var(axis))
        {
            // `k - 8 >= 0` starts to hold at 8, and `7 - k >= 0` stops there.
            let at_start = condition.with(var(axis), 0);
            seams.push(if is_in_step(condition, axis) { at_start } else { at_start + 1 });
        }
    }
    seams
}
