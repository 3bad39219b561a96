//! Windows and Fourier transforms. A transform is a product with a matrix of waves, so it takes quadratic time.
//!
//! The last axis of a signal has its real parts and, if its size is 2, its imaginary parts.

use std::f64::consts::TAU;

use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    one("HannWindow", "output_datatype periodic", |node| cosine_window(node, [0.5, 0.5, 0.0])),
    one("BlackmanWindow", "output_datatype periodic", |node| cosine_window(node, [0.42, 0.5, 0.08])),
    one("HammingWindow", "output_datatype periodic alpha beta", |node| {
        let (alpha, beta) = if node.is_at_least(29) { (0.54, 0.46) } else { (25.0 / 46.0, 21.0 / 46.0) };
        cosine_window(node, [node.attribute_or("alpha", alpha)?, node.attribute_or("beta", beta)?, 0.0])
    }),
    one("DFT", "axis inverse onesided", fourier_transform),
    one("STFT", "onesided", short_time_transform),
];

fn cosine_window(node: &Node<'_>, [constant, first, second]: [f64; 3]) -> Result<Tensor> {
    let length = node.size(0)?;
    let period = if node.attribute_or("periodic", true)? { length.clone() } else { &length - 1 };
    let dtype = node.dtype_or("output_datatype", DType::F32)?;
    compute("window", length, |[n]| {
        let angle = n.cast(DType::F64) * TAU / Expr::from(period).cast(DType::F64);
        (constant - angle.cos() * first + (angle * 2.0).cos() * second).cast(dtype)
    })
}

/// A transform of `length` points, which gives its first `results` values.
struct Transform {
    length: Size,
    results: Size,
    /// The sign of the waves' angle: -1 for the forward transform.
    turn: f64,
}

impl Transform {
    fn forward(length: Size, is_one_sided: bool) -> Self {
        Self { results: if is_one_sided { &length / 2 + 1 } else { length.clone() }, length, turn: -1.0 }
    }

    /// The transform along the last axis but one. Missing points are zeros, and further points are left out.
    fn apply(&self, signal: &Tensor) -> Result<Tensor> {
        require_rank(signal, 2)?;
        let (outer, last_two) = signal.shape().split_at(signal.rank() - 2);
        let points = last_two[0].at_most(&self.length);
        ensure!(matches!(last_two[1].as_usize(), Some(1 | 2)), "the last axis of {signal} must have size 1 or 2");
        let waves = compute("waves", (&points, &last_two[1], &self.results, 2), |[n, from, k, to]| {
            let phase = (n * k).cast(DType::I64) % &self.length;
            let angle = phase.cast(DType::F64) * (self.turn * TAU) / Expr::from(&self.length).cast(DType::F64);
            angle
                .cos()
                .when(from.equal(to), angle.sin() * (to - from).cast(DType::F64))
                .cast(signal.dtype().arithmetic())
        })?;
        compute_dyn("transform", [outer, &[self.results.clone(), 2.into()]].concat(), |index| {
            let (line, result) = index.split_at(outer.len());
            let term = |[n, from]: [IndexVar; 2]| {
                signal.at([line, &[n, from]].concat()) * waves.at((n, from, result[0], result[1]))
            };
            te::sum((&points, &last_two[1]), term)
        })
    }
}

fn fourier_transform(node: &Node<'_>) -> Result<Tensor> {
    let x = node.input(0)?;
    require_rank(&x, 2)?;
    let stated_axis = if node.has_input(2) {
        node.integer(2)? as isize
    } else {
        node.axis(if node.is_at_least(20) { -2 } else { 1 })?
    };
    let axis = position("transform", &x, stated_axis)?;
    let line_axis = x.rank() - 2;
    let mut signal = move_axis(&x, axis, line_axis)?;
    let is_inverse = node.flag("inverse")?;
    let is_one_sided = node.flag("onesided")?;
    let points = &x.shape()[axis];
    let default_length = if is_inverse && is_one_sided { (points - 1) * 2 } else { points.clone() };
    let length = if node.has_input(1) { node.size(1)? } else { default_length };
    if !is_inverse {
        return move_axis(&Transform::forward(length, is_one_sided).apply(&signal)?.cast(x.dtype())?, line_axis, axis);
    }

    if is_one_sided {
        // Each frequency but the lowest and the highest stands for its mirror image too.
        let half = part(&signal, line_axis, 0, points.at_most(&length / 2 + 1))?;
        signal = compute_dyn("doubled", half.shape(), |index| {
            let frequency = index[line_axis];
            half.at(index).when(frequency.equal(0) | (frequency * 2).equal(&length), half.at(index) * 2)
        })?;
    }
    let sums = Transform { length: length.clone(), results: length.clone(), turn: 1.0 }.apply(&signal)?;
    let sums = if is_one_sided { part(&sums, line_axis + 1, 0, 1)? } else { sums };
    move_axis(&topi::divide(sums, length)?.cast(x.dtype())?, line_axis, axis)
}

fn short_time_transform(node: &Node<'_>) -> Result<Tensor> {
    let signal = node.input(0)?;
    let signal = if signal.rank() == 2 { topi::expand_dims(signal, 2)? } else { signal };
    let [batch, points, parts] = signal.dims()?;
    let step = node.size(1)?;
    let window = node.optional_input(2)?;
    let length = match &window {
        Some(window) => element_count(window.shape()),
        None => node.size(3)?,
    };
    let frames = compute("frames", (batch, (points - &length) / &step + 1, &length, parts), |[b, frame, n, part]| {
        let point = signal.at((b, frame * &step + n, part));
        window.map_or(point.clone(), |window| point * window.at(n))
    })?;
    Transform::forward(length, node.attribute_or("onesided", true)?).apply(&frames)?.cast(signal.dtype())
}
