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
    /// The default options: the layer has one slope, which starts at 0.25.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives each channel a separate slope. The channels are the indices along axis 1 of the input.
    pub fn channels(self, channels: usize) -> Self {
        Self { channels, ..self }
    }

    /// Sets the initial slopes.
    pub fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }
}

/// A layer that gives `x` where `x` is positive, and `x` times a learned slope elsewhere, as PyTorch's `PReLU` does.
#[derive(Clone, Debug)]
pub struct PRelu {
    weight: Tensor,
}

impl PRelu {
    /// Adds the parameter `name.weight: [1]`.
    pub fn new(params: &mut Params, name: &str) -> Result<Self> {
        Self::new_with(params, name, PReluOptions::new())
    }

    /// Like [`Self::new`], with options that give each channel a slope or choose other initial values.
    pub fn new_with(params: &mut Params, name: &str, options: PReluOptions) -> Result<Self> {
        Ok(Self { weight: params.add(&member(name, "weight"), options.channels, options.init)? })
    }

    /// Applies the layer. The result has the shape of `x`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<Tensor> {
        let channel_axis: usize = if x.as_ref().rank() > 1 { 1 } else { 0 };
        topi::prelu(&x, &self.weight, channel_axis)
    }

    /// The slopes.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }
}
