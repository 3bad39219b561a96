//! Pooling over the last one, two or three axes of a tensor.
//!
//! ```text
//! y[..., i, j] = max or sum over p, q of x[..., i * stride + p - top, j * stride + q - left]
//! ```
//!
//! A term that falls into the padding is guarded, and gives the identity of the reduction.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::{Expr, IndexVar, Reducer, Size, Tensor, compute_dyn};

use crate::shapes::{as_exprs, element_count};
use crate::window::{Padding, PerAxis, Slide, Window};

/// The options of the pools, such as [`max_pool2d_with`] and [`avg_pool2d_with`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PoolOptions {
    stride: Option<PerAxis>,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Option<usize>,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self {
            stride: None,
            padding: Padding::Valid,
            dilation: 1.into(),
            ceil_mode: false,
            count_include_pad: true,
            divisor_override: None,
        }
    }
}

impl PoolOptions {
    /// The default options: the windows lie side by side, and there is no padding.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the step from one window to the next. By default, the step is the size of the window.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: Some(stride.into()), ..self }
    }

    /// Sets how far the windows may reach past the edges of the image.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Sets the step from one element of a window to the next.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Sets whether the number of windows is rounded up, so that the last window may hang over the end.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Sets whether an average counts the padding as zeros, as it does by default.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }

    /// Sets a number that an average divides by, in place of the count of its elements.
    pub fn divisor_override(self, divisor: impl Into<Option<usize>>) -> Self {
        Self { divisor_override: divisor.into(), ..self }
    }
}

/// Each row `rank, "axes": names;` defines the pools of one rank.
macro_rules! pools {
    ($($rank:literal, $axes:literal: $max:ident, $max_with:ident, $with_indices:ident, $avg:ident, $avg_with:ident;)+) => {$(
        #[doc = concat!("The greatest element of each `kernel`-sized window over the last ", $axes, " of `x`,")]
        /// or NaN if the window has a NaN.
        pub fn $max(x: impl AsRef<Tensor>, kernel: impl Into<PerAxis>) -> Result<Tensor> {
            $max_with(x, kernel, PoolOptions::new())
        }

        #[doc = concat!("Like [`", stringify!($max), "`], with options such as a stride and padding.")]
        pub fn $max_with(x: impl AsRef<Tensor>, kernel: impl Into<PerAxis>, options: PoolOptions) -> Result<Tensor> {
            max_pool_nd($rank, x.as_ref(), kernel.into(), options)
        }

        #[doc = concat!("Like [`", stringify!($max_with), "`], and also gives the `i64` position of each maximum.")]
        ///
        /// A position counts through the pooled axes of `x`, in row-major order. Of equal elements, the first is chosen.
        pub fn $with_indices(
            x: impl AsRef<Tensor>,
            kernel: impl Into<PerAxis>,
            options: PoolOptions,
        ) -> Result<(Tensor, Tensor)> {
            max_pool_nd_with_indices($rank, x.as_ref(), kernel.into(), options)
        }

        #[doc = concat!("The mean of each `kernel`-sized window over the last ", $axes, " of `x`.")]
        /// Integers give `f32`.
        pub fn $avg(x: impl AsRef<Tensor>, kernel: impl Into<PerAxis>) -> Result<Tensor> {
            $avg_with(x, kernel, PoolOptions::new())
        }

        #[doc = concat!("Like [`", stringify!($avg), "`], with options such as a stride and padding.")]
        pub fn $avg_with(x: impl AsRef<Tensor>, kernel: impl Into<PerAxis>, options: PoolOptions) -> Result<Tensor> {
            avg_pool_nd($rank, x.as_ref(), kernel.into(), options)
        }
    )+};
}

pools! {
    1, "axis": max_pool1d, max_pool1d_with, max_pool1d_with_indices, avg_pool1d, avg_pool1d_with;
    2, "two axes": max_pool2d, max_pool2d_with, max_pool2d_with_indices, avg_pool2d, avg_pool2d_with;
    3, "three axes": max_pool3d, max_pool3d_with, max_pool3d_with_indices, avg_pool3d, avg_pool3d_with;
}

/// The maximum of each window over the last `rank` axes.
#[doc(hidden)]
pub fn max_pool_nd(rank: usize, x: &Tensor, kernel: PerAxis, options: PoolOptions) -> Result<Tensor> {
    max_pool(rank, x, kernel, options)?.maximum()
}

fn max_pool(rank: usize, x: &Tensor, kernel: PerAxis, options: PoolOptions) -> Result<Pool<'_>> {
    ensure!(options.divisor_override.is_none(), "max_pool{rank}d takes no `divisor_override`");
    Pool::sliding(format!("max_pool{rank}d"), rank, x, kernel, options)
}

/// The maximum of each window over the last `rank` axes, and the position of each maximum.
#[doc(hidden)]
pub fn max_pool_nd_with_indices(
    rank: usize,
    x: &Tensor,
    kernel: PerAxis,
    options: PoolOptions,
) -> Result<(Tensor, Tensor)> {
    max_pool(rank, x, kernel, options)?.maximum_with_indices()
}

/// The mean of each window over the last `rank` axes.
#[doc(hidden)]
pub fn avg_pool_nd(rank: usize, x: &Tensor, kernel: PerAxis, options: PoolOptions) -> Result<Tensor> {
    let pool = Pool::sliding(format!("avg_pool{rank}d"), rank, x, kernel, options)?;
    ensure!(options.divisor_override != Some(0), "{}: `divisor_override` must not be 0", pool.name);
    pool.average(options.divisor_override)
}

/// Where the windows lie along one axis.
pub(crate) trait Path {
    /// The number of windows.
    fn count(&self) -> &Size;

    /// The number of taps of the longest window.
    fn taps(&self) -> &Size;

    /// The position along the axis of `tap` of the window at `place`.
    fn position(&self, place: IndexVar, tap: IndexVar) -> Expr;

    /// A position at which the window at `place` ends before it has used all of its taps, if windows can do so.
    fn early_end(&self, place: IndexVar) -> Option<Expr>;

    /// How many taps of the window at `place` an average counts.
    fn counted_taps(&self, place: IndexVar) -> Expr;
}

/// Windows of one length, at equal steps.
struct SlidingPath {
    slide: Slide,
    counts_padding: bool,
}

impl Path for SlidingPath {
    fn count(&self) -> &Size {
        &self.slide.count
    }

    fn taps(&self) -> &Size {
        &self.slide.kernel
    }

    fn position(&self, place: IndexVar, tap: IndexVar) -> Expr {
        self.slide.padded_position(place, tap) - &self.slide.before
    }

    fn early_end(&self, _: IndexVar) -> Option<Expr> {
        None
    }

    /// What hangs over the end of the padding never counts.
    fn counted_taps(&self, place: IndexVar) -> Expr {
        let slide = &self.slide;
        let image_end = &slide.before + &slide.size;
        let first_counted = if self.counts_padding { 0.into() } else { slide.before.clone() };
        let end_of_counted = if self.counts_padding { image_end + &slide.after } else { image_end };
        let start = slide.padded_position(place, 0);
        let end = slide.padded_position(place, &slide.kernel);
        let taps_before = |position: Expr| (position - &start + (slide.dilation - 1)).floor_div(slide.dilation);
        (taps_before(end.min(end_of_counted)) - taps_before(start.max(first_counted))).max(0)
    }
}

/// The windows over the last axes of a tensor.
pub(crate) struct Pool<'a> {
    pub name: String,
    pub x: &'a Tensor,
    /// A path for each of the last axes.
    pub paths: Vec<Box<dyn Path>>,
}

impl<'a> Pool<'a> {
    fn sliding(name: String, rank: usize, x: &'a Tensor, kernel: PerAxis, options: PoolOptions) -> Result<Self> {
        let window = Window {
            kernel: kernel.expanded(rank, &name, "kernel")?.into_iter().map(Size::from).collect(),
            stride: options.stride.unwrap_or(kernel),
            dilation: options.dilation,
            padding: options.padding,
            ceil_mode: options.ceil_mode,
        };
        let mut paths: Vec<Box<dyn Path>> = Vec::new();
        for slide in window.over(&name, x)? {
            paths.push(Box::new(SlidingPath { slide, counts_padding: options.count_include_pad }));
        }
        Ok(Self { name, x, paths })
    }

    pub fn maximum(&self) -> Result<Tensor> {
        compute_dyn(&self.name, self.shape(), |index| self.reduce(Reducer::Max, index, &|element, _| element))
    }

    /// As in PyTorch, each position is that of the window's last NaN, or else of its first greatest element.
    pub fn maximum_with_indices(&self) -> Result<(Tensor, Tensor)> {
        let maxima = self.maximum()?;
        let pooled_shape = &self.x.shape()[self.outer_rank()..];
        let indices = compute_dyn(&format!("{}_indices", self.name), self.shape(), |index| {
            // The key of a NaN is the complement of its position, so the least key is that of the last NaN.
            let least_key = self.reduce(Reducer::Min, index, &|element, positions| {
                let mut offset = Expr::from(0);
                for (position, size) in positions.iter().zip(pooled_shape) {
                    offset = offset * size + position;
                }
                let key_of_number = offset.when(element.equal(maxima.at(index)), element_count(pooled_shape));
                key_of_number.when(element.equal(&element), -offset - 1)
            });
            least_key.when(least_key.greater_equal(0), -&least_key - 1)
        })?;
        Ok((maxima, indices))
    }

    /// The sum of each window, divided by `divisor`, or else by the number of taps that count.
    pub fn average(&self, divisor: Option<usize>) -> Result<Tensor> {
        compute_dyn(&self.name, self.shape(), |index| {
            let total = self.reduce(Reducer::Sum, index, &|element, _| element.floating());
            let divisor = match divisor {
                Some(divisor) => divisor.into(),
                None => self.counted_taps(index, total.dtype().arithmetic()),
            };
            (&total / divisor).cast(total.dtype())
        })
    }

    /// How many taps of the window at `index` an average counts, as a `dtype`.
    fn counted_taps(&self, index: &[IndexVar], dtype: DType) -> Expr {
        let places = &index[self.outer_rank()..];
        let lengths = self.paths.iter().zip(places).map(|(path, &place)| path.counted_taps(place).cast(dtype));
        lengths.reduce(|count, length| count * length).unwrap_or_else(|| 1.into())
    }

    /// The number of axes that are not pooled.
    fn outer_rank(&self) -> usize {
        self.x.rank() - self.paths.len()
    }

    /// The shape of a result with one element for each window.
    fn shape(&self) -> Vec<&Size> {
        self.x.shape()[..self.outer_rank()].iter().chain(self.paths.iter().map(|path| path.count())).collect()
    }

    /// Reduces `term` of each element of the window at `index`, and of the element's position along each pooled axis.
    fn reduce(&self, reducer: Reducer, index: &[IndexVar], term: &dyn Fn(Expr, &[Expr]) -> Expr) -> Expr {
        let outer_rank = self.outer_rank();
        let extents: Vec<&Size> = self.paths.iter().map(|path| path.taps()).collect();
        reducer.over_shape(extents, |taps| {
            let mut source = as_exprs(&index[..outer_rank]);
            let mut is_inside = Expr::from(true);
            for (axis, (path, &tap)) in (outer_rank..).zip(self.paths.iter().zip(taps)) {
                let position = path.position(index[axis], tap);
                is_inside = is_inside & position.greater_equal(0) & position.less(&self.x.shape()[axis]);
                if let Some(end) = path.early_end(index[axis]) {
                    is_inside = is_inside & position.less(end);
                }
                source.push(position);
            }
            let term = term(self.x.at(&source), &source[outer_rank..]);
            term.when(is_inside, reducer.identity(term.dtype()))
        })
    }
}
