//! What the rules and lowering both assume of a GPU's warps and of its accesses to memory.

use tenweft_te::ir::Index;

pub(crate) const WARP: usize = 32;
/// The widest load or store.
pub(crate) const VECTOR_BYTES: usize = 16;
/// The most lanes in a vector, whatever its dtype.
const MAX_LANES: usize = 8;

/// The most elements in a vector.
pub(crate) fn widest_lanes(element_bytes: usize) -> usize {
    (VECTOR_BYTES / element_bytes).min(MAX_LANES)
}

/// The most elements in a vector, such that every row of `row_length` elements starts on a vector. A run-time length sets no limit.
pub(crate) fn aligned_lanes(element_bytes: usize, row_length: &Index) -> usize {
    let widest = widest_lanes(element_bytes);
    match row_length.as_constant() {
        Some(length) => 1 << length.trailing_zeros().min(widest.ilog2()),
        None => widest,
    }
}
