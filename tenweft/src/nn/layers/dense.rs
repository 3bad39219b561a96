//! The fully connected layer.

use super::member;
use crate::nn::{Init, Params};
use crate::prelude::*;

/// The options of [`Dense::new_with`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct DenseOptions {
    omits_bias: bool,
    init: Option<Init>,
}

impl DenseOptions {
    /// A bias, and PyTorch's initial values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether there is a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { omits_bias: !bias, ..self }
    }

    /// The initial values of the weight.
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }
}

/// `x · weightᵀ + bias`, as PyTorch's `Linear`.
#[derive(Clone, Debug)]
pub struct Dense {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Dense {
    /// Adds `name.weight: [outputs, inputs]` and `name.bias: [outputs]`.
    pub fn new(params: &mut Params, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        Self::new_with(params, name, inputs, outputs, DenseOptions::new())
    }

    /// [`Self::new`] without a bias, or with other initial values.
    pub fn new_with(
        params: &mut Params,
        name: &str,
        inputs: usize,
        outputs: usize,
        options: DenseOptions,
    ) -> Result<Self> {
        let default = Init::for_fan_in(inputs as f64);
        let weight = params.add(&member(name, "weight"), (outputs, inputs), options.init.unwrap_or(default))?;
        let bias = (!options.omits_bias).then(|| params.add(&member(name, "bias"), outputs, default)).transpose()?;
        Ok(Self { weight, bias })
    }

    /// Maps `[..., inputs]` to `[..., outputs]`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<Tensor> {
        topi::dense(x, &self.weight, self.bias())
    }

    /// `[outputs, inputs]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// `[outputs]`, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}
