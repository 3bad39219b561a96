//! Sums of exponentials that carry their own peak, so that one pass finds both.
//!
//! The tuple `(m, a, b, ...)` stands for the sums `a * exp(m)`, `b * exp(m)` and so on, of terms whose greatest exponent is `m`.
//! A term `w * exp(s)` is the tuple `(s, w * exp(s - s))`. Two tuples are added after both are brought to the greater peak.
//!
//! A peak that is not finite counts as 0 there. So a row that a mask hides has sums of 0, and not of NaN.

use std::hash::Hash;

use tenweft_abi::{DType, Scalar};

use crate::code::{Builder, Kind, Value};
use crate::op::Op;
use crate::stage::{Body, Combiner, Read};

/// Adds the `f32` that is `peak` if that is finite, and else 0.
fn finite_or_zero<R: Clone + Eq + Hash>(builder: &mut Builder<R>, peak: Value) -> Value {
    let magnitude = builder.apply(Op::Abs, DType::F32, &[peak]);
    let infinity = builder.push(DType::F32, Kind::Constant(Scalar::Float(f64::INFINITY)));
    let is_finite = builder.apply(Op::Lt, DType::Bool, &[magnitude, infinity]);
    let zero = builder.push(DType::F32, Kind::Constant(Scalar::Float(0.0)));
    builder.apply(Op::Select, DType::F32, &[is_finite, peak, zero])
}

/// Adds `exp(exponent)`, relative to `peak`.
pub(crate) fn exponential<R: Clone + Eq + Hash>(builder: &mut Builder<R>, exponent: Value, peak: Value) -> Value {
    exponential_by(Op::Exp, builder, exponent, peak)
}

/// The same, with `op` for `exp`.
pub fn exponential_by<R: Clone + Eq + Hash>(op: Op, builder: &mut Builder<R>, exponent: Value, peak: Value) -> Value {
    let shift = finite_or_zero(builder, peak);
    let difference = builder.apply(Op::Sub, DType::F32, &[exponent, shift]);
    builder.apply(op, DType::F32, &[difference])
}

/// The node of `body` that is the [`exponential`] of `exponent` relative to itself, if there is one.
pub(crate) fn find_exponential(body: &Body, exponent: Value) -> Option<Value> {
    let mut builder: Builder<Read> = Builder::default();
    let mut copies = Vec::new();
    for node in &body.nodes {
        copies.push(builder.copy_unchanged(node, &copies));
    }
    let wanted = exponential(&mut builder, copies[exponent.0], copies[exponent.0]);
    copies.iter().position(|&copy| copy == wanted).map(Value)
}

/// The combiner of a peak and so many `sums`.
pub(crate) fn combiner(sums: usize) -> Combiner {
    let length = 1 + sums;
    let mut builder = Builder::default();
    let arguments: Vec<Value> =
        (0..2 * length).map(|position| builder.push(DType::F32, Kind::Read(position))).collect();
    let (first, second) = arguments.split_at(length);

    let peak = builder.apply(Op::Max, DType::F32, &[first[0], second[0]]);
    let first_scale = exponential(&mut builder, first[0], peak);
    let second_scale = exponential(&mut builder, second[0], peak);
    let mut results = vec![peak];
    for position in 1..length {
        let scaled_second = builder.apply(Op::Mul, DType::F32, &[second[position], second_scale]);
        results.push(builder.apply(Op::Fma, DType::F32, &[first[position], first_scale, scaled_second]));
    }
    let mut identity = vec![Scalar::Float(0.0); length];
    identity[0] = Scalar::Float(f64::NEG_INFINITY);
    Combiner { code: builder.finish(results), identity }
}
