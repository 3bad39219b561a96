//! The tile of a product of words, on a CPU whose instructions multiply whole tiles.

use tenweft_abi::Target;
use tenweft_te::ir::{Product, Reuse};

use super::demand::{Demand, Operand, Tile};

/// Two of the unit's tiles. With two of each operand and four of sums, all eight are in use.
const ROWS: usize = 32;
/// The words along the depth that one use of the unit takes. Loading and storing the sums then costs an eighth of what
/// loading the operands does.
pub(super) const DEPTH: usize = 256;
/// With fewer rows, columns or words, the unit would idle, and vectors are as fast.
const MIN_EXTENT: usize = 8;

/// `None` unless the left operand lies along the innermost reduced axis, and the right operand can be packed along its columns.
pub(super) fn tile(product: &Product<'_>, demand: &Demand, target: &Target) -> Option<Tile> {
    let [first, second] = &demand.operands[..] else { return None };
    let depth = demand.extents.len() - 1;
    let has_checks = product.operands().iter().any(|read| !read.checks.is_empty());
    if !target.has_tile_dot(product.dot()?) || demand.extents[depth] < MIN_EXTENT || has_checks {
        return None;
    }
    // The innermost axis along which only `moving` moves, and evenly.
    let own_axis = |moving: &Operand, still: &Operand| {
        let is_own = |&axis: &usize| {
            still.motions[axis].reuse == Reuse::WholeAxis
                && moving.motions[axis].stride.is_some_and(|stride| stride > 0)
        };
        demand.spatial.iter().copied().filter(|&axis| demand.extents[axis] >= MIN_EXTENT).rfind(is_own)
    };
    let oriented = |left: &Operand, right: &Operand| {
        let (row, column) = (own_axis(left, right)?, own_axis(right, left)?);
        let gives_rows = right.motions[column].stride == Some(1) || right.motions[column].dimension.is_some();
        if left.motions[depth].stride != Some(1) || !gives_rows {
            return None;
        }
        let mut sizes = vec![1; demand.extents.len()];
        sizes[row] = ROWS;
        // With the width of tiles for few rows, both share one packed copy of a weight.
        sizes[column] = demand.common_width();
        // Packing a weight costs nothing, and columns along the result's rows are stored without a transpose.
        Some(((right.is_lasting, column), Tile { sizes, vector: column, column }))
    };
    let tiles = [oriented(first, second), oriented(second, first)];
    tiles.into_iter().flatten().max_by_key(|(merit, _)| *merit).map(|(_, tile)| tile)
}
