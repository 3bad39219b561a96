//! Activations in which one part of a tensor gates another.

use tenweft_abi::Result;
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::{Tensor, compute_dyn};

use crate::elementwise::logistic;
use crate::shapes::as_exprs;

/// The gated linear unit `a * sigmoid(b)`, where `a` and `b` are the first and the second half of `x` along `axis`.
pub fn glu(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let axis = position("glu", x, axis)?;
    let mut shape = x.shape().to_vec();
    shape[axis] =
        shape[axis].divided_evenly(&2.into(), || format!("glu: axis {axis} of {x} must have an even size"))?;
    compute_dyn("glu", &shape, |index| {
        let mut gate_index = as_exprs(index);
        gate_index[axis] = index[axis] + &shape[axis];
        x.at(index) * logistic(&x.at(gate_index))
    })
}
