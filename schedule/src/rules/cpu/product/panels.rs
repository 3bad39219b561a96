//! The tiles of a product whose term decodes a weight that a rewrite has stored in panels.
//!
//! The vectors of such a tile lie along the panel's columns, so only its rows and its width are open. All rows of a tile share the
//! work of decoding, and all vectors share the loads of the other operand.

use tenweft_te::ir::{Atom, Read, Reuse};
use tenweft_te::rewrite::PANEL_WIDTH;

use super::demand::{Demand, Tile};

/// The registers that decoding needs beside the sums and one value for each row: a word, a product, and masks.
const DECODING_REGISTERS: usize = 4;
/// The most rows in a tile. Each is another copy of a long term, and another tail.
const MAX_ROWS: usize = 6;
/// A row usually takes this many vectors, whose sums do not wait for each other.
const VECTORS: usize = 2;

/// The axis of the product along which `read` walks the columns of panels, if it does.
pub(super) fn column_axis(read: &Read) -> Option<usize> {
    let Atom::Mod(column, width) = read.indices.last()?.as_atom()? else { return None };
    let is_panel = read.tensor.stage().is_layout && width.is(PANEL_WIDTH as i128);
    Some(column.as_var().filter(|_| is_panel)?.0 as usize)
}

/// The tiles whose vectors lie along `column`, the best first. A term `is_scaled` if it sums floats.
pub(super) fn tiles(demand: &Demand, column: usize, is_scaled: bool) -> Vec<Tile> {
    let is_row = |&axis: &usize| {
        let mut weights = demand.operands.iter().filter(|operand| operand.motions[column].reuse != Reuse::WholeAxis);
        weights.all(|weight| weight.motions[axis].reuse == Reuse::WholeAxis)
    };
    let row = demand.spatial.iter().copied().filter(is_row).max_by_key(|&axis| demand.extents[axis].min(MAX_ROWS));
    let tile = |rows: usize, width: usize| {
        let mut sizes = vec![1; demand.extents.len()];
        sizes[column] = width;
        if let Some(row) = row {
            sizes[row] = rows.min(demand.extents[row]);
        }
        Tile { sizes, vector: column, column }
    };
    let width = VECTORS * demand.lanes;
    let rows = ((demand.registers - DECODING_REGISTERS) / (VECTORS + 1)).min(MAX_ROWS);
    let mut tiles =
        vec![tile(rows, width), tile(2 * rows, demand.lanes), tile(rows + 1, width), tile(rows / 2, 2 * width)];
    match row.map_or(1, |row| demand.extents[row]) {
        // One row walks whole lines of a panel, since nothing keeps their other parts in the cache.
        1 => tiles.insert(0, tile(1, width.max(PANEL_WIDTH))),
        // A term that scales its blocks has two registers for each sum. If those do not fit, one vector leaves more for them.
        count if count >= 2 * rows && is_scaled && 2 * rows * VECTORS >= demand.registers => tiles.swap(0, 1),
        _ => {}
    }
    tiles.dedup();
    tiles
}
