//! Writes the code of a gradient.
//!
//! A gradient is written as code directly, and not as an [`Expr`](crate::Expr). Its reads are in bounds by
//! construction, so nothing is proven. Nodes keep the order in which they are added, and that order shows in generated
//! source.

use tenweft_abi::{DType, Scalar};

use crate::Tensor;
use crate::code::{Builder, Kind, Value};
use crate::index::Index;
use crate::op::Op;
use crate::stage::{Body, Read};

/// Code that is being written. The bodies of several stages can be taken from one formula.
#[derive(Default)]
pub(super) struct Formula {
    pub builder: Builder<Read>,
}

impl Formula {
    pub fn dtype(&self, value: Value) -> DType {
        self.builder.node(value).dtype
    }

    /// Adds an operation in the dtype of its operands.
    pub fn apply<const N: usize>(&mut self, op: Op, operands: [Value; N]) -> Value {
        // The last operand is never the condition of a select.
        let dtype = if op.is_comparison() { DType::Bool } else { self.dtype(operands[N - 1]) };
        self.builder.apply(op, dtype, &operands)
    }

    /// Adds a number in the dtype of the value `like`.
    pub fn number(&mut self, like: Value, number: f64) -> Value {
        self.builder.push(self.dtype(like), Kind::Constant(Scalar::Float(number)))
    }

    /// Adds `value op number`.
    pub fn with(&mut self, op: Op, value: Value, number: f64) -> Value {
        let number = self.number(value, number);
        self.apply(op, [value, number])
    }

    /// Adds whether `condition` is at least 0.
    pub fn holds(&mut self, condition: &Index) -> Value {
        self.builder.push(DType::Bool, Kind::Holds(condition.clone()))
    }

    /// Adds a value that is `value` where `condition` holds, and `number` elsewhere.
    pub fn or_number(&mut self, condition: Value, value: Value, number: f64) -> Value {
        let number = self.number(value, number);
        self.apply(Op::Select, [condition, value, number])
    }

    /// Adds a value that is `value` where all `conditions` are at least 0, and 0 elsewhere.
    pub fn or_zero(&mut self, conditions: &[Index], mut value: Value) -> Value {
        for condition in conditions {
            let holds = self.holds(condition);
            value = self.or_number(holds, value, 0.0);
        }
        value
    }

    /// Adds an element of `tensor`, in its arithmetic dtype. The element is read only where `checks` hold.
    pub fn read(&mut self, tensor: &Tensor, indices: Vec<Index>, checks: &[Index]) -> Value {
        let value = self.builder.push_read(Read { tensor: tensor.clone(), indices, checks: checks.to_vec() });
        self.builder.cast(value, tensor.dtype().arithmetic())
    }

    /// Adds the element of `tensor` whose indices are the stage's first axes.
    pub fn element(&mut self, tensor: &Tensor) -> Value {
        self.read(tensor, Index::axes(tensor.rank()), &[])
    }

    /// Adds `body` with each index put through `place`, and with `checks` added to each read. Gives its results.
    pub fn splice(&mut self, body: &Body, place: impl Fn(&Index) -> Index, checks: &[Index]) -> Vec<Value> {
        self.builder.splice_placed(body, &place, checks)
    }

    /// The code that computes `result`.
    pub fn body(&self, result: Value) -> Body {
        self.builder.part(result)
    }
}
