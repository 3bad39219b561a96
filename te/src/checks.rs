//! Conditions that a front end has built a graph for, and that each call must therefore check.

use tenweft_abi::{DType, Result};

use crate::stage::{Stage, copying};
use crate::{Expr, IndexVar, Size, Tensor, compute_dyn};

/// Conditions on run-time sizes and on the values of tensors.
pub struct Checks {
    /// A size that only carries the requirements.
    requirements: Size,
    /// The last assertion, which holds the one before it.
    assertion: Option<Tensor>,
}

impl Default for Checks {
    fn default() -> Self {
        Self { requirements: 0.into(), assertion: None }
    }
}

impl Checks {
    /// Whether there is nothing to check.
    pub fn is_empty(&self) -> bool {
        self.requirements.requirements.is_empty() && self.assertion.is_none()
    }

    /// Makes a call fail with `message` if `slack` is negative.
    pub fn require(&mut self, slack: &Size, message: impl FnOnce() -> String) -> Result<()> {
        self.requirements = self.requirements.requiring(slack, message)?;
        Ok(())
    }

    /// Makes a call fail if `tensor` differs anywhere from `expected`. The error is `message`, and then the element.
    pub fn require_values(&mut self, tensor: &Tensor, expected: &Tensor, message: String) -> Result<()> {
        let checked = compute_dyn(tensor.name(), tensor.shape(), |index: &[IndexVar]| {
            let element: Expr = tensor.at(index);
            let wanted = expected.at(index);
            let are_nan = element.not_equal(&element) & wanted.not_equal(&wanted);
            element.failing_if(element.not_equal(wanted) & !are_nan, message, element.cast(DType::I64))
        })?;
        self.require_indices_of(&checked);
        Ok(())
    }

    /// Makes a call fail if the definition of `tensor` uses a bad index from data. The tensor itself is not computed.
    pub fn require_indices_of(&mut self, tensor: &Tensor) {
        let Some(new) = tensor.stage().assertion() else { return };
        let mut chained = new.stage().as_written_with(&Tensor::clone, self.assertion.as_ref());
        chained.failure.clone_from(&new.stage().failure);
        self.assertion = Some(chained.into());
    }

    /// A copy of `tensor` that no call computes without checking the conditions.
    pub fn guard(&self, name: &str, tensor: &Tensor) -> Tensor {
        let form = copying(tensor);
        let mut copy =
            Stage::with_control(name, tensor.shape(), vec![tensor.dtype()], form, None, self.assertion.as_ref());
        for requirement in self.requirements.requirements.iter() {
            copy.find_measurements(&requirement.slack.measurements());
            copy.requirements.push(requirement.clone());
        }
        copy.is_guard = true;
        copy.into()
    }
}

impl Tensor {
    /// The tensor that this one is a [guard](Checks::guard) of, or else this one.
    pub(crate) fn unguarded(&self) -> &Tensor {
        let stage = self.stage();
        match stage.written_body().and_then(|body| body.reads().next()) {
            Some(copied) if stage.is_guard => &copied.tensor,
            _ => self,
        }
    }
}
