//! Convolution of images with the axes `[batch, channels, height, width]`.
//!
//! ```text
//! y[n, f, i, j] = bias[f] + sum over c, p, q of weight[f, c, p, q] * padded_x[n, c, i * stride + p * dilation, ...]
//! ```
//!
//! The padding is a stage of its own, so the sum itself has no guards.

use tenweft_abi::{Result, count, ensure};
use tenweft_te::{self as te, Expr, Tensor, compute, same_size};

use crate::shapes::checked_length;
use crate::slicing::pad;
use crate::window::{Padding, Pair, Window};

/// The options of [`conv2d_with`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conv2dOptions {
    bias: Option<Tensor>,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    groups: usize,
}

impl Default for Conv2dOptions {
    fn default() -> Self {
        Self { bias: None, stride: 1.into(), padding: Padding::Valid, dilation: 1.into(), groups: 1 }
    }
}

impl Conv2dOptions {
    /// The default options: no bias, no padding, one group, and a stride and a dilation of 1.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the bias, a vector with one value to add to each output channel.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// Sets the step from one window to the next.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// Sets how many zeros are added around the image.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Sets the step from one element of a window to the next.
    pub fn dilation(self, dilation: impl Into<Pair>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Cuts the input and output channels into this many groups. Each group of outputs sees only its own group of
    /// inputs.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

/// The cross-correlation of the images `x: [N, C, H, W]` with the filters `weight: [F, C, P, Q]`, as PyTorch's
/// `conv2d`.
pub fn conv2d(x: impl AsRef<Tensor>, weight: impl AsRef<Tensor>) -> Result<Tensor> {
    conv2d_with(x, weight, Conv2dOptions::new())
}

/// Like [`conv2d`], with options for a bias, a stride, padding, a dilation and groups.
pub fn conv2d_with(x: impl AsRef<Tensor>, weight: impl AsRef<Tensor>, options: Conv2dOptions) -> Result<Tensor> {
    convolve(x.as_ref(), weight.as_ref(), options)
}

fn convolve(x: &Tensor, weight: &Tensor, options: Conv2dOptions) -> Result<Tensor> {
    let Conv2dOptions { bias, stride, padding, dilation, groups } = options;
    let [batch, channels, _, _] = x.dims().map_err(|error| error.context("conv2d"))?;
    let [mut filters, group_channels, height, width] = weight.dims().map_err(|error| error.context("conv2d"))?;

    let mismatch =
        || format!("conv2d: {x} and the weight {weight} do not have the channels for {}", count(groups, "group"));
    ensure!(groups > 0, "{}", mismatch());
    let channels = same_size(&channels, &(&group_channels * groups), mismatch)?;
    let group_channels = group_channels.checked_with(&channels);
    let group_filters = filters.divided_evenly(&groups.into(), mismatch)?;
    if let Some(bias) = &bias {
        let mismatch = || format!("conv2d: the bias {bias} must have one element for each filter of {weight}");
        filters = checked_length(&filters, bias, mismatch)?;
    }
    let window = Window { kernel: [height, width], stride, dilation, padding, ceil_mode: false };
    let [rows, columns] = window.over("conv2d", x)?;

    let padded = pad(x, (0, 0, &rows.before, &columns.before), (0, 0, &rows.after, &columns.after), 0)?;
    let shape = (batch, filters.checked_with(&group_filters), &rows.count, &columns.count);
    compute("conv2d", shape, |[n, f, i, j]| {
        let first_channel = if groups == 1 { Expr::from(0) } else { f / &group_filters * &group_channels };
        let product = te::sum((&group_channels, &rows.kernel, &columns.kernel), |[c, p, q]| {
            let row = rows.padded_position(i, p);
            let column = columns.padded_position(j, q);
            weight.at((f, c, p, q)) * padded.at((n, first_channel + c, row, column))
        });
        match bias {
            Some(bias) => product + bias.at(f),
            None => product,
        }
    })
}
