//! Dropout, with fresh random numbers in each training step.

use tenweft_abi::ensure;

use crate::nn::Params;
use crate::nn::mode::Mode;
use crate::prelude::*;

/// A layer that zeroes random elements in training and scales up the others, as PyTorch's `Dropout` does.
///
/// Each call of [`Self::forward`], each run of a [`TrainStep`](crate::nn::TrainStep) and each rank of a data-parallel step
/// zeroes other elements. In [`Params::compile`] and an [`EvalStep`](crate::nn::EvalStep) the layer computes nothing.
#[derive(Clone, Debug)]
pub struct Dropout {
    probability: f64,
    mode: Mode,
}

impl Dropout {
    /// Makes a layer that zeroes each element with this probability. The layer has no parameters, and so no name.
    pub fn new(params: &Params, probability: f64) -> Result<Self> {
        ensure!(
            (0.0..=1.0).contains(&probability),
            "the probability of dropout must be from 0 to 1, not {probability}"
        );
        Ok(Self { probability, mode: params.mode.clone() })
    }

    /// The result has the shape and the dtype of `x`, which must hold floats.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<Tensor> {
        let x = x.as_ref();
        ensure!(x.dtype().is_float(), "dropout: {x} must hold floats");
        if self.probability == 0.0 {
            return Ok(x.alias());
        }
        let dropped = topi::dropout(x, self.probability, &self.mode.new_seed()?)?;
        topi::select(&self.mode.is_training, dropped, x)
    }
}
