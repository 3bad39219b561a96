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
    /// The default options: the layer has a bias, and PyTorch's initial values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether the layer has a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { omits_bias: !bias, ..self }
    }

    /// Sets the initial values of the weight.
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }
}

/// A layer that computes `x · weightᵀ + bias`, as PyTorch's `Linear` does.
#[derive(Clone, Debug)]
pub struct Dense {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Dense {
    /// Adds the parameters `name.weight: [outputs, inputs]` and `name.bias: [outputs]`.
    pub fn new(params: &mut Params, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        Self::new_with(params, name, inputs, outputs, DenseOptions::new())
    }

    /// Like [`Self::new`], with options that omit the bias or choose other initial values.
    pub fn new_with(
        params: &mut Params,
        name: &str,
        inputs: usize,
        outputs: usize,
        options: DenseOptions,
    ) -> Result<Self> {
        let default_init = Init::for_fan_in(inputs as f64);
        let weight = params.add(&member(name, "weight"), (outputs, inputs), options.init.unwrap_or(default_init))?;
        let bias =
            if options.omits_bias { None } else { Some(params.add(&member(name, "bias"), outputs, default_init)?) };
        Ok(Self { weight, bias })
    }

    /// Maps `[..., inputs]` to `[..., outputs]`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<Tensor> {
        topi::dense(x, &self.weight, self.bias())
    }

    /// The weight, whose shape is `[outputs, inputs]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, whose shape is `[outputs]`, if the layer has a bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}
