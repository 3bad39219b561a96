//! Short ways to write the code of passes. Their reads are in bounds by construction, so nothing is proven again.

use tenweft_abi::{DType, Scalar};

use crate::Tensor;
use crate::code::{Builder, Kind, Value};
use crate::index::{Index, Int};
use crate::op::Op;
use crate::stage::{Body, Read};

/// The code of the value that `write` adds.
pub(super) fn code(write: impl FnOnce(&mut Builder<Read>) -> Value) -> Body {
    let mut builder = Builder::default();
    let value = write(&mut builder);
    builder.finish(vec![value])
}

impl Builder<Read> {
    pub(super) fn number(&mut self, dtype: DType, number: Int) -> Value {
        self.push(dtype, Kind::Constant(Scalar::Int(number as i64)))
    }

    /// An operation whose result has the dtype of its operands.
    pub(super) fn binary(&mut self, op: Op, first: Value, second: Value) -> Value {
        self.apply(op, self.node(first).dtype, &[first, second])
    }

    /// Like [`Self::binary`]. An integer is given back as it is if the operation would not change it.
    pub(super) fn with_number(&mut self, op: Op, first: Value, number: Int) -> Value {
        let dtype = self.node(first).dtype;
        if number == 0 && !dtype.is_float() && matches!(op, Op::Add | Op::Sub | Op::Shl | Op::Shr | Op::Xor) {
            return first;
        }
        let second = self.number(dtype, number);
        self.binary(op, first, second)
    }

    /// `so_far` combined with `next`, or `next` if it is the first.
    pub(super) fn gather(&mut self, op: Op, so_far: &mut Option<Value>, next: Value) {
        *so_far = Some(so_far.map_or(next, |so_far| self.binary(op, so_far, next)));
    }

    /// Adds the product of two `f32` to `total`, or starts the total with it.
    pub(super) fn add_product(&mut self, total: &mut Option<Value>, first: Value, second: Value) {
        *total = Some(match *total {
            Some(total) => self.apply(Op::Fma, DType::F32, &[first, second, total]),
            None => self.binary(Op::Mul, first, second),
        });
    }

    pub(super) fn element(&mut self, tensor: &Tensor, indices: Vec<Index>) -> Value {
        self.push_read(Read::unchecked(tensor.clone(), indices))
    }

    /// The value of `formula` where its axes are `indices`.
    pub(super) fn formula_at(&mut self, formula: &Body, indices: &[Index]) -> Value {
        self.splice_placed(formula, &|index| index.at(indices), &[])[0]
    }

    /// Like [`Self::formula_at`], but 0 where `guard` fails, which may be outside the formula's axes.
    pub(super) fn formula_or_zero(&mut self, formula: &Body, indices: &[Index], guard: Option<Index>) -> Value {
        let value = self.splice_placed(formula, &|index| index.at(indices), guard.as_slice())[0];
        let Some(guard) = guard else { return value };
        let holds = self.push(DType::Bool, Kind::Holds(guard));
        let zero = self.number(formula.dtype(), 0);
        self.apply(Op::Select, formula.dtype(), &[holds, value, zero])
    }

    /// The word that holds the low bits of each of the `parts`, which are integers or `bf16`.
    pub(super) fn word(&mut self, parts: &[Value]) -> Value {
        let bits = u32::BITS as usize / parts.len();
        let mut word = None;
        for (number, &part) in parts.iter().enumerate() {
            let is_float = self.node(part).dtype.is_float();
            let integer = if is_float { self.apply(Op::Bitcast, DType::U16, &[part]) } else { part };
            let mut field = self.cast(integer, DType::U32);
            if !is_float && number + 1 < parts.len() {
                field = self.with_number(Op::And, field, (1 << bits) - 1);
            }
            let placed = self.with_number(Op::Shl, field, (number * bits) as Int);
            self.gather(Op::Or, &mut word, placed);
        }
        word.expect("a word has parts")
    }
}

impl Body {
    /// This code, with `op` and `number` applied to its result.
    pub(super) fn with_number(&self, op: Op, number: Int) -> Body {
        self.followed_by(|builder, value| builder.with_number(op, value, number))
    }

    pub(super) fn followed_by(&self, step: impl FnOnce(&mut Builder<Read>, Value) -> Value) -> Body {
        code(|builder| {
            let value = builder.splice_placed(self, &Index::clone, &[])[0];
            step(builder, value)
        })
    }

    /// The `bf16` value that this code's result is a cast of, if it is one.
    pub(super) fn bf16_source(&self) -> Option<Value> {
        match &self.nodes[self.results[0].0].kind {
            Kind::Apply(Op::Cast, source) if self.nodes[source[0].0].dtype == DType::BF16 => Some(source[0]),
            _ => None,
        }
    }
}
