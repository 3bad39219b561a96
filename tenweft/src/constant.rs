//! Constant tensors, whose values are part of the graph.

use std::sync::Arc;

use ndarray::{ArrayBase, Data, Dimension};
use tenweft_abi::{Element, HostArray, Result};
use tenweft_runtime::NdArray;
use tenweft_te::Tensor;

/// The arrays that [`constant`] takes: an [`NdArray`], or an array of the crate `ndarray`.
pub trait Values: sealed::Copied {}

mod sealed {
    pub trait Copied {
        fn copied(&self) -> super::Result<super::Arc<super::HostArray>>;
    }
}

impl<T: sealed::Copied> Values for T {}

impl sealed::Copied for NdArray {
    fn copied(&self) -> Result<Arc<HostArray>> {
        self.host()
    }
}

impl<S: Data<Elem: Element>, D: Dimension> sealed::Copied for ArrayBase<S, D> {
    fn copied(&self) -> Result<Arc<HostArray>> {
        tenweft_runtime::host_copy(self).map(Arc::new)
    }
}

/// Makes a tensor that holds a copy of these values. A constant is packed in the same way as a param, and is included
/// when its module is exported.
pub fn constant(values: &impl Values) -> Result<Tensor> {
    tenweft_te::constant(values.copied()?)
}
