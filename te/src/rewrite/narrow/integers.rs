//! The passes that multiply small integers by dots, or on tensor cores. They are exact.
//!
//! An operand may not fit a dot's parts as it is: it has the wrong sign, or a zero point. It is then split into what is multiplied
//! and an *offset* that is the same for all terms. With the offsets `p` of `a` and `q` of `b`, over `K` terms:
//!
//! ```text
//! sum(a * b) = sum((a - p) * (b - q)) + q * sum(a) + p * (sum(b) - K * q)
//! ```

use tenweft_abi::{DType, Dot};

use super::operand::{Operand, Pair};
use super::panels::{GROUP, Levels, MAX_LEVEL_BITS, Matrix, QUAD, QuadOrder};
use super::quads::{Method, Quads};
use super::ranges::Range;
use super::stages::Stages;
use super::{IntegerDots, Workshop, replace_products, words};
use crate::Tensor;
use crate::code::{Builder, Kind, Value};
use crate::index::Index;
use crate::op::Op;
use crate::product::Product;
use crate::rewrite::code::code;
use crate::rewrite::formulas::{has_cheap_body, written_out};
use crate::rewrite::{Dataflow, Replacements};
use crate::stage::{Body, Form, Read};

/// A fragment of a tensor core uses each element this many times.
const MIN_FRAGMENT_USES: f64 = 16.0;

pub(in crate::rewrite) fn multiply(graph: &Dataflow, dots: IntegerDots) -> Replacements {
    replace_products(graph, |workshop, pair| {
        if pair.dtype() != DType::I32 || !words::is_worth_words(pair) {
            return None;
        }
        multiply_quads(workshop, pair, dots).or_else(|| multiply_words(workshop, pair, dots))
    })
}

/// Gives each product of small integers two tensors of bytes, as tensor cores need.
pub(in crate::rewrite) fn multiply_bytes(graph: &Dataflow) -> Replacements {
    replace_products(graph, |workshop, pair| {
        let is_reused = |operand: &Operand| pair.uses_of(operand) >= MIN_FRAGMENT_USES;
        let has_bytes =
            Product::of(pair.tensor.stage())?.cast_dtypes().is_some_and(|dtypes| dtypes.map(DType::bytes) == [1, 1]);
        if pair.dtype() != DType::I32 || has_bytes || !pair.operands.iter().all(is_reused) {
            return None;
        }
        let fitted = |operand| {
            let fit = |dtype: DType| Some((dtype, Split::to_fit(workshop, pair, operand, dtype)?));
            [DType::I8, DType::U8]
                .into_iter()
                .filter_map(fit)
                .min_by_key(|(_, split)| split.offset.as_ref().map(Body::cost))
        };
        let operands = [fitted(&pair.operands[0])?, fitted(&pair.operands[1])?];
        let term = code(|builder| {
            let [first, second] = operands.each_ref().map(|(dtype, Split { small, .. })| {
                let body = small.formula.followed_by(|builder, value| builder.cast(value, *dtype));
                let bytes = workshop.stages.map(&format!("{}_bytes", small.name), small.extents.clone(), body);
                let byte = builder.element(&bytes, small.indices.clone());
                builder.cast(byte, DType::I32)
            });
            builder.binary(Op::Mul, first, second)
        });
        Some(with_offsets(&mut workshop.stages, pair, &pair.with_same_axes(term), &operands.map(|(_, split)| split)))
    })
}

/// An operand as the sum of a small integer and an offset.
struct Split<'a> {
    whole: &'a Operand,
    /// The operand less its offset.
    small: Operand,
    range: Range,
    /// It is over the operand's own axes, and is missing if it is 0.
    offset: Option<Body>,
}

impl<'a> Split<'a> {
    /// The split whose small integers fit `dtype`, with no offset if there is such a split.
    fn to_fit(workshop: &Workshop<'_>, pair: &Pair<'_>, whole: &'a Operand, dtype: DType) -> Option<Self> {
        let room = Range::of(dtype);
        let split = Self::with_span(workshop, pair, whole, room)?;
        Some(if split.range.fits(dtype) { split } else { split.starting_at(room) })
    }

    /// A split whose small integers lie no further apart than those of `room`.
    fn with_span(workshop: &Workshop<'_>, pair: &Pair<'_>, whole: &'a Operand, room: Range) -> Option<Self> {
        let split = |small: Body, offset: Option<Body>| {
            let range = workshop.ranges.of_result(&small, &whole.extents);
            (range.span() <= room.span()).then(|| Self { whole, small: whole.with_formula(small), range, offset })
        };
        let is_wide = |tensor: &Tensor| tensor.dtype().is_integer() && tensor.dtype().bytes() > 1;
        let formula =
            written_out(&whole.formula, |tensor| has_cheap_body(tensor) && (whole.is_weight || is_wide(tensor)))
                .unwrap_or_else(|| whole.formula.clone());
        split(formula.clone(), None).or_else(|| {
            let (small, offset) = without_zero_point(pair, whole, &formula)?;
            split(small, Some(offset))
        })
    }

    /// The split whose least small integer is that of `room`.
    fn starting_at(self, room: Range) -> Self {
        let excess = self.range.least - room.least;
        let offset = match self.offset {
            None if excess != 0 => Some(code(|builder| builder.number(DType::I32, excess))),
            offset => offset.map(|offset| offset.with_number(Op::Add, excess)),
        };
        let small = self.small.with_formula(self.small.formula.with_number(Op::Sub, excess));
        Self { whole: self.whole, small, range: Range { least: room.least, most: self.range.most - excess }, offset }
    }

    fn add_offset(&self, builder: &mut Builder<Read>) -> Option<Value> {
        Some(builder.formula_at(self.offset.as_ref()?, &self.whole.indices))
    }

    /// Adds the sum of the whole operand over the terms of a result.
    fn add_sum(&self, builder: &mut Builder<Read>, stages: &mut Stages, pair: &Pair<'_>) -> Value {
        let whole = self.whole;
        let (mut shape, mut indices) = (pair.tensor.extents(), Index::axes(pair.tensor.rank()));
        for axis in (0..shape.len()).filter(|&axis| !whole.moves_with(axis)) {
            (shape[axis], indices[axis]) = (1.into(), 0.into());
        }
        let term = code(|builder| {
            let small = builder.formula_at(&self.small.formula, &whole.indices);
            self.add_offset(builder).map_or(small, |offset| builder.binary(Op::Add, small, offset))
        });
        let sums = stages.reduction(&format!("{}_sum", whole.name), shape, pair.reduced_extents(), Op::Add, term);
        builder.element(&sums, indices)
    }
}

/// `formula` as what moves with the terms and what does not, if it is the sum or the difference of two such values.
fn without_zero_point(pair: &Pair<'_>, operand: &Operand, formula: &Body) -> Option<(Body, Body)> {
    let Kind::Apply(op @ (Op::Add | Op::Sub), operands) = &formula.nodes[formula.results[0].0].kind else {
        return None;
    };
    let [first, second] = [operands[0], operands[1]].map(|value| formula.of_value(value));
    let is_offset = |part: &Body| {
        let placed = code(|builder| builder.formula_at(part, &operand.indices));
        (pair.tensor.rank()..pair.tensor.stage().extents().len()).all(|axis| !placed.uses_axis(axis))
    };
    match op {
        Op::Sub if is_offset(&second) => {
            Some((first, second.followed_by(|builder, value| builder.apply(Op::Neg, DType::I32, &[value]))))
        }
        Op::Add if is_offset(&second) => Some((first, second)),
        Op::Add if is_offset(&first) => Some((second, first)),
        _ => None,
    }
}

/// The product with a weight in panels, unless the CPU has a dot that takes the weight's bytes as they are.
fn multiply_quads(workshop: &mut Workshop<'_>, pair: &Pair<'_>, dots: IntegerDots) -> Option<Tensor> {
    let matrix = Matrix::of(pair)?;
    let bytes = Range::of(DType::U8);
    let weight = Split::with_span(workshop, pair, matrix.weight, bytes)?.starting_at(bytes);
    let bits = Levels::stored_bits(weight.range.bits());
    if (bits == MAX_LEVEL_BITS && dots != IntegerDots::Halves) || matrix.would_grow(bits as f64) {
        return None;
    }
    let method = Method::for_bytes(dots, weight.range.most);
    let (method, input) = match Split::to_fit(workshop, pair, matrix.input, DType::I8) {
        Some(input) if method != Method::Pairs => (method, input),
        _ if dots == IntegerDots::SignedBytes => return None,
        _ => (Method::Pairs, Split::to_fit(workshop, pair, matrix.input, DType::I16)?),
    };

    let stages = &mut workshop.stages;
    let from_zero = weight.small.formula.followed_by(|builder, value| builder.cast(value, DType::U32));
    let levels = Levels::store(stages, &matrix, &from_zero, weight.range.most, QuadOrder { block: GROUP });
    let quads = Quads::new(stages, &matrix, &levels, &input.small, method);
    // Halves are widened once for each term, so their terms are long.
    let quads_in_term = if matches!(method, Method::Halves { .. }) { GROUP / QUAD } else { levels.quads_per_word() };
    let term = code(|builder| {
        let zero = builder.number(DType::I32, 0);
        quads.add_products(builder, &(Index::axis(pair.depth) * quads_in_term), 0..quads_in_term, zero)
    });
    let product = pair.with_term(matrix.group_count() * (GROUP / QUAD / quads_in_term), &term);
    Some(with_offsets(stages, pair, &product, &[input, weight]))
}

/// The product by one dot of two words. Of the dots with the most parts, it takes the one that needs the fewest offsets.
fn multiply_words(workshop: &mut Workshop<'_>, pair: &Pair<'_>, dots: IntegerDots) -> Option<Tensor> {
    let candidates: &[Dot] = match dots {
        IntegerDots::Halves => &[Dot::I16],
        IntegerDots::MixedBytes => &[Dot::U8I8, Dot::I8U8, Dot::I16],
        IntegerDots::SignedBytes => &[Dot::I8I8],
    };
    let fitted = |&dot: &Dot| {
        let split = |side: usize| Split::to_fit(workshop, pair, &pair.operands[side], dot.part_dtypes()[side]);
        Some((dot, [split(0)?, split(1)?]))
    };
    let offsets = |splits: &[Split<'_>; 2]| splits.iter().filter(|split| split.offset.is_some()).count();
    let (dot, splits) = candidates
        .iter()
        .filter_map(fitted)
        .min_by_key(|(dot, splits)| (std::cmp::Reverse(dot.parts()), offsets(splits)))?;
    let product = words::multiply(&mut workshop.stages, pair, splits.each_ref().map(|split| split.small.clone()), dot);
    Some(with_offsets(&mut workshop.stages, pair, &product, &splits))
}

/// The whole product, from the `product` of the small integers.
fn with_offsets(stages: &mut Stages, pair: &Pair<'_>, product: &Tensor, [first, second]: &[Split<'_>; 2]) -> Tensor {
    if first.offset.is_none() && second.offset.is_none() {
        return product.clone();
    }
    let body = code(|builder| {
        let mut total = builder.element(product, Index::axes(product.rank()));
        let second_offset = second.add_offset(builder);
        if let Some(offset) = second_offset {
            let sum = first.add_sum(builder, stages, pair);
            let share = builder.binary(Op::Mul, offset, sum);
            total = builder.binary(Op::Add, total, share);
        }
        if let Some(offset) = first.add_offset(builder) {
            let mut sum = second.add_sum(builder, stages, pair);
            if let Some(second_offset) = second_offset {
                let terms: Index = pair.reduced_extents().iter().product();
                let terms = builder.push(DType::I32, Kind::Index(terms));
                let all_offsets = builder.binary(Op::Mul, terms, second_offset);
                sum = builder.binary(Op::Sub, sum, all_offsets);
            }
            let share = builder.binary(Op::Mul, offset, sum);
            total = builder.binary(Op::Add, total, share);
        }
        total
    });
    pair.replacement(Form::Map(body))
}
