//! The one layout of packed weights, from which kernels for few rows and for many rows read alike.
//!
//! A *panel* is [`PANEL_WIDTH`] columns of a weight, and each of its lines has one element for each of those columns. So one load
//! gives a vector of columns, and a kernel walks a panel from its start to its end.
//!
//! The weight's integers are its *levels*. They count from 0, and have up to 8 bits. A *quad* is four levels of one column in the
//! four bytes of a word, as a dot takes them. Levels of fewer bits share their words: with 4 bits, a word holds one quad in the low
//! nibbles and the next in the high ones. Levels of 3, 5 or 6 bits are split into *planes* of 4, 2 and 1 bits.

use tenweft_abi::DType;

use super::operand::{Operand, Pair, replaced};
use super::stages::Stages;
use crate::Tensor;
use crate::code::{Builder, Kind, Value};
use crate::contraction_order::expected_volume;
use crate::graph::Graph;
use crate::index::{Index, Int};
use crate::op::Op;
use crate::rewrite::code::code;
use crate::stage::{Body, Read};

/// The columns of a panel, whose lines of words are then cache lines.
pub const PANEL_WIDTH: usize = 16;
/// The levels along the depth that fill whole words of every plane.
pub(super) const GROUP: usize = 32;
/// The levels in a quad.
pub(super) const QUAD: usize = 4;
/// The most bits of a level.
pub(super) const MAX_LEVEL_BITS: usize = 8;
/// Five ternary weights in a byte become four in a byte, which is the most that a usual format grows.
const MAX_GROWTH: f64 = 1.3;
/// Panels of this size may be kept whatever they are made from.
const NEGLIGIBLE_BYTES: f64 = 65_536.0;
/// A word with 1 in each byte.
const EACH_BYTE: Int = 0x0101_0101;

/// A weight that can be stored in panels.
pub(super) struct Matrix<'a> {
    pub weight: &'a Operand,
    /// The product's other operand.
    pub input: &'a Operand,
    /// The weight's own axis along which the input stays in place.
    pub column: usize,
}

impl<'a> Matrix<'a> {
    /// `None` unless the product has one reduced axis, and a weight of a fixed shape with columns enough.
    pub fn of(pair: &'a Pair<'_>) -> Option<Self> {
        let position = pair.operands.iter().position(|operand| operand.is_weight)?;
        let (weight, input) = (&pair.operands[position], &pair.operands[1 - position]);
        let sizes: Vec<Int> = weight.extents.iter().map(Index::as_constant).collect::<Option<_>>()?;
        let is_column = |own_axis: usize| {
            let axis = weight.indices[own_axis].as_var().map(|var| var.0 as usize);
            axis.is_some_and(|axis| axis < pair.tensor.rank() && !input.moves_with(axis))
                && sizes[own_axis] >= PANEL_WIDTH as Int
        };
        let column = (0..sizes.len()).rfind(|&own_axis| is_column(own_axis))?;
        let has_one_depth = pair.reduced_extents().iter().filter(|extent| !extent.is(1)).count() == 1;
        (has_one_depth && sizes[weight.depth] >= GROUP as Int).then_some(Self { weight, input, column })
    }

    /// One entry for each of the weight's own axes, without those of the column and the depth.
    pub fn batch(&self, items: &[Index]) -> Vec<Index> {
        let is_batch = |own_axis: &usize| *own_axis != self.column && *own_axis != self.weight.depth;
        (0..items.len()).filter(is_batch).map(|own_axis| items[own_axis].clone()).collect()
    }

    /// The weight's own axes, from their parts.
    pub fn own_axes(&self, batch: &[Index], column: &Index, depth: &Index) -> Vec<Index> {
        let mut axes = batch.to_vec();
        let mut others = [(self.column, column), (self.weight.depth, depth)];
        others.sort_by_key(|&(own_axis, _)| own_axis);
        for (own_axis, index) in others {
            axes.insert(own_axis, index.clone());
        }
        axes
    }

    /// Whether so many `bits` for each element take much more than the params that the weight is made from, as for a repeated one.
    pub fn would_grow(&self, bits: f64) -> bool {
        let sources: Vec<Tensor> = self.weight.formula.reads().map(|read| read.tensor.clone()).collect();
        let params = Graph::stages_of(&sources).into_iter().filter(|tensor| tensor.stage().is_given());
        let given_bytes: f64 =
            params.map(|param| expected_volume(&param.extents()) * param.dtype().bytes() as f64).sum();
        expected_volume(&self.weight.extents) * bits / 8.0 > (given_bytes * MAX_GROWTH).max(NEGLIGIBLE_BYTES)
    }

    /// The groups along the depth. The last may have padding.
    pub fn group_count(&self) -> Index {
        self.weight.length().ceil_div(GROUP)
    }

    /// Panels of so many `lines`. `element` is given a line, and a function that adds a formula's value at a depth in the column.
    fn store(
        &self,
        stages: &mut Stages,
        suffix: &str,
        lines: Index,
        element: impl FnOnce(&mut Column<'_>, Index) -> Value,
    ) -> Tensor {
        let columns = &self.weight.extents[self.column];
        let mut shape = self.batch(&self.weight.extents);
        let batch = Index::axes(shape.len());
        let [panel, line, lane] = [0, 1, 2].map(|number| Index::axis(batch.len() + number));
        shape.extend([columns.ceil_div(PANEL_WIDTH), lines, PANEL_WIDTH.into()]);
        let column = within(panel * PANEL_WIDTH + lane, columns, PANEL_WIDTH);
        let own_axes = self.own_axes(&batch, &column, &Index::default());
        let body = code(|builder| element(&mut Column { builder, weight: self.weight, own_axes }, line));
        stages.layout(&format!("{}_{suffix}", self.weight.name), shape, body)
    }

    /// Adds the element of a `line` of `panels`, in the batch and the column of `own_axes`.
    pub fn load(&self, builder: &mut Builder<Read>, panels: &Tensor, own_axes: &[Index], line: Index) -> Value {
        let column = &own_axes[self.column];
        let mut indices = self.batch(own_axes);
        indices.extend([column.floor_div(PANEL_WIDTH), line, column.floor_mod(PANEL_WIDTH)]);
        builder.element(panels, indices)
    }

    /// Panels with a line for each `period` elements of the depth, over which `formula` does not change.
    pub fn store_values(&self, stages: &mut Stages, formula: &Body, period: usize) -> Tensor {
        let lines = (self.group_count() * GROUP).ceil_div(period);
        self.store(stages, if period < QUAD { "levels" } else { "scales" }, lines, |column, line| {
            column.add(formula, line * period)
        })
    }
}

/// `position` if runs of `run` positions end at `extent`, and else no more than the last position. So padding repeats real elements.
pub(super) fn within(position: Index, extent: &Index, run: usize) -> Index {
    if extent.floor_mod(run).is(0) { position } else { position.lesser(extent - 1) }
}

/// One column of a weight, while the code of its panel is written.
struct Column<'a> {
    builder: &'a mut Builder<Read>,
    weight: &'a Operand,
    own_axes: Vec<Index>,
}

impl Column<'_> {
    fn add(&mut self, formula: &Body, depth: Index) -> Value {
        let depth = within(depth, self.weight.length(), GROUP);
        self.builder.formula_at(formula, &replaced(&self.own_axes, self.weight.depth, depth))
    }
}

/// Which levels make a quad. A block's four quarters give one byte each, so that the other operand is gathered from whole vectors.
#[derive(Clone, Copy)]
pub(super) struct QuadOrder {
    /// The levels that share their scales. It is a power of two from [`QUAD`] to [`GROUP`].
    pub block: usize,
}

impl QuadOrder {
    /// The quads in a block.
    pub fn quarter(self) -> usize {
        self.block / QUAD
    }

    /// Where along the depth a byte of a quad lies.
    pub fn position(self, quad: &Index, byte: usize) -> Index {
        quad.floor_div(self.quarter()) * self.block + quad.floor_mod(self.quarter()) + byte * self.quarter()
    }
}

/// Some bits of all levels.
struct Plane {
    words: Tensor,
    /// 1, 2, 4 or 8.
    bits: usize,
    /// The lowest of those bits.
    first_bit: usize,
}

impl Plane {
    /// The quads that share a word.
    fn fields(&self) -> usize {
        MAX_LEVEL_BITS / self.bits
    }
}

/// A weight's levels, in panels.
pub(super) struct Levels {
    planes: Vec<Plane>,
    pub order: QuadOrder,
    /// No level is greater.
    pub most: Int,
}

impl Levels {
    /// The bits that are stored for levels of so many `bits`. A third plane would cost more to decode than it saves.
    pub fn stored_bits(bits: usize) -> usize {
        if bits.count_ones() > 2 { MAX_LEVEL_BITS } else { bits.max(1) }
    }

    /// `formula` gives a `u32` from 0 to `most`.
    pub fn store(stages: &mut Stages, matrix: &Matrix<'_>, formula: &Body, most: Int, order: QuadOrder) -> Self {
        let all_bits = Self::stored_bits((Int::BITS - most.leading_zeros()) as usize);
        let mut planes = Vec::new();
        let mut first_bit = 0;
        for bits in [8, 4, 2, 1].into_iter().filter(|bits| all_bits & bits != 0) {
            let mut of_plane = formula.with_number(Op::Shr, first_bit as Int);
            if first_bit + bits < all_bits {
                of_plane = of_plane.with_number(Op::And, (1 << bits) - 1);
            }
            let words = matrix.store(stages, "levels", matrix.group_count() * bits, |column, line| {
                word_of_plane(column, &of_plane, &line, bits, order)
            });
            planes.push(Plane { words, bits, first_bit });
            first_bit += bits;
        }
        Self { planes, order, most }
    }

    /// The fewest quads that fill whole words of every plane.
    pub fn quads_per_word(&self) -> usize {
        self.planes.iter().map(Plane::fields).fold(1, usize::max)
    }

    /// Adds the quad `first + number`. `first` is a multiple of [`Self::quads_per_word`].
    pub fn add_quad(&self, builder: &mut Builder<Read>, matrix: &Matrix<'_>, first: &Index, number: usize) -> Value {
        let mut quad = None;
        for plane in &self.planes {
            let line = first.floor_div(plane.fields()) + number / plane.fields();
            let mut bits = matrix.load(builder, &plane.words, &matrix.weight.indices, line);
            let shift = (number % plane.fields() * plane.bits) as Int - plane.first_bit as Int;
            bits = builder.with_number(if shift < 0 { Op::Shl } else { Op::Shr }, bits, shift.abs());
            if plane.bits < MAX_LEVEL_BITS {
                bits = builder.with_number(Op::And, bits, (((1 << plane.bits) - 1) << plane.first_bit) * EACH_BYTE);
            }
            builder.gather(Op::Or, &mut quad, bits);
        }
        quad.expect("levels have a plane")
    }

    /// Adds the one level at `own_axes`, as a `u32`.
    pub fn add_level(&self, builder: &mut Builder<Read>, matrix: &Matrix<'_>, own_axes: &[Index]) -> Value {
        let depth = &own_axes[matrix.weight.depth];
        let quarter = self.order.quarter();
        let quad = depth.floor_div(self.order.block) * quarter + depth.floor_mod(quarter);
        let byte = depth.floor_mod(self.order.block).floor_div(quarter);
        let mut level = None;
        for plane in &self.planes {
            let word = matrix.load(builder, &plane.words, own_axes, quad.floor_div(plane.fields()));
            let shift = builder.push(DType::U32, Kind::Index(&byte * 8 + quad.floor_mod(plane.fields()) * plane.bits));
            let shifted = builder.binary(Op::Shr, word, shift);
            let bits = builder.with_number(Op::And, shifted, (1 << plane.bits) - 1);
            let placed = builder.with_number(Op::Shl, bits, plane.first_bit as Int);
            builder.gather(Op::Or, &mut level, placed);
        }
        level.expect("levels have a plane")
    }
}

/// Adds the word of one `line` of a plane, whose levels `formula` gives in so many `bits`.
fn word_of_plane(column: &mut Column<'_>, formula: &Body, line: &Index, bits: usize, order: QuadOrder) -> Value {
    let fields = MAX_LEVEL_BITS / bits;
    let mut word = None;
    for field in 0..fields {
        for byte in 0..QUAD {
            let level = column.add(formula, order.position(&(line * fields + field), byte));
            let placed = column.builder.with_number(Op::Shl, level, (8 * byte + bits * field) as Int);
            column.builder.gather(Op::Or, &mut word, placed);
        }
    }
    word.expect("a word has fields")
}
