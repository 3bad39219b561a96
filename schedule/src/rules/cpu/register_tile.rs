//! Ranks the register tiles of a product by a model of a core with two multiply-add units and two load units.
//!
//! The small weights break ties in the way that timings of the benchmarks' products on AVX2 and AVX-512 did. A run with
//! `tenweft tune -v` times the tiles that were ranked next.
//!
//! Any axis may be the vectorized one: a convolution's filters, its width, or the depth of a dot product.

use std::fmt;

use crate::estimate::product;

/// The cycles until a multiply-add's result can be used.
const LATENCY: f64 = 4.0;
/// The cycles that a vector takes to come from L2.
const STREAM: f64 = 1.5;
/// The loads that one lane of a gather is worth: it goes through the stack, and the vector waits for it there.
const GATHER: f64 = 8.0;
/// Rows that lie far apart need a pointer each, or fall into one set of an 8-way L1.
const MAX_FAR_ROWS: usize = 8;
/// The most vectors that lowering writes out.
const MAX_VECTORS: usize = 8;
/// The elements of 4 bytes in a cache line.
const LINE: usize = 16;
/// Packing a panel costs about as much as multiplying this many rows with it.
pub(super) const PACKING_ROWS: usize = 8;
/// An operand of this many elements stays in L1 however it lies.
const SMALL_OPERAND: usize = 4096;
/// One of this many stays in L2.
const MEDIUM_OPERAND: usize = 1 << 15;
/// Lines that lie a multiple of this many elements apart fall into an eighth of a cache's sets, or fewer.
const COLLIDING: usize = 8 * LINE;
/// How many tiles a tuner is offered.
const KEPT: usize = 10;

/// How a read moves along one axis.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Motion {
    /// It stays in place over each aligned run of this many iterations. 0 if it never moves.
    pub period: usize,
    /// In elements, without its sign. `None` if it varies.
    pub stride: Option<usize>,
    /// Its dimension that moves in step with the axis, if a copy can have that one innermost.
    pub dimension: Option<usize>,
}

impl Motion {
    pub fn varies_over(self, iterations: usize) -> bool {
        !self.period.is_multiple_of(iterations)
    }
}

/// A read that moves with the reduction.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    /// For each axis.
    pub motions: Vec<Motion>,
    pub elements: usize,
    /// It is one more piece of a concatenation, of which each step reads only one.
    pub is_alternative: bool,
    /// One packed copy serves many calls, or many products.
    pub is_lasting: bool,
}

/// All that the choice of a tile depends on. The thread count is not here, since a tile decides the order of a sum.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Demand {
    pub extents: Vec<usize>,
    /// Whether each extent is a guess at a run-time size.
    pub is_guessed: Vec<bool>,
    /// The axes of the result that have several iterations.
    pub spatial: Vec<usize>,
    /// The same for the reduction.
    pub reduced: Vec<usize>,
    pub operands: Vec<Operand>,
    /// The vector instructions for each term.
    pub instructions: usize,
    pub lanes: usize,
    pub registers: usize,
}

/// The part of a product that stays in registers.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Tile {
    /// The iterations along each axis.
    pub sizes: Vec<usize>,
    /// The axis that is vectorized.
    pub vector: usize,
    /// The innermost axis of the result that it spans. The *right* operands are those that move along it.
    pub column: usize,
}

/// `6,16v,1` has 6 rows, and 16 columns in vectors.
impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |(axis, size)| format!("{size}{}", if axis == self.vector { "v" } else { "" });
        f.write_str(&self.sizes.iter().enumerate().map(size).collect::<Vec<_>>().join(","))
    }
}

impl Demand {
    /// The best few, best first.
    pub fn tiles(&self) -> Vec<Tile> {
        let mut timed: Vec<(f64, Tile)> = Vec::new();
        let spatial = &self.spatial[self.spatial.len().saturating_sub(4)..];
        let is_dot = |&axis: &usize| self.operands.iter().all(|it| it.motions[axis].stride == Some(1));
        let has_scalar = |&axis: &usize| self.operands.iter().any(|it| it.motions[axis].period != 1);
        for vector in
            spatial.iter().rev().copied().filter(has_scalar).chain(self.reduced.iter().copied().filter(is_dot))
        {
            let others = || spatial.iter().rev().copied().filter(|&axis| axis != vector);
            let mut tile = Tile { sizes: vec![1; self.extents.len()], vector, column: vector };
            for vectors in 1..=self.extents[vector].div_ceil(self.lanes).min(MAX_VECTORS) {
                tile.sizes[vector] = vectors * self.lanes;
                self.grow(&mut tile, &others().collect::<Vec<_>>(), 2, &mut timed);
            }
        }
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        timed.into_iter().take(KEPT).map(|(_, tile)| tile).collect()
    }

    /// The width of the tile for a product with many rows: two vectors with 16 registers, and four with 32.
    pub fn common_width(&self) -> usize {
        self.lanes * (self.registers / 8).max(1)
    }

    /// Times `tile`, and each that spans up to `more` of `axes` too.
    fn grow(&self, tile: &mut Tile, axes: &[usize], more: usize, timed: &mut Vec<(f64, Tile)>) {
        if tile.vector > self.spatial[self.spatial.len() - 1] {
            let mut spanned = self.spatial.iter().rev().filter(|&&axis| tile.sizes[axis] > 1);
            tile.column = *spanned.next().unwrap_or(&self.spatial[self.spatial.len() - 1]);
        }
        if !self.fits(tile) {
            return;
        }
        timed.push((self.cycles(tile), tile.clone()));
        for (position, &axis) in axes.iter().enumerate().filter(|_| more > 0) {
            let is_near = self.operands.iter().all(|it| it.motions[axis].stride.is_some_and(|stride| stride <= 4));
            let most = if is_near && !self.is_guessed[axis] { self.registers } else { MAX_FAR_ROWS };
            for size in 2..=self.extents[axis].min(most) {
                tile.sizes[axis] = size;
                self.grow(tile, &axes[position + 1..], more - 1, timed);
            }
            tile.sizes[axis] = 1;
        }
    }

    pub fn is_right(&self, operand: &Operand, tile: &Tile) -> bool {
        operand.motions[tile.column].varies_over(tile.sizes[tile.column].max(2))
    }

    /// The axes along which no right operand moves.
    pub fn rows(&self, tile: &Tile) -> impl DoubleEndedIterator<Item = usize> {
        let is_still = |axis: usize, it: &Operand| !self.is_right(it, tile) || it.motions[axis].period == 0;
        self.spatial
            .iter()
            .copied()
            .filter(move |&axis| axis != tile.column && self.operands.iter().all(|it| is_still(axis, it)))
    }

    /// Whether the operand is copied into panels of the tile's width.
    pub fn is_packed(&self, operand: &Operand, tile: &Tile) -> bool {
        let motion = operand.motions[tile.vector];
        let is_reused = || product(self.rows(tile).map(|axis| self.extents[axis])) > 2 * PACKING_ROWS;
        let is_spread = self.extents[tile.vector] > tile.sizes[tile.vector] && operand.elements > SMALL_OPERAND;
        tile.vector == tile.column
            && motion.dimension.is_some()
            && (operand.is_lasting || motion.stride != Some(1) || is_spread && is_reused())
    }

    /// The axis of the tile's rows, if a large left operand lies along it, so that each step of the depth needs another line.
    pub fn across(&self, operand: &Operand, tile: &Tile) -> Option<usize> {
        let is_left = operand.motions[tile.vector].period == 0 && operand.elements > MEDIUM_OPERAND;
        let is_spread = operand.motions[*self.reduced.last()?].stride? > LINE;
        let row = self.rows(tile).rfind(|&row| tile.sizes[row] > 1)?;
        (is_left && is_spread && operand.motions[row].stride == Some(1)).then_some(row)
    }

    /// Whether the lines that the steps of the depth read evict each other.
    pub fn collides(&self, operand: &Operand) -> bool {
        let stride = self.reduced.last().and_then(|&depth| operand.motions[depth].stride);
        stride.is_some_and(|it| it.is_multiple_of(COLLIDING))
    }

    /// The accumulators and the loads of the operand, or of all, in a tile of these sizes.
    fn count(&self, tile: &Tile, sizes: &[usize], operand: Option<&Operand>) -> usize {
        let along = |(axis, &size): (usize, &usize)| match operand {
            Some(operand) if !operand.motions[axis].varies_over(tile.sizes[axis]) => 1,
            _ if axis == tile.vector => size.div_ceil(self.lanes),
            _ => size,
        };
        sizes.iter().enumerate().map(along).product()
    }

    /// The vectors that hold the tile.
    pub fn accumulators(&self, tile: &Tile) -> usize {
        self.count(tile, &tile.sizes, None)
    }

    /// The right operands' values are held while each row uses them.
    fn fits(&self, tile: &Tile) -> bool {
        let accumulators = self.accumulators(tile);
        let right = self.operands.iter().filter(|it| self.is_right(it, tile) && !it.is_alternative);
        let held =
            right.map(|it| self.count(tile, &tile.sizes, Some(it))).map(|it| if it < accumulators { it } else { 1 });
        let spare = if self.instructions == 1 { 1 } else { 4 };
        accumulators == 1 || accumulators + held.sum::<usize>() + spare <= self.registers
    }

    fn cycles(&self, tile: &Tile) -> f64 {
        let (mut total, mut sizes) = (0.0, tile.sizes.clone());
        let spanned: Vec<usize> = (0..sizes.len()).filter(|&axis| sizes[axis] > 1).collect();
        let others = (0..sizes.len()).filter(|&axis| sizes[axis] == 1);
        let repeats: f64 = others.map(|axis| self.extents[axis] as f64).product();
        let steps: f64 = self.reduced.iter().map(|&axis| self.extents[axis].div_ceil(sizes[axis]) as f64).product();
        // Each set bit stands for the tail along an axis.
        for tails in 0..1_usize << spanned.len() {
            let mut count = repeats;
            for (bit, &axis) in spanned.iter().enumerate() {
                let (extent, size) = (self.extents[axis], tile.sizes[axis]);
                let (times, own) = if tails >> bit & 1 == 0 { (extent / size, size) } else { (1, extent % size) };
                (count, sizes[axis]) = (count * (times * own.min(1)) as f64, own);
            }
            if count > 0.0 {
                total += count * (self.step(tile, &sizes) + self.write_back(tile, &sizes) / steps);
            }
        }
        let packing = |operand: &Operand| match operand.motions[tile.vector].stride {
            _ if self.across(operand, tile).is_some() && self.collides(operand) => 2.0 * operand.elements as f64,
            _ if operand.is_lasting || !self.is_packed(operand, tile) => 0.0,
            Some(1) => 2.0 * operand.elements as f64 / self.lanes as f64,
            _ => 5.0 * operand.elements as f64 / self.lanes as f64,
        };
        // A run-time size may turn out to be 1, and one that is not the last often does.
        let is_last = self.spatial.last() == Some(&tile.vector);
        let risk = if is_last {
            1.0
        } else if self.is_guessed[tile.vector] {
            1.5
        } else {
            1.03
        };
        // Other widths split cache lines, and the slices that an epilogue takes.
        let width = tile.sizes[tile.vector];
        let risk = if width.is_power_of_two() || width >= self.extents[tile.vector] { risk } else { risk * 1.08 };
        // A further axis takes pointers, and more lines of the cache.
        let risk = if spanned.len() > 2 && tile.vector == tile.column { risk * 1.06 } else { risk };
        (total + self.operands.iter().map(packing).sum::<f64>()) * risk
    }

    /// The cycles of one iteration of the reduction.
    fn step(&self, tile: &Tile, sizes: &[usize]) -> f64 {
        let (mut loads, mut streaming, depth) = (0.0, 0.0, self.reduced.last());
        for operand in self.operands.iter().filter(|it| !it.is_alternative) {
            let (count, motion) = (self.count(tile, sizes, Some(operand)) as f64, operand.motions[tile.vector]);
            if motion.varies_over(tile.sizes[tile.vector]) {
                let each = match motion.stride {
                    _ if self.is_packed(operand, tile) => 1.0,
                    Some(1) => 2.0,
                    Some(2) => 5.0,
                    _ => GATHER * self.lanes as f64,
                };
                loads += count * each + f64::from(!sizes[tile.vector].is_multiple_of(self.lanes));
                streaming += count * STREAM;
            } else {
                let apart = |axis: usize| operand.motions[axis].stride.map_or(LINE, |stride| stride.min(LINE));
                let lines: usize =
                    (0..sizes.len()).filter(|&axis| apart(axis) == LINE).map(|axis| sizes[axis]).product();
                let fresh = (lines.min(count as usize) * depth.map_or(0, |&axis| apart(axis))) as f64 / LINE as f64;
                (loads, streaming) = (loads + count + fresh, streaming + 2.0 * fresh);
            }
        }
        let arithmetic = (self.count(tile, sizes, None) * self.instructions) as f64;
        // Every instruction costs a little, even where another unit is the limit.
        (arithmetic.max(loads) / 2.0).max(streaming).max(LATENCY) + 0.15 * (loads + 3.0)
    }

    /// The cycles to store a tile.
    fn write_back(&self, tile: &Tile, sizes: &[usize]) -> f64 {
        let each = match self.spatial[self.spatial.len() - 1] {
            last if last == tile.vector => 1.5,
            _ if tile.vector != tile.column => 8.0,
            last if sizes[last] >= 4 => 5.0,
            _ => 1.5 * self.lanes as f64,
        };
        10.0 + each * self.count(tile, sizes, None) as f64
    }
}
