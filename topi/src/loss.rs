//! The cross-entropy loss. For class numbers, and without weights or smoothing:
//!
//! ```text
//! log_total[n] = log(sum over c of exp(x[n, c]))
//! loss[n]      = log_total[n] - sum over c of (x[n, c] if c == target[n], else 0)
//! ```
//!
//! The target's logit is picked by a sum, and not by an index from data. So the logits need not be stored whole, and
//! their gradient is one element-wise formula rather than a scatter into a tensor of zeros.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::{self as te, Expr, IndexVar, Reducer, Size, Tensor, compute_dyn, same_size};

use crate::lines::{Line, Lines};
use crate::network::{Shifted, cross_entropy_term};
use crate::shapes::{checked_length, element_count};

/// PyTorch's default for the class number that is ignored.
pub(crate) const DEFAULT_IGNORE_INDEX: i64 = -100;

/// What an ignored target becomes, which is the number of no class.
const NO_CLASS: i64 = -1;

/// How the losses of the samples become the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossReduction {
    /// The result is the mean of the losses.
    #[default]
    Mean,
    /// The result is the sum of the losses.
    Sum,
    /// The result holds each sample's loss.
    None,
}

/// The options of [`cross_entropy_with`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CrossEntropyOptions {
    weight: Option<Tensor>,
    ignore_index: i64,
    reduction: LossReduction,
    label_smoothing: f64,
}

impl Default for CrossEntropyOptions {
    fn default() -> Self {
        Self { weight: None, ignore_index: DEFAULT_IGNORE_INDEX, reduction: LossReduction::Mean, label_smoothing: 0.0 }
    }
}

impl CrossEntropyOptions {
    /// The default options: the mean, with no weights and no smoothing, over the targets that are not -100.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a vector with a weight for each class. With class numbers, a mean divides by the targets' total weight.
    pub fn weight<'a>(self, weight: impl Into<Option<&'a Tensor>>) -> Self {
        Self { weight: weight.into().cloned(), ..self }
    }

    /// Sets the class number of the samples that have no loss, and that a mean does not count.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index, ..self }
    }

    /// Sets how the samples' losses become the result.
    pub fn reduction(self, reduction: LossReduction) -> Self {
        Self { reduction, ..self }
    }

    /// Sets the share of each target, from 0 to 1, that is spread evenly over all classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }
}

/// The mean cross-entropy loss of `logits` against `targets`, as PyTorch's `cross_entropy`.
///
/// The logits are `[C]` or `[N, C, ...]`, for `C` classes. Integer targets are class numbers, in the shape of the
/// logits without the axis `C`. A number outside `0..C` fails the call, unless it is -100, which is ignored. Float
/// targets are probabilities, in the shape of the logits.
pub fn cross_entropy(logits: impl AsRef<Tensor>, targets: impl AsRef<Tensor>) -> Result<Tensor> {
    cross_entropy_with(logits, targets, CrossEntropyOptions::new())
}

/// Like [`cross_entropy`], with options for the classes' weights, the ignored class, the reduction and smoothing.
pub fn cross_entropy_with(
    logits: impl AsRef<Tensor>,
    targets: impl AsRef<Tensor>,
    options: CrossEntropyOptions,
) -> Result<Tensor> {
    let logits = logits.as_ref();
    let targets = targets.as_ref();
    let smoothing = options.label_smoothing;
    ensure!((0.0..=1.0).contains(&smoothing), "cross_entropy: label_smoothing is {smoothing}, and must be from 0 to 1");
    ensure!(logits.rank() > 0, "cross_entropy: the logits {logits} have no axis of classes");
    let class_axis = if logits.rank() == 1 { 0 } else { 1 };
    let lines = Lines::over(checked_shape(logits, class_axis, targets, options.weight.as_ref())?, class_axis);

    let mut dtype = logits.dtype().floating();
    if targets.dtype().is_float() {
        dtype = dtype.promote(targets.dtype());
    }
    let shifted = Shifted::new(&logits.cast(dtype.arithmetic())?, &lines)?;
    let log_total = shifted.log_total()?;
    let loss = CrossEntropy { lines: &lines, shifted, log_total, options: &options, dtype };
    if targets.dtype().is_float() { loss.of_probabilities(targets) } else { loss.of_classes(targets) }
}

/// The shape of `logits`, with the checks that `targets` and `weight` suit it.
fn checked_shape(logits: &Tensor, class_axis: usize, targets: &Tensor, weight: Option<&Tensor>) -> Result<Vec<Size>> {
    ensure!(targets.dtype() != DType::Bool, "cross_entropy: the targets {targets} must be integers or floats");
    let mut shape = logits.shape().to_vec();
    let mut target_axes: Vec<usize> = (0..logits.rank()).collect();
    let mismatch = if targets.dtype().is_float() {
        format!("cross_entropy: the probabilities {targets} must have the shape of the logits {logits}")
    } else {
        target_axes.remove(class_axis);
        format!(
            "cross_entropy: the class numbers {targets} must have the shape of the logits {logits} without axis \
             {class_axis}, which is that of the classes"
        )
    };
    ensure!(targets.rank() == target_axes.len(), "{mismatch}");
    for (axis, size) in target_axes.into_iter().zip(targets.shape()) {
        shape[axis] = same_size(&shape[axis], size, || mismatch.clone())?;
    }
    if let Some(weight) = weight {
        let mismatch =
            || format!("cross_entropy: the weight {weight} must have one element for each class of {logits}");
        shape[class_axis] = checked_length(&shape[class_axis], weight, mismatch)?;
    }
    Ok(shape)
}

/// The logits of a loss, with a line of classes for each sample.
struct CrossEntropy<'a> {
    lines: &'a Lines,
    shifted: Shifted<'a>,
    log_total: Tensor,
    options: &'a CrossEntropyOptions,
    /// The dtype of the result.
    dtype: DType,
}

impl CrossEntropy<'_> {
    fn of_classes(&self, targets: &Tensor) -> Result<Tensor> {
        let class_count = self.lines.length();
        let smoothing = self.options.label_smoothing;
        let classes = self.checked_classes(targets)?;
        let is_counted = |line: &Line<'_>| classes.at(line.outer).not_equal(NO_CLASS);
        let shares =
            self.lines.compute("share", |line| self.weight(classes.at(line.outer)).when(is_counted(line), 0))?;
        let losses = self.lines.compute("loss", |line| {
            let is_target = |c: IndexVar| c.cast(classes.dtype()).equal(classes.at(line.outer));
            let picked = te::sum(class_count, |[c]| self.shifted.at(&line.index(c)).when(is_target(c), 0));
            let mut loss = (self.log_total.at(line.outer) - picked) * shares.at(line.outer);
            if smoothing > 0.0 {
                let of_all_classes = te::sum(class_count, |[c]| self.surprise(&line.index(c)) * self.weight(c.into()));
                loss = loss * (1.0 - smoothing) + of_all_classes * smoothing / class_count;
            }
            loss.when(is_counted(line), 0)
        })?;
        self.reduce(&losses, total(&shares))
    }

    fn of_probabilities(&self, targets: &Tensor) -> Result<Tensor> {
        let class_count = self.lines.length();
        let smoothing = self.options.label_smoothing;
        let term = |index: &[IndexVar]| {
            let mut target = targets.at(index).cast(self.dtype.arithmetic());
            if smoothing > 0.0 {
                target = target * (1.0 - smoothing) + Expr::from(smoothing).cast(self.dtype.arithmetic()) / class_count;
            }
            cross_entropy_term(&target, &self.surprise(index)) * self.weight(index[self.lines.axis].into())
        };
        let losses = self.lines.compute("loss", |line| te::sum(class_count, |[c]| term(&line.index(c))))?;
        self.reduce(&losses, element_count(losses.shape()).into())
    }

    /// The class of each sample, or [`NO_CLASS`] if it is ignored. Any other number out of range fails the call.
    fn checked_classes(&self, targets: &Tensor) -> Result<Tensor> {
        let class_count = self.lines.length();
        // Each logit's class is compared with the target, which takes half the instructions in 32 bits.
        let fits_i32 = class_count.as_usize().is_some_and(|count| i32::try_from(count).is_ok());
        self.lines.compute("class", |line| {
            let target = targets.at(line.outer);
            let class = target.checked_below(class_count, "cross_entropy: a class number");
            let is_counted = target.cast(DType::I64).not_equal(self.options.ignore_index);
            class.when(is_counted, NO_CLASS).cast(if fits_i32 { DType::I32 } else { DType::I64 })
        })
    }

    /// The negative logarithm of a class's probability.
    fn surprise(&self, index: &[IndexVar]) -> Expr {
        self.lines.read(&self.log_total, index) - self.shifted.at(index)
    }

    fn weight(&self, class: Expr) -> Expr {
        let weight = match &self.options.weight {
            Some(weight) => weight.at(class),
            None => 1.into(),
        };
        weight.cast(self.dtype.arithmetic())
    }

    /// The result for the samples' `losses`. A mean divides their sum by `divisor`.
    fn reduce(&self, losses: &Tensor, divisor: Expr) -> Result<Tensor> {
        let name = "cross_entropy";
        match self.options.reduction {
            LossReduction::Mean => compute_dyn(name, (), |_| (total(losses) / divisor).cast(self.dtype)),
            LossReduction::Sum => compute_dyn(name, (), |_| total(losses).cast(self.dtype)),
            LossReduction::None => compute_dyn(name, losses.shape(), |index| losses.at(index).cast(self.dtype)),
        }
    }
}

fn total(x: &Tensor) -> Expr {
    Reducer::Sum.over_shape(x.shape(), |index| x.at(index))
}
