//! The lines of a tensor along one axis, for operators that take a statistic of each.

use tenweft_abi::Result;
use tenweft_te::{Expr, IndexVar, Size, Tensor, compute_dyn};

use crate::axes::{IntoAxis, position};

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

    /// One value for each line. `value` is given the index of the line's `k`th element.
    pub fn each(&self, name: &str, value: impl FnOnce(&dyn Fn(IndexVar) -> Vec<IndexVar>) -> Expr) -> Result<Tensor> {
        let shape = [&self.shape[..self.axis], &self.shape[self.axis + 1..]].concat();
        compute_dyn(name, shape, |index| value(&|k| [&index[..self.axis], &[k], &index[self.axis..]].concat()))
    }

    /// The element, of a tensor that [`Self::each`] made, for the line through `index`.
    pub fn of(&self, tensor: &Tensor, index: &[IndexVar]) -> Expr {
        tensor.at([&index[..self.axis], &index[self.axis + 1..]].concat())
    }
}
