//! Finds the conditions on positions outside which a stream's terms change nothing, so that whole tiles can be left out.

use tenweft_abi::{DType, Scalar};

use crate::code::{Kind, Node};
use crate::index::Index;
use crate::op::Op;
use crate::stage::{Body, Combiner, Read};

const ZERO: Scalar = Scalar::Float(0.0);
const MINUS_INFINITY: Scalar = Scalar::Float(f64::NEG_INFINITY);

/// The conditions that hold at each term which is not the combiner's identity. The axes from `rank` on are reduced.
///
/// Values that are not known are taken to be finite, so 0 times any of them is 0.
pub(super) fn relevant(body: &Body, combiner: &Combiner, rank: usize) -> Vec<Index> {
    let mut conditions = Vec::new();
    for (position, node) in body.nodes.iter().enumerate() {
        let Kind::Holds(condition) = &node.kind else { continue };
        if condition.vars().iter().all(|var| (var.0 as usize) < rank) {
            continue;
        }
        for outcome in [false, true] {
            let mut known: Vec<Option<Scalar>> = Vec::new();
            for node in &body.nodes {
                known.push(if known.len() == position { Some(outcome.into()) } else { value_of(node, &known) });
            }
            if body.results.iter().zip(&combiner.identity).all(|(result, &identity)| known[result.0] == Some(identity))
            {
                conditions.push(if outcome { condition.complement() } else { condition.clone() });
            }
        }
    }
    conditions
}

fn value_of(node: &Node<Read>, earlier: &[Option<Scalar>]) -> Option<Scalar> {
    let (op, operands) = match &node.kind {
        Kind::Constant(value) => return Some(*value),
        Kind::Apply(op, operands) if *op != Op::Bitcast => (*op, operands),
        _ => return None,
    };
    let operands: Vec<Option<Scalar>> = operands.iter().map(|operand| earlier[operand.0]).collect();
    if let Some(constants) = operands.iter().copied().collect::<Option<Vec<Scalar>>>() {
        return Some(op.apply(node.dtype, &constants));
    }
    let has = |value: Scalar| operands.contains(&Some(value));
    match (op, &operands[..]) {
        (Op::Select, &[Some(condition), taken, other]) => {
            if condition.is_true() {
                taken
            } else {
                other
            }
        }
        (Op::Select, &[_, taken, other]) if taken == other => taken,
        (Op::And, _) if has(false.into()) => Some(false.into()),
        (Op::Or, _) if node.dtype == DType::Bool && has(true.into()) => Some(true.into()),
        (Op::Mul, _) if has(ZERO) => Some(ZERO),
        (Op::Div, &[dividend, _]) if dividend == Some(ZERO) => dividend,
        (Op::Add, _) if has(MINUS_INFINITY) => Some(MINUS_INFINITY),
        (Op::Sub, &[sum, _]) | (Op::Fma, &[_, _, sum]) if sum == Some(MINUS_INFINITY) => sum,
        _ => None,
    }
}
