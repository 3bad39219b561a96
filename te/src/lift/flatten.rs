//! Turns a tree of expressions into straight-line code.
//!
//! In the code, every operation is done in its arithmetic dtype, so the sum of two `f16` elements becomes
//! `cast(cast(a, f32) + cast(b, f32), f16)`. A value is rounded to `f16` or `bf16` only by a cast, or as a result.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use tenweft_abi::{DType, Result};

use crate::Expr;
use crate::code::{Builder, Code, Kind, Value};
use crate::expr::{ExprKind, ExprNode, NodeKey};
use crate::op::Op;

/// The code that computes `roots` as `dtypes`. `order` has all nodes of the roots, each after its operands.
///
/// `lift_leaf` translates the nodes that are neither numbers nor operations.
pub(super) fn flatten<R: Clone + Eq + Hash>(
    order: &[&ExprNode],
    roots: &[Expr],
    dtypes: &[DType],
    mut lift_leaf: impl FnMut(&ExprNode) -> Result<Kind<R>>,
) -> Result<Code<R>> {
    let mut builder = Builder::default();
    let mut values: FxHashMap<NodeKey, Value> = FxHashMap::default();
    for &node in order {
        let operands: Vec<Value> = node.operands.iter().map(|operand| values[&operand.0.key()]).collect();
        let arithmetic = node.dtype.arithmetic();
        let value = match &node.kind {
            ExprKind::Literal(value) | ExprKind::Constant(value) => builder.push(arithmetic, Kind::Constant(*value)),
            ExprKind::Apply(Op::Cast) => builder.cast(operands[0], node.dtype),
            ExprKind::Apply(Op::Bitcast) => {
                let rounded = builder.cast(operands[0], node.operands[0].dtype());
                builder.apply(Op::Bitcast, node.dtype, &[rounded])
            }
            ExprKind::Apply(op) => builder.apply(*op, arithmetic, &operands),
            ExprKind::Promote | ExprKind::Checked(_) => operands[0],
            ExprKind::Read { .. } => {
                let read = builder.push(node.dtype, lift_leaf(node)?);
                match operands.first() {
                    Some(&offset) => builder.lookup(read, offset),
                    None => read,
                }
            }
            _ => builder.push(arithmetic, lift_leaf(node)?),
        };
        values.insert(node.key(), builder.cast(value, arithmetic));
    }
    let mut results = Vec::new();
    for (root, &dtype) in roots.iter().zip(dtypes) {
        results.push(builder.cast(values[&root.0.key()], dtype));
    }
    Ok(builder.finish(results).with_fused_products())
}
