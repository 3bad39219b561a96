//! Operators of neural networks that span several stages. They work in `f32` or wider, and round once.

use tenweft_abi::{Error, Result};
use tenweft_te::{self as te, Expr, IndexVar, Tensor, compute_dyn};

use crate::axes::{IntoAxis, position};
use crate::elementwise::{multiply, negative};
use crate::reduction::sum;

/// The lines of a tensor along one axis, each shifted so that its greatest element is 0.
struct Shifted {
    x: Tensor,
    axis: usize,
    peak: Tensor,
}

impl Shifted {
    fn new(operator: &str, x: &Tensor, axis: impl IntoAxis) -> Result<Self> {
        let axis = position(operator, x, axis)?;
        let x = x.cast(x.dtype().floating().arithmetic())?;
        let peak = per_line("peak", &x, axis, |line| te::max(&x.shape()[axis], |[k]| x.at(line(k))))?;
        Ok(Self { x, axis, peak })
    }

    /// The element of a per-line tensor for the line through `index`.
    fn of_line(&self, tensor: &Tensor, index: &[IndexVar]) -> Expr {
        tensor.at([&index[..self.axis], &index[self.axis + 1..]].concat())
    }

    fn at(&self, index: &[IndexVar]) -> Expr {
        self.x.at(index) - self.of_line(&self.peak, index)
    }
}

/// One value for each line of `x` along `axis`. `value` is given the index of the line's `k`th element.
fn per_line(
    name: &str,
    x: &Tensor,
    axis: usize,
    value: impl FnOnce(&dyn Fn(IndexVar) -> Vec<IndexVar>) -> Expr,
) -> Result<Tensor> {
    let shape = [&x.shape()[..axis], &x.shape()[axis + 1..]].concat();
    compute_dyn(name, shape, |index| value(&|k| [&index[..axis], &[k], &index[axis..]].concat()))
}

/// `exp(x) / sum(exp(x))` along `axis`, without overflow.
pub fn softmax(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let shifted = Shifted::new("softmax", x, axis)?;
    let exp = compute_dyn("exp", x.shape(), |index| shifted.at(index).exp())?;
    let scale =
        per_line("scale", x, shifted.axis, |line| 1.0 / te::sum(&x.shape()[shifted.axis], |[k]| exp.at(line(k))))?;
    compute_dyn("softmax", x.shape(), |index| {
        (exp.at(index) * shifted.of_line(&scale, index)).cast(x.dtype().floating())
    })
}

/// `log(softmax(x))` along `axis`, without overflow.
pub fn log_softmax(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let shifted = Shifted::new("log_softmax", x, axis)?;
    let extent = &x.shape()[shifted.axis];
    let log_total =
        per_line("log_total", x, shifted.axis, |line| te::sum(extent, |[k]| shifted.at(&line(k)).exp()).log())?;
    compute_dyn("log_softmax", x.shape(), |index| {
        (shifted.at(index) - shifted.of_line(&log_total, index)).cast(x.dtype().floating())
    })
}

/// `-sum(targets * log_softmax(logits))` along the last axis. `targets` holds probabilities, such as one-hot rows.
pub fn softmax_cross_entropy(logits: impl AsRef<Tensor>, targets: impl AsRef<Tensor>) -> Result<Tensor> {
    let (logits, targets) = (logits.as_ref(), targets.as_ref());
    if targets.rank() != logits.rank() {
        let message =
            format!("softmax_cross_entropy: the targets {targets} must have the shape of the logits {logits}");
        return Err(Error::invalid(message).help("targets are probabilities; turn class numbers into one-hot rows"));
    }
    let dtype = logits.dtype().floating().promote(targets.dtype());
    let log_probability = log_softmax(logits.cast(dtype.arithmetic())?, -1)?.named(logits.name());
    let terms = multiply(targets, log_probability).map_err(|error| error.context("softmax_cross_entropy"))?;
    negative(sum(terms, -1, false)?)?.cast(dtype)
}
