//! Operators of neural networks that span several stages. They work in `f32` or wider, and round once.

use tenweft_abi::{Error, Result};
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::{self as te, Expr, IndexVar, Tensor, compute_dyn};

use crate::elementwise::negative;
use crate::lines::Lines;
use crate::normalization::channels;
use crate::reduction::sum;

/// The lines of a tensor along one axis, each shifted so that its greatest element is 0.
struct Shifted {
    x: Tensor,
    lines: Lines,
    peak: Tensor,
}

impl Shifted {
    fn new(operator: &str, x: &Tensor, axis: impl IntoAxis) -> Result<Self> {
        let (lines, x) = (Lines::new(operator, x, axis)?, x.cast(x.dtype().floating().arithmetic())?);
        let peak = lines.each("peak", |line| te::max(lines.length(), |[k]| x.at(line(k))))?;
        Ok(Self { x, lines, peak })
    }

    fn at(&self, index: &[IndexVar]) -> Expr {
        // The shift cancels in every result, and so would its gradient.
        self.x.at(index) - self.lines.of(&self.peak, index).with_slopes([])
    }
}

/// `exp(x) / sum(exp(x))` along `axis`, without overflow.
pub fn softmax(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let shifted @ Shifted { lines, .. } = &Shifted::new("softmax", x, axis)?;
    let exp = compute_dyn("exp", x.shape(), |index| shifted.at(index).exp())?;
    let scale = lines.each("scale", |line| 1.0 / te::sum(lines.length(), |[k]| exp.at(line(k))))?;
    compute_dyn("softmax", x.shape(), |index| (exp.at(index) * lines.of(&scale, index)).cast(x.dtype().floating()))
}

/// `log(softmax(x))` along `axis`, without overflow.
pub fn log_softmax(x: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let x = x.as_ref();
    let shifted @ Shifted { lines, .. } = &Shifted::new("log_softmax", x, axis)?;
    let log_total = lines.each("log_total", |line| te::sum(lines.length(), |[k]| shifted.at(&line(k)).exp()).log())?;
    compute_dyn("log_softmax", x.shape(), |index| {
        (shifted.at(index) - lines.of(&log_total, index)).cast(x.dtype().floating())
    })
}

/// `x` where it is positive, else `x` times the slope of its index along `axis`. One slope serves all.
pub fn prelu(x: impl AsRef<Tensor>, slope: impl AsRef<Tensor>, axis: impl IntoAxis) -> Result<Tensor> {
    let (x, slope) = (x.as_ref(), slope.as_ref());
    let (axis, is_single) = (position("prelu", x, axis)?, slope.shape().iter().all(|size| size.index().is(1)));
    let shape = if is_single { x.shape().to_vec() } else { channels("prelu", x, axis, &[slope])? };
    compute_dyn("prelu", shape, |index| {
        let (x, slope) = (x.at(index), if is_single { slope.at(vec![0; slope.rank()]) } else { slope.at(index[axis]) });
        x.when(x.greater(0), &x * slope)
    })
}

/// `-sum(targets * log_softmax(logits))` along the last axis. `targets` holds probabilities, such as one-hot rows.
///
/// A target of 0 adds nothing, even if its logit is `-inf`.
pub fn softmax_cross_entropy(logits: impl AsRef<Tensor>, targets: impl AsRef<Tensor>) -> Result<Tensor> {
    let (logits, targets) = (logits.as_ref(), targets.as_ref());
    if targets.rank() != logits.rank() {
        let message =
            format!("softmax_cross_entropy: the targets {targets} must have the shape of the logits {logits}");
        return Err(Error::invalid(message).help("targets are probabilities; turn class numbers into one-hot rows"));
    }
    let dtype = logits.dtype().floating().promote(targets.dtype());
    let log_probability = log_softmax(logits.cast(dtype.arithmetic())?, -1)?.named(logits.name());
    let weighted = |pair: &[Expr]| {
        let (target, log_probability) = (&pair[0], &pair[1]);
        let counted = log_probability.when(target.not_equal(0), 0);
        // A target of 0 still has a gradient.
        (target * &counted).with_slopes([(target, log_probability.clone()), (&counted, target.clone())])
    };
    let terms = te::elementwise("multiply", &[targets.into(), log_probability.into()], weighted)
        .map_err(|error| error.context("softmax_cross_entropy"))?;
    negative(sum(terms, -1, false)?)?.cast(dtype)
}
