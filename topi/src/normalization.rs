//! Normalizations, most of which divide each [line](crate::lines) of a tensor by a statistic of that line.
//!
//! ```text
//! scale[i]       = 1 / sqrt((sum over k of x[i, k]²) / n + epsilon)
//! rms_norm[i, k] = x[i, k] * scale[i] * gamma[k]
//! ```
//!
//! Statistics are taken in `f64`, in which no sum of the squares of `f32` values overflows. `f64` has nothing wider, so
//! a line of `f64` values that are very large or very small is first multiplied by a power of two, its *unit*.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::{self as te, Expr, IndexVar, Size, Tensor, compute_dyn};

use crate::layout::reshape;
use crate::lines::{Line, Lines};
use crate::shapes::{as_exprs, element_count, shape_with_channels};

/// With an `epsilon` below this, the factor that normalizes a line may overflow `f32`.
const TINY_EPSILON: f64 = 1e-30;

/// A line of `f64` whose greatest magnitude is above this, or below its reciprocal, is rescaled.
const EXTREME: f64 = 1e100;

/// 2^600, which multiplies exactly, and brings any extreme magnitude to where its square is an ordinary number.
const RESCALE: f64 = f64::from_bits((1023 + 600) << 52);

/// Normalizes `x` along axis 1 with given statistics: `(x - mean) / sqrt(var + epsilon) * gamma + beta`.
///
/// `gamma`, `beta`, `mean` and `var` are vectors with one element for each index along axis 1.
pub fn batch_norm(
    x: impl AsRef<Tensor>,
    gamma: impl AsRef<Tensor>,
    beta: impl AsRef<Tensor>,
    mean: impl AsRef<Tensor>,
    var: impl AsRef<Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    let x = x.as_ref();
    let vectors = [gamma.as_ref(), beta.as_ref(), mean.as_ref(), var.as_ref()];
    let [gamma, beta, mean, var] = vectors;
    let shape = shape_with_channels("batch_norm", x, position("batch_norm", x, 1)?, &vectors)?;
    let dtype = result_dtype(x, &vectors);
    let wide = |tensor: &Tensor, index: &[IndexVar]| tensor.at(index).cast(dtype.arithmetic());
    let scale =
        compute_dyn("scale", &shape[1], |channel| wide(gamma, channel) / (wide(var, channel) + epsilon).sqrt())?;
    compute_dyn("batch_norm", &shape, |index| {
        let channel = &index[1..2];
        ((wide(x, index) - wide(mean, channel)) * scale.at(channel) + wide(beta, channel)).cast(dtype)
    })
}

/// Normalizes `x` along its last axis: `(x - mean) / sqrt(variance + epsilon) * gamma + beta`.
///
/// The mean and the variance are taken along that axis. `gamma` and `beta` have one element for each index along it.
pub fn layer_norm(
    x: impl AsRef<Tensor>,
    gamma: impl AsRef<Tensor>,
    beta: impl AsRef<Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    let x = x.as_ref();
    let gamma = gamma.as_ref();
    let beta = beta.as_ref();
    let dtype = result_dtype(x, &[gamma, beta]);
    let lines = Lines::new("layer_norm", x, -1)?;
    let shape = shape_with_channels("layer_norm", x, lines.axis, &[gamma, beta])?;
    let moments = Moments::new(x, &lines, dtype, epsilon)?;
    compute_dyn("layer_norm", shape, |index| {
        let k = index[lines.axis];
        let normalized = moments.normalize(x.at(index), &as_exprs(&index[..lines.axis]));
        (normalized * gamma.at(k) + beta.at(k)).cast(dtype)
    })
}

/// Normalizes `x: [N, C, ...]` in `groups` groups of consecutive channels, as PyTorch's `group_norm`.
///
/// Each group of each sample has its own mean and variance. `gamma` and `beta` have one element for each channel.
pub fn group_norm(
    x: impl AsRef<Tensor>,
    groups: impl Into<Size>,
    gamma: Option<&Tensor>,
    beta: Option<&Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    let x = x.as_ref();
    let groups: Size = groups.into();
    ensure!(x.rank() >= 2, "group_norm: {x} must have an axis of samples and an axis of channels");
    let groups =
        groups.requiring(&(&groups - 1), || format!("group_norm: groups is {groups}, and must be 1 or more"))?;
    let uneven = || format!("group_norm: the channels of {x} cannot be divided into {groups} groups");
    let group_size = x.shape()[1].divided_evenly(&groups, uneven)?;
    normalize_groups("group_norm", x, &groups, &group_size, [gamma, beta], epsilon)
}

/// Normalizes each channel of each sample of `x: [N, C, ...]` by its own mean and variance.
///
/// `gamma` and `beta` have one element for each channel.
pub fn instance_norm(
    x: impl AsRef<Tensor>,
    gamma: Option<&Tensor>,
    beta: Option<&Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    let x = x.as_ref();
    ensure!(x.rank() >= 3, "instance_norm: {x} must have axes of samples, of channels and of positions");
    normalize_groups("instance_norm", x, &x.shape()[1], &1.into(), [gamma, beta], epsilon)
}

/// Normalizes `groups` runs of `group_size` channels in each sample of `x`.
fn normalize_groups(
    name: &str,
    x: &Tensor,
    groups: &Size,
    group_size: &Size,
    [gamma, beta]: [Option<&Tensor>; 2],
    epsilon: f64,
) -> Result<Tensor> {
    let vectors: Vec<&Tensor> = gamma.into_iter().chain(beta).collect();
    let dtype = result_dtype(x, &vectors);
    let shape = shape_with_channels(name, x, 1, &vectors)?;
    let grouped = reshape(x, (&shape[0], groups, group_size * element_count(&shape[2..])))?;
    let moments = Moments::new(&grouped, &Lines::new(name, &grouped, -1)?, dtype, epsilon)?;
    compute_dyn(name, shape, |index| {
        let channel = index[1];
        let mut value = moments.normalize(x.at(index), &[index[0].into(), channel / group_size]);
        if let Some(gamma) = gamma {
            value = value * gamma.at(channel);
        }
        if let Some(beta) = beta {
            value = value + beta.at(channel);
        }
        value.cast(dtype)
    })
}

/// Normalizes `x` by its root mean square along the last axis: `x / sqrt(mean(x²) + epsilon) * gamma`.
pub fn rms_norm(x: impl AsRef<Tensor>, gamma: impl AsRef<Tensor>, epsilon: f64) -> Result<Tensor> {
    let x = x.as_ref();
    let gamma = gamma.as_ref();
    let dtype = result_dtype(x, &[gamma]);
    let lines = Lines::new("rms_norm", x, -1)?;
    let rescaled = Rescaled::new(x, &lines, epsilon.sqrt())?;
    let scale = lines.compute("scale", |line| {
        let total = sum_of_squares(&lines, line, |index| rescaled.at(index));
        (1.0 / rescaled.root_mean(line, total, epsilon)).cast(working_dtype(dtype, epsilon))
    })?;
    let shape = shape_with_channels("rms_norm", x, lines.axis, &[gamma])?;
    compute_dyn("rms_norm", shape, |index| {
        (rescaled.at(index) * lines.read(&scale, index) * gamma.at(index[lines.axis])).cast(dtype)
    })
}

/// Divides `x` by its Euclidean length along `axis`, or by `epsilon` if that is greater.
pub fn l2_normalize(x: impl AsRef<Tensor>, axis: impl IntoAxis, epsilon: f64) -> Result<Tensor> {
    let x = x.as_ref();
    let dtype = x.dtype().floating();
    let lines = Lines::new("l2_normalize", x, axis)?;
    let rescaled = Rescaled::new(x, &lines, epsilon)?;
    let scale = lines.compute("scale", |line| {
        let length = sum_of_squares(&lines, line, |index| rescaled.at(index)).sqrt();
        (1.0 / length.max(rescaled.unit(line) * epsilon)).cast(working_dtype(dtype, epsilon))
    })?;
    compute_dyn("l2_normalize", x.shape(), |index| (rescaled.at(index) * lines.read(&scale, index)).cast(dtype))
}

fn result_dtype(x: &Tensor, vectors: &[&Tensor]) -> DType {
    vectors.iter().fold(x.dtype(), |dtype, vector| dtype.promote(vector.dtype())).floating()
}

/// The dtype in which elements are normalized, for a result of `dtype`.
fn working_dtype(dtype: DType, epsilon: f64) -> DType {
    if epsilon < TINY_EPSILON { DType::F64 } else { dtype.arithmetic() }
}

/// The sum of the squares of `element` along `line`, in `f64`.
fn sum_of_squares(lines: &Lines, line: &Line<'_>, element: impl FnOnce(&[IndexVar]) -> Expr) -> Expr {
    te::sum(lines.length(), |[k]| element(&line.index(k)).cast(DType::F64).pow(2))
}

/// The mean and the variance of each line, in the form in which they normalize its elements.
struct Moments {
    /// See [`Rescaled::units`].
    units: Option<Tensor>,
    /// Half of the mean is kept in two parts, so that a large mean does not swallow the differences from it.
    high: Tensor,
    low: Tensor,
    /// The factor of half of an element's difference from the mean. The whole difference of two `f32` may overflow.
    scale: Tensor,
}

impl Moments {
    /// `dtype` is that of the normalized result.
    fn new(x: &Tensor, lines: &Lines, dtype: DType, epsilon: f64) -> Result<Self> {
        let wide = working_dtype(dtype, epsilon);
        let rescaled = Rescaled::new(x, lines, epsilon.sqrt())?;
        let element = |index: &[IndexVar]| rescaled.at(index).cast(DType::F64);
        let mean =
            lines.compute("mean", |line| te::sum(lines.length(), |[k]| element(&line.index(k))) / lines.length())?;
        let scale = lines.compute("scale", |line| {
            let total = sum_of_squares(lines, line, |index| element(index) - lines.read(&mean, index));
            (2.0 / rescaled.root_mean(line, total, epsilon)).cast(wide)
        })?;
        let high = compute_dyn("half_mean", mean.shape(), |index| (mean.at(index) * 0.5).cast(wide))?;
        let low = compute_dyn("mean_rest", mean.shape(), |index| (mean.at(index) * 0.5 - high.at(index)).cast(wide))?;
        Ok(Self { units: rescaled.units, high, low, scale })
    }

    /// `(element - mean) / sqrt(variance + epsilon)`, for an element of the line at the index `outer`.
    fn normalize(&self, mut element: Expr, outer: &[Expr]) -> Expr {
        if let Some(units) = &self.units {
            element = element * units.at(outer);
        }
        let half = element.cast(self.scale.dtype()) * 0.5;
        (half - self.high.at(outer) - self.low.at(outer)) * self.scale.at(outer)
    }
}

/// A tensor in which each line is multiplied by a unit that keeps the line's squares in range.
struct Rescaled<'a> {
    x: &'a Tensor,
    lines: &'a Lines,
    /// The unit of each line, or `None` if all units are 1.
    units: Option<Tensor>,
}

impl<'a> Rescaled<'a> {
    /// `least_peak` is the magnitude of element below which `epsilon` outweighs the line.
    fn new(x: &'a Tensor, lines: &'a Lines, least_peak: f64) -> Result<Self> {
        if x.dtype() != DType::F64 {
            return Ok(Self { x, lines, units: None });
        }
        let units = lines.compute("unit", |line| {
            let peak = te::max(lines.length(), |[k]| x.at(line.index(k)).abs()).max(least_peak);
            let shrink = Expr::from(1.0 / RESCALE).cast(DType::F64);
            let grow = Expr::from(RESCALE).cast(DType::F64);
            shrink.when(peak.greater(EXTREME), grow.when(peak.less(1.0 / EXTREME), 1.0))
        })?;
        Ok(Self { x, lines, units: Some(units) })
    }

    fn at(&self, index: &[IndexVar]) -> Expr {
        match &self.units {
            Some(units) => self.x.at(index) * self.lines.read(units, index),
            None => self.x.at(index),
        }
    }

    fn unit(&self, line: &Line<'_>) -> Expr {
        match &self.units {
            Some(units) => units.at(line.outer),
            None => 1.0.into(),
        }
    }

    /// `sqrt(total / length + epsilon)` for a `total` of the line's rescaled squares, with `epsilon` rescaled to match.
    fn root_mean(&self, line: &Line<'_>, total: Expr, epsilon: f64) -> Expr {
        let unit = self.unit(line);
        // If `epsilon` were rescaled to 0, a constant line would give NaN.
        let epsilon = (&unit * epsilon * &unit).max(epsilon.min(f64::MIN_POSITIVE));
        (total / self.lines.length() + epsilon).sqrt()
    }
}
