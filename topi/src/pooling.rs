//! Pooling over the last two axes of a tensor.
//!
//! ```text
//! y[..., i, j] = max or sum over p, q of x[..., i * stride + p - top, j * stride + q - left]
//! ```
//!
//! A term that falls into the padding is guarded, and gives the identity of the reduction.

use tenweft_abi::Result;
use tenweft_te::{Expr, IndexVar, Reducer, Size, Tensor, compute_dyn};

use crate::shapes::as_exprs;
use crate::window::{Padding, Pair, Slide, Window};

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
    /// The default options: the windows lie side by side, and there is no padding.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the step from one window to the next. By default, the step is the size of the window.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { stride: Some(stride.into()), ..self }
    }

    /// Sets how far the windows may reach past the edges of the image.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Sets whether the number of windows is rounded up, so that the last window may hang over the end.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Sets whether an average counts the padding as zeros, as it does by default.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }
}

/// The greatest element of each `kernel`-sized window over the last two axes of `x`, or NaN if the window has a NaN.
pub fn max_pool2d(x: impl AsRef<Tensor>, kernel: impl Into<Pair>) -> Result<Tensor> {
    max_pool2d_with(x, kernel, PoolOptions::new())
}

/// Like [`max_pool2d`], with options for a stride, padding, and rounding the number of windows up.
pub fn max_pool2d_with(x: impl AsRef<Tensor>, kernel: impl Into<Pair>, options: PoolOptions) -> Result<Tensor> {
    let windows = Windows::new("max_pool2d", x.as_ref(), kernel.into(), options)?;
    compute_dyn("max_pool2d", windows.shape(), |index| windows.reduce(Reducer::Max, index, |element| element))
}

/// The mean of each `kernel`-sized window over the last two axes of `x`. Integers give `f32`.
pub fn avg_pool2d(x: impl AsRef<Tensor>, kernel: impl Into<Pair>) -> Result<Tensor> {
    avg_pool2d_with(x, kernel, PoolOptions::new())
}

/// Like [`avg_pool2d`], with options for a stride, padding, and rounding the number of windows up.
pub fn avg_pool2d_with(x: impl AsRef<Tensor>, kernel: impl Into<Pair>, options: PoolOptions) -> Result<Tensor> {
    let windows = Windows::new("avg_pool2d", x.as_ref(), kernel.into(), options)?;
    compute_dyn("avg_pool2d", windows.shape(), |index| {
        let total = windows.reduce(Reducer::Sum, index, |element| element.floating());
        let [height, width] = windows.places(index).map(|(slide, place)| {
            counted_length(slide, place, options.count_include_pad).cast(total.dtype().arithmetic())
        });
        (&total / (height * width)).cast(total.dtype())
    })
}

/// How many positions of the window at `place` an average counts. What hangs over the end of the padding never counts.
fn counted_length(slide: &Slide, place: IndexVar, counts_padding: bool) -> Expr {
    let image_end = &slide.before + &slide.size;
    let first_counted = if counts_padding { 0.into() } else { slide.before.clone() };
    let end_of_counted = if counts_padding { image_end + &slide.after } else { image_end };
    let start = slide.padded_position(place, 0);
    ((&start + &slide.kernel).min(end_of_counted) - start.max(first_counted)).max(0)
}

/// The windows over the last two axes of a tensor.
struct Windows<'a> {
    x: &'a Tensor,
    /// The number of axes before the last two.
    outer_rank: usize,
    rows: Slide,
    columns: Slide,
}

impl<'a> Windows<'a> {
    fn new(operator: &str, x: &'a Tensor, kernel: Pair, options: PoolOptions) -> Result<Self> {
        let window = Window {
            kernel: kernel.0.map(Size::from),
            stride: options.stride.unwrap_or(kernel),
            dilation: 1.into(),
            padding: options.padding,
            ceil_mode: options.ceil_mode,
        };
        let [rows, columns] = window.over(operator, x)?;
        Ok(Self { x, outer_rank: x.rank() - 2, rows, columns })
    }

    /// The shape of a result with one element for each window.
    fn shape(&self) -> Vec<Size> {
        [&self.x.shape()[..self.outer_rank], &[self.rows.count.clone(), self.columns.count.clone()]].concat()
    }

    /// For the rows and then the columns: the window's path, and the place on that path of the window at `index`.
    fn places(&self, index: &[IndexVar]) -> [(&Slide, IndexVar); 2] {
        [(&self.rows, index[self.outer_rank]), (&self.columns, index[self.outer_rank + 1])]
    }

    /// Reduces `term` of each element of the window at `index`.
    fn reduce(&self, reducer: Reducer, index: &[IndexVar], term: fn(Expr) -> Expr) -> Expr {
        reducer.over_shape((&self.rows.kernel, &self.columns.kernel), |taps| {
            let mut source = as_exprs(&index[..self.outer_rank]);
            let mut is_inside = Expr::from(true);
            for ((slide, place), &tap) in self.places(index).into_iter().zip(taps) {
                let position = slide.padded_position(place, tap) - &slide.before;
                is_inside = is_inside & position.greater_equal(0) & position.less(&slide.size);
                source.push(position);
            }
            let term = term(self.x.at(source));
            term.when(is_inside, reducer.identity(term.dtype()))
        })
    }
}
