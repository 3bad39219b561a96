//! Normalizations. Their statistics are taken in `f64`, in which no sum of `f32` squares overflows.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::{self as te, Expr, IndexVar, Size, Tensor, compute_dyn, same_size};

use crate::axes::{IntoAxis, position};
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

/// One value for each line: `scale` of the sum of the squares of `element`.
fn per_square_sum(
    lines: &Lines,
    dtype: DType,
    element: impl Fn(&[IndexVar]) -> Expr,
    scale: impl FnOnce(Expr) -> Expr,
) -> Result<Tensor> {
    lines.each("scale", |line| {
        scale(te::sum(lines.length(), |[k]| element(&line(k)).cast(DType::F64).pow(2))).cast(dtype.arithmetic())
    })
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
    let (lines, dtype) = (Lines::new("layer_norm", x, -1)?, result_dtype(x, &vectors));
    let (shape, wide) = (channels("layer_norm", x, lines.axis, &vectors)?, dtype.arithmetic());
    let mean =
        lines.each("mean", |line| te::sum(lines.length(), |[k]| x.at(line(k)).cast(DType::F64)) / lines.length())?;
    let centered = |index: &[IndexVar]| x.at(index).cast(DType::F64) - lines.of(&mean, index);
    let scale = per_square_sum(&lines, dtype, centered, |total| 1.0 / (total / lines.length() + epsilon).sqrt())?;
    // The mean in two parts, so that a large one does not swallow the differences from it.
    let high = mean.cast(wide)?;
    let low = compute_dyn("mean_rest", mean.shape(), |index| (mean.at(index) - high.at(index)).cast(wide))?;
    compute_dyn("layer_norm", shape, |index| {
        let (centered, last) =
            (x.at(index).cast(wide) - lines.of(&high, index) - lines.of(&low, index), index[lines.axis]);
        (centered * lines.of(&scale, index) * gamma.at(last) + beta.at(last)).cast(dtype)
    })
}

/// `x / sqrt(mean(x²) + epsilon) * gamma`, along the last axis.
pub fn rms_norm(x: impl AsRef<Tensor>, gamma: impl AsRef<Tensor>, epsilon: f64) -> Result<Tensor> {
    let (x, gamma) = (x.as_ref(), gamma.as_ref());
    let (lines, dtype) = (Lines::new("rms_norm", x, -1)?, result_dtype(x, &[gamma]));
    let scale =
        per_square_sum(&lines, dtype, |index| x.at(index), |total| 1.0 / (total / lines.length() + epsilon).sqrt())?;
    compute_dyn("rms_norm", channels("rms_norm", x, lines.axis, &[gamma])?, |index| {
        (x.at(index) * lines.of(&scale, index) * gamma.at(index[lines.axis])).cast(dtype)
    })
}

/// `x / max(length of x, epsilon)`, for each line along `axis`.
pub fn l2_normalize(x: impl AsRef<Tensor>, axis: impl IntoAxis, epsilon: f64) -> Result<Tensor> {
    let x = x.as_ref();
    let (lines, dtype) = (Lines::new("l2_normalize", x, axis)?, x.dtype().floating());
    let scale = per_square_sum(&lines, dtype, |index| x.at(index), |total| 1.0 / total.sqrt().max(epsilon))?;
    compute_dyn("l2_normalize", x.shape(), |index| (x.at(index) * lines.of(&scale, index)).cast(dtype))
}
