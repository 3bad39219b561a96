//! The pass `widen_reused_operands`: where no dot takes a narrow operand, a product reads a wide copy of it.
//!
//! A tile would otherwise convert each element again for each of its uses, and takes longer for a scalar than for its products.
//! Weights stay narrow: a tile widens whole vectors of those, once for all of its rows.

use super::operand::Operand;
use super::replace_products;
use crate::code::Kind;
use crate::op::Op;
use crate::rewrite::code::code;
use crate::rewrite::{Dataflow, Replacements};

/// The copy pays from so many uses of each element on.
const MIN_USES: f64 = 32.0;

pub(in crate::rewrite) fn widen_operands(graph: &Dataflow) -> Replacements {
    replace_products(graph, |workshop, pair| {
        let is_widened =
            |operand: &Operand| !operand.is_weight && is_widening(operand) && pair.uses_of(operand) >= MIN_USES;
        if !pair.operands.iter().any(is_widened) {
            return None;
        }
        let term = code(|builder| {
            let [left, right] = pair.operands.each_ref().map(|operand| {
                if !is_widened(operand) {
                    return builder.formula_at(&operand.formula, &operand.indices);
                }
                let wide = workshop.stages.map(
                    &format!("{}_wide", operand.name),
                    operand.extents.clone(),
                    operand.formula.clone(),
                );
                builder.element(&wide, operand.indices.clone())
            });
            builder.binary(Op::Mul, left, right)
        });
        Some(pair.with_same_axes(term))
    })
}

/// Whether the operand is one element of a narrower dtype.
fn is_widening(operand: &Operand) -> bool {
    let [element, cast] = &operand.formula.nodes[..] else { return false };
    matches!((&element.kind, &cast.kind), (Kind::Read(_), Kind::Apply(Op::Cast, _)))
        && element.dtype.bytes() < cast.dtype.bytes()
}
