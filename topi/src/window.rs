//! The geometry of a window that slides over the last one to three axes, and the options that describe it.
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

use tenweft_abi::{Result, bail, count, ensure};
use tenweft_te::{Expr, IndexVar, Size, Tensor};

/// The most axes that a window slides over.
const MAX_RANK: usize = 3;

/// A number for the height and a number for the width. It converts from `[h, w]`, from `(h, w)`, and from one number
/// for both.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Pair {
    numbers: [usize; 2],
    /// One number suits any number of axes, and two numbers do not.
    is_one_number: bool,
}

impl PartialEq for Pair {
    fn eq(&self, other: &Self) -> bool {
        self.numbers == other.numbers
    }
}

impl From<usize> for Pair {
    fn from(both: usize) -> Self {
        Self { numbers: [both; 2], is_one_number: true }
    }
}

impl From<[usize; 2]> for Pair {
    fn from(numbers: [usize; 2]) -> Self {
        Self { numbers, is_one_number: false }
    }
}

impl From<(usize, usize)> for Pair {
    fn from(pair: (usize, usize)) -> Self {
        <[usize; 2]>::from(pair).into()
    }
}

/// A number for each axis that a window slides over. It converts from an array, and from one number for all axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PerAxis {
    /// There is room for padding, which may have a number for each end of each axis.
    numbers: [usize; 2 * MAX_RANK],
    length: usize,
}

impl PerAxis {
    /// The list of `numbers`, or an error if no window could need that many.
    #[doc(hidden)]
    pub fn new(numbers: &[usize]) -> Result<Self> {
        let length = numbers.len();
        ensure!((1..=2 * MAX_RANK).contains(&length), "expected a number for each axis, but found a list of {length}");
        Ok(Self::of(numbers))
    }

    fn of(given: &[usize]) -> Self {
        let mut numbers = [0; 2 * MAX_RANK];
        numbers[..given.len()].copy_from_slice(given);
        Self { numbers, length: given.len() }
    }

    fn numbers(&self) -> &[usize] {
        &self.numbers[..self.length]
    }

    /// The number for each of `rank` axes. Errors name the `parameter` of the `operator`.
    pub(crate) fn expanded(&self, rank: usize, operator: &str, parameter: &str) -> Result<Vec<usize>> {
        for_each_axis(self.numbers(), rank, operator, parameter)
    }
}

/// A value for each of `rank` axes, from a list that has either those values or one value for all axes.
pub(crate) fn for_each_axis<T: Clone>(values: &[T], rank: usize, operator: &str, parameter: &str) -> Result<Vec<T>> {
    match values {
        [value] => Ok(vec![value.clone(); rank]),
        _ if values.len() == rank => Ok(values.to_vec()),
        _ => bail!("{operator}: `{parameter}` has {} for {rank}-dimensional data", count(values.len(), "number")),
    }
}

impl<T: Into<Pair>> From<T> for PerAxis {
    fn from(pair: T) -> Self {
        let Pair { numbers, is_one_number } = pair.into();
        Self::of(if is_one_number { &numbers[..1] } else { &numbers })
    }
}

/// Implements `From` for [`PerAxis`] and for [`Padding`], from arrays of each of these lengths.
macro_rules! from_arrays {
    ($($length:literal),+) => {$(
        impl From<[usize; $length]> for PerAxis {
            fn from(numbers: [usize; $length]) -> Self { Self::of(&numbers) }
        }

        impl From<[usize; $length]> for Padding {
            fn from(numbers: [usize; $length]) -> Self { Self::Axes(numbers.into()) }
        }
    )+};
}

from_arrays!(1, 3, 6);

/// The padding around an image.
///
/// It converts from a number, from an array with a number for each axis, and from an array with the start of each axis
/// and then the end of each axis, such as `[top, left, bottom, right]`.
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
    /// For any number of axes: an amount for both ends of each axis, or for each axis's start and then each axis's end.
    Axes(PerAxis),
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
    /// The number of taps along each axis.
    pub kernel: Vec<Size>,
    pub stride: PerAxis,
    pub dilation: PerAxis,
    pub padding: Padding,
    /// Whether the last place may hang over the end of the padding.
    pub ceil_mode: bool,
}

/// What a [`Window`] says of one axis, whatever the size of that axis is.
pub(crate) struct WindowAxis {
    pub kernel: Size,
    /// The distance that the window covers, from its first tap to its last.
    pub span: Size,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before and after the axis, or `None` for [`Padding::Same`], which depends on the size.
    pub padding: Option<(Size, Size)>,
}

impl Window {
    /// The window's checked numbers, axis by axis.
    pub fn axes(&self, operator: &str) -> Result<Vec<WindowAxis>> {
        let rank = self.kernel.len();
        let strides = self.stride.expanded(rank, operator, "stride")?;
        let dilations = self.dilation.expanded(rank, operator, "dilation")?;
        let has_zero_step = strides.contains(&0) || dilations.contains(&0);
        ensure!(!has_zero_step, "{operator}: stride and dilation must be at least 1");
        let sides = self.padding.sides(rank, operator)?;

        let mut axes = Vec::new();
        for (axis, kernel) in self.kernel.iter().enumerate() {
            let kernel =
                kernel.requiring(&(kernel - 1), || format!("{operator}: the window {:?} is empty", self.kernel))?;
            let span = (&kernel - 1) * dilations[axis] + 1;
            let padding = sides.as_ref().map(|sides| (sides[axis].into(), sides[rank + axis].into()));
            axes.push(WindowAxis { kernel, span, stride: strides[axis], dilation: dilations[axis], padding });
        }
        Ok(axes)
    }

    /// The window's path along each of the last axes of `x`.
    pub fn over(&self, operator: &str, x: &Tensor) -> Result<Vec<Slide>> {
        let sizes = spatial_shape(operator, x, self.kernel.len())?;
        self.axes(operator)?.into_iter().zip(sizes).map(|(axis, size)| self.along(operator, x, axis, size)).collect()
    }

    fn along(&self, operator: &str, x: &Tensor, axis: WindowAxis, size: &Size) -> Result<Slide> {
        let WindowAxis { kernel, span, stride, dilation, padding } = axis;
        let (before, after) = match padding {
            Some(padding) => padding,
            None => halves(&((ceil_div(size, stride) - 1) * stride + &span - size).at_least(0)),
        };
        let padded_size = size + &before + &after;

        let count = if self.padding == Padding::Same {
            ceil_div(size, stride).checked_with(&kernel)
        } else {
            let overhang = if self.ceil_mode { stride - 1 } else { 0 };
            let room = &padded_size - span + overhang;
            let too_large = || format!("{operator}: the window {:?} does not fit in {x}", self.kernel);
            let places = room.requiring(&room, too_large)? / stride + 1;
            if !self.ceil_mode {
                places
            } else if self.padding.states_both_ends(self.kernel.len()) {
                places.at_most(ceil_div(&padded_size, stride))
            } else {
                // As in PyTorch, no window starts in the padding at the end.
                places.at_most(ceil_div(&(size + &before), stride))
            }
        };
        Ok(Slide { size: size.clone(), kernel, before, after, count, stride, dilation })
    }
}

impl Padding {
    /// Whether each end of each of `rank` axes has an amount of its own.
    fn states_both_ends(self, rank: usize) -> bool {
        match self {
            Self::Sides(_) => true,
            Self::Even(pair) => rank == 1 && !pair.is_one_number,
            Self::Axes(amounts) => amounts.length == 2 * rank,
            Self::Valid | Self::Same => false,
        }
    }

    /// The padding before each of `rank` axes and then after each of them, or `None` for [`Padding::Same`].
    fn sides(self, rank: usize, operator: &str) -> Result<Option<Vec<usize>>> {
        let amounts = match self {
            Self::Same => return Ok(None),
            Self::Valid => PerAxis::from(0),
            Self::Even(pair) => pair.into(),
            Self::Sides(sides) => PerAxis::of(&sides),
            Self::Axes(amounts) => amounts,
        };
        if amounts.length == 2 * rank {
            return Ok(Some(amounts.numbers().to_vec()));
        }
        Ok(Some(amounts.expanded(rank, operator, "padding")?.repeat(2)))
    }
}

/// The sizes of the last `rank` axes of `x`, which windows slide over.
pub(crate) fn spatial_shape<'a>(operator: &str, x: &'a Tensor, rank: usize) -> Result<&'a [Size]> {
    let axis_names = match rank {
        1 => "length",
        2 => "height and width",
        MAX_RANK => "depth, height and width",
        _ => bail!("{operator}: a window has 1 to {MAX_RANK} axes"),
    };
    ensure!(x.rank() >= rank, "{operator}: {x} has no {axis_names}");
    Ok(&x.shape()[x.rank() - rank..])
}

/// The padding before and after an axis that makes up `total`. An odd element goes at the end.
pub(crate) fn halves(total: &Size) -> (Size, Size) {
    (total / 2, total - total / 2)
}

pub(crate) fn ceil_div(size: &Size, stride: usize) -> Size {
    (size + (stride - 1)) / stride
}

impl Slide {
    /// The position of `tap` of the window at `place`, counted from the start of the padding.
    pub fn padded_position(&self, place: IndexVar, tap: impl Into<Expr>) -> Expr {
        place * self.stride + tap.into() * self.dilation
    }
}
