//! The ReLU whose slope below 0 is learned.

use super::member;
use crate::nn::{Init, Params};
use crate::prelude::*;

/// The options of [`PRelu::new_with`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PReluOptions {
    channels: usize,
    init: Init,
}

impl Default for PReluOptions {
    fn default() -> Self {
        Self { channels: 1, init: Init::Constant(0.25) }
    }
}

impl PReluOptions {
    /// One slope, which starts at 0.25.
    pub fn new() -> Self {
        Self::default()
    }

    /// A slope for each of this many indices along axis 1.
    pub fn channels(self, channels: usize) -> Self {
        Self { channels, ..self }
    }

    /// The initial slopes.
    pub fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }
}

/// `x` where it is positive, and else `x` times a learned slope, as PyTorch's `PReLU`.
#[derive(Clone, Debug)]
pub struct PRelu {
    weight: Tensor,
}

impl PRelu {
    /// Adds `name.weight: [1]`.
    pub fn new(params: &mut Params, name: &str) -> Result<Self> {
        Self::new_with(params, name, PReluOptions::new())
    }

    /// [`Self::new`] with a slope for each channel, or other initial values.
    pub fn new_with(params: &mut Params, name: &str, options: PReluOptions) -> Result<Self> {
        Ok(Self { weight: params.add(&member(name, "weight"), options.channels, options.init)? })
    }

    /// Keeps the shape.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<Tensor> {
        topi::prelu(&x, &self.weight, usize::from(x.as_ref().rank() > 1))
    }

    /// The slopes.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }
}
