//! Layer normalization.

use tenweft_abi::ensure;
use tenweft_te::IntoShape;

use super::member;
use crate::nn::optimizer::check_amount;
use crate::nn::{Init, Params};
use crate::prelude::*;

/// The options of [`LayerNorm::new_with`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LayerNormOptions {
    epsilon: f64,
    elementwise_affine: bool,
    bias: bool,
}

impl Default for LayerNormOptions {
    fn default() -> Self {
        Self { epsilon: 1e-5, elementwise_affine: true, bias: true }
    }
}

impl LayerNormOptions {
    /// The default options: an epsilon of 1e-5, a weight and a bias.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number that is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets whether the layer has any parameters.
    pub fn elementwise_affine(self, elementwise_affine: bool) -> Self {
        Self { elementwise_affine, ..self }
    }

    /// Sets whether a layer that has a weight also has a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }
}

/// A layer that normalizes over the last axes of its input, as PyTorch's `LayerNorm` does.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    shape: Vec<Size>,
    weight: Option<Tensor>,
    bias: Option<Tensor>,
    epsilon: f64,
}

impl LayerNorm {
    /// Adds the parameters `name.weight` and `name.bias`. Their `shape` is that of the axes to normalize over.
    pub fn new(params: &mut Params, name: &str, shape: impl IntoShape) -> Result<Self> {
        Self::new_with(params, name, shape, LayerNormOptions::new())
    }

    /// Like [`Self::new`], with another epsilon or fewer parameters.
    pub fn new_with(params: &mut Params, name: &str, shape: impl IntoShape, options: LayerNormOptions) -> Result<Self> {
        let shape = shape.into_shape();
        ensure!(!shape.is_empty(), "`{name}`: there must be an axis to normalize over");
        check_amount("epsilon", options.epsilon).map_err(|error| error.context(format!("`{name}`")))?;
        let mut layer = Self { shape, weight: None, bias: None, epsilon: options.epsilon };
        if options.elementwise_affine {
            layer.weight = Some(params.add(&member(name, "weight"), &layer.shape[..], Init::Constant(1.0))?);
        }
        if options.elementwise_affine && options.bias {
            layer.bias = Some(params.add(&member(name, "bias"), &layer.shape[..], Init::Constant(0.0))?);
        }
        Ok(layer)
    }

    /// Normalizes `x`, whose shape must end with the layer's. The result has the shape of `x`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<Tensor> {
        let x = x.as_ref();
        let mismatch = || format!("layer_norm: the shape of {x} must end with {:?}", self.shape);
        let outer_rank = x.rank().checked_sub(self.shape.len()).ok_or_else(|| Error::invalid(mismatch()))?;
        let mut shape = x.shape().to_vec();
        let mut length = Size::from(1);
        for (size, expected) in shape[outer_rank..].iter_mut().zip(&self.shape) {
            *size = te::same_size(size, expected, mismatch)?;
            length = length * &*size;
        }
        // The operator normalizes along one axis, so the layer's axes are joined into one.
        let joined_shape = [&shape[..outer_rank], std::slice::from_ref(&length)].concat();
        let vector = |parameter: Option<&Tensor>, default: f64| match parameter {
            Some(parameter) => topi::reshape(parameter, &length),
            None => topi::full(&length, default, x.dtype().floating()),
        };
        let weight = vector(self.weight(), 1.0)?;
        let bias = vector(self.bias(), 0.0)?;
        topi::reshape(topi::layer_norm(topi::reshape(x, joined_shape)?, weight, bias, self.epsilon)?, shape)
    }

    /// The scale of each element, if the layer has parameters.
    pub fn weight(&self) -> Option<&Tensor> {
        self.weight.as_ref()
    }

    /// The shift of each element, if the layer has a bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}
