//! Values in a graph.

use std::sync::Arc;

use ndarray::{ArrayBase, Data, Dimension};
use tenweft_abi::{Element, HostArray, Result};
use tenweft_runtime::NdArray;
use tenweft_te::Tensor;

/// What [`constant`] takes: an [`NdArray`], or an array of `ndarray`.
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

/// A tensor with a copy of these values. It is packed as a param is, and goes with its module when that is exported.
pub fn constant(values: &impl Values) -> Result<Tensor> {
    tenweft_te::constant(values.copied()?)
}
