//! The forms in which an operator's axes can be named, and their positions.
//!
//! A negative axis counts from the end: of a tensor of rank 3, `-1` is axis 2, and `..` is the axes 0, 1 and 2.

use std::ops::RangeFull;

use tenweft_abi::{Result, bail, ensure};

use crate::Tensor;

/// One axis, as a `usize`, an `isize` or an `i32`. A negative axis counts from the end.
///
/// Only tenweft implements this trait.
pub trait IntoAxis: Copy {
    /// The axis as written.
    #[doc(hidden)]
    fn into_axis(self) -> isize;
}

/// One axis, a list of axes, or `..` for all axes. A negative axis counts from the end.
///
/// Only tenweft implements this trait.
pub trait IntoAxes {
    /// The axes as written, or `None` for all.
    #[doc(hidden)]
    fn into_axes(self) -> Option<Vec<isize>>;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl IntoAxis for $type {
            fn into_axis(self) -> isize { self.try_into().unwrap_or(isize::MAX) }
        }

        impl IntoAxes for $type {
            fn into_axes(self) -> Option<Vec<isize>> { [self].into_axes() }
        }
    )+};
}

integers!(usize, isize, i32);

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty),+) => {$(
        impl<T: IntoAxis, $($generics)*> IntoAxes for $list {
            fn into_axes(self) -> Option<Vec<isize>> { Some(self.iter().map(|axis| axis.into_axis()).collect()) }
        }
    )+};
}

lists!([] &[T], [] Vec<T>, [] &Vec<T>, [const N: usize] [T; N], [const N: usize] &[T; N]);

impl IntoAxes for RangeFull {
    fn into_axes(self) -> Option<Vec<isize>> {
        None
    }
}

impl<T: IntoAxes> IntoAxes for Option<T> {
    fn into_axes(self) -> Option<Vec<isize>> {
        self?.into_axes()
    }
}

/// The position of `axis` among `rank` axes. `rank` is the rank of `x`, or of the operator's result if that has more
/// axes.
pub fn position_among(operator: &str, x: &Tensor, axis: impl IntoAxis, rank: usize) -> Result<usize> {
    let axis = axis.into_axis();
    let position = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis.unsigned_abs()) };
    match position {
        Some(position) if position < rank => Ok(position),
        _ => bail!("{operator}: {x} has no axis {axis}"),
    }
}

/// The position of `axis` among the axes of `x`. An error names `operator`.
pub fn position(operator: &str, x: &Tensor, axis: impl IntoAxis) -> Result<usize> {
    position_among(operator, x, axis, x.rank())
}

/// The positions of `axes` among the axes of `x`, in the order written. No axis may be named twice.
pub fn positions(operator: &str, x: &Tensor, axes: impl IntoAxes) -> Result<Vec<usize>> {
    let Some(axes) = axes.into_axes() else { return Ok((0..x.rank()).collect()) };
    let mut positions = Vec::new();
    for axis in axes {
        let position = position(operator, x, axis)?;
        ensure!(!positions.contains(&position), "{operator}: axis {position} of {x} is named twice");
        positions.push(position);
    }
    Ok(positions)
}
