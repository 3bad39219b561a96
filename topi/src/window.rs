//! The geometry of a window that slides over the last two axes, and the options that describe it.
//!
//! Along one axis, the window stops at a number of *places*, and its elements are called *taps*. For a size of 5, a
//! kernel of 3, a stride of 2 and a padding of 1, there are three places:
//!
//! ```text
//! padded axis    . 0 1 2 3 4 .
//! place 0        x x x
//! place 1            x x x
//! place 2                x x x
//! ```

use tenweft_abi::{Result, ensure};
use tenweft_te::{Expr, IndexVar, Size, Tensor};

/// A number for the height and a number for the width. It converts from `[h, w]`, from `(h, w)`, and from one number
/// for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair(pub(crate) [usize; 2]);

impl From<usize> for Pair {
    fn from(both: usize) -> Self {
        Self([both; 2])
    }
}

impl From<[usize; 2]> for Pair {
    fn from(pair: [usize; 2]) -> Self {
        Self(pair)
    }
}

impl From<(usize, usize)> for Pair {
    fn from(pair: (usize, usize)) -> Self {
        Self(pair.into())
    }
}

/// The padding around an image. It converts from a number, from `[h, w]`, and from `[top, left, bottom, right]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding {
    /// There is no padding.
    #[default]
    Valid,
    /// There is enough padding for `ceil(size / stride)` results. If the amount is odd, the extra element goes at the
    /// end.
    Same,
    /// Each axis has the given amount of padding at both of its ends.
    Even(Pair),
    /// The amounts of padding are given for the top, the left, the bottom and the right, in that order.
    Sides([usize; 4]),
}

impl<T: Into<Pair>> From<T> for Padding {
    fn from(pair: T) -> Self {
        Self::Even(pair.into())
    }
}

impl From<[usize; 4]> for Padding {
    fn from(sides: [usize; 4]) -> Self {
        Self::Sides(sides)
    }
}

/// A window's path along one axis.
pub(crate) struct Slide {
    /// The size of the axis, without padding.
    pub size: Size,
    /// The number of taps.
    pub kernel: Size,
    /// The padding at the start of the axis.
    pub before: Size,
    /// The padding at the end of the axis.
    pub after: Size,
    /// The number of places.
    pub count: Size,
    pub stride: usize,
    pub dilation: usize,
}

pub(crate) struct Window {
    /// The number of taps along the height and along the width.
    pub kernel: [Size; 2],
    pub stride: Pair,
    pub dilation: Pair,
    pub padding: Padding,
    /// Whether the last place may hang over the end of the padding.
    pub ceil_mode: bool,
}

impl Window {
    /// The window's paths along the height and along the width of `x`.
    pub fn over(&self, operator: &str, x: &Tensor) -> Result<[Slide; 2]> {
        ensure!(x.rank() >= 2, "{operator}: {x} has no height and width");
        let has_zero_step = self.stride.0.contains(&0) || self.dilation.0.contains(&0);
        ensure!(!has_zero_step, "{operator}: stride and dilation must be at least 1");
        Ok([self.along(operator, x, 0)?, self.along(operator, x, 1)?])
    }

    /// `axis` is 0 for the height, and 1 for the width.
    fn along(&self, operator: &str, x: &Tensor, axis: usize) -> Result<Slide> {
        let size = x.shape()[x.rank() - 2 + axis].clone();
        let stride = self.stride.0[axis];
        let dilation = self.dilation.0[axis];
        let kernel = &self.kernel[axis];
        let kernel =
            kernel.requiring(&(kernel - 1), || format!("{operator}: the window {:?} is empty", self.kernel))?;
        // The span is the distance that the window covers, from its first tap to its last.
        let span = (&kernel - 1) * dilation + 1;
        let (before, after) = self.padding.along(axis, &size, &span, stride);
        let padded_size = &size + &before + &after;

        let count = if self.padding == Padding::Same {
            ceil_div(&size, stride).checked_with(&kernel)
        } else {
            let overhang = if self.ceil_mode { stride - 1 } else { 0 };
            let room = &padded_size - span + overhang;
            let too_large = || format!("{operator}: the window {:?} does not fit in {x}", self.kernel);
            let places = room.requiring(&room, too_large)? / stride + 1;
            match self.padding {
                _ if !self.ceil_mode => places,
                // As in PyTorch, no window starts in the even padding at the end.
                Padding::Even(_) => places.at_most(ceil_div(&(&size + &before), stride)),
                _ => places.at_most(ceil_div(&padded_size, stride)),
            }
        };
        Ok(Slide { size, kernel, before, after, count, stride, dilation })
    }
}

impl Padding {
    /// The padding before and after an `axis` that has `size`, for a window that covers `span`.
    fn along(self, axis: usize, size: &Size, span: &Size, stride: usize) -> (Size, Size) {
        match self {
            Self::Valid => (0.into(), 0.into()),
            Self::Even(pair) => (pair.0[axis].into(), pair.0[axis].into()),
            Self::Sides(sides) => (sides[axis].into(), sides[axis + 2].into()),
            Self::Same => {
                let total = ((ceil_div(size, stride) - 1) * stride + span - size).at_least(0);
                (&total / 2, &total - &total / 2)
            }
        }
    }
}

fn ceil_div(size: &Size, stride: usize) -> Size {
    (size + (stride - 1)) / stride
}

impl Slide {
    /// The position of `tap` of the window at `place`, counted from the start of the padding.
    pub fn padded_position(&self, place: IndexVar, tap: impl Into<Expr>) -> Expr {
        place * self.stride + tap.into() * self.dilation
    }
}
