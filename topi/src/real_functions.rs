//! Functions of real numbers, as formulas over the operations that every backend has as vector code.
//!
//! Each formula avoids overflow on the way to a finite result, and cancellation near 0. Its operand is an `f32` or an
//! `f64`, which [`apply`] sees to. Signs are chosen by selects and not by bits, so gradients of every order flow.

use std::f64::consts::{FRAC_PI_2, LN_2, LOG2_E, LOG10_2, LOG10_E, PI, SQRT_2};

use tenweft_abi::DType;
use tenweft_te::Expr;

/// From here on `exp(-x)` is lost beside `exp(x)`, and so is 1 beside `exp(x / 2)`. `exp(x)` is still an `f32`.
const LARGE_EXPONENT: f64 = 80.0;
/// From here on 1 is lost beside `x * x`, even in `f64`.
const LARGE_ROOT: f64 = (1 << 28) as f64;

/// `formula` of `x`, in the dtype that `exp` would give. A literal gives the literal `exact(x)`.
pub(crate) fn apply(x: &Expr, formula: fn(&Expr) -> Expr, exact: fn(f64) -> f64) -> Expr {
    match x.as_literal() {
        Some(number) => exact(number.to_f64()).into(),
        None => held_as(&formula(&widened(x)), x.dtype().floating()),
    }
}

/// `x` as the `f32` or `f64` that its arithmetic is done in. Comparisons then keep all the digits of their constants.
fn widened(x: &Expr) -> Expr {
    x.cast(x.dtype().floating().arithmetic())
}

/// `x` with the float `dtype`. Unlike a cast, this does not round to `f16` or `bf16`.
fn held_as(x: &Expr, dtype: DType) -> Expr {
    Expr::or_fault(|| x.promoted(dtype))
}

/// `abs(x)`, except that either zero stays as it is, and has the slope 1.
fn magnitude(x: &Expr) -> Expr {
    negated_if_negative(x, x)
}

fn negated_if_negative(value: &Expr, x: &Expr) -> Expr {
    (-value).when(x.less(0), value)
}

/// Whether a float's sign is set, as that of -0.0 is.
fn has_sign(x: &Expr) -> Expr {
    x.bitcast(x.dtype().signed()).less(0)
}

/// How `f32` or `f64` encodes a number.
struct Encoding {
    dtype: DType,
    fraction_bits: i32,
    /// What is added to an exponent before it is stored.
    bias: i32,
}

impl Encoding {
    fn of(x: &Expr) -> Self {
        match x.dtype() {
            DType::F64 => Self { dtype: DType::F64, fraction_bits: 52, bias: 1023 },
            _ => Self { dtype: DType::F32, fraction_bits: 23, bias: 127 },
        }
    }

    /// 2 to the power of a whole `exponent`, which must give a normal number.
    fn power_of_two(&self, exponent: &Expr) -> Expr {
        // From 2^fraction_bits on, floats are 1 apart, so the sum has the biased exponent in its lowest bits.
        let biased = exponent + (2.0_f64.powi(self.fraction_bits) + f64::from(self.bias));
        (biased.bitcast(self.dtype.unsigned()) << self.fraction_bits).bitcast(self.dtype)
    }

    /// `[n, m]` with `x = 2^n * m` and `m` within a factor of `sqrt(2)` of 1. Unless `x` is positive and finite, `m` is `x`.
    fn split(&self, x: &Expr) -> [Expr; 2] {
        let integer = self.dtype.signed();
        let is_subnormal = x.less(2.0_f64.powi(1 - self.bias));
        let bits = (x * 2.0_f64.powi(self.fraction_bits)).when(&is_subnormal, x).bitcast(integer);
        let least_bits = Expr::from(SQRT_2 / 2.0).cast(self.dtype).bitcast(integer);
        let exponent = (&bits - least_bits) >> self.fraction_bits;
        let mantissa = (bits - (&exponent << self.fraction_bits)).bitcast(self.dtype);
        let exponent = (&exponent - self.fraction_bits).when(is_subnormal, &exponent);
        [exponent.cast(self.dtype), mantissa.when(x.greater(0) & x.less(f64::INFINITY), x)]
    }
}

pub(crate) fn log2(x: &Expr) -> Expr {
    let [exponent, mantissa] = Encoding::of(x).split(x);
    (exponent + mantissa.log() * LOG2_E).with_slopes([(x, LOG2_E / x)])
}

pub(crate) fn log10(x: &Expr) -> Expr {
    // The first part of log10(2) is so short that its product with any exponent is exact.
    const HIGH: f64 = 1233.0 / 4096.0;
    const LOW: f64 = 4.605_038_981_195_214e-6;
    const { assert!(HIGH + LOW == LOG10_2) };
    let [exponent, mantissa] = Encoding::of(x).split(x);
    (&exponent * HIGH + (exponent * LOW + mantissa.log() * LOG10_E)).with_slopes([(x, LOG10_E / x)])
}

pub(crate) fn exp2(x: &Expr) -> Expr {
    let encoding = Encoding::of(x);
    // The power of two is made of two normal factors, whose product may be subnormal or infinite.
    let limit = 2 * (encoding.bias - 1);
    let limited = x.max(-limit).min(limit);
    let whole = limited.round();
    let half = (&whole * 0.5).round();
    let y = ((limited - &whole) * LN_2).exp() * encoding.power_of_two(&half) * encoding.power_of_two(&(whole - half));
    y.with_slopes([(x, &y * LN_2)])
}

pub(crate) fn sinh(x: &Expr) -> Expr {
    plain_sinh(x).with_slopes([(x, plain_cosh(x))])
}

pub(crate) fn cosh(x: &Expr) -> Expr {
    plain_cosh(x).with_slopes([(x, plain_sinh(x))])
}

/// Whether `x` is large, and what to take the exponential of: half of a large magnitude, so that nothing overflows early.
fn hyperbolic_exponent(x: &Expr) -> [Expr; 2] {
    let size = magnitude(x);
    let is_large = size.greater(LARGE_EXPONENT);
    let exponent = (&size * 0.5).when(&is_large, &size);
    [is_large, exponent]
}

fn plain_sinh(x: &Expr) -> Expr {
    let [is_large, exponent] = hyperbolic_exponent(x);
    let t = exponent.expm1();
    let size = (&t * 0.5 * &t).when(is_large, (&t + &t / (&t + 1.0)) * 0.5);
    negated_if_negative(&size, x)
}

fn plain_cosh(x: &Expr) -> Expr {
    let [is_large, exponent] = hyperbolic_exponent(x);
    let power = exponent.exp();
    (&power * 0.5 * &power).when(is_large, &power * 0.5 + 0.5 / &power)
}

pub(crate) fn asinh(x: &Expr) -> Expr {
    let size = magnitude(x);
    let is_large = size.greater(LARGE_ROOT);
    let root = size.when(&is_large, (&size * &size + 1.0).sqrt());
    // The result is `log(size + root)`, and `root - 1` is `size² / (root + 1)`.
    let logarithm = (&size - 1.0).when(&is_large, &size * (1.0 + &size / (&root + 1.0))).log1p();
    negated_if_negative(&(&logarithm + LN_2).when(is_large, &logarithm), x).with_slopes([(x, 1.0 / root)])
}

pub(crate) fn acosh(x: &Expr) -> Expr {
    let excess = Expr::from(f64::NAN).when(x.less(1), x - 1.0);
    let is_large = x.greater(LARGE_ROOT);
    let root = x.when(&is_large, (&excess * (x + 1.0)).sqrt());
    let logarithm = excess.when(&is_large, &excess + &root).log1p();
    (&logarithm + LN_2).when(is_large, &logarithm).with_slopes([(x, 1.0 / root)])
}

pub(crate) fn atanh(x: &Expr) -> Expr {
    let size = magnitude(x);
    let value = ((&size + &size) / (1.0 - &size)).log1p() * 0.5;
    negated_if_negative(&value, x).with_slopes([(x, 1.0 / ((1.0 - x) * (1.0 + x)))])
}

/// `x - tanh(x)`.
pub(crate) fn tanhshrink(x: &Expr) -> Expr {
    // Up to 2, the difference comes from Lambert's continued fraction `tanh(x) = x / (1 + x² / (3 + x² / (5 + ...)))`.
    let last_term = if x.dtype() == DType::F64 { 25 } else { 15 };
    let square = x * x;
    let mut numerator = Expr::from(last_term);
    let mut denominator = Expr::from(1);
    for term in (3..last_term).step_by(2).rev() {
        let next_numerator = &numerator * term + &square * denominator;
        denominator = numerator;
        numerator = next_numerator;
    }
    let rest = square * denominator;
    let near_zero = x * (&rest / (numerator + &rest));
    let tanh = x.tanh();
    near_zero.when(x.abs().less(2), x - &tanh).with_slopes([(x, &tanh * &tanh)])
}

/// The angle of the point `(x, y)`. The operands may have any dtypes.
pub(crate) fn atan2(y: &Expr, x: &Expr) -> Expr {
    if let (Some(y_number), Some(x_number)) = (y.as_literal(), x.as_literal()) {
        return y_number.to_f64().atan2(x_number.to_f64()).into();
    }
    let dtype = y.true_divide(x).dtype();
    let [y, x] = [y, x].map(|operand| widened(&held_as(operand, dtype)));
    let height = y.abs();
    let width = x.abs();
    let longer = height.max(&width).with_slopes([]);
    let is_origin = longer.equal(0);
    // Two zeros lie on an axis, and two infinities on a diagonal.
    let ratio = (!&is_origin).when(height.equal(&width), height.min(&width) / &longer);
    let in_octant = ratio.atan();
    let in_quadrant = (FRAC_PI_2 - &in_octant).when(height.greater(&width), &in_octant);
    let in_half = (PI - &in_quadrant).when(has_sign(&x), &in_quadrant);
    let angle = (-&in_half).when(has_sign(&y), &in_half);

    // The slopes are `x / (x² + y²)` and `-y / (x² + y²)`. Scaling keeps the squares in range.
    let [unit_y, unit_x] = [&y, &x].map(|side| side / &longer);
    let squares = &unit_y * &unit_y + &unit_x * &unit_x;
    let slope = |side: Expr| Expr::from(0.0).when(&is_origin, side / &squares / &longer);
    held_as(&angle.with_slopes([(&y, slope(unit_x)), (&x, slope(-unit_y))]), dtype)
}

/// The remainder that has the sign of `a`. The operands may have any dtypes.
pub(crate) fn fmod(a: &Expr, b: &Expr) -> Expr {
    let floored = a % b;
    if floored.check().is_err() {
        return floored;
    }
    if let (Some(a), Some(b)) = (a.as_literal(), b.as_literal()) {
        if floored.dtype().is_float() {
            return (a.to_f64() % b.to_f64()).into();
        }
        let remainder = a.to_i128().checked_rem(b.to_i128()).unwrap_or(0);
        return if remainder < 0 { (remainder as i64).into() } else { (remainder as u64).into() };
    }
    if floored.dtype().is_float() {
        let [a, b] = [a, b].map(|operand| held_as(operand, floored.dtype()));
        return negated_if_negative(&(magnitude(&a) % b.abs()), &a);
    }
    (&floored - b).when(floored.not_equal(0) & (a.less(0) ^ b.less(0)), &floored)
}
