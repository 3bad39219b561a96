//! Convolution in 1, 2 and 3 dimensions, of tensors with the axes `[batch, channels, positions...]`.
//!
//! ```text
//! y[n, f, i, j] = bias[f] + sum over c, p, q of weight[f, c, p, q] * padded_x[n, c, i * stride + p * dilation, ...]
//! ```
//!
//! The padding is a stage of its own, so the sum itself has no guards.

use tenweft_abi::{DType, Result, count, ensure};
use tenweft_te::{Expr, Reducer, Size, Tensor, compute_dyn, same_size};

use crate::padding::{PadMode, pad_last_axes};
use crate::product_dtype::ProductDtype;
use crate::shapes::{as_exprs, checked_length};
use crate::window::{Padding, PerAxis, Window, spatial_shape};

/// The options of the convolutions and the transposed convolutions, such as [`conv2d_with`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvOptions {
    pub(crate) bias: Option<Tensor>,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    pub(crate) groups: usize,
    pub(crate) padding_mode: PadMode,
    pub(crate) output_padding: PerAxis,
    pub(crate) out_dtype: Option<DType>,
}

/// The options of [`conv2d_with`], which are those of every convolution.
pub type Conv2dOptions = ConvOptions;

impl Default for ConvOptions {
    fn default() -> Self {
        Self {
            bias: None,
            stride: 1.into(),
            padding: Padding::Valid,
            dilation: 1.into(),
            groups: 1,
            padding_mode: PadMode::Zeros,
            output_padding: 0.into(),
            out_dtype: None,
        }
    }
}

impl ConvOptions {
    /// The default options: no bias, no padding, one group, and a stride and a dilation of 1.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the bias, a vector with one value to add to each output channel.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// Sets the step from one window to the next.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// Sets how many elements are added around the image. A transposed convolution crops that many from its result.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Sets the step from one element of a window to the next.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Cuts the input and output channels into this many groups. Each group of outputs sees only its own group of
    /// inputs.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Sets what the padding holds, which is zeros by default. A transposed convolution takes no other mode.
    pub fn padding_mode(self, padding_mode: PadMode) -> Self {
        Self { padding_mode, ..self }
    }

    /// Sets how many more elements a transposed convolution gives at the end of each axis.
    pub fn output_padding(self, output_padding: impl Into<PerAxis>) -> Self {
        Self { output_padding: output_padding.into(), ..self }
    }

    /// Sets the dtype of the result. The sum is at least that wide, so `i8` operands can sum in `i32`.
    pub fn out_dtype(self, out_dtype: impl Into<Option<DType>>) -> Self {
        Self { out_dtype: out_dtype.into(), ..self }
    }

    /// The window of `weight`, once `x` and `weight` are seen to have the axes of a convolution in `rank` dimensions.
    pub(crate) fn window(&self, operator: &str, rank: usize, x: &Tensor, weight: &Tensor) -> Result<Window> {
        let full_rank = rank + 2;
        ensure!(
            x.rank() == full_rank || x.rank() == full_rank - 1,
            "{operator}: {x} has rank {}, not {full_rank}, or {} without a batch",
            x.rank(),
            full_rank - 1
        );
        ensure!(weight.rank() == full_rank, "{operator}: {weight} has rank {}, not {full_rank}", weight.rank());
        let kernel = spatial_shape(operator, weight, rank)?.to_vec();
        Ok(Window { kernel, stride: self.stride, dilation: self.dilation, padding: self.padding, ceil_mode: false })
    }
}

/// Each row `rank: name, name_with;` defines a convolution without options and with options, as calls of `definition`.
macro_rules! convolutions {
    ($definition:ident; $($(#[$doc:meta])* $rank:literal: $name:ident, $name_with:ident;)+) => {$(
        $(#[$doc])*
        pub fn $name(x: impl AsRef<Tensor>, weight: impl AsRef<Tensor>) -> Result<Tensor> {
            $name_with(x, weight, ConvOptions::new())
        }

        #[doc = concat!("Like [`", stringify!($name), "`], with options such as a bias, a stride and groups.")]
        pub fn $name_with(x: impl AsRef<Tensor>, weight: impl AsRef<Tensor>, options: ConvOptions) -> Result<Tensor> {
            $definition($rank, x.as_ref(), weight.as_ref(), options)
        }
    )+};
}

pub(crate) use convolutions;

convolutions! {
    conv_nd;
    /// The cross-correlation of the signals `x: [N, C, L]` with the filters `weight: [F, C, P]`, as PyTorch's `conv1d`.
    1: conv1d, conv1d_with;
    /// The cross-correlation of the images `x: [N, C, H, W]` with the filters `weight: [F, C, P, Q]`, as PyTorch's
    /// `conv2d`.
    2: conv2d, conv2d_with;
    /// The cross-correlation of the volumes `x: [N, C, D, H, W]` with the filters `weight: [F, C, P, Q, R]`, as
    /// PyTorch's `conv3d`.
    3: conv3d, conv3d_with;
}

/// The convolution in `rank` dimensions.
#[doc(hidden)]
pub fn conv_nd(rank: usize, x: &Tensor, weight: &Tensor, options: ConvOptions) -> Result<Tensor> {
    let operator = &format!("conv{rank}d");
    let window = options.window(operator, rank, x, weight)?;
    let ConvOptions { bias, groups, padding_mode, output_padding, out_dtype, .. } = options;
    let has_output_padding = output_padding.expanded(rank, operator, "output_padding")? != vec![0; rank];
    ensure!(!has_output_padding, "{operator}: only a transposed convolution takes `output_padding`");
    let channel_axis = x.rank() - rank - 1;

    let mismatch =
        || format!("{operator}: {x} and the weight {weight} do not have the channels for {}", count(groups, "group"));
    ensure!(groups > 0, "{}", mismatch());
    let channels = same_size(&x.shape()[channel_axis], &(&weight.shape()[1] * groups), mismatch)?;
    let group_channels = weight.shape()[1].checked_with(&channels);
    let group_filters = weight.shape()[0].divided_evenly(&groups.into(), mismatch)?;
    let filters = checked_filters(operator, &weight.shape()[0], weight, bias.as_ref())?;
    let slides = window.over(operator, x)?;

    let sides: Vec<(Size, Size)> = slides.iter().map(|slide| (slide.before.clone(), slide.after.clone())).collect();
    let padded = pad_last_axes(operator, x, &sides, padding_mode)?;
    let mut shape = [&x.shape()[..channel_axis], &[filters.checked_with(&group_filters)]].concat();
    shape.extend(slides.iter().map(|slide| slide.count.clone()));
    let mut depth = vec![&group_channels];
    depth.extend(slides.iter().map(|slide| &slide.kernel));
    let operands: Vec<&Tensor> = [x, weight].into_iter().chain(&bias).collect();
    let dtype = ProductDtype::new(operator, &operands, out_dtype)?;

    compute_dyn(operator, shape, |index| {
        let filter = index[channel_axis];
        let first_channel = if groups == 1 { Expr::from(0) } else { filter / &group_filters * &group_channels };
        let mut total = Reducer::Sum.over_shape(depth, |channel_and_taps| {
            let mut source = as_exprs(&index[..channel_axis]);
            source.push(first_channel + channel_and_taps[0]);
            for (axis, slide) in slides.iter().enumerate() {
                source.push(slide.padded_position(index[channel_axis + 1 + axis], channel_and_taps[1 + axis]));
            }
            let coefficient = weight.at([&[filter], channel_and_taps].concat());
            dtype.widen(coefficient) * dtype.widen(padded.at(source))
        });
        if let Some(bias) = bias {
            total = total + dtype.widen(bias.at(filter));
        }
        dtype.finish(total)
    })
}

/// The number of `filters` of `weight`, with the check that any `bias` has that length.
pub(crate) fn checked_filters(operator: &str, filters: &Size, weight: &Tensor, bias: Option<&Tensor>) -> Result<Size> {
    let Some(bias) = bias else { return Ok(filters.clone()) };
    let mismatch = || format!("{operator}: the bias {bias} must have one element for each filter of {weight}");
    checked_length(filters, bias, mismatch)
}
