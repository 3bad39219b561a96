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
    /// The default options: a bias, no padding, one group, a stride and a dilation of 1, and PyTorch's initial values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether the layer has a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Sets the step between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { window: self.window.stride(stride), ..self }
    }

    /// Sets how many zeros surround the image.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { window: self.window.padding(padding), ..self }
    }

    /// Sets the step between a window's elements.
    pub fn dilation(self, dilation: impl Into<Pair>) -> Self {
        Self { window: self.window.dilation(dilation), ..self }
    }

    /// Cuts the input and output channels into this many groups that do not mix.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Sets the initial values of the weight.
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }
}

/// A layer that convolves images of the shape `[batch, channels, height, width]`, as PyTorch's `Conv2d` does.
#[derive(Clone, Debug)]
pub struct Conv2d {
    weight: Tensor,
    bias: Option<Tensor>,
    window: topi::Conv2dOptions,
}

impl Conv2d {
    /// Adds the parameters `name.weight` and `name.bias`. `kernel` is the side of a square, or a height and a width.
    pub fn new(params: &mut Params, name: &str, inputs: usize, outputs: usize, kernel: impl IntoShape) -> Result<Self> {
        Self::new_with(params, name, inputs, outputs, kernel, Conv2dOptions::new())
    }

    /// Like [`Self::new`], with options for the stride, padding, dilation, groups, bias and initial values.
    pub fn new_with(
        params: &mut Params,
        name: &str,
        inputs: usize,
        outputs: usize,
        kernel: impl IntoShape,
        options: Conv2dOptions,
    ) -> Result<Self> {
        let Conv2dOptions { window, groups, bias: has_bias, init } = options;
        let kernel = kernel.into_shape();
        let kernel_sizes: Vec<Option<usize>> = kernel.iter().map(Size::as_usize).collect();
        let (height, width) = match kernel_sizes[..] {
            [Some(side @ 1..)] => (side, side),
            [Some(height @ 1..), Some(width @ 1..)] => (height, width),
            _ => bail!("`{name}`: the kernel must be one or two numbers from 1 up, not {kernel:?}"),
        };
        ensure!(
            groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            "`{name}`: {inputs} input and {outputs} output channels do not divide into {groups} groups"
        );
        let group_inputs = inputs / groups;
        let shape = [outputs, group_inputs, height, width];
        let default_init = Init::for_fan_in(group_inputs as f64 * height as f64 * width as f64);
        let weight = params.add(&member(name, "weight"), shape, init.unwrap_or(default_init))?;
        let bias = if has_bias { Some(params.add(&member(name, "bias"), outputs, default_init)?) } else { None };
        Ok(Self { window: window.groups(groups), weight, bias })
    }

    /// Maps `[batch, inputs, height, width]` to `[batch, outputs, rows, columns]`.
    pub fn forward(&self, x: impl AsRef<Tensor>) -> Result<Tensor> {
        topi::conv2d_with(x, &self.weight, self.window.clone().bias(self.bias()))
    }

    /// The weight, whose shape is `[outputs, inputs / groups, height, width]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, whose shape is `[outputs]`, if the layer has a bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}
