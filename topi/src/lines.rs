//! The lines of a tensor along one axis, for operators that take a statistic of each line.
//!
//! A *line* is the elements whose indices differ only along that axis. For `x: [a, b, c]` and axis 1, the line at the
//! *outer* index `[i, j]` is `x[i, k, j]` for all `k`, and a tensor of statistics has the shape `[a, c]`.

use tenweft_abi::Result;
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::{Expr, IndexVar, Size, Tensor, compute_dyn};

pub(crate) struct Lines {
    shape: Vec<Size>,
    pub axis: usize,
}

/// One line of a tensor.
pub(crate) struct Line<'a> {
    pub outer: &'a [IndexVar],
    axis: usize,
}

impl Line<'_> {
    /// The index of the line's `k`th element.
    pub fn index(&self, k: IndexVar) -> Vec<IndexVar> {
        [&self.outer[..self.axis], &[k], &self.outer[self.axis..]].concat()
    }
}

impl Lines {
    pub fn new(operator: &str, x: &Tensor, axis: impl IntoAxis) -> Result<Self> {
        Ok(Self::over(x.shape().to_vec(), position(operator, x, axis)?))
    }

    /// The lines of a tensor of `shape`, whose sizes may carry the operator's checks.
    pub fn over(shape: Vec<Size>, axis: usize) -> Self {
        Self { shape, axis }
    }

    /// The number of elements in each line.
    pub fn length(&self) -> &Size {
        &self.shape[self.axis]
    }

    /// Defines a tensor that holds `statistic` of each line.
    pub fn compute(&self, name: &str, statistic: impl FnOnce(&Line<'_>) -> Expr) -> Result<Tensor> {
        let outer_shape = [&self.shape[..self.axis], &self.shape[self.axis + 1..]].concat();
        compute_dyn(name, outer_shape, |outer| statistic(&Line { outer, axis: self.axis }))
    }

    /// Reads a tensor that [`Self::compute`] made, for the line that goes through `index`.
    pub fn read(&self, statistics: &Tensor, index: &[IndexVar]) -> Expr {
        statistics.at([&index[..self.axis], &index[self.axis + 1..]].concat())
    }
}
