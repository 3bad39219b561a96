//! Pools that are told the size of their result, and choose windows that cover the axis.
//!
//! Of `count` windows over `size` elements, window `i` goes from `floor(i * size / count)` up to
//! `ceil((i + 1) * size / count)`. So three windows over eight elements overlap, and differ in length:
//!
//! ```text
//! axis       0 1 2 3 4 5 6 7
//! place 0    x x x
//! place 1        x x x x
//! place 2              x x x
//! ```

use tenweft_abi::Result;
use tenweft_te::{Expr, IndexVar, IntoShape, Size, Tensor};

use crate::pooling::{Path, Pool};
use crate::window::{for_each_axis, spatial_shape};

/// Each row `rank, "axes": names;` defines the adaptive pools of one rank.
macro_rules! adaptive_pools {
    ($($rank:literal, $axes:literal: $max:ident, $with_indices:ident, $avg:ident;)+) => {$(
        #[doc = concat!("The maxima of windows that bring the last ", $axes, " of `x` to `output_size`.")]
        ///
        /// `output_size` has a size for each pooled axis, or one size for all of them.
        pub fn $max(x: impl AsRef<Tensor>, output_size: impl IntoShape) -> Result<Tensor> {
            adaptive_max_pool_nd($rank, x.as_ref(), &output_size.into_shape())
        }

        #[doc = concat!("Like [`", stringify!($max), "`], and also gives the `i64` position of each maximum.")]
        ///
        /// A position counts through the pooled axes of `x`, in row-major order. Of equal elements, the first is chosen.
        pub fn $with_indices(x: impl AsRef<Tensor>, output_size: impl IntoShape) -> Result<(Tensor, Tensor)> {
            adaptive_max_pool_nd_with_indices($rank, x.as_ref(), &output_size.into_shape())
        }

        #[doc = concat!("The means of the windows of [`", stringify!($max), "`]. Integers give `f32`.")]
        pub fn $avg(x: impl AsRef<Tensor>, output_size: impl IntoShape) -> Result<Tensor> {
            adaptive_avg_pool_nd($rank, x.as_ref(), &output_size.into_shape())
        }
    )+};
}

adaptive_pools! {
    1, "axis": adaptive_max_pool1d, adaptive_max_pool1d_with_indices, adaptive_avg_pool1d;
    2, "two axes": adaptive_max_pool2d, adaptive_max_pool2d_with_indices, adaptive_avg_pool2d;
    3, "three axes": adaptive_max_pool3d, adaptive_max_pool3d_with_indices, adaptive_avg_pool3d;
}

/// The maxima that bring the last `rank` axes to `output_size`.
pub(crate) fn adaptive_max_pool_nd(rank: usize, x: &Tensor, output_size: &[Size]) -> Result<Tensor> {
    adaptive_pool(format!("adaptive_max_pool{rank}d"), rank, x, output_size)?.maximum()
}

/// The maxima that bring the last `rank` axes to `output_size`, and the position of each maximum.
pub(crate) fn adaptive_max_pool_nd_with_indices(
    rank: usize,
    x: &Tensor,
    output_size: &[Size],
) -> Result<(Tensor, Tensor)> {
    adaptive_pool(format!("adaptive_max_pool{rank}d"), rank, x, output_size)?.maximum_with_indices()
}

/// The means that bring the last `rank` axes to `output_size`.
pub(crate) fn adaptive_avg_pool_nd(rank: usize, x: &Tensor, output_size: &[Size]) -> Result<Tensor> {
    adaptive_pool(format!("adaptive_avg_pool{rank}d"), rank, x, output_size)?.average(None)
}

pub(crate) fn adaptive_pool<'a>(name: String, rank: usize, x: &'a Tensor, output_size: &[Size]) -> Result<Pool<'a>> {
    let sizes = spatial_shape(&name, x, rank)?;
    let mut paths: Vec<Box<dyn Path>> = Vec::new();
    for (size, count) in sizes.iter().zip(for_each_axis(output_size, rank, &name, "output_size")?) {
        let count = checked_output_size(&name, x, size, &count)?;
        let exact_length = size.index().exact_div(count.index());
        let is_even = exact_length.is_some();
        let taps = match exact_length {
            Some(length) => length.into(),
            // A window starts less than one element before its share of the axis does.
            None => ((size + &count * 2 - 2) / &count).at_least(0),
        };
        paths.push(Box::new(AdaptivePath { size: size.clone(), count, taps, is_even }));
    }
    Ok(Pool { name, x, paths })
}

/// `output_size`, with the checks that an axis of `x` that has `size` can be brought to it.
pub(crate) fn checked_output_size(operator: &str, x: &Tensor, size: &Size, output_size: &Size) -> Result<Size> {
    let is_negative = || format!("{operator}: the size {output_size} is negative");
    let is_empty = || format!("{operator}: {x} has no elements along an axis that must give some");
    output_size.requiring(output_size, is_negative)?.requiring(&(size - 1).at_least(output_size * -1), is_empty)
}

/// `count` windows that cover an axis of `size`.
struct AdaptivePath {
    size: Size,
    count: Size,
    taps: Size,
    /// Whether the windows are known to lie side by side, with `taps` elements each.
    is_even: bool,
}

impl AdaptivePath {
    fn start(&self, place: IndexVar) -> Expr {
        if self.is_even { place * &self.taps } else { (place * &self.size).floor_div(&self.count) }
    }
}

impl Path for AdaptivePath {
    fn count(&self) -> &Size {
        &self.count
    }

    fn taps(&self) -> &Size {
        &self.taps
    }

    fn position(&self, place: IndexVar, tap: IndexVar) -> Expr {
        self.start(place) + tap
    }

    fn early_end(&self, place: IndexVar) -> Option<Expr> {
        if self.is_even { None } else { Some(((place + 1) * &self.size + &self.count - 1).floor_div(&self.count)) }
    }

    fn counted_taps(&self, place: IndexVar) -> Expr {
        match self.early_end(place) {
            Some(end) => end - self.start(place),
            None => Expr::from(&self.taps),
        }
    }
}
