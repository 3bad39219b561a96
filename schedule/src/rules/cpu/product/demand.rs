//! A product as plain numbers, a register tile, and what follows from the two.
//!
//! A [`Demand`] names no tensor. So all steps of a recurrence have equal demands, and share one search.

use std::fmt;

use rustc_hash::FxHashSet;
use tenweft_abi::Dot;
use tenweft_te::ir::{Body, Form, Index, Kind, Product, Read, Reuse, Stage};

use super::panels;
use crate::Schedule;
use crate::estimate::{elements, estimate, is_in_step, is_run_time, only_dimension, product_of, stride, var};
use crate::lower::lane_count;
use crate::rules::cpu::Context;
use crate::schedule::StageId;

/// Longer axes count as this long, so that sums and small multiples of extents cannot overflow.
pub(in crate::rules::cpu) const MAX_EXTENT: usize = 1 << 30;
/// A run-time size without a hint, as tiles are chosen. Most tiles divide it, so it favours none.
const GUESSED_EXTENT: usize = 960;
/// The common tiles divide this. A large hint is rounded up to it, since the size will seldom be just that hint.
const EVEN_EXTENT: usize = 48;
/// A term that costs more is bound by arithmetic, and a large tile of it would only be more code.
const MAX_TERM_COST: usize = 8;
/// The registers that a tile of such a term may use.
const COSTLY_TERM_REGISTERS: usize = 8;
/// The registers that a term needs for its temporaries, unless it is one multiply-add.
const TEMPORARY_REGISTERS: usize = 4;
/// An operand that this many products read is packed once for them all.
const MANY_READERS: usize = 8;
/// The elements of 4 bytes in a cache line.
pub(super) const LINE: usize = 16;
/// The elements of 4 bytes in a page.
pub(super) const PAGE: usize = 1024;
/// Packing a panel costs about as much as multiplying this many rows with it.
pub(in crate::rules::cpu) const PACKING_ROWS: usize = 8;
/// An operand of this many elements stays in L1 however it lies.
const SMALL_OPERAND: usize = 4096;
/// An operand of this many elements stays in L2.
const MEDIUM_OPERAND: usize = 1 << 15;
/// Lines that lie a multiple of this many elements apart fall into an eighth of a cache's sets, or fewer.
const COLLIDING_STRIDE: usize = 8 * LINE;

/// All that the choice of a tile depends on. The thread count is not here, since a tile decides the order of a sum.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Demand {
    /// The extent of each axis, with a hint or a guess for each run-time size.
    pub extents: Vec<usize>,
    /// Whether each extent is a guess.
    pub is_guessed: Vec<bool>,
    /// Whether each extent is a guess or a hint.
    pub is_run_time: Vec<bool>,
    /// The axes of the result that have several iterations. There is at least one.
    pub spatial: Vec<usize>,
    /// The reduced axes that have several iterations.
    pub reduced: Vec<usize>,
    pub operands: Vec<Operand>,
    /// The vector instructions for each term, which is 1 for a multiply-add.
    pub instructions: usize,
    /// The vector registers that a term needs beside its operands and its sum.
    pub temporaries: usize,
    /// The elements in a vector.
    pub lanes: usize,
    /// The vector registers for each of the reduction's results.
    pub registers: usize,
    /// Whether the product is part of a recurrence's step.
    pub is_in_step: bool,
}

/// A read that moves with the reduction.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    /// For each axis.
    pub motions: Vec<Motion>,
    /// The elements of its tensor.
    pub elements: usize,
    /// Whether it is one more piece of a concatenation, of which each step reads only one.
    pub is_alternative: bool,
    /// Whether one packed copy would serve many calls, many steps of a recurrence, or many products.
    pub is_lasting: bool,
}

/// How an operand moves along one axis.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Motion {
    pub reuse: Reuse,
    /// The distance in elements between neighbouring iterations, without its sign. `None` if it varies.
    pub stride: Option<usize>,
    /// The operand's dimension that moves in step with the axis, if a packed copy can have that dimension innermost.
    pub dimension: Option<usize>,
}

/// The part of a product that stays in registers.
#[derive(Clone, PartialEq, Eq)]
pub(in crate::rules::cpu) struct Tile {
    /// The iterations along each axis.
    pub sizes: Vec<usize>,
    /// The axis that is vectorized: a convolution's filters, its width, or the depth of a dot product.
    pub vector: usize,
    /// The vectorized axis if that is an axis of the result, and else the innermost axis of the result that the tile spans.
    pub column: usize,
}

/// The right operands are those that move along a tile's columns, and the left ones are the rest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::rules::cpu) enum Side {
    Left,
    Right,
}

impl Tile {
    /// Whether the vectors lie along a reduced axis, so that their lanes are combined at the end.
    pub fn is_along_depth(&self) -> bool {
        self.vector != self.column
    }

    /// The iterations along the vectorized axis.
    pub fn width(&self) -> usize {
        self.sizes[self.vector]
    }
}

/// `6,16v,1` has 6 rows, and 16 columns in vectors. Tuning records hold this form.
impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sizes: Vec<String> = self.sizes.iter().map(usize::to_string).collect();
        sizes[self.vector].push('v');
        f.write_str(&sizes.join(","))
    }
}

impl Motion {
    fn of(product: &Product<'_>, read: &Read, axis: usize, rank: usize) -> Self {
        let can_be_innermost = |&dimension: &usize| {
            let index = &read.indices[dimension];
            // Only loops outside the panel's loop may shift the panel.
            let is_outside = |other: usize| other < axis.min(rank) || product.extents()[other].is(1);
            let is_shifted_from_outside = (index - var(axis)).vars().iter().all(|other| is_outside(other.0 as usize));
            is_in_step(index, axis) && is_shifted_from_outside && product.is_only_read_of_its_tensor(read)
        };
        Self {
            reuse: read.reuse_along(axis),
            stride: stride(read, axis).map(|stride| estimate(&stride).max(estimate(&-stride))),
            dimension: only_dimension(&read.indices, axis).filter(can_be_innermost),
        }
    }

    /// Whether the operand has more than one element in an aligned run of `iterations`.
    pub fn varies_over(self, iterations: usize) -> bool {
        match self.reuse {
            Reuse::None => iterations > 1,
            Reuse::Runs(length) => !length.is_multiple_of(iterations),
            Reuse::WholeAxis => false,
        }
    }
}

impl Operand {
    /// The operand at `position` of `product`, which is `stage` with its inlined stages expanded.
    fn of(schedule: &Schedule, context: &Context<'_>, stage: &Stage, product: &Product<'_>, position: usize) -> Self {
        let rank = stage.shape.len();
        let read = product.operands()[position];
        let axes = 0..product.extents().len();
        let is_other_piece = |other: &&Read| {
            !other.checks.is_empty() && axes.clone().all(|axis| other.moves_with(axis) == read.moves_with(axis))
        };
        let source = schedule.id_of(&read.tensor);
        Self {
            motions: axes.clone().map(|axis| Motion::of(product, read, axis, rank)).collect(),
            elements: elements(&read.tensor),
            is_alternative: !read.checks.is_empty() && product.operands()[..position].iter().any(is_other_piece),
            is_lasting: context.fusion.is_weight(source)
                || schedule.within(source) < stage.within
                || has_many_reducing_readers(schedule, context, source),
        }
    }

    pub fn side(&self, tile: &Tile) -> Side {
        // A tile of one column still moves on to the next column.
        if self.motions[tile.column].varies_over(tile.sizes[tile.column].max(2)) { Side::Right } else { Side::Left }
    }
}

fn extent_for_tiles(extent: &Index) -> usize {
    let expected = estimate(extent).clamp(1, MAX_EXTENT);
    if extent.is_guessed() {
        GUESSED_EXTENT
    } else if is_run_time(extent) && expected > EVEN_EXTENT / 2 {
        expected.next_multiple_of(EVEN_EXTENT)
    } else {
        expected
    }
}

fn has_many_reducing_readers(schedule: &Schedule, context: &Context<'_>, source: StageId) -> bool {
    let mut readers = FxHashSet::default();
    for read in context.fusion.uses(source) {
        if matches!(schedule[read.host].stage().form, Form::Reduce { .. }) {
            readers.insert(read.host);
        }
        // Every step of a recurrence asks this of a weight that every step reads, so counting on would take quadratic time.
        if readers.len() >= MANY_READERS {
            return true;
        }
    }
    false
}

impl Demand {
    /// `product` is `stage` with its inlined stages expanded, and `term` is that product's term.
    pub fn of(schedule: &Schedule, context: &Context<'_>, stage: &Stage, product: &Product<'_>, term: &Body) -> Self {
        // Lowering cuts the loops where a condition on indices changes, which removes the condition and its select.
        let conditions = term.nodes.iter().filter(|node| matches!(node.kind, Kind::Holds(_))).count();
        let term_cost = term.cost().saturating_sub(2 * conditions);
        let is_multiply_add =
            product.dot().is_some() || (product.combiner().is_sum() && term_cost == 1 && stage.dtypes[0].is_float());
        let reads_panels = product.operands().iter().any(|read| panels::column_axis(read).is_some());
        let registers = if term_cost > MAX_TERM_COST && !reads_panels {
            COSTLY_TERM_REGISTERS
        } else {
            context.target.vector_registers()
        };

        let operand = |position| Operand::of(schedule, context, stage, product, position);
        Self {
            extents: product.extents().iter().map(extent_for_tiles).collect(),
            is_guessed: product.extents().iter().map(Index::is_guessed).collect(),
            is_run_time: product.extents().iter().map(is_run_time).collect(),
            spatial: product.result_axes(),
            reduced: product.reduced_axes(),
            operands: (0..product.operands().len()).map(operand).collect(),
            instructions: if is_multiply_add { 1 } else { term_cost + product.combiner().code.cost() },
            temporaries: match product.dot() {
                // AVX2 multiplies in one instruction, and adds in another.
                Some(Dot::I16) => 2,
                _ if is_multiply_add => 1,
                _ => TEMPORARY_REGISTERS,
            },
            lanes: lane_count(term, &Vec::from_iter(0..product.extents().len()), context.target.vector_bytes()),
            registers: registers / stage.dtypes.len(),
            is_in_step: stage.within.is_some(),
        }
    }

    /// The axis along which the result lies in memory.
    pub fn last_spatial(&self) -> usize {
        self.spatial[self.spatial.len() - 1]
    }

    pub fn has_run_time_depth(&self) -> bool {
        self.reduced.iter().any(|&axis| self.is_run_time[axis])
    }

    /// The width of the tile for a product with many rows: two vectors with 16 registers, and four with 32.
    pub fn common_width(&self) -> usize {
        self.lanes * (self.registers / 8).max(1)
    }

    /// The axes along which no right operand moves.
    pub fn rows(&self, tile: &Tile) -> impl DoubleEndedIterator<Item = usize> {
        self.spatial.iter().copied().filter(move |&axis| {
            let mut right = self.operands.iter().filter(|operand| operand.side(tile) == Side::Right);
            axis != tile.column && right.all(|operand| operand.motions[axis].reuse == Reuse::WholeAxis)
        })
    }

    /// The points of the [`rows`](Self::rows).
    pub fn row_count(&self, tile: &Tile) -> usize {
        product_of(self.rows(tile).map(|axis| self.extents[axis]))
    }

    /// Whether, by default, the operand is copied into panels of the tile's width.
    pub fn is_packed(&self, operand: &Operand, tile: &Tile) -> bool {
        let motion = operand.motions[tile.vector];
        if tile.is_along_depth() || motion.dimension.is_none() {
            return false;
        }
        if operand.is_lasting || motion.stride != Some(1) {
            return true;
        }
        // The vectors could be read in place. A copy pays only if the panel is spread over much memory, and many rows use it.
        let is_spread = self.extents[tile.vector] > tile.width() && operand.elements > SMALL_OPERAND;
        is_spread && self.row_count(tile) > 2 * PACKING_ROWS
    }

    /// The axis of the tile's rows, if a large left operand lies along it, so that each step of the depth needs another line.
    pub fn transposed_row(&self, operand: &Operand, tile: &Tile) -> Option<usize> {
        let is_large_left = operand.motions[tile.vector].reuse == Reuse::WholeAxis && operand.elements > MEDIUM_OPERAND;
        if !is_large_left || self.depth_stride(operand)? <= LINE {
            return None;
        }
        let row = self.rows(tile).rfind(|&row| tile.sizes[row] > 1)?;
        if operand.motions[row].stride == Some(1) { Some(row) } else { None }
    }

    /// Whether the lines that the steps of the depth read of the operand evict each other.
    pub fn has_colliding_lines(&self, operand: &Operand) -> bool {
        self.depth_stride(operand).is_some_and(|stride| stride.is_multiple_of(COLLIDING_STRIDE))
    }

    /// Whether each step of the depth reads another page of the operand. The processor fetches ahead only within a page.
    pub fn has_a_page_per_step(&self, operand: &Operand) -> bool {
        self.depth_stride(operand).is_some_and(|stride| stride >= PAGE)
    }

    fn depth_stride(&self, operand: &Operand) -> Option<usize> {
        operand.motions[*self.reduced.last()?].stride
    }

    /// The vectors that hold a part of the tile. `sizes` are the tile's own, or those of a tail.
    pub fn accumulators(&self, tile: &Tile, sizes: &[usize]) -> usize {
        (0..sizes.len()).map(|axis| self.vectors_along(tile, sizes, axis)).product()
    }

    /// The vectors or scalars of an operand that one step of such a part loads.
    pub fn loads(&self, operand: &Operand, tile: &Tile, sizes: &[usize]) -> usize {
        let moving = (0..sizes.len()).filter(|&axis| operand.motions[axis].varies_over(tile.sizes[axis]));
        moving.map(|axis| self.vectors_along(tile, sizes, axis)).product()
    }

    fn vectors_along(&self, tile: &Tile, sizes: &[usize], axis: usize) -> usize {
        if axis == tile.vector { sizes[axis].div_ceil(self.lanes) } else { sizes[axis] }
    }

    /// Whether the tile has registers enough. A single vector always has.
    pub fn fits(&self, tile: &Tile) -> bool {
        let accumulators = self.accumulators(tile, &tile.sizes);
        let mut needed = accumulators + self.temporaries;
        for operand in &self.operands {
            if operand.side(tile) == Side::Right && !operand.is_alternative {
                // A right operand's values are held while each row uses them. Values that are used once pass through one register.
                let values = self.loads(operand, tile, &tile.sizes);
                needed += if values < accumulators { values } else { 1 };
            }
        }
        accumulators == 1 || needed <= self.registers
    }
}
