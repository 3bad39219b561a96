//! The cache in shared memory through which a product reads one operand.
//!
//! The cache's *layout* suits the product: a matrix instruction's needs, or else each thread's runs of elements. Its *fill* suits
//! the device's memory: neighbouring threads copy neighbouring elements of the source. Where the two differ, the fill transposes.

use tenweft_abi::{Result, TileLayout};
use tenweft_te::Tensor;
use tenweft_te::ir::Index;

use super::geometry::Operand;
use super::tile::ProductTile;
use crate::estimate::{is_contiguous, product_of, var};
use crate::gpu_facts::{VECTOR_BYTES, aligned_lanes};
use crate::rules::gpu::threads::spread;
use crate::rules::steps::reorder;
use crate::{Loop, Schedule, Scope};

/// The bound keeps a tile's width from overflowing.
const MAX_COUNTED_STEP: u128 = 1 << 30;
/// A warp reads at least this many elements of a line along the depth at once, beside as many of the next lines.
const FRAGMENT_LINE_ELEMENTS: usize = 8;

pub(super) struct Cache<'a> {
    pub tile: &'a ProductTile<'a>,
    pub operand: &'a Operand,
}

/// What the layout and the fill of a cache go by. Each dimension is one of the operand's.
struct Dimensions {
    /// The size of the tile along each dimension.
    widths: Vec<usize>,
    /// The dimension along the depth, if it is plain.
    depth: Option<usize>,
    /// The dimension along the operand's side, if it is plain.
    side: Option<usize>,
    /// The dimension along which the source lies in the device's memory.
    contiguous: Option<usize>,
    /// The dimension along which the cache lies in shared memory.
    minor: usize,
}

impl Dimensions {
    fn is_plain(&self, dimension: usize) -> bool {
        self.depth == Some(dimension) || self.side == Some(dimension)
    }
}

/// A cache's rows lie `offset` more than a multiple of `factor` elements apart.
struct RowStride {
    factor: usize,
    offset: usize,
}

impl RowStride {
    /// Rows that start on odd multiples of `unit` are aligned to it, and neighbouring rows start on different banks.
    fn odd_multiple_of(unit: usize) -> Self {
        Self { factor: 2 * unit, offset: unit }
    }
}

impl Cache<'_> {
    /// The size of the tile along each of the operand's dimensions.
    fn widths(&self) -> Vec<usize> {
        self.operand.indices.iter().map(|index| width(index, &self.tile.sizes)).collect()
    }

    /// The elements in the widest load.
    fn vector_elements(&self) -> usize {
        VECTOR_BYTES / self.operand.dtype.bytes()
    }

    /// The most bytes that one slot can take, whichever dimension becomes the minor one, and is padded.
    pub fn most_bytes(&self) -> usize {
        let widths = self.widths();
        let elements = product_of(widths.iter().copied());
        let padded_along = |dimension: usize| {
            let width = widths[dimension];
            let unit = self.vector_elements();
            match self.tile.layout_of(self.operand) {
                Some(TileLayout::SwizzledPanels { .. }) => elements,
                Some(TileLayout::Strided { .. }) => elements / width * (width + 2 * unit.max(FRAGMENT_LINE_ELEMENTS)),
                None => elements / width * (width.next_multiple_of(2 * unit) + unit),
            }
        };
        let mut padded = padded_along(self.run_dimension(&widths));
        if self.tile.instruction.is_some()
            && let Some(depth) = self.tile.geometry.depth_dimension(self.operand)
        {
            padded = padded.max(padded_along(depth));
        }
        padded.saturating_mul(self.operand.dtype.bytes())
    }

    /// The dimension along which a thread's own elements of the tile lie.
    fn run_dimension(&self, widths: &[usize]) -> usize {
        let geometry = self.tile.geometry;
        let innermost = geometry.innermost(self.operand.side);
        let fitness = |&dimension: &usize| {
            let index = &self.operand.indices[dimension];
            let is_wide = widths[dimension] > 1;
            let moves_with_a_side = geometry.side_axes().any(|axis| index.uses(var(axis)));
            (is_wide, index.uses(var(innermost)), moves_with_a_side)
        };
        (0..widths.len()).max_by_key(fitness).unwrap_or_default()
    }

    /// Makes `product` read `source` through a cache, which is filled in each iteration of `at`.
    pub fn apply(&self, schedule: &mut Schedule, product: &Tensor, source: &Tensor, at: Loop) -> Result<()> {
        let cache = schedule.cache_read(product, source, Scope::Shared, at)?;
        let dimensions = self.dimensions(schedule, &cache);
        let loops_by_dimension = self.lay_out(schedule, &cache, &dimensions)?;
        self.fill(schedule, &dimensions, loops_by_dimension)?;
        let slots = self.tile.tiling.shape.slots;
        if slots > 1 {
            schedule.multi_buffer(&cache, slots)?;
        }
        Ok(())
    }

    fn dimensions(&self, schedule: &Schedule, cache: &Tensor) -> Dimensions {
        let widths = self.widths();
        // An inlined stage may turn its source around, so this looks at what the cache really reads.
        let copy = schedule.resolved(schedule.id_of(cache)).swap_remove(0);
        let is_along_memory =
            |&dimension: &usize| widths[dimension] > 1 && copy.reads().any(|read| is_contiguous(read, dimension));
        let mut dimensions = Dimensions {
            depth: self.tile.geometry.depth_dimension(self.operand),
            side: self.tile.geometry.side_dimension(self.operand),
            contiguous: (0..widths.len()).rfind(is_along_memory),
            minor: self.run_dimension(&widths),
            widths,
        };
        // A matrix instruction takes a tile in either order, so the tile keeps the order of its source if it can.
        let as_in_source = dimensions.contiguous.filter(|&dimension| dimensions.is_plain(dimension));
        if self.tile.instruction.is_some()
            && let Some(minor) = as_in_source.or(dimensions.depth)
        {
            dimensions.minor = minor;
        }
        dimensions
    }

    /// Fixes the cache's layout. Gives the loops of each dimension, of which the minor one has two if it is cut into panels.
    fn lay_out(&self, schedule: &mut Schedule, cache: &Tensor, dimensions: &Dimensions) -> Result<Vec<Vec<Loop>>> {
        let loops = schedule.all_loops(cache)?;
        let mut loops_by_dimension: Vec<Vec<Loop>> = loops.iter().map(|&handle| vec![handle]).collect();

        // Dimensions of which the tile has one element come first, and the minor one comes last.
        let mut order: Vec<usize> = (0..loops.len()).collect();
        order.sort_by_key(|&dimension| {
            (dimension == dimensions.minor, dimensions.widths[dimension] > 1 || dimensions.is_plain(dimension))
        });
        let mut layout: Vec<Loop> = order.iter().map(|&dimension| loops[dimension]).collect();
        if let Some(panel_width) = self.tile.layout_of(self.operand).and_then(TileLayout::panel_width) {
            let (panels, within_panel) = schedule.split(loops[dimensions.minor], panel_width)?;
            loops_by_dimension[dimensions.minor] = vec![panels, within_panel];
            layout.pop();
            layout.insert(0, panels);
            layout.push(within_panel);
        }
        reorder(schedule, &layout)?;
        if let [.., rows, _] = layout[..] {
            let RowStride { factor, offset } = self.row_stride(dimensions);
            schedule.storage_align(rows, factor, offset)?;
        }
        Ok(loops_by_dimension)
    }

    /// Rows start on a whole vector. Where a column is walked, they start on different banks too.
    fn row_stride(&self, dimensions: &Dimensions) -> RowStride {
        let minor = Some(dimensions.minor);
        let walks_columns = dimensions.contiguous != minor || dimensions.depth == minor;
        match self.tile.layout_of(self.operand) {
            Some(TileLayout::SwizzledPanels { width, .. }) => RowStride { factor: width, offset: 0 },
            Some(TileLayout::Strided { alignment, .. }) if dimensions.depth == minor => {
                RowStride::odd_multiple_of(alignment.max(FRAGMENT_LINE_ELEMENTS))
            }
            Some(TileLayout::Strided { alignment, .. }) => RowStride::odd_multiple_of(alignment),
            None if walks_columns => RowStride::odd_multiple_of(self.vector_elements()),
            None => RowStride { factor: self.vector_elements(), offset: 0 },
        }
    }

    /// Shares the copy out among all of the block's threads, in the order of the source.
    fn fill(
        &self,
        schedule: &mut Schedule,
        dimensions: &Dimensions,
        mut loops_by_dimension: Vec<Vec<Loop>>,
    ) -> Result<()> {
        if let Some(contiguous) = dimensions.contiguous {
            loops_by_dimension[contiguous..].rotate_left(1);
        }
        let block = self.tile.tiling.block;
        let minor = dimensions.minor;
        // Only a copy that does not transpose can move whole vectors.
        let mut lanes = 1;
        if dimensions.contiguous == Some(minor) && dimensions.is_plain(minor) {
            let elements_per_thread = (product_of(dimensions.widths.iter().copied()) / block.threads()).max(1);
            let aligned = aligned_lanes(self.operand.dtype.bytes(), &self.operand.shape[minor]);
            lanes = aligned.min(dimensions.widths[minor]).min(2 << elements_per_thread.ilog2());
        }
        if let Some(rounds) = spread(schedule, &loops_by_dimension.concat(), lanes, block)? {
            schedule.unroll(rounds)?;
        }
        Ok(())
    }
}

/// The length of the range that `index` covers, in a tile of `sizes` along the product's axes.
fn width(index: &Index, sizes: &[usize]) -> usize {
    let mut width = 1;
    for (axis, &size) in sizes.iter().enumerate() {
        if size > 1
            && let Some(step) = index.stride(var(axis))
        {
            width += step.constant().unsigned_abs().min(MAX_COUNTED_STEP) as usize * (size - 1);
        }
    }
    width
}
