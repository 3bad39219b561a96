//! Normalizations. Their statistics are taken in `f64`, in which no sum of `f32` squares overflows.
//! `f64` has nothing wider, so its lines are rescaled first.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::{self as te, Expr, IndexVar, Size, Tensor, compute_dyn, same_size};

use crate::lines::Lines;

/// The size of `x` along `axis`, which each of `vectors` must have.
pub(crate) fn channels(operator: &str, x: &Tensor, axis: usize, vectors: &[&Tensor]) -> Result<Vec<Size>> {
    let mut shape = x.shape().to_vec();
    for vector in vectors {
        let mismatch = || format!("{operator}: {vector} must have one element for each index along axis {axis} of {x}");
        ensure!(vector.rank() == 1, "{}", mismatch());
        shape[axis] = same_size(&shape[axis], &vector.shape()[0], mismatch)?;
    }
    Ok(shape)
}

fn result_dtype(x: &Tensor, vectors: &[&Tensor]) -> DType {
    vectors.iter().fold(x.dtype(), |dtype, vector| dtype.promote(vector.dtype())).floating()
}

/// With a smaller `epsilon`, the factor that normalizes a line may overflow `f32`.
const TINY_EPSILON: f64 = 1e-30;

/// A line of `f64` whose peak is above this, or below its reciprocal, is rescaled.
const EXTREME: f64 = 1e100;

/// 2^600, which multiplies exactly, and brings any extreme peak to where its square is an ordinary number.
const RESCALE: f64 = f64::from_bits((1023 + 600) << 52);

/// The lines of a tensor, each times a unit that keeps its squares in range.
struct Rescaled<'a> {
    x: &'a Tensor,
    lines: Lines,
    /// `None` if all are 1.
    units: Option<Tensor>,
    /// The dtype in which elements are normalized.
    wide: DType,
}

impl<'a> Rescaled<'a> {
    /// `floor` is the size of element below which `epsilon` outweighs the line.
    fn new(x: &'a Tensor, lines: Lines, dtype: DType, epsilon: f64, floor: f64) -> Result<Self> {
        let unit = |line: &dyn Fn(IndexVar) -> Vec<IndexVar>| {
            let peak = te::max(lines.length(), |[k]| x.at(line(k)).abs()).max(floor);
            let unit = |value: f64| Expr::from(value).cast(DType::F64);
            unit(1.0 / RESCALE).when(peak.greater(EXTREME), unit(RESCALE).when(peak.less(1.0 / EXTREME), 1.0))
        };
        let units = (x.dtype() == DType::F64).then(|| lines.each("unit", unit)).transpose()?;
        Ok(Self { x, lines, units, wide: if epsilon < TINY_EPSILON { DType::F64 } else { dtype.arithmetic() } })
    }

    fn at(&self, index: &[IndexVar]) -> Expr {
        let element = self.x.at(index);
        self.units.as_ref().map_or(element.clone(), |units| element * self.lines.of(units, index))
    }

    /// One value for each line: `scale` of the sum of the squares of `element`, and of the line's unit.
    fn scales(&self, element: impl Fn(&[IndexVar]) -> Expr, scale: impl FnOnce(Expr, Expr) -> Expr) -> Result<Tensor> {
        compute_dyn("scale", self.lines.outer_shape(), |outer| {
            let total =
                te::sum(self.lines.length(), |[k]| element(&self.lines.index(outer, k)).cast(DType::F64).pow(2));
            scale(total, self.units.as_ref().map_or(1.0.into(), |units| units.at(outer))).cast(self.wide)
        })
    }

    /// For each line, `numerator / sqrt(mean(element²) + epsilon)`.
    fn over_rms(&self, numerator: f64, element: impl Fn(&[IndexVar]) -> Expr, epsilon: f64) -> Result<Tensor> {
        self.scales(element, |total, unit| {
            // If `epsilon` were rescaled to 0, a constant line would give NaN.
            let epsilon = (&unit * epsilon * &unit).max(epsilon.min(f64::MIN_POSITIVE));
            numerator / (total / self.lines.length() + epsilon).sqrt()
        })
    }
}

/// `(x - mean) / sqrt(var + epsilon) * gamma + beta` along axis 1, with given statistics.
pub fn batch_norm(
    x: impl AsRef<Tensor>,
    gamma: impl AsRef<Tensor>,
    beta: impl AsRef<Tensor>,
    mean: impl AsRef<Tensor>,
    var: impl AsRef<Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    let (x, vectors @ [gamma, beta, mean, var]) =
        (x.as_ref(), [gamma.as_ref(), beta.as_ref(), mean.as_ref(), var.as_ref()]);
    let (shape, dtype) =
        (channels("batch_norm", x, position("batch_norm", x, 1)?, &vectors)?, result_dtype(x, &vectors));
    let wide = |tensor: &Tensor, index: &[IndexVar]| tensor.at(index).cast(dtype.arithmetic());
    let scale = compute_dyn("scale", &shape[1], |c| wide(gamma, c) / (wide(var, c) + epsilon).sqrt())?;
    compute_dyn("batch_norm", &shape, |index| {
        let c = &index[1..2];
        ((wide(x, index) - wide(mean, c)) * scale.at(c) + wide(beta, c)).cast(dtype)
    })
}

/// `(x - mean) / sqrt(variance + epsilon) * gamma + beta`, with the statistics of each line along the last axis.
pub fn layer_norm(
    x: impl AsRef<Tensor>,
    gamma: impl AsRef<Tensor>,
    beta: impl AsRef<Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    let (x, vectors @ [gamma, beta]) = (x.as_ref(), [gamma.as_ref(), beta.as_ref()]);
    let dtype = result_dtype(x, &vectors);
    let rescaled = Rescaled::new(x, Lines::new("layer_norm", x, -1)?, dtype, epsilon, epsilon.sqrt())?;
    let (lines, wide) = (&rescaled.lines, rescaled.wide);
    let shape = channels("layer_norm", x, lines.axis, &vectors)?;
    let mean = lines
        .each("mean", |line| te::sum(lines.length(), |[k]| rescaled.at(&line(k)).cast(DType::F64)) / lines.length())?;
    // Halves are subtracted, since the difference of two `f32` may overflow; the scale makes up for it.
    let scale =
        rescaled.over_rms(2.0, |index| rescaled.at(index).cast(DType::F64) - lines.of(&mean, index), epsilon)?;
    // The mean in two parts, so that a large one does not swallow the differences from it.
    let high = compute_dyn("half_mean", mean.shape(), |index| (mean.at(index) * 0.5).cast(wide))?;
    let low = compute_dyn("mean_rest", mean.shape(), |index| (mean.at(index) * 0.5 - high.at(index)).cast(wide))?;
    compute_dyn("layer_norm", shape, |index| {
        let (half, last) = (rescaled.at(index).cast(wide) * 0.5, index[lines.axis]);
        let centered = half - lines.of(&high, index) - lines.of(&low, index);
        (centered * lines.of(&scale, index) * gamma.at(last) + beta.at(last)).cast(dtype)
    })
}

/// `x / sqrt(mean(x²) + epsilon) * gamma`, along the last axis.
pub fn rms_norm(x: impl AsRef<Tensor>, gamma: impl AsRef<Tensor>, epsilon: f64) -> Result<Tensor> {
    let (x, gamma) = (x.as_ref(), gamma.as_ref());
    let dtype = result_dtype(x, &[gamma]);
    let rescaled = Rescaled::new(x, Lines::new("rms_norm", x, -1)?, dtype, epsilon, epsilon.sqrt())?;
    let (lines, scale) = (&rescaled.lines, rescaled.over_rms(1.0, |index| rescaled.at(index), epsilon)?);
    compute_dyn("rms_norm", channels("rms_norm", x, lines.axis, &[gamma])?, |index| {
        (rescaled.at(index) * lines.of(&scale, index) * gamma.at(index[lines.axis])).cast(dtype)
    })
}

/// `x / max(length of x, epsilon)`, for each line along `axis`.
pub fn l2_normalize(x: impl AsRef<Tensor>, axis: impl IntoAxis, epsilon: f64) -> Result<Tensor> {
    let (x, dtype) = (x.as_ref(), x.as_ref().dtype().floating());
    let rescaled = Rescaled::new(x, Lines::new("l2_normalize", x, axis)?, dtype, epsilon, epsilon)?;
    let scale = rescaled.scales(|index| rescaled.at(index), |total, unit| 1.0 / total.sqrt().max(unit * epsilon))?;
    compute_dyn("l2_normalize", x.shape(), |index| (rescaled.at(index) * rescaled.lines.of(&scale, index)).cast(dtype))
}
