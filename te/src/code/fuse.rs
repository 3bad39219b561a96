//! Fuses multiplications into the additions that read them.
//!
//! ```text
//! a * b + c  =>  fma(a, b, c)        c - a * b  =>  fma(-a, b, c)        a * b - c  =>  fma(a, b, -c)
//! ```
//!
//! Fusing changes the rounding. It is done when a stage is defined, and kernels are compiled without contraction, so
//! that a value is the same wherever it is recomputed.

use std::hash::Hash;

use tenweft_abi::DType;

use super::{Builder, Code, Kind, Node, Value};
use crate::op::Op;

impl<R: Clone + Eq + Hash> Code<R> {
    /// Fuses each product of floats that has one reader into the sum or difference that reads it.
    pub(crate) fn with_fused_products(&self) -> Self {
        let mut fuser =
            Fuser { code: self, use_counts: self.use_counts(), builder: Builder::default(), copies: Vec::new() };
        for node in &self.nodes {
            let copy = match fuser.multiply_add(node) {
                Some(operands) => fuser.builder.apply(Op::Fma, node.dtype, &operands),
                None => fuser.builder.copy_unchanged(node, &fuser.copies),
            };
            fuser.copies.push(copy);
        }
        fuser.builder.finish_copy(self, &fuser.copies)
    }
}

struct Fuser<'a, R> {
    code: &'a Code<R>,
    use_counts: Vec<usize>,
    builder: Builder<R>,
    /// The new value of each node of `code` so far.
    copies: Vec<Value>,
}

impl<R: Clone + Eq + Hash> Fuser<'_, R> {
    /// The operands of the `Fma` that replaces `node`, if there is one. Of two products, the right one is fused.
    fn multiply_add(&mut self, node: &Node<R>) -> Option<[Value; 3]> {
        let Kind::Apply(op @ (Op::Add | Op::Sub), operands) = &node.kind else { return None };
        let &[left, right] = &operands[..] else { return None };
        if !node.dtype.is_float() {
            return None;
        }
        if let Some([a, b]) = self.factors(right) {
            return Some([self.signed(*op, node.dtype, a), b, self.copies[left.0]]);
        }
        let [a, b] = self.factors(left)?;
        Some([a, b, self.signed(*op, node.dtype, self.copies[right.0])])
    }

    /// The new values of the factors of `value`, if it is a product with one reader.
    fn factors(&self, value: Value) -> Option<[Value; 2]> {
        match &self.code.nodes[value.0].kind {
            Kind::Apply(Op::Mul, factors) if self.use_counts[value.0] == 1 => {
                Some([self.copies[factors[0].0], self.copies[factors[1].0]])
            }
            _ => None,
        }
    }

    /// The new value `value`, negated if `op` subtracts it.
    fn signed(&mut self, op: Op, dtype: DType, value: Value) -> Value {
        if op == Op::Sub { self.builder.apply(Op::Neg, dtype, &[value]) } else { value }
    }
}
