//! The geometry of a window that slides over the last two axes, and the options that describe it.

use tenweft_abi::{Result, ensure};
use tenweft_te::{Expr, IndexVar, Size, Tensor};

/// A number for each of height and width. One number stands for both.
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

/// What is added around an image. It converts from a number, `[h, w]`, and `[top, left, bottom, right]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding {
    /// Nothing.
    #[default]
    Valid,
    /// Enough for `ceil(size / stride)` results, with any odd element at the end.
    Same,
    /// As much on both sides.
    Even(Pair),
    /// Top, left, bottom and right.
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
    pub size: Size,
    pub kernel: Size,
    pub before: Size,
    pub after: Size,
    /// The number of places.
    pub count: Size,
    pub stride: usize,
    pub dilation: usize,
}

pub(crate) struct Window {
    pub kernel: [Size; 2],
    pub stride: Pair,
    pub dilation: Pair,
    pub padding: Padding,
    /// A last window may hang over the end.
    pub ceil_mode: bool,
}

impl Window {
    pub fn over(&self, operator: &str, x: &Tensor) -> Result<[Slide; 2]> {
        ensure!(x.rank() >= 2, "{operator}: {x} has no height and width");
        ensure!(
            ![self.stride, self.dilation].iter().any(|pair| pair.0.contains(&0)),
            "{operator}: stride and dilation must be at least 1"
        );
        Ok([self.along(operator, x, 0)?, self.along(operator, x, 1)?])
    }

    fn along(&self, operator: &str, x: &Tensor, axis: usize) -> Result<Slide> {
        let (size, kernel) = (x.shape()[x.rank() - 2 + axis].clone(), &self.kernel[axis]);
        let (stride, dilation) = (self.stride.0[axis], self.dilation.0[axis]);
        let kernel =
            kernel.requiring(&(kernel - 1), || format!("{operator}: the window {:?} is empty", self.kernel))?;
        let (span, rounded_up) = ((&kernel - 1) * dilation + 1, |length: &Size| (length + (stride - 1)) / stride);
        let (before, after): (Size, Size) = match self.padding {
            Padding::Valid => (0.into(), 0.into()),
            Padding::Even(pair) => (pair.0[axis].into(), pair.0[axis].into()),
            Padding::Sides(sides) => (sides[axis].into(), sides[axis + 2].into()),
            Padding::Same => {
                let total = ((rounded_up(&size) - 1) * stride + &span - &size).at_least(0);
                (&total / 2, &total - &total / 2)
            }
        };
        let padded = &size + &before + &after;
        let too_large = || format!("{operator}: the window {:?} does not fit in {x}", self.kernel);
        let overhang = if self.ceil_mode { stride - 1 } else { 0 };
        let room = &padded - span + overhang;
        let places = || room.requiring(&room, too_large).map(|room| room / stride + 1);
        let count = match self.padding {
            Padding::Same => rounded_up(&size).checked_with(&kernel),
            _ if !self.ceil_mode => places()?,
            // As in PyTorch, no window starts in the even padding at the end.
            Padding::Even(_) => places()?.at_most(rounded_up(&(&size + &before))),
            _ => places()?.at_most(rounded_up(&padded)),
        };
        Ok(Slide { size, kernel, before, after, count, stride, dilation })
    }
}

impl Slide {
    /// Where element `tap` of the window at `place` is, counted from the start of the padding.
    pub fn padded_position(&self, place: IndexVar, tap: impl Into<Expr>) -> Expr {
        place * self.stride + tap.into() * self.dilation
    }
}
