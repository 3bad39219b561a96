//! The convolutional layer.

use tenweft_abi::{bail, ensure};
use tenweft_te::IntoShape;

use super::member;
use crate::nn::{Init, Params};
use crate::prelude::*;
use crate::topi::{Padding, Pair};

/// The options of [`Conv2d::new_with`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conv2dOptions {
    window: topi::Conv2dOptions,
    groups: usize,
    bias: bool,
    init: Option<Init>,
}

impl Default for Conv2dOptions {
    fn default() -> Self {
        Self { window: topi::Conv2dOptions::new(), groups: 1, bias: true, init: None }
    }
}

impl Conv2dOptions {
    /// A bias, no padding, one group, steps of 1, and PyTorch's initial values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether there is a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// The step between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { window: self.window.stride(stride), ..self }
    }

    /// The zeros around the image.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { window: self.window.padding(padding), ..self }
    }

    /// The step between a window's elements.
    pub fn dilation(self, dilation: impl Into<Pair>) -> Self {
        Self { window: self.window.dilation(dilation), ..self }
    }

    /// Cuts the input and output channels into this many groups that do not mix.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The initial values of the weight.
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }
}

/// A convolution of `[batch, channels, height, width]`, as PyTorch's `Conv2d`.
#[derive(Clone, Debug)]
pub struct Conv2d {
    weight: Tensor,
    bias: Option<Tensor>,
    window: topi::Conv2dOptions,
}

impl Conv2d {
    /// Adds `name.weight` and `name.bias`. `kernel` is one size, or a height and a width.
    pub fn new(params: &mut Params, name: &str, inputs: usize, outputs: usize, kernel: impl IntoShape) -> Result<Self> {
        Self::new_with(params, name, inputs, outputs, kernel, Conv2dOptions::new())
    }

    /// [`Self::new`] with a stride, padding, dilation, groups, no bias, or other initial values.
    pub fn new_with(
        params: &mut Params,
        name: &str,
        inputs: usize,
        outputs: usize,
        kernel: impl IntoShape,
        options: Conv2dOptions,
    ) -> Result<Self> {
        let (Conv2dOptions { window, groups, bias, init }, kernel) = (options, kernel.into_shape());
        let (height, width) = match kernel.iter().map(Size::as_usize).collect::<Vec<_>>()[..] {
            [Some(side @ 1..)] => (side, side),
            [Some(height @ 1..), Some(width @ 1..)] => (height, width),
            _ => bail!("`{name}`: the kernel must be one or two numbers from 1 up, not {kernel:?}"),
        };
        ensure!(
            groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            "`{name}`: {inputs} input and {outputs} output channels do not divide into {groups} groups"
        );
        let shape = [outputs, inputs / groups, height, width];
        let default = Init::for_fan_in(shape[1..].iter().map(|&size| size as f64).product());
        let weight = params.add(&member(name, "weight"), shape, init.unwrap_or(default))?;
        let bias = bias.then(|| params.add(&member(name, "bias"), outputs, default)).transpose()?;
        Ok(Self { window: window.groups(groups), weight, bias })
    }

    /// Maps `[batch, inputs, height, width]` to `[batch, outputs, rows, columns]`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<Tensor> {
        topi::conv2d_with(x, &self.weight, self.window.clone().bias(self.bias()))
    }

    /// `[outputs, inputs / groups, height, width]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// `[outputs]`, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}
