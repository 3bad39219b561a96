//! Operators that map each element, with broadcasting. Index statements call the same formulas on scalars.

use std::f64::consts::FRAC_1_SQRT_2;

use tenweft_abi::{DType, Result};
use tenweft_te::{Expr, Operand, Tensor, elementwise};

use crate::table::Formula;

/// Defines each operator's function, and its entry in the table.
macro_rules! formulas {
    ($($(#[$doc:meta])* $name:ident($($operand:ident $(= $default:literal)?),+) $(as $alias:literal)? = $value:expr;)+) => {
        $(
            $(#[$doc])*
            pub fn $name($($operand: impl Into<Operand>),+) -> Result<Tensor> {
                elementwise(stringify!($name), &[$($operand.into()),+], scalar::$name)
            }
        )+

        mod scalar {
            use super::*;

            $(pub fn $name(operands: &[Expr]) -> Expr {
                let [$($operand),+] = operands else { unreachable!("the table checks the number of operands") };
                $value
            })+
        }

        pub(crate) static FORMULAS: &[Formula] = &[$(Formula {
            name: [$($alias,)? stringify!($name)][0],
            parameters: &[$((stringify!($operand), [$(Some($default),)? None][0])),+],
            value: scalar::$name,
        }),+];
    };
}

fn truth(x: &Expr) -> Expr {
    x.cast(DType::Bool)
}

fn logistic(x: &Expr) -> Expr {
    let value = 1.0 / (1.0 + (-x.floating()).exp());
    // Twice, so that the second derivative does not go through an `exp` that overflows either.
    (0..2).fold(value.clone(), |own, _| value.with_slopes([(x, &own * (1.0 - &own))]))
}

/// `x`, raised to `min`. Unlike `maximum`, it gives `x` all of the gradient at a tie.
pub(crate) fn at_least(x: &Expr, min: &Expr) -> Expr {
    x.max(min).with_slopes([(x, !x.less(min)), (min, x.less(min))])
}

/// `x`, lowered to `max`.
pub(crate) fn at_most(x: &Expr, max: &Expr) -> Expr {
    x.min(max).with_slopes([(x, !x.greater(max)), (max, x.greater(max))])
}

formulas! {
    /// `e` to the power `x`.
    exp(x) = x.exp();
    /// The natural logarithm.
    log(x) = x.log();
    /// `log(1 + x)`, accurate near 0.
    log1p(x) = x.log1p();
    /// `exp(x) - 1`, accurate near 0.
    expm1(x) = x.expm1();
    /// The square root.
    sqrt(x) = x.sqrt();
    /// `1 / sqrt(x)`.
    rsqrt(x) = 1.0 / x.sqrt();
    /// The absolute value.
    abs(x) = x.abs();
    /// `x`, with no gradient.
    stop_gradient(x) = x.with_slopes([]);
    /// `-x`.
    negative(x) = -x;
    /// -1, 0 or 1, or NaN for NaN.
    sign(x) = Expr::from(true).when(x.greater(0), Expr::from(-1).cast(x.dtype()).when(x.less(0), x)).with_slopes([]);
    /// Rounds down.
    floor(x) = x.floor();
    /// Rounds up.
    ceil(x) = x.ceil();
    /// Rounds to the nearest whole number, and a tie to the even one.
    round(x) = x.round();
    /// Rounds toward 0.
    trunc(x) = x.trunc();
    /// The sine.
    sin(x) = x.sin();
    /// The cosine.
    cos(x) = x.cos();
    /// The tangent.
    tan(x) = x.tan();
    /// The arcsine.
    asin(x) = x.asin();
    /// The arccosine.
    acos(x) = x.acos();
    /// The arctangent.
    atan(x) = x.atan();
    /// The error function.
    erf(x) = x.erf();
    /// Whether `x` is NaN.
    isnan(x) = x.not_equal(x);
    /// Whether `x` is infinite.
    isinf(x) = x.abs().equal(f64::INFINITY);
    /// `a` where `condition` is not 0, else `b`. The text language calls it `where`.
    select(condition, a, b) as "where" = a.when(condition, b);

    /// `a + b`.
    add(a, b) = a + b;
    /// `a - b`.
    subtract(a, b) = a - b;
    /// `a * b`.
    multiply(a, b) = a * b;
    /// `a / b`. Integers give `f32`.
    divide(a, b) = a.true_divide(b);
    /// Python's `a // b`. For integers, a divisor of 0 gives 0.
    floor_divide(a, b) = a.floor_div(b);
    /// Python's `a % b`. For integers, a divisor of 0 gives 0.
    floor_mod(a, b) = a % b;
    /// `a` to the power `b`.
    power(a, b) = a.pow(b);
    /// The larger one, or NaN if either is.
    maximum(a, b) = a.max(b);
    /// The smaller one, or NaN if either is.
    minimum(a, b) = a.min(b);

    /// `a == b`.
    equal(a, b) = a.equal(b);
    /// `a != b`.
    not_equal(a, b) = a.not_equal(b);
    /// `a < b`.
    less(a, b) = a.less(b);
    /// `a <= b`.
    less_equal(a, b) = a.less_equal(b);
    /// `a > b`.
    greater(a, b) = a.greater(b);
    /// `a >= b`.
    greater_equal(a, b) = a.greater_equal(b);

    /// Whether neither is 0.
    logical_and(a, b) = truth(a) & truth(b);
    /// Whether either is not 0.
    logical_or(a, b) = truth(a) | truth(b);
    /// Whether exactly one is 0.
    logical_xor(a, b) = truth(a) ^ truth(b);
    /// Whether `x` is 0.
    logical_not(x) = !truth(x);
    /// `a & b`.
    bitwise_and(a, b) = a & b;
    /// `a | b`.
    bitwise_or(a, b) = a | b;
    /// `a ^ b`.
    bitwise_xor(a, b) = a ^ b;
    /// Flips every bit.
    bitwise_not(x) = !x;
    /// `a << b`. A count that is negative or too large gives 0.
    left_shift(a, b) = a << b;
    /// `a >> b`. A count that is negative or too large shifts every bit out.
    right_shift(a, b) = a >> b;

    /// `1 / (1 + exp(-x))`.
    sigmoid(x) = logistic(x);
    /// The hyperbolic tangent.
    tanh(x) = x.tanh();
    /// `maximum(x, 0)`.
    relu(x) = x.max(false).with_slopes([(x, x.greater(0))]);
    /// `x` where it is positive, else `alpha * x`.
    leaky_relu(x, alpha = 0.01) = x.when(x.greater(0), x * alpha);
    /// `x` where it is positive, else `alpha * expm1(x)`.
    elu(x, alpha = 1.0) = x.when(x.greater(0), x.expm1() * alpha);
    /// `x` times the normal distribution's cumulative probability at `x`.
    gelu(x) = x * 0.5 * (1.0 + (x * FRAC_1_SQRT_2).erf());
    /// `x * sigmoid(x)`.
    silu(x) = x * logistic(x);
    /// `log(1 + exp(x))`, without overflow.
    softplus(x) = (x.max(0.0) + (-x.floating().abs()).exp().log1p()).with_slopes([(x, logistic(x))]);
}

/// `x`, raised to `min` and then lowered to `max`.
pub fn clip(x: impl Into<Operand>, min: impl Into<Operand>, max: impl Into<Operand>) -> Result<Tensor> {
    elementwise("clip", &[x.into(), min.into(), max.into()], clipped)
}

pub(crate) fn clipped(operands: &[Expr]) -> Expr {
    at_most(&at_least(&operands[0], &operands[1]), &operands[2])
}

/// The same values as another dtype. Floats truncate and saturate to integers; integers wrap.
pub fn cast(x: impl AsRef<Tensor>, dtype: DType) -> Result<Tensor> {
    x.as_ref().cast(dtype)
}
