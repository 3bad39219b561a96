//! Makes a product one of words, whose term is one dot. The passes for `bf16` are no more than that.
//!
//! ```text
//! y[i, j] += a[i, k] * b[k, j]        a_words[i, w] = a[i, 2 * w] and a[i, 2 * w + 1]
//!                                     b_words[w, j] = b[2 * w, j] and b[2 * w + 1, j]
//!                                     y[i, j] += dot_bf16(a_words[i, w], b_words[w, j])
//! ```

use tenweft_abi::{DType, Dot};

use super::operand::{Operand, Pair};
use super::replace_products;
use super::stages::Stages;
use crate::Tensor;
use crate::code::Value;
use crate::index::{Index, Int};
use crate::op::Op;
use crate::rewrite::code::code;
use crate::rewrite::{Dataflow, Replacements};
use crate::stage::Read;

/// Gathering an element into a word costs about as much as this many terms gain.
const MIN_USES: f64 = 8.0;
/// The words in a cache line.
const LINE_WORDS: Int = 16;
/// Rows that lie a multiple of this many lines apart fall into 4 of L1's 64 sets, or fewer.
const CROWDING_LINES: Int = 16;

/// Multiplies in words where both operands are `bf16`.
pub(in crate::rewrite) fn pair_bf16(graph: &Dataflow) -> Replacements {
    replace_products(graph, |workshop, pair| {
        if pair.operands.iter().all(is_bf16) { multiply_as_bf16(&mut workshop.stages, pair) } else { None }
    })
}

/// Rounds the operands of any product of `f32` to `bf16`, and multiplies those in words.
pub(in crate::rewrite) fn round_to_bf16(graph: &Dataflow) -> Replacements {
    replace_products(graph, |workshop, pair| multiply_as_bf16(&mut workshop.stages, pair))
}

fn is_bf16(operand: &Operand) -> bool {
    operand.formula.bf16_source().is_some()
}

fn multiply_as_bf16(stages: &mut Stages, pair: &Pair<'_>) -> Option<Tensor> {
    if pair.dtype() != DType::F32 || !is_worth_words(pair) {
        return None;
    }
    let rounded = |operand: &Operand| {
        operand.with_formula(operand.formula.followed_by(|builder, value| builder.cast(value, DType::BF16)))
    };
    Some(multiply(stages, pair, pair.operands.each_ref().map(rounded), Dot::Bf16))
}

/// Whether each operand is used often enough, or is gathered only once. Without any reuse, memory is the limit anyway.
pub(super) fn is_worth_words(pair: &Pair<'_>) -> bool {
    let is_reused = |operand: &Operand| pair.uses_of(operand) >= MIN_USES;
    pair.operands.iter().all(|operand| operand.is_weight || is_reused(operand))
}

/// The product of two `operands`, whose values fit the parts of `dot`, in place of the pair's own.
pub(super) fn multiply(stages: &mut Stages, pair: &Pair<'_>, operands: [Operand; 2], dot: Dot) -> Tensor {
    let reads = operands.each_ref().map(|operand| words_of(stages, pair, operand, dot.parts()));
    let term = code(|builder| {
        let [left, right] = reads.map(|read| builder.push_read(read));
        let zero = builder.number(dot.sum_dtype(), 0);
        builder.apply(Op::Dot(dot), dot.sum_dtype(), &[left, right, zero])
    });
    pair.with_term(operands[0].length().ceil_div(dot.parts()), &term)
}

/// The term's read of the operand's words.
fn words_of(stages: &mut Stages, pair: &Pair<'_>, operand: &Operand, parts: usize) -> Read {
    // A tile walks its rows along the depth. An operand that lies along the result's rows gives it whole vectors as it is.
    let last_axis = pair.tensor.rank().checked_sub(1).map(Index::axis);
    let gives_vectors = !operand.is_weight && operand.indices.last() == last_axis.as_ref();
    let place = if gives_vectors { operand.depth } else { operand.extents.len() - 1 };

    let words = operand.length().ceil_div(parts);
    let is_row = !operand.is_weight && !gives_vectors;
    let stored_words = words.as_constant().filter(|_| is_row).map_or(words, |words| padded_row(words).into());

    let mut others = Index::axes(operand.extents.len());
    let word = others.remove(place);
    let body = code(|builder| {
        let part =
            |number: usize| operand.add_element(builder, &others, &word * parts + number, &(&stored_words * parts));
        let parts: Vec<Value> = (0..parts).map(part).collect();
        builder.word(&parts)
    });
    let mut shape = operand.without_depth(&operand.extents);
    shape.insert(place, stored_words);
    let mut indices = operand.without_depth(&operand.indices);
    indices.insert(place, Index::axis(pair.depth));
    Read::unchecked(stages.map(&format!("{}_words", operand.name), shape, body), indices)
}

/// The words that are stored for a row of so many. Rows are then whole cache lines, and do not crowd into a few sets of a cache.
fn padded_row(words: Int) -> Int {
    if words <= LINE_WORDS {
        return words;
    }
    let lines = (words + LINE_WORDS - 1) / LINE_WORDS;
    LINE_WORDS * if lines % CROWDING_LINES == 0 { lines + 1 } else { lines }
}
