//! The lines of a tensor along one axis, for operators that take a statistic of each.

use tenweft_abi::Result;
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::{Expr, IndexVar, Size, Tensor, compute_dyn};

pub(crate) struct Lines {
    shape: Vec<Size>,
    pub axis: usize,
}

impl Lines {
    pub fn new(operator: &str, x: &Tensor, axis: impl IntoAxis) -> Result<Self> {
        Ok(Self { shape: x.shape().to_vec(), axis: position(operator, x, axis)? })
    }

    pub fn length(&self) -> &Size {
        &self.shape[self.axis]
    }

    /// The shape without the axis.
    pub fn outer_shape(&self) -> Vec<Size> {
        [&self.shape[..self.axis], &self.shape[self.axis + 1..]].concat()
    }

    /// The index of the `k`th element of the line at `outer`.
    pub fn index(&self, outer: &[IndexVar], k: IndexVar) -> Vec<IndexVar> {
        [&outer[..self.axis], &[k], &outer[self.axis..]].concat()
    }

    /// One value for each line. `value` is given the index of the line's `k`th element.
    pub fn each(&self, name: &str, value: impl FnOnce(&dyn Fn(IndexVar) -> Vec<IndexVar>) -> Expr) -> Result<Tensor> {
        compute_dyn(name, self.outer_shape(), |outer| value(&|k| self.index(outer, k)))
    }

    /// The element, of a tensor that [`Self::each`] made, for the line through `index`.
    pub fn of(&self, tensor: &Tensor, index: &[IndexVar]) -> Expr {
        tensor.at([&index[..self.axis], &index[self.axis + 1..]].concat())
    }
}
