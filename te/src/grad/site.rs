//! Makes the stages of a gradient.
//!
//! These stages are not proven in bounds. They rely on the proofs of the stage that is differentiated, so each of them
//! takes over that stage's requirements and its assertion. A call that computes only the gradient then still checks
//! both.

use indexmap::IndexSet;
use tenweft_abi::{DType, Result, Scalar};

use super::formula::Formula;
use crate::code::{Builder, Kind};
use crate::index::Index;
use crate::op::Op;
use crate::size::Requirement;
use crate::stage::{Body, Combiner, Form, Stage};
use crate::{Size, Tensor};

/// What the stages that are made for one tensor's adjoint have in common.
pub(super) struct Site {
    name: String,
    requirements: Vec<Requirement>,
    assertion: Option<Tensor>,
    /// The adjoint of a partial product is one too, since no user can name it.
    is_partial_product: bool,
}

impl Site {
    /// The site of the adjoint of `tensor`, for stages that rely on the proofs of the tensor's own stage.
    pub fn of(tensor: &Tensor) -> Self {
        Self::within(tensor, tensor.stage())
    }

    /// The site of what the adjoint of `tensor` gets from `reader`, for stages that rely on the reader's proofs.
    pub fn within(tensor: &Tensor, reader: &Stage) -> Self {
        let assertion = reader.assertion().cloned();
        Self {
            name: format!("d_{}", tensor.name()),
            requirements: reader.requirements.clone(),
            assertion,
            is_partial_product: tensor.stage().is_partial_product,
        }
    }

    /// The site of a stage that replaces `terms` of the adjoint of `tensor`. No term may have an assertion.
    pub fn within_all(tensor: &Tensor, terms: &[Tensor]) -> Self {
        let requirements: IndexSet<&Requirement> = terms.iter().flat_map(|term| &term.stage().requirements).collect();
        Self { requirements: requirements.into_iter().cloned().collect(), ..Self::of(tensor) }
    }

    /// The name of each stage that is made here.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Makes each call check that `slack` is not negative.
    pub fn require(&mut self, slack: &Size, message: impl FnOnce() -> String) -> Result<()> {
        self.requirements.extend_from_slice(&slack.requiring(slack, message)?.requirements);
        Ok(())
    }

    /// A new stage of any form.
    pub fn stage(&self, shape: &[Index], dtype: DType, form: Form, control: Option<Body>) -> Tensor {
        let shape: Vec<Size> = shape.iter().map(Size::from).collect();
        let mut stage = Stage::with_control(&self.name, &shape, vec![dtype], form, control, self.assertion.as_ref());
        stage.requirements.extend_from_slice(&self.requirements);
        stage.is_partial_product = self.is_partial_product;
        stage.into()
    }

    /// A new stage whose elements are `body`.
    pub fn map(&self, shape: &[Index], body: &Body) -> Tensor {
        self.stage(shape, body.dtype(), Form::Map(body.with_fused_products()), None)
    }

    /// A new stage that reduces `body` with `op`, which is `Add` or `Mul`. The body's axes are `shape` and then
    /// `extents`.
    pub fn reduce(&self, op: Op, shape: &[Index], extents: &[Index], body: &Body) -> Tensor {
        if extents.is_empty() {
            return self.map(shape, body);
        }
        let combiner = Combiner::of(op, body.dtype());
        let form = Form::Reduce { extents: extents.to_vec(), body: body.with_fused_products(), combiner };
        self.stage(shape, body.dtype(), form, None)
    }

    /// A new stage whose every element is `number`.
    pub fn filled(&self, shape: &[Index], dtype: DType, number: f64) -> Tensor {
        let mut builder = Builder::default();
        let value = builder.push(dtype, Kind::Constant(Scalar::Float(number)));
        self.map(shape, &builder.finish(vec![value]))
    }

    /// A new stage with the values of `tensor`, in its arithmetic dtype.
    pub fn copy(&self, tensor: &Tensor) -> Tensor {
        let mut formula = Formula::default();
        let value = formula.element(tensor);
        self.map(&tensor.extents(), &formula.body(value))
    }
}
