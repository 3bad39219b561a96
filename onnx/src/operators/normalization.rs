//! Softmax, and the operators that normalize by statistics.

use super::layout::as_matrix;
use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    one("Softmax", "axis", |node| along_lines(node, topi::softmax)),
    one("LogSoftmax", "axis", |node| along_lines(node, log_softmax)),
    one("Hardmax", "axis", |node| along_lines(node, hardmax)),
    many("BatchNormalization", "epsilon momentum spatial training_mode", batch_norm),
    many("LayerNormalization", "axis epsilon stash_type", |node| {
        layer_norm(node, &node.input(0)?, &node.input(1)?, node.optional_input(2)?, epsilon(node)?)
    }),
    one("RMSNormalization", "axis epsilon stash_type", |node| {
        rms_norm(node, &node.input(0)?, &node.input(1)?, epsilon(node)?)
    }),
    // ONNX Runtime has this operator in the default domain.
    one("SimplifiedLayerNormalization", "axis epsilon stash_type", |node| {
        rms_norm(node, &node.input(0)?, &node.input(1)?, epsilon(node)?)
    }),
    one("InstanceNormalization", "epsilon", |node| {
        topi::instance_norm(node.input(0)?, Some(&node.input(1)?), Some(&node.input(2)?), epsilon(node)?)
    }),
    one("GroupNormalization", "epsilon num_groups stash_type", group_norm),
    one("MeanVarianceNormalization", "axes epsilon", |node| {
        let x = node.input(0)?;
        let axes = node.attribute_or("axes", vec![0_isize, 2, 3])?;
        let moments = Moments::new(&x, &positions("normalize", &x, (!axes.is_empty()).then_some(axes))?)?;
        let epsilon = node.attribute_or("epsilon", 1e-9)?;
        zip([&moments.deviations, &moments.variance], |[deviation, variance]| {
            (deviation / (variance.sqrt() + epsilon)).cast(x.dtype())
        })
    }),
    one("LpNormalization", "axis p", unit_norm),
    one("LRN", "alpha beta bias size", local_response_norm),
];

fn epsilon(node: &Node<'_>) -> Result<f64> {
    node.attribute_or("epsilon", 1e-5)
}

/// Before opset 13, a line is all axes from `axis` on.
fn along_lines(node: &Node<'_>, function: fn(Tensor, usize) -> Result<Tensor>) -> Result<Tensor> {
    let x = node.input(0)?;
    let axis = position("softmax", &x, node.axis(if node.is_at_least(13) { -1 } else { 1 })?)?;
    if node.is_at_least(13) || axis + 1 == x.rank() {
        return function(x, axis);
    }
    topi::reshape(function(as_matrix(&x, axis as isize)?, 1)?, x.shape())
}

/// The greatest element adds exactly 1 to the total of its line. That 1 is kept apart, since ONNX asks for the digits of a
/// log-probability near 0, which the total would round away.
pub(super) fn log_softmax(x: Tensor, axis: usize) -> Result<Tensor> {
    let wide = widened(&x)?;
    let peaks = reduce(&wide, Reducer::Max, &[axis], true)?;
    let shifted = zip([&wide, &peaks], |[value, peak]| value - peak.with_slopes([]))?;
    let is_peak = map(&shifted, |value| value.equal(0).cast(wide.dtype()))?;
    let others = topi::sum(zip([&shifted, &is_peak], |[value, is_peak]| value.exp() - is_peak)?, axis, true)?;
    let ties = topi::sum(is_peak, axis, true)?;
    let log_totals = zip([&others, &ties], |[others, ties]| (others + (ties - 1)).log1p())?;
    zip([&shifted, &log_totals], |[value, log_total]| (value - log_total).cast(x.dtype()))
}

fn hardmax(x: Tensor, axis: usize) -> Result<Tensor> {
    let winners = topi::argmax(&x, axis, true)?;
    compute_dyn("hardmax", x.shape(), |index| {
        winners.at(with_element::<Expr, _>(index, axis, 0)).equal(index[axis]).cast(x.dtype())
    })
}

/// The statistics of a widened tensor along some axes, which stay with size 1.
struct Moments {
    mean: Tensor,
    deviations: Tensor,
    variance: Tensor,
}

impl Moments {
    fn new(x: &Tensor, axes: &[usize]) -> Result<Self> {
        let mean = topi::mean(widened(x)?, axes, true)?;
        let deviations = topi::subtract(x, &mean)?;
        Ok(Self { variance: topi::mean(topi::square(&deviations)?, axes, true)?, mean, deviations })
    }
}

fn batch_norm(node: &Node<'_>) -> Result<Vec<Tensor>> {
    let x = node.input(0)?;
    ensure!(node.attribute_or("spatial", true)?, "`spatial` = 0 is not supported");
    let normalize = |mean: &Tensor, variance: &Tensor| {
        topi::batch_norm(&x, node.input(1)?, node.input(2)?, mean, variance, epsilon(node)?)?.cast(x.dtype())
    };
    if !node.flag("training_mode")? {
        return Ok(vec![normalize(&node.input(3)?, &node.input(4)?)?]);
    }
    let moments = Moments::new(&x, &(0..x.rank()).filter(|&axis| axis != 1).collect::<Vec<_>>())?;
    let mean = flattened(&moments.mean)?;
    let variance = flattened(&moments.variance)?;
    let momentum: f64 = node.attribute_or("momentum", 0.9)?;
    let moved = |old: Tensor, new: &Tensor| {
        zip([&old, new], |[old, new]| (old * momentum + new * (1.0 - momentum)).cast(old.dtype()))
    };
    Ok(vec![normalize(&mean, &variance)?, moved(node.input(3)?, &mean)?, moved(node.input(4)?, &variance)?])
}

/// The axes from the node's `axis` on.
fn last_axes(node: &Node<'_>, x: &Tensor) -> Result<Vec<usize>> {
    Ok((position("normalize", x, node.axis(-1)?)?..x.rank()).collect())
}

/// Whether `vector` has an element for each index along the only one of the last `axes` of `x`.
fn is_along_last_axis(vector: &Tensor, x: &Tensor, axes: &[usize]) -> bool {
    axes.len() == 1 && vector.shape() == &x.shape()[x.rank() - 1..]
}

/// The result, the mean, and the inverse of the standard deviation.
pub(super) fn layer_norm(
    node: &Node<'_>,
    x: &Tensor,
    scale: &Tensor,
    bias: Option<Tensor>,
    epsilon: f64,
) -> Result<Vec<Tensor>> {
    let axes = last_axes(node, x)?;
    let bias = bias.map_or_else(|| topi::full(scale.shape(), 0, scale.dtype()), Ok)?;
    let is_plain = is_along_last_axis(scale, x, &axes) && is_along_last_axis(&bias, x, &axes);
    let plain_result = is_plain.then(|| topi::layer_norm(x, scale, &bias, epsilon)?.cast(x.dtype())).transpose()?;
    if let Some(result) = plain_result.clone().filter(|_| !node.has_output(1) && !node.has_output(2)) {
        return Ok(vec![result]);
    }
    let Moments { mean, deviations, variance } = Moments::new(x, &axes)?;
    let factor = topi::rsqrt(topi::add(variance, epsilon)?)?;
    let result = zip([&deviations, &factor, scale, &bias], |[deviation, factor, scale, bias]| {
        (deviation * factor * scale + bias).cast(x.dtype())
    })?;
    let stashed = node.dtype_or("stash_type", DType::F32)?;
    Ok(vec![plain_result.unwrap_or(result), mean.cast(stashed)?, factor.cast(stashed)?])
}

pub(super) fn rms_norm(node: &Node<'_>, x: &Tensor, scale: &Tensor, epsilon: f64) -> Result<Tensor> {
    let axes = last_axes(node, x)?;
    if is_along_last_axis(scale, x, &axes) {
        return topi::rms_norm(x, scale, epsilon)?.cast(scale.dtype());
    }
    let mean_square = topi::mean(topi::square(widened(x)?)?, axes, true)?;
    zip([x, &mean_square, scale], |[x, mean_square, scale]| {
        (x / (mean_square + epsilon).sqrt() * scale).cast(scale.dtype())
    })
}

/// Before opset 21, the scale and the bias have an element for each group, and not for each channel.
fn group_norm(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    require_rank(&x, 2)?;
    let groups: usize = node.attribute("num_groups")?;
    let for_channels = |vector: Tensor| {
        if vector.shape() == [groups.into()] { topi::repeat(vector, &x.shape()[1] / groups, 0) } else { Ok(vector) }
    };
    topi::group_norm(
        &x,
        groups,
        Some(&for_channels(node.input(1)?)?),
        Some(&for_channels(node.input(2)?)?),
        epsilon(node)?,
    )
}

fn unit_norm(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let wide = widened(&x)?;
    let norms = match node.attribute_or("p", 2_i64)? {
        1 => topi::sum(topi::abs(wide)?, node.axis(-1)?, true)?,
        2 => topi::sqrt(topi::sum(topi::square(wide)?, node.axis(-1)?, true)?)?,
        order => bail!("`p` is {order}, and must be 1 or 2"),
    };
    zip([&x, &norms], |[x, norm]| (x / norm).when(norm.not_equal(0), 0).cast(x.dtype()))
}

fn local_response_norm(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    require_rank(&x, 2)?;
    let width: usize = node.attribute("size")?;
    let factor = node.attribute_or("alpha", 1e-4)? / width as f64;
    let exponent = node.attribute_or("beta", 0.75)?;
    let bias = node.attribute_or("bias", 1.0)?;
    compute_dyn("response", x.shape(), |index| {
        let squares = te::sum(width, |[k]| {
            let channel = index[1] + k - width.saturating_sub(1) / 2;
            let is_inside = channel.greater_equal(0) & channel.less(&x.shape()[1]);
            x.at(with_element::<Expr, _>(index, 1, channel)).cast(x.dtype().arithmetic()).pow(2).when(is_inside, 0)
        });
        (x.at(index) / (squares * factor + bias).pow(exponent)).cast(x.dtype())
    })
}
