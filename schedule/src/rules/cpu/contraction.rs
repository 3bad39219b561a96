//! The loops of a reduction that is shaped like a matrix product, whatever it multiplies and adds with.
//!
//! ```text
//! for each panel of columns, and block of the depth:   the panel, packed, stays in L2
//!   for each few rows:                                 their tile stays in registers
//!     for k: tile[rows, columns] += left[rows, k] * panel[k, columns]
//! ```

use tenweft_abi::{Result, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Index, Read};

use super::Cluster;
use super::tile::{Cut, Inner};
use crate::lower::lane_count;
use crate::rules::estimate::{estimate, is_contiguous, points, product, real_axes, uses, var};
use crate::rules::inline::Fusion;
use crate::rules::steps::{FAN_IN, reorder, tree};
use crate::schedule::{Placement, StageId};
use crate::{Loop, Schedule, Scope};

/// Each row of a tile takes a pointer when the depth is a run-time size, and there are 16 integer registers.
const MAX_TILE_ROWS: usize = 8;
/// A body that costs more is bound by arithmetic, and a tile of it would only be more code.
const MAX_COST: usize = 8;
/// Packing a panel costs about as much as multiplying this many rows with it.
const PACKING_ROWS: usize = 8;

pub(super) struct Contraction {
    id: StageId,
    /// The axis that is vectorized. The left operands do not depend on it.
    pub column: usize,
    /// An axis that the right operands do not depend on.
    row: Option<usize>,
    /// The rows and columns of the register tile.
    tile: (usize, usize),
    /// The size of a right operand, for one element of the batch.
    pub operand_bytes: usize,
    element_bytes: usize,
    points: usize,
    /// Right operands that can be packed: the tensor, its axis along the columns, and whether that is contiguous.
    packable: Vec<(Tensor, usize, bool)>,
}

impl Contraction {
    pub fn of(schedule: &Schedule, fusion: &Fusion, id: StageId, target: &Target) -> Option<Self> {
        let stage = schedule[id].stage();
        let (Form::Reduce { extents: depth, .. }, None) = (&stage.form, &stage.control) else { return None };
        let (body, extents, mut axes) = (schedule.resolved(id).remove(0), stage.extents(), real_axes(stage));
        let column = axes.pop()?;
        let is_deep = |read: &&Read| (stage.shape.len()..extents.len()).any(|axis| uses(read, axis));
        let (right, left): (Vec<&Read>, Vec<&Read>) = body.reads().filter(is_deep).partition(|read| uses(read, column));
        let row = axes.into_iter().rfind(|&axis| right.iter().all(|read| !uses(read, axis)));

        let column_dimension = |read: &Read| {
            let is_column = |index: &Index| {
                (index - var(column)).vars().iter().all(|it| it.0 < column as u64)
                    && index.stride(var(column)).is_some_and(|it| it.is(1))
            };
            let mut moving = read.indices.iter().enumerate().filter(|(_, index)| index.uses(var(column)));
            let (Some((dimension, index)), None) = (moving.next(), moving.next()) else { return None };
            let is_only_use = body.reads().all(|other| other.tensor != read.tensor || other == read)
                && body.lookups().all(|other| other.tensor != read.tensor);
            (is_column(index) && is_only_use).then(|| (read.tensor.clone(), dimension, is_contiguous(read, column)))
        };
        let packable: Vec<_> = right.iter().filter_map(|read| column_dimension(read)).collect();
        // With one row nothing is reused, so only packing that `bind` does is worth its cost.
        let is_ready = |read: &&Read| {
            is_contiguous(read, column)
                || column_dimension(read).is_some() && fusion.is_fixed[schedule.id_of(&read.tensor).0]
        };
        if left.is_empty() || right.is_empty() || row.is_none() && !right.iter().all(is_ready) {
            return None;
        }

        let lanes = lane_count(&body, target.vector_bytes());
        let (rows, columns) = (row.map_or(1, |row| estimate(&extents[row])), estimate(&extents[column]));
        let registers = if body.cost() > MAX_COST { 8 } else { target.vector_registers() } / stage.dtypes.len();
        let (tile_rows, vectors) = register_tile(rows.max(1), columns.div_ceil(lanes).max(1), registers);
        let element_bytes = target.vector_bytes() / lanes;
        let operand_bytes = product(depth.iter().map(estimate).chain([columns, element_bytes]));
        Some(Self {
            id,
            column,
            row,
            tile: (tile_rows, vectors * lanes),
            operand_bytes,
            element_bytes,
            points: points(stage),
            packable,
        })
    }

    /// `shared_pack` is a loop outside several blocks that read the same right operand.
    pub fn apply(
        &self,
        schedule: &mut Schedule,
        fusion: &Fusion,
        inner: &Inner,
        shared_pack: Option<Loop>,
        target: &Target,
    ) -> Result<()> {
        let tensor = schedule[self.id].tensor.clone();
        let (extents, (tile_rows, tile_columns)) = (tensor.stage().extents(), self.tile);
        let batch = (0..tensor.rank())
            .filter(|&axis| axis != self.column && Some(axis) != self.row)
            .map(|axis| inner.loops[axis]);
        let (panel, columns) = schedule.split(inner.loops[self.column], tile_columns)?;
        let rows = self.row.map(|row| schedule.split(inner.loops[row], tile_rows)).transpose()?;
        let reduced = inner.loops.iter().copied().zip(extents.iter().cloned()).skip(tensor.rank()).collect();
        let panel_depth = (target.l2_bytes() / 2 / (tile_columns * self.element_bytes)).clamp(FAN_IN, 1024);
        let mut levels = tree(schedule, reduced, panel_depth, panel_depth * FAN_IN)?;
        let depth = levels.pop().unwrap_or_default();

        let mut order: Vec<Loop> = batch.chain([panel]).chain(levels.concat()).collect();
        let block = order[order.len() - 1];
        order.extend(rows.map(|rows| rows.0));
        let tile = order[order.len() - 1];
        order.extend(depth.into_iter().chain(rows.map(|rows| rows.1)).chain([columns]));
        reorder(schedule, &order)?;
        for &at in levels.iter().rev().skip(1).filter_map(|level| level.last()).chain([&tile]) {
            schedule.cache_write(&tensor, Scope::Local, at)?;
        }
        rows.into_iter().try_for_each(|rows| schedule.unroll(rows.1))?;
        schedule.vectorize(columns)?;

        let is_reused = self.row.is_some_and(|row| estimate(&extents[row]) > 2 * PACKING_ROWS);
        for (source, dimension, is_contiguous) in &self.packable {
            let id = schedule.id_of(source);
            let is_stored = schedule[schedule.leader(id)].placement == Placement::Root;
            let is_one_panel = estimate(source.shape()[*dimension].index()) <= tile_columns;
            let (scope, at) = match shared_pack.filter(|_| is_stored) {
                _ if is_stored && fusion.is_fixed[id.0] => (Scope::Global, panel),
                _ if *is_contiguous && (is_one_panel || !is_reused) => continue,
                Some(outer) => (Scope::Local, outer),
                None => (Scope::Local, block),
            };
            let packed = schedule.cache_read(&tensor, source, scope, at)?;
            let mut loops = schedule.all_loops(&packed)?;
            let (panels, lanes) = schedule.split(loops.remove(*dimension), tile_columns)?;
            reorder(schedule, &[&[panels], &loops[..], &[lanes]].concat())?;
            schedule.vectorize(lanes)?;
        }
        Ok(())
    }
}

/// The rows and vectors of a tile. It shares the registers with a row of the panel and two temporaries.
fn register_tile(rows: usize, vectors: usize, registers: usize) -> (usize, usize) {
    let even = |total: usize, most: usize| total.div_ceil(total.div_ceil(most.max(1)));
    // Eight partial sums hide the latency of two multiply-add units.
    let widest = (registers / 8).max(8 / rows).min(registers.saturating_sub(2) / (rows.min(3) + 1));
    let widest = 1 << widest.max(1).ilog2();
    let vectors = if vectors <= 2 * widest { even(vectors, widest) } else { widest };
    (even(rows, (registers.saturating_sub(vectors + 2) / vectors).min(MAX_TILE_ROWS)), vectors)
}

/// The root's blocks, if the kernel has a product: one panel wide, and as tall as keeps every thread busy.
pub(super) fn cuts(cluster: &Cluster, extents: &[Index], target: &Target) -> Option<Vec<Cut>> {
    let products = cluster.members.iter().filter_map(|member| Some((member, member.product.as_ref()?)));
    let (member, main) = products.rev().max_by_key(|(_, product)| product.points)?;
    let column = member.root_axis(main.column, &cluster.shared);
    let row = main.row.and_then(|row| member.root_axis(row, &cluster.shared));
    let width = |axis| if Some(axis) == column { main.tile.1 } else { 1 };
    let others = cluster.shared.iter().filter(|&&axis| Some(axis) != row);
    let mut cuts: Vec<Cut> = others.map(|&axis| Cut { axis, task: width(axis), block: None }).collect();
    let Some(row) = row else { return Some(cuts) };

    let size = |axis: usize| estimate(&extents[axis]).max(1);
    let (tile_rows, threads) = (main.tile.0, target.threads());
    let tasks = product(cuts.iter().map(|cut| size(cut.axis).div_ceil(cut.task)));
    let is_regular = cuts.iter().all(|cut| size(cut.axis) <= cut.task || size(cut.axis) % cut.task == 0);
    let is_balanced = |parts: usize| {
        is_regular && tasks.saturating_mul(parts) % threads == 0 || tasks.saturating_mul(parts) >= 8 * threads
    };
    let most_parts = (size(row) / (2 * PACKING_ROWS)).max(1);
    let is_known = cluster.shared.iter().all(|&axis| extents[axis].as_constant().is_some());
    let parts = if is_known { (1..most_parts).find(|&parts| is_balanced(parts)).unwrap_or(most_parts) } else { 4 };
    let task = size(row).div_ceil(parts).next_multiple_of(tile_rows);
    // The members of a block stay in L2, beside the panel.
    let row_bytes = (cluster.inner_bytes / tasks.saturating_mul(size(row))).max(1);
    let block = (target.l2_bytes() / 8 / row_bytes / tile_rows).max(1) * tile_rows;
    cuts.push(match column {
        Some(_) => Cut { axis: row, task: task.min(block), block: None },
        None => Cut { axis: row, task, block: Some(block) },
    });
    Some(cuts)
}
