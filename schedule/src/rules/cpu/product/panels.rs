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
/// One row takes at least this many vectors, whose sums do not wait for each other.
const MIN_SUMS: usize = 2;

/// The axis of the product along which `read` walks the columns of panels, if it does.
pub(super) fn column_axis(read: &Read) -> Option<usize> {
    let Atom::Mod(column, width) = read.indices.last()?.as_atom()? else { return None };
    let is_panel = read.tensor.stage().is_layout && width.is(PANEL_WIDTH as i128);
    Some(column.as_var().filter(|_| is_panel)?.0 as usize)
}

/// The tiles whose vectors lie along `column`, the best first.
pub(super) fn tiles(demand: &Demand, column: usize) -> Vec<Tile> {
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
    if let Ok(v) = std::env::var("TILE") {
        let (r, w) = v.split_once(',').unwrap();
        return vec![tile(r.parse().unwrap(), w.parse().unwrap())];
    }
    let width = PANEL_WIDTH.max(MIN_SUMS * demand.lanes);
    let rows = ((demand.registers - DECODING_REGISTERS) / (width / demand.lanes + 1)).clamp(1, MAX_ROWS);
    let mut tiles = vec![
        tile(rows, width),
        tile(rows + 1, width),
        tile(rows.div_ceil(2), 2 * width),
        tile(rows.div_ceil(2), width),
    ];
    tiles.dedup();
    tiles
}
