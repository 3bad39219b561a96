//! Convolution and pooling, over `[batch, channels, height, width]`.

use tenweft_abi::{Result, ensure};
use tenweft_te::{self as te, Expr, IndexVar, Reducer, Size, Tensor, compute, compute_dyn, same_size};

use crate::layout::pad;
use crate::window::{Padding, Pair, Slide, Window};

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
    /// No bias, no padding, one group, and steps of 1.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one value to each output channel.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// The step between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// The zeros around the image.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// The step between a window's elements.
    pub fn dilation(self, dilation: impl Into<Pair>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Cuts the input and output channels into this many groups that do not mix.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

/// The cross-correlation of `x: [N, C, H, W]` with `weight: [F, C, P, Q]`, as PyTorch's `conv2d`.
pub fn conv2d(x: impl AsRef<Tensor>, weight: impl AsRef<Tensor>) -> Result<Tensor> {
    conv2d_with(x, weight, Conv2dOptions::new())
}

/// [`conv2d`] with a bias, stride, padding, dilation or groups.
pub fn conv2d_with(x: impl AsRef<Tensor>, weight: impl AsRef<Tensor>, options: Conv2dOptions) -> Result<Tensor> {
    let (x, weight, Conv2dOptions { bias, stride, padding, dilation, groups }) = (x.as_ref(), weight.as_ref(), options);
    let dims = |tensor: &Tensor| tensor.dims().map_err(|error| error.context("conv2d"));
    let ([batch, channels, _, _], [mut filters, depth, height, width]) = (dims(x)?, dims(weight)?);
    let mismatch = || {
        format!(
            "conv2d: {x} and the weight {weight} do not have the channels for {}",
            tenweft_abi::count(groups, "group")
        )
    };
    ensure!(groups > 0, "{}", mismatch());
    let depth = depth.checked_with(&same_size(&channels, &(&depth * groups), mismatch)?);
    let group_filters = filters.divided_evenly(&groups.into(), mismatch)?;
    if let Some(bias) = &bias {
        let mismatch = || format!("conv2d: the bias {bias} must have one element for each filter of {weight}");
        ensure!(bias.rank() == 1, "{}", mismatch());
        filters = same_size(&filters, &bias.shape()[0], mismatch)?;
    }
    let [rows, columns] =
        Window { kernel: [height, width], stride, dilation, padding, ceil_mode: false }.over("conv2d", x)?;
    let x = pad(x, (0, 0, &rows.before, &columns.before), (0, 0, &rows.after, &columns.after), 0)?;
    compute("conv2d", (batch, filters.checked_with(&group_filters), &rows.count, &columns.count), |[n, f, i, j]| {
        let first_channel = if groups == 1 { Expr::from(0) } else { f / &group_filters * &depth };
        let product = te::sum((&depth, &rows.kernel, &columns.kernel), |[c, p, q]| {
            weight.at((f, c, p, q))
                * x.at((n, first_channel + c, rows.padded_position(i, p), columns.padded_position(j, q)))
        });
        bias.map_or(product.clone(), |bias| product + bias.at(f))
    })
}

/// The options of [`max_pool2d_with`] and [`avg_pool2d_with`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PoolOptions {
    stride: Option<Pair>,
    padding: Padding,
    ceil_mode: bool,
    count_include_pad: bool,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self { stride: None, padding: Padding::Valid, ceil_mode: false, count_include_pad: true }
    }
}

impl PoolOptions {
    /// Windows side by side, without padding.
    pub fn new() -> Self {
        Self::default()
    }

    /// The step between windows. By default it is their size.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { stride: Some(stride.into()), ..self }
    }

    /// The room around the image.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Lets a last window hang over the end.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether an average counts the padding as zeros, as it does by default.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }

    /// Reduces each window of the last two axes, and gives `finish` the result, the slides and the place.
    fn pool(
        self,
        name: &str,
        x: &Tensor,
        kernel: Pair,
        reducer: Reducer,
        finish: impl FnOnce(Expr, [(&Slide, IndexVar); 2]) -> Expr,
    ) -> Result<Tensor> {
        let Self { stride, padding, ceil_mode, .. } = self;
        let window = Window {
            kernel: kernel.0.map(Size::from),
            stride: stride.unwrap_or(kernel),
            dilation: 1.into(),
            padding,
            ceil_mode,
        };
        let ([rows, columns], outer) = (window.over(name, x)?, x.rank().saturating_sub(2));
        compute_dyn(name, [&x.shape()[..outer], &[rows.count.clone(), columns.count.clone()]].concat(), |index| {
            let places = [(&rows, index[outer]), (&columns, index[outer + 1])];
            let total = reducer.over_shape((&rows.kernel, &columns.kernel), |taps| {
                let (mut at, mut inside): (Vec<Expr>, Expr) =
                    (index[..outer].iter().map(Expr::from).collect(), true.into());
                for ((slide, place), &tap) in places.into_iter().zip(taps) {
                    let position = slide.padded_position(place, tap) - &slide.before;
                    inside = inside & position.greater_equal(0) & position.less(&slide.size);
                    at.push(position);
                }
                let element = if reducer == Reducer::Sum { x.at(at).floating() } else { x.at(at) };
                element.when(inside, reducer.identity(element.dtype()))
            });
            finish(total, places)
        })
    }
}

/// The greatest element of each `kernel`-sized window of the last two axes, or NaN if it has one.
pub fn max_pool2d(x: impl AsRef<Tensor>, kernel: impl Into<Pair>) -> Result<Tensor> {
    max_pool2d_with(x, kernel, PoolOptions::new())
}

/// [`max_pool2d`] with a stride, padding or rounding up.
pub fn max_pool2d_with(x: impl AsRef<Tensor>, kernel: impl Into<Pair>, options: PoolOptions) -> Result<Tensor> {
    options.pool("max_pool2d", x.as_ref(), kernel.into(), Reducer::Max, |greatest, _| greatest)
}

/// The mean of each `kernel`-sized window of the last two axes. Integers give `f32`.
pub fn avg_pool2d(x: impl AsRef<Tensor>, kernel: impl Into<Pair>) -> Result<Tensor> {
    avg_pool2d_with(x, kernel, PoolOptions::new())
}

/// [`avg_pool2d`] with a stride, padding or rounding up.
pub fn avg_pool2d_with(x: impl AsRef<Tensor>, kernel: impl Into<Pair>, options: PoolOptions) -> Result<Tensor> {
    options.pool("avg_pool2d", x.as_ref(), kernel.into(), Reducer::Sum, |total, places| {
        let [height, width] = places.map(|(slide, place)| {
            let (start, image_end) = (slide.padded_position(place, 0), &slide.before + &slide.size);
            let (first, end) = if options.count_include_pad {
                (0.into(), image_end + &slide.after)
            } else {
                (slide.before.clone(), image_end)
            };
            ((&start + &slide.kernel).min(end) - start.max(first)).max(0).cast(total.dtype().arithmetic())
        });
        (&total / (height * width)).cast(total.dtype())
    })
}
