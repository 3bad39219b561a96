//! Writes a quantized weight as `scale * level + shift`, where a whole block shares its scale and its shift.
//!
//! That is so in real numbers. The weight's own roundings are lost, so only a pass that may give up accuracy asks for this form.

use tenweft_abi::DType;

use super::format::Format;
use super::ranges::{Range, unwrapped};
use crate::code::{Builder, Kind, Value};
use crate::op::Op;
use crate::stage::Read;

/// Both values are `f32`.
#[derive(Clone, Copy)]
pub(super) struct Affine {
    /// It is missing if it is 1.
    pub scale: Option<Value>,
    /// It is missing if it is 0.
    pub shift: Option<Value>,
}

/// What a node of the formula is within one block.
#[derive(Clone, Copy)]
enum Term {
    /// A value that the block shares.
    Shared(Value),
    Affine(Affine),
    Other,
}

impl Affine {
    /// The form of the whole weight, if it has one. `values` has each node of the formula, for an element of the block.
    pub fn of(format: &Format, builder: &mut Builder<Read>, values: &[Value]) -> Option<Self> {
        let mut terms: Vec<Term> = Vec::new();
        for (position, node) in format.formula.nodes.iter().enumerate() {
            terms.push(match &node.kind {
                _ if Value(position) == format.levels => Term::Affine(Self { scale: None, shift: None }),
                _ if format.facts[position].period >= format.block() => {
                    Term::Shared(builder.cast(values[position], DType::F32))
                }
                Kind::Apply(op, operands)
                    if node.dtype.is_float() || is_exact_in_integers(format, *op, operands, node.dtype) =>
                {
                    apply(builder, *op, &Vec::from_iter(operands.iter().map(|operand| terms[operand.0])))
                }
                _ => Term::Other,
            });
        }
        if let Term::Affine(affine) = terms[format.formula.results[0].0] { Some(affine) } else { None }
    }

    fn mapped(self, builder: &mut Builder<Read>, op: Op, factor: Value) -> Self {
        let scale = match (self.scale, op) {
            (None, Op::Mul) => factor,
            (scale, _) => {
                let scale = scale.unwrap_or_else(|| builder.number(DType::F32, 1));
                builder.binary(op, scale, factor)
            }
        };
        Self { scale: Some(scale), shift: self.shift.map(|shift| builder.binary(op, shift, factor)) }
    }
}

/// Whether the operation takes integers, and its result does not wrap.
fn is_exact_in_integers(format: &Format, op: Op, operands: &[Value], dtype: DType) -> bool {
    let ranges: Vec<Range> = operands.iter().map(|operand| format.facts[operand.0].range).collect();
    operands.iter().all(|operand| format.formula.nodes[operand.0].dtype.is_integer())
        && unwrapped(op, &ranges).is_some_and(|range| range.fits(dtype))
}

fn apply(builder: &mut Builder<Read>, op: Op, operands: &[Term]) -> Term {
    match (op, operands) {
        (Op::Cast, &[term]) => term,
        (Op::Neg, &[Term::Shared(value)]) => Term::Shared(builder.apply(Op::Neg, DType::F32, &[value])),
        (Op::Neg, &[Term::Affine(affine)]) => {
            let minus_one = builder.number(DType::F32, -1);
            Term::Affine(affine.mapped(builder, Op::Mul, minus_one))
        }
        (Op::Mul, &[Term::Shared(first), Term::Shared(second)]) => Term::Shared(builder.binary(op, first, second)),
        (Op::Mul | Op::Div, &[Term::Affine(affine), Term::Shared(factor)])
        | (Op::Mul, &[Term::Shared(factor), Term::Affine(affine)]) => Term::Affine(affine.mapped(builder, op, factor)),
        (
            Op::Add,
            &[Term::Affine(mut affine), Term::Shared(shift)] | &[Term::Shared(shift), Term::Affine(mut affine)],
        ) => {
            builder.gather(Op::Add, &mut affine.shift, shift);
            Term::Affine(affine)
        }
        (Op::Sub, &[first, second]) => {
            let negated = apply(builder, Op::Neg, &[second]);
            apply(builder, Op::Add, &[first, negated])
        }
        (Op::Fma, &[first, second, third]) => {
            let product = apply(builder, Op::Mul, &[first, second]);
            apply(builder, Op::Add, &[product, third])
        }
        _ => Term::Other,
    }
}
