//! Operators of neural networks: the softmax and its relatives, and `prelu`.
//!
//! A softmax spans several stages, which work in `f32` or wider, so that the result is rounded once:
//!
//! ```text
//! peak[i]       = max over k of x[i, k]
//! exp[i, k]     = exp(x[i, k] - peak[i])
//! scale[i]      = 1 / sum over k of exp[i, k]
//! softmax[i, k] = exp[i, k] * scale[i]
//! ```

use tenweft_abi::{Error, Result};
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::{self as te, Expr, IndexVar, Tensor, compute_dyn};

use crate::elementwise::negative;
use crate::lines::Lines;
use crate::reduction::sum;
use crate::shapes::{is_one, shape_with_channels};

/// A tensor in which each line is shifted so that its greatest element is 0, and `exp` cannot overflow.
pub(crate) struct Shifted<'a> {
    lines: &'a Lines,
    /// The tensor before the shift, as `f32` or wider.
    wide: Tensor,
    /// The greatest element of each line.
    peak: Tensor,
}

impl<'a> Shifted<'a> {
    pub fn new(x: &Tensor, lines: &'a Lines) -> Result<Self> {
        let wide = x.cast(x.dtype().floating().arithmetic())?;
        let peak = lines.compute("peak", |line| te::max(lines.length(), |[k]| wide.at(line.index(k))))?;
        Ok(Self { lines, wide, peak })
    }

    pub fn at(&self, index: &[IndexVar]) -> Expr {
        // The shift cancels in every result, so its gradient would cancel too.
        self.wide.at(index) - self.lines.read(&self.peak, index).with_slopes([])
    }

    /// The logarithm of the sum of `exp` of each shifted line.
    pub fn log_total(&self) -> Result<Tensor> {
        self.lines.compute("log_total", |line| te::sum(self.lines.length(), |[k]| self.at(&line.index(k)).exp()).log())
    }
}

/// `exp(x) / sum(exp(x))`, with the sum taken along `axis`. It is computed without overflow.
pub fn softmax(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let lines = Lines::new("softmax", x, axis)?;
    let shifted = Shifted::new(x, &lines)?;
    let exp = compute_dyn("exp", x.shape(), |index| shifted.at(index).exp())?;
    let scale = lines.compute("scale", |line| 1.0 / te::sum(lines.length(), |[k]| exp.at(line.index(k))))?;
    compute_dyn("softmax", x.shape(), |index| (exp.at(index) * lines.read(&scale, index)).cast(x.dtype().floating()))
}

/// The logarithm of [`softmax`] along `axis`. It is computed without overflow.
pub fn log_softmax(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let lines = Lines::new("log_softmax", x, axis)?;
    let shifted = Shifted::new(x, &lines)?;
    let log_total = shifted.log_total()?;
    compute_dyn("log_softmax", x.shape(), |index| {
        (shifted.at(index) - lines.read(&log_total, index)).cast(x.dtype().floating())
    })
}

/// `x` where `x` is positive, and `x` times a slope elsewhere.
///
/// `slope` is a vector with a slope for each index along `axis`, or holds a single slope for all elements.
pub fn prelu(x: impl AsRef<Tensor>, slope: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let slope = slope.as_ref();
    let axis = position("prelu", x, axis)?;
    let is_single = slope.shape().iter().all(is_one);
    let shape = if is_single { x.shape().to_vec() } else { shape_with_channels("prelu", x, axis, &[slope])? };
    compute_dyn("prelu", shape, |index| {
        let x = x.at(index);
        let slope = if is_single { slope.at(vec![0; slope.rank()]) } else { slope.at(index[axis]) };
        x.when(x.greater(0), &x * slope)
    })
}

/// The cross-entropy loss `-sum(targets * log_softmax(logits))`, taken along the last axis.
///
/// `targets` holds probabilities, such as one-hot rows. A target of 0 adds nothing, even if its logit is `-inf`.
pub fn softmax_cross_entropy(logits: impl AsRef<Tensor>, targets: impl AsRef<Tensor>) -> Result<Tensor> {
    let logits = logits.as_ref();
    let targets = targets.as_ref();
    if targets.rank() != logits.rank() {
        let message =
            format!("softmax_cross_entropy: the targets {targets} must have the shape of the logits {logits}");
        return Err(Error::invalid(message).help("targets are probabilities; turn class numbers into one-hot rows"));
    }
    let dtype = logits.dtype().floating().promote(targets.dtype());
    let log_probabilities = log_softmax(logits.cast(dtype.arithmetic())?, -1)?.named(logits.name());
    let operands = [targets.into(), log_probabilities.into()];
    let terms = te::elementwise("multiply", &operands, |elements| cross_entropy_term(&elements[0], &elements[1]))
        .map_err(|error| error.context("softmax_cross_entropy"))?;
    negative(sum(terms, -1, false)?)?.cast(dtype)
}

/// `target * log_probability`, which is 0 for a target of 0 even if the logarithm is infinite.
pub(crate) fn cross_entropy_term(target: &Expr, log_probability: &Expr) -> Expr {
    let counted = log_probability.when(target.not_equal(0), 0);
    // A target of 0 still has a gradient.
    (target * &counted).with_slopes([(target, log_probability.clone()), (&counted, target.clone())])
}
