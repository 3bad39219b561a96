//! The pass `pack_quantized_weights`: an exact product with a quantized weight reads that weight from panels.
//!
//! With few rows, each term decodes a group of the weight in registers. With many rows, the weight is a stage of its own, which
//! the rules compute one part at a time, and which all rows then read.

use tenweft_abi::DType;

use super::casts::without_narrow_casts;
use super::format::{Format, PackedWeight};
use super::operand::{Pair, replaced};
use super::panels::{GROUP, Matrix};
use super::{Workshop, replace_products};
use crate::Tensor;
use crate::index::Index;
use crate::op::Op;
use crate::rewrite::code::code;
use crate::rewrite::{Dataflow, Replacements};

/// The rows whose sums fit in registers beside a decoded vector.
const FEW_ROWS: f64 = 4.0;
/// A term sums in this many chains, so that a multiply-add need not wait for the one before it.
const CHAINS: usize = 2;

pub(in crate::rewrite) fn pack_weights(graph: &Dataflow) -> Replacements {
    replace_products(graph, |workshop, pair| {
        let matrix = Matrix::of(pair).filter(|_| pair.dtype() == DType::F32)?;
        let weight = Format::of(workshop, &matrix)?.store_for_decoding(&mut workshop.stages, &matrix);
        let has_few_rows = pair.uses_of(matrix.weight) <= FEW_ROWS && matrix.weight.length().floor_mod(GROUP).is(0);
        let rewrite = if has_few_rows { decode_in_term } else { decode_in_stage };
        Some(rewrite(workshop, pair, &matrix, &weight))
    })
}

fn decode_in_term(workshop: &mut Workshop<'_>, pair: &Pair<'_>, matrix: &Matrix<'_>, weight: &PackedWeight) -> Tensor {
    let input = matrix.input;
    let stored_input = workshop.stages.map(&input.name, input.extents.clone(), input.formula.clone());
    let term = code(|builder| {
        let mut chains = [None; CHAINS];
        for number in 0..GROUP {
            let depth = Index::axis(pair.depth) * GROUP + number;
            let left = builder.element(&stored_input, replaced(&input.indices, input.depth, depth.clone()));
            let right =
                weight.add_element(builder, matrix, &replaced(&matrix.weight.indices, matrix.weight.depth, depth));
            builder.add_product(&mut chains[number % CHAINS], left, right);
        }
        chains
            .into_iter()
            .flatten()
            .reduce(|first, second| builder.binary(Op::Add, first, second))
            .expect("a group has elements")
    });
    let extents = replaced(&pair.tensor.stage().extents(), pair.depth, matrix.group_count());
    pair.with_term(matrix.group_count(), &without_narrow_casts(&term, &workshop.ranges, &extents))
}

fn decode_in_stage(workshop: &mut Workshop<'_>, pair: &Pair<'_>, matrix: &Matrix<'_>, weight: &PackedWeight) -> Tensor {
    // The columns come last, as they do in a panel.
    let in_order = |items: &[Index]| {
        [matrix.batch(items), vec![items[matrix.weight.depth].clone(), items[matrix.column].clone()]].concat()
    };
    let shape = in_order(&matrix.weight.extents);
    let axes = Index::axes(shape.len());
    let [batch @ .., depth, column] = &axes[..] else { unreachable!("a matrix has a depth and columns") };
    let mut element = code(|builder| weight.add_element(builder, matrix, &matrix.own_axes(batch, column, depth)));
    // A weight of `bf16` stays that, for the instructions that multiply it.
    if let Some(source) = element.bf16_source() {
        element = element.of_value(source);
    }
    let element = without_narrow_casts(&element, &workshop.ranges, &shape);
    let decoded = workshop.stages.map(&matrix.weight.name, shape, element);
    let term = code(|builder| {
        let left = builder.formula_at(&matrix.input.formula, &matrix.input.indices);
        let stored = builder.element(&decoded, in_order(&matrix.weight.indices));
        let right = builder.cast(stored, DType::F32);
        builder.binary(Op::Mul, left, right)
    });
    pair.with_term(matrix.weight.length().clone(), &term)
}
