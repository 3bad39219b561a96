//! Keeps the masks of comparisons of 64-bit lanes as wide as those lanes, for the selects between such lanes.
//!
//! A `bool` vector has 32 bits in each lane. Narrowing a mask to that, only to widen it again for a select, takes more
//! instructions than the select does. Where nothing else uses the narrow mask, the C compiler drops it.

use tenweft_abi::DType;
use tenweft_schedule::ir::Access;
use tenweft_te::ir::{Kind, Node, Op};

use super::operation::{self, Expression};

/// The wide form of `node`, if it is such a comparison, or logic on those. `values` and `masks` are those of the earlier nodes.
pub(super) fn mask(node: &Node<Access>, values: &[Expression], masks: &[Option<Expression>]) -> Option<Expression> {
    let Kind::Apply(op, operands) = &node.kind else { return None };
    let [a, b] = operands[..] else { return None };
    let symbol = operation::operator(*op)?;
    if matches!(op, Op::And | Op::Or) {
        let (a, b) = (masks[a.0].as_ref()?, masks[b.0].as_ref()?);
        return Some(Expression { text: format!("({} {symbol} {})", a.text, b.text), ty: a.ty });
    }
    let (a, b) = (&values[a.0], &values[b.0]);
    let wide = [a.ty, b.ty].into_iter().find(|ty| ty.is_vector() && ty.dtype.bytes() == 8 && op.is_comparison())?;
    let ty = wide.with_dtype(DType::I64);
    Some(Expression { text: format!("(({ty})({} {symbol} {}))", a.spread(ty.lanes), b.spread(ty.lanes)), ty })
}

/// `node` as a select by a wide mask, if it can be one.
pub(super) fn select(node: &Node<Access>, values: &[Expression], masks: &[Option<Expression>]) -> Option<Expression> {
    let Kind::Apply(Op::Select, operands) = &node.kind else { return None };
    let mask = masks[operands[0].0].as_ref().filter(|_| node.dtype.bytes() == 8)?;
    let ty = mask.ty.with_dtype(node.dtype);
    let [taken, other] = [1, 2].map(|position| values[operands[position].0].spread(ty.lanes));
    Some(Expression { text: format!("choose_{ty}({}, {taken}, {other})", mask.text), ty })
}
