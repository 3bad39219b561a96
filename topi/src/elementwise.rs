//! Operators that map each element, with broadcasting.
//!
//! Each row of `formulas!` is one operator, such as `rsqrt(x) = 1.0 / x.sqrt();`. A `.te` program applies the same
//! formula to tensors, as in `y = rsqrt(x)`, and to single elements, as in `y[i] = rsqrt(x[i])`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::{Expr, Operand, Tensor, elementwise};

use crate::real_functions as real;
use crate::table::{Formula, FormulaParameter};

/// The constants of `selu`, with which a normal input gives an output of mean 0 and variance 1.
const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;
const SELU_SCALE: f64 = 1.050_700_987_355_480_5;

/// For each row `name(operand, operand = default) as "name in programs" = formula;`, this defines the public function
/// `name` on tensors, the function `scalar::name` on elements, and the operator's row in [`FORMULAS`].
macro_rules! formulas {
    (@name $name:ident) => { stringify!($name) };
    (@name $name:ident $alias:literal) => { $alias };
    (@default) => { None };
    (@default $default:literal) => { Some($default) };
    ($(
        $(#[$doc:meta])*
        $name:ident($($operand:ident $(= $default:literal)?),+) $(as $alias:literal)? = $value:expr;
    )+) => {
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
            name: formulas!(@name $name $($alias)?),
            parameters: &[$(FormulaParameter {
                name: stringify!($operand),
                default: formulas!(@default $($default)?),
            }),+],
            value: scalar::$name,
        }),+];
    };
}

fn truth(x: &Expr) -> Expr {
    x.cast(DType::Bool)
}

pub(crate) fn logistic(x: &Expr) -> Expr {
    let value = 1.0 / (1.0 + (-x.floating()).exp());
    // The slope is `y * (1 - y)`. The `y` in that slope has its own slope stated too, so that the second derivative
    // does not go through an `exp` that overflows either.
    let y = value.with_slopes([(x, &value * (1.0 - &value))]);
    value.with_slopes([(x, &y * (1.0 - &y))])
}

fn signum(x: &Expr) -> Expr {
    // `true` is a 1 that promotes to any dtype. A 0 and a NaN are their own signs.
    let minus_one = Expr::from(-1).cast(x.dtype());
    Expr::from(true).when(x.greater(0), minus_one.when(x.less(0), x))
}

/// `x`, raised to `min` if it is below that. Unlike `maximum`, this gives `x` all of the gradient at a tie.
pub(crate) fn at_least(x: &Expr, min: &Expr) -> Expr {
    x.max(min).with_slopes([(x, !x.less(min)), (min, x.less(min))])
}

/// `x`, lowered to `max` if it is above that. Unlike `minimum`, this gives `x` all of the gradient at a tie.
pub(crate) fn at_most(x: &Expr, max: &Expr) -> Expr {
    x.min(max).with_slopes([(x, !x.greater(max)), (max, x.greater(max))])
}

/// `x`, limited to a range. Unlike `clip`, this gives `x` none of the gradient at a tie.
fn saturated(x: &Expr, min: &Expr, max: &Expr) -> Expr {
    let is_inside = x.greater(min) & x.less(max);
    x.max(min).min(max).with_slopes([(x, is_inside), (min, x.less_equal(min)), (max, x.greater_equal(max))])
}

/// `value`, or a fault with `message` if `is_wrong` is known to hold, as it can be where the arguments are numbers.
fn refused_if(is_wrong: Expr, message: &str, value: Expr) -> Expr {
    Expr::or_fault(|| {
        ensure!(!is_wrong.as_scalar().is_some_and(|truth| truth.is_true()), "{message}");
        Ok(value)
    })
}

fn continuous_elu(x: &Expr, alpha: &Expr) -> Expr {
    refused_if(alpha.equal(0), "`alpha` must not be 0", x.when(x.greater(0), x.true_divide(alpha).expm1() * alpha))
}

fn shrunk(x: &Expr, lambd: &Expr) -> Expr {
    let moved = (x - lambd).when(x.greater(0), x + lambd);
    refused_if(lambd.less(0), "`lambd` must not be negative", Expr::from(0).when(x.abs().less_equal(lambd), moved))
}

fn hard_logistic(x: &Expr) -> Expr {
    (saturated(x, &(-3.0).into(), &3.0.into()) + 3.0) / 6.0
}

fn soft_positive_part(x: &Expr) -> Expr {
    (x.max(0.0) + (-x.floating().abs()).exp().log1p()).with_slopes([(x, logistic(x))])
}

fn soft_sign(x: &Expr) -> Expr {
    let divisor = 1.0 + x.abs();
    (x / &divisor).with_slopes([(x, 1.0 / (&divisor * &divisor))])
}

/// The formula of [`gelu`], whose one operand is `x`.
pub(crate) fn exact_gelu(operands: &[Expr]) -> Expr {
    let x = &operands[0];
    x * 0.5 * (1.0 + (x * FRAC_1_SQRT_2).erf())
}

/// The formula of [`gelu_tanh`]. `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which does not cancel for a negative `u`.
pub(crate) fn approximate_gelu(operands: &[Expr]) -> Expr {
    let x = &operands[0].floating();
    let twice_scale = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    x * logistic(&(x * (twice_scale + twice_scale * 0.044715 * x * x)))
}

formulas! {
    /// `e` to the power of each element of `x`.
    exp(x) = x.exp();
    /// The natural logarithm of each element of `x`.
    log(x) = x.log();
    /// `log(1 + x)` for each element, computed so that it is accurate near 0.
    log1p(x) = x.log1p();
    /// `exp(x) - 1` for each element, computed so that it is accurate near 0.
    expm1(x) = x.expm1();
    /// 2 to the power of each element of `x`. A whole number gives an exact result.
    exp2(x) = real::apply(x, real::exp2, f64::exp2);
    /// The logarithm to base 2 of each element of `x`. A power of two gives an exact result.
    log2(x) = real::apply(x, real::log2, f64::log2);
    /// The logarithm to base 10 of each element of `x`.
    log10(x) = real::apply(x, real::log10, f64::log10);
    /// `x * x` for each element.
    square(x) = x.pow(2);
    /// `1 / x` for each element. Integers give an `f32`.
    reciprocal(x) = 1.0 / x;
    /// The square root of each element of `x`.
    sqrt(x) = x.sqrt();
    /// `1 / sqrt(x)` for each element.
    rsqrt(x) = 1.0 / x.sqrt();
    /// The absolute value of each element of `x`.
    abs(x) = x.abs();
    /// The values of `x`, through which no gradient flows.
    stop_gradient(x) = x.with_slopes([]);
    /// `-x` for each element.
    negative(x) = -x;
    /// The sign of each element of `x`: -1, 0 or 1, or NaN for NaN.
    sign(x) = signum(x).with_slopes([]);
    /// Rounds each element of `x` down to a whole number.
    floor(x) = x.floor();
    /// Rounds each element of `x` up to a whole number.
    ceil(x) = x.ceil();
    /// Rounds each element of `x` to the nearest whole number, and a tie to the even number.
    round(x) = x.round();
    /// Rounds each element of `x` toward 0, to a whole number.
    trunc(x) = x.trunc();
    /// The sine of each element of `x`, which is in radians.
    sin(x) = x.sin();
    /// The cosine of each element of `x`, which is in radians.
    cos(x) = x.cos();
    /// The tangent of each element of `x`, which is in radians.
    tan(x) = x.tan();
    /// The arcsine of each element of `x`, in radians.
    asin(x) = x.asin();
    /// The arccosine of each element of `x`, in radians.
    acos(x) = x.acos();
    /// The arctangent of each element of `x`, in radians.
    atan(x) = x.atan();
    /// The angle of each point `(x, y)`, in radians from -π to π. The gradient at the origin is 0.
    atan2(y, x) = real::atan2(y, x);
    /// The hyperbolic sine of each element of `x`.
    sinh(x) = real::apply(x, real::sinh, f64::sinh);
    /// The hyperbolic cosine of each element of `x`.
    cosh(x) = real::apply(x, real::cosh, f64::cosh);
    /// The inverse hyperbolic sine of each element of `x`.
    asinh(x) = real::apply(x, real::asinh, f64::asinh);
    /// The inverse hyperbolic cosine of each element of `x`.
    acosh(x) = real::apply(x, real::acosh, f64::acosh);
    /// The inverse hyperbolic tangent of each element of `x`.
    atanh(x) = real::apply(x, real::atanh, f64::atanh);
    /// The error function of each element of `x`.
    erf(x) = x.erf();
    /// Whether each element of `x` is NaN.
    isnan(x) = x.not_equal(x);
    /// Whether each element of `x` is infinite.
    isinf(x) = x.abs().equal(f64::INFINITY);
    /// Whether each element of `x` is neither infinite nor NaN.
    isfinite(x) = x.abs().less(f64::INFINITY);
    /// Chooses `a` where `condition` is not 0, and `b` elsewhere. A `.te` program calls this operator `where`.
    select(condition, a, b) as "where" = a.when(condition, b);

    /// `a + b` for each pair of elements.
    add(a, b) = a + b;
    /// `a - b` for each pair of elements.
    subtract(a, b) = a - b;
    /// `a * b` for each pair of elements.
    multiply(a, b) = a * b;
    /// `a / b` for each pair of elements. Two integers give an `f32`.
    divide(a, b) = a.true_divide(b);
    /// Python's `a // b` for each pair of elements. For integers, a divisor of 0 gives 0.
    floor_divide(a, b) = a.floor_div(b);
    /// Python's `a % b` for each pair of elements. For integers, a divisor of 0 gives 0.
    floor_mod(a, b) = a % b;
    /// C's remainder, which has the sign of `a`, for each pair of elements. For integers, a divisor of 0 gives 0.
    fmod(a, b) = real::fmod(a, b);
    /// `a` to the power `b`, for each pair of elements.
    power(a, b) = a.pow(b);
    /// The larger of each pair of elements, or NaN if either element is NaN.
    maximum(a, b) = a.max(b);
    /// The smaller of each pair of elements, or NaN if either element is NaN.
    minimum(a, b) = a.min(b);

    /// Whether `a == b`, for each pair of elements.
    equal(a, b) = a.equal(b);
    /// Whether `a != b`, for each pair of elements.
    not_equal(a, b) = a.not_equal(b);
    /// Whether `a < b`, for each pair of elements.
    less(a, b) = a.less(b);
    /// Whether `a <= b`, for each pair of elements.
    less_equal(a, b) = a.less_equal(b);
    /// Whether `a > b`, for each pair of elements.
    greater(a, b) = a.greater(b);
    /// Whether `a >= b`, for each pair of elements.
    greater_equal(a, b) = a.greater_equal(b);

    /// Whether `a` and `b` are both other than 0, for each pair of elements.
    logical_and(a, b) = truth(a) & truth(b);
    /// Whether `a` or `b` is other than 0, for each pair of elements.
    logical_or(a, b) = truth(a) | truth(b);
    /// Whether exactly one of `a` and `b` is 0, for each pair of elements.
    logical_xor(a, b) = truth(a) ^ truth(b);
    /// Whether each element of `x` is 0.
    logical_not(x) = !truth(x);
    /// `a & b` for each pair of elements, which must be integers or `bool`.
    bitwise_and(a, b) = a & b;
    /// `a | b` for each pair of elements, which must be integers or `bool`.
    bitwise_or(a, b) = a | b;
    /// `a ^ b` for each pair of elements, which must be integers or `bool`.
    bitwise_xor(a, b) = a ^ b;
    /// Flips every bit of each element of `x`.
    bitwise_not(x) = !x;
    /// `a << b` for each pair of elements. A count that is negative or too large gives 0.
    left_shift(a, b) = a << b;
    /// `a >> b` for each pair of elements. A count that is negative or too large shifts every bit out.
    right_shift(a, b) = a >> b;

    /// The logistic function, `1 / (1 + exp(-x))`, of each element.
    sigmoid(x) = logistic(x);
    /// The hyperbolic tangent of each element of `x`.
    tanh(x) = x.tanh();
    /// `maximum(x, 0)` for each element. The gradient at 0 is 0.
    // `false` is a 0 that promotes to any dtype.
    relu(x) = x.max(false).with_slopes([(x, x.greater(0))]);
    /// `x` where `x` is positive, and `alpha * x` elsewhere.
    leaky_relu(x, alpha = 0.01) = x.when(x.greater(0), x * alpha);
    /// `x` where `x` is positive, and `alpha * expm1(x)` elsewhere.
    elu(x, alpha = 1.0) = x.when(x.greater(0), x.expm1() * alpha);
    /// `x * sigmoid(x)` for each element.
    silu(x) = x * logistic(x);
    /// `log(1 + exp(x))` for each element, computed without overflow.
    softplus(x) = soft_positive_part(x);
    /// `log(sigmoid(x))` for each element, computed without overflow.
    logsigmoid(x) = -soft_positive_part(&-x.floating());
    /// `x * tanh(softplus(x))` for each element.
    mish(x) = x * soft_positive_part(x).tanh();
    /// `1.0507 * elu(x, 1.6733)` for each element.
    selu(x) = (x * SELU_SCALE).when(x.greater(0), x.expm1() * (SELU_SCALE * SELU_ALPHA));
    /// `x` where `x` is positive, and `alpha * expm1(x / alpha)` elsewhere.
    celu(x, alpha = 1.0) = continuous_elu(x, alpha);
    /// `x / (1 + abs(x))` for each element.
    softsign(x) = soft_sign(&x.floating());
    /// Limits each element of `x` to the range from `min_val` to `max_val`. The gradient at either end is 0.
    hardtanh(x, min_val = -1.0, max_val = 1.0) =
        refused_if(min_val.greater(max_val), "`min_val` must not be above `max_val`", saturated(x, min_val, max_val));
    /// Limits each element of `x` to the range from 0 to 6. The gradient at either end is 0.
    relu6(x) = saturated(x, &0.into(), &6.into());
    /// `relu6(x + 3) / 6` for each element.
    hardsigmoid(x) = hard_logistic(x);
    /// `x * hardsigmoid(x)` for each element.
    hardswish(x) = x * hard_logistic(x);
    /// 0 where `abs(x)` is at most `lambd`, and `x` elsewhere.
    hardshrink(x, lambd = 0.5) = Expr::from(0).when(x.abs().less_equal(lambd), x);
    /// Moves each element of `x` toward 0 by `lambd`, and no further than 0.
    softshrink(x, lambd = 0.5) = shrunk(x, lambd);
    /// `x - tanh(x)` for each element, computed so that it is accurate near 0.
    tanhshrink(x) = real::apply(x, real::tanhshrink, |x| x - x.tanh());
    /// `value` where `x` is at most `threshold`, and `x` elsewhere.
    threshold(x, threshold, value) = value.when(x.less_equal(threshold), x);
}

/// Each element of `x` times the standard normal distribution's cumulative probability at that element.
pub fn gelu(x: impl Into<Operand>) -> Result<Tensor> {
    elementwise("gelu", &[x.into()], exact_gelu)
}

/// The approximation of [`gelu`] by `tanh`. A `.te` program writes it as `gelu(x, approximate="tanh")`.
pub fn gelu_tanh(x: impl Into<Operand>) -> Result<Tensor> {
    elementwise("gelu", &[x.into()], approximate_gelu)
}

/// Limits each element of `x` to a range: the element is raised to `min`, and then lowered to `max`.
pub fn clip(x: impl Into<Operand>, min: impl Into<Operand>, max: impl Into<Operand>) -> Result<Tensor> {
    elementwise("clip", &[x.into(), min.into(), max.into()], clipped)
}

/// The formula of [`clip`], whose operands are `x`, `min` and `max`.
pub(crate) fn clipped(operands: &[Expr]) -> Expr {
    at_most(&at_least(&operands[0], &operands[1]), &operands[2])
}

/// The values of `x` as another dtype. In a cast to an integer dtype, a float truncates and saturates, and an integer
/// wraps.
pub fn cast(x: impl AsRef<Tensor>, dtype: DType) -> Result<Tensor> {
    x.as_ref().cast(dtype)
}
