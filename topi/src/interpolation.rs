//! The ways to read between the elements of an axis, which `resize` and `grid_sample` share.
//!
//! A filter gives each nearby element a weight, by that element's distance from the point that is read.

use tenweft_te::Expr;

/// How a point between elements gets its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The point takes the value of one element. As in PyTorch, `resize` takes the element under the start of each
    /// result, and `grid_sample` takes the nearest element.
    Nearest,
    /// `resize` takes the element under the middle of each result.
    NearestExact,
    /// The point mixes two elements along each axis. PyTorch calls this `linear`, `bilinear` and `trilinear`.
    Linear,
    /// The point mixes four elements along each axis. PyTorch calls this `bicubic`.
    Cubic,
    /// `resize` averages the elements under each result, as an adaptive pool does.
    Area,
}

/// The slope of PyTorch's and OpenCV's cubic filter at a distance of 1.
pub(crate) const CUBIC_SLOPE: f64 = -0.75;

#[derive(Clone, Copy)]
pub(crate) enum Filter {
    Linear,
    /// Keys's cubic, which has this slope at a distance of 1.
    Cubic(f64),
}

impl Filter {
    /// The distance from which on the weights are 0.
    pub fn radius(self) -> usize {
        match self {
            Self::Linear => 1,
            Self::Cubic(_) => 2,
        }
    }

    /// The weight of an element at `distance`, which must lie between 0 and the radius.
    pub fn weight(self, distance: &Expr) -> Expr {
        match self {
            Self::Linear => 1.0 - distance,
            Self::Cubic(slope) => {
                let near = (distance * (slope + 2.0) - (slope + 3.0)) * distance * distance + 1.0;
                let far = (distance - 1.0) * (distance - 2.0) * (distance - 2.0) * slope;
                near.when(distance.less_equal(1.0), far)
            }
        }
    }
}
