//! Writes the code and the stages of a gradient. Their reads are in bounds by construction, so nothing is proven.

use indexmap::IndexSet;
use tenweft_abi::{DType, Result, Scalar};

use crate::code::{Builder, Code, Kind, Value};
use crate::index::Index;
use crate::op::Op;
use crate::size::Requirement;
use crate::stage::{Body, Combiner, Form, Read, Stage};
use crate::{Size, Tensor};

/// Code that is being written.
#[derive(Default)]
pub(super) struct Formula(pub Builder<Read>);

impl Formula {
    pub fn dtype(&self, value: Value) -> DType {
        self.0.node(value).dtype
    }

    /// The operation, in the dtype of its operands.
    pub fn apply<const N: usize>(&mut self, op: Op, operands: [Value; N]) -> Value {
        let dtype = if op.is_comparison() { DType::Bool } else { self.dtype(operands[N - 1]) };
        self.0.apply(op, dtype, &operands)
    }

    /// A number in the dtype of `like`.
    pub fn number(&mut self, like: Value, number: f64) -> Value {
        self.0.push(self.dtype(like), Kind::Constant(Scalar::Float(number)))
    }

    /// `value op number`.
    pub fn with(&mut self, op: Op, value: Value, number: f64) -> Value {
        let number = self.number(value, number);
        self.apply(op, [value, number])
    }

    /// `value` where `condition` holds, and else `number`.
    pub fn or_number(&mut self, condition: Value, value: Value, number: f64) -> Value {
        let number = self.number(value, number);
        self.apply(Op::Select, [condition, value, number])
    }

    /// `value` where all `conditions` are at least 0, and else 0.
    pub fn or_zero(&mut self, conditions: &[Index], value: Value) -> Value {
        conditions.iter().fold(value, |value, condition| {
            let holds = self.0.push(DType::Bool, Kind::Holds(condition.clone()));
            self.or_number(holds, value, 0.0)
        })
    }

    /// An element, in the dtype that arithmetic on it has. It is read only where `checks` hold.
    pub fn read(&mut self, tensor: &Tensor, indices: Vec<Index>, checks: &[Index]) -> Value {
        let value =
            self.0.push(tensor.dtype(), Kind::Read(Read { tensor: tensor.clone(), indices, checks: checks.to_vec() }));
        self.0.cast(value, tensor.dtype().arithmetic())
    }

    /// The element that a stage's first axes name.
    pub fn element(&mut self, tensor: &Tensor) -> Value {
        self.read(tensor, Index::axes(tensor.rank()), &[])
    }

    /// Adds `body` with each index put through `place`, and `checks` on each read. Gives its results.
    pub fn splice(&mut self, body: &Body, place: impl Fn(&Index) -> Index, checks: &[Index]) -> Vec<Value> {
        let read = |read: &Read| {
            let checks = read.checks.iter().map(&place).chain(checks.iter().cloned()).collect();
            Kind::Read(Read { tensor: read.tensor.clone(), indices: read.indices.iter().map(&place).collect(), checks })
        };
        self.0.splice(body, |builder, node| builder.push(node.dtype, node.kind.map_leaf(&place, read)))
    }

    /// The code of one value.
    pub fn body(&self, result: Value) -> Body {
        self.0.part(result)
    }
}

/// What the stages that are made for one tensor's adjoint have in common.
pub(super) struct Site {
    name: String,
    /// Those of the stage that is differentiated, whose proofs they rely on.
    requirements: Vec<Requirement>,
    assertion: Option<Tensor>,
}

impl Site {
    /// For the adjoint of `tensor`.
    pub fn of(tensor: &Tensor) -> Self {
        Self::within(tensor, tensor.stage())
    }

    /// For what the adjoint of `tensor` gets from `reader`.
    pub fn within(tensor: &Tensor, reader: &Stage) -> Self {
        let assertion = reader.assertion().cloned();
        Self { name: format!("d_{}", tensor.name()), requirements: reader.requirements.clone(), assertion }
    }

    /// For a stage that replaces `terms` of the adjoint of `tensor`, none of which has an assertion.
    pub fn within_all(tensor: &Tensor, terms: &[Tensor]) -> Self {
        let requirements: IndexSet<&Requirement> = terms.iter().flat_map(|term| &term.stage().requirements).collect();
        Self { requirements: requirements.into_iter().cloned().collect(), ..Self::of(tensor) }
    }

    /// Makes each call check that `slack` is not negative.
    pub fn require(&mut self, slack: &Size, message: impl FnOnce() -> String) -> Result<()> {
        self.requirements.extend(slack.requiring(slack, message)?.requirements.iter().cloned());
        Ok(())
    }

    pub fn stage(&self, shape: &[Index], dtype: DType, form: Form, control: Option<Body>) -> Tensor {
        let shape: Vec<Size> = shape.iter().map(Size::from).collect();
        let mut stage = Stage::with_control(&self.name, &shape, vec![dtype], form, control, self.assertion.as_ref());
        stage.requirements.extend_from_slice(&self.requirements);
        stage.into()
    }

    pub fn map(&self, shape: &[Index], body: &Body) -> Tensor {
        self.stage(shape, dtype_of(body), Form::Map(body.with_fused_products()), None)
    }

    /// The sum or the product of `body` over `extents`, which follow `shape` among its axes.
    pub fn reduce(&self, op: Op, shape: &[Index], extents: &[Index], body: &Body) -> Tensor {
        if extents.is_empty() {
            return self.map(shape, body);
        }
        let (dtype, mut builder) = (dtype_of(body), Builder::default());
        let pair = [0, 1].map(|position| builder.push(dtype, Kind::Read(position)));
        let result = builder.apply(op, dtype, &pair);
        let identity = vec![Scalar::Int((op == Op::Mul).into()).cast(dtype)];
        let combiner = Combiner { code: builder.finish(vec![result]), identity };
        self.stage(
            shape,
            dtype,
            Form::Reduce { extents: extents.to_vec(), body: body.with_fused_products(), combiner },
            None,
        )
    }

    pub fn filled(&self, shape: &[Index], dtype: DType, number: f64) -> Tensor {
        let mut builder = Builder::default();
        let value = builder.push(dtype, Kind::Constant(Scalar::Float(number)));
        self.map(shape, &builder.finish(vec![value]))
    }

    /// A new stage with the same values.
    pub fn copy(&self, tensor: &Tensor) -> Tensor {
        let mut formula = Formula::default();
        let value = formula.element(tensor);
        self.map(&tensor.extents(), &formula.body(value))
    }
}

pub(super) fn dtype_of(code: &Code<Read>) -> DType {
    code.nodes[code.results[0].0].dtype
}
