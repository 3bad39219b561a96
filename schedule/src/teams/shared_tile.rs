//! How a tile of an operand lies in shared memory.
//!
//! A tile has a *line* for each of a block's rows, columns or terms, and some *features* in each line.

use tenweft_abi::DType;
use tenweft_te::ir::Index;

use crate::gpu_facts::VECTOR_BYTES;

/// The elements of 16 bits in a line of a warpgroup's swizzled panel.
pub(crate) const PANEL_WIDTH: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct TileShape {
    pub dtype: DType,
    pub lines: usize,
    /// These may be more than the operand has. The others are 0.
    pub features: usize,
    /// Whether neighbouring lines, and not features, are neighbours in memory.
    pub is_transposed: bool,
    /// Whether the tile is cut into panels for a warpgroup. Otherwise it is padded.
    pub has_panels: bool,
}

impl TileShape {
    /// `line` and `feature`, with the one along which the tile lies in memory last.
    pub fn in_memory_order<T>(self, line: T, feature: T) -> [T; 2] {
        if self.is_transposed { [feature, line] } else { [line, feature] }
    }

    /// An odd number of vectors, so that neighbouring rows in memory start on different banks.
    fn stride(self) -> usize {
        let [_, minor] = self.in_memory_order(self.lines, self.features);
        let unit = VECTOR_BYTES / self.dtype.bytes();
        (minor.div_ceil(unit) | 1) * unit
    }

    pub fn elements(self) -> usize {
        let [major, _] = self.in_memory_order(self.lines, self.features);
        if self.has_panels { self.lines * self.features } else { major * self.stride() }
    }

    pub fn bytes(self) -> usize {
        self.elements() * self.dtype.bytes()
    }

    pub fn offset(self, line: &Index, feature: &Index) -> Index {
        let [major, minor] = self.in_memory_order(line, feature);
        if !self.has_panels {
            return major * self.stride() + minor;
        }
        let [major_count, _] = self.in_memory_order(self.lines, self.features);
        (minor.floor_div(PANEL_WIDTH) * major_count + major) * PANEL_WIDTH + minor.floor_mod(PANEL_WIDTH)
    }
}
