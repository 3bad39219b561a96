//! The operations on values, and what each operation means.
//!
//! [`Op::apply`] is the definition: the evaluator and constant folding call it, and every backend must agree with it.
//! Integers wrap, and no operation fails. For example, an integer divided by 0 gives 0.

use num_traits::Float;
use tenweft_abi::plan::{floor_div, floor_mod};
use tenweft_abi::{DType, Scalar};

/// An operation on values. All of its operands have the same dtype, apart from those of `Select` and `Dot`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Op {
    Cast,
    Neg,
    Abs,
    Not,
    Exp,
    Expm1,
    Log,
    Log1p,
    Tanh,
    Erf,
    Sqrt,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Floor,
    Ceil,
    Round,
    Trunc,
    Add,
    Sub,
    Mul,
    Div,
    FloorDiv,
    FloorMod,
    Pow,
    Max,
    Min,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Eq,
    Ne,
    Lt,
    Le,
    /// `a * b + c`, rounded once.
    Fma,
    /// The second operand where the first holds, else the third.
    Select,
    /// The first operand, with a stated derivative. The other operands are pairs of a value and the slope along that
    /// value. A `bool` slope is 1 or exactly 0. Only [`grad`](crate::grad()) sees this operation, since a stage's form
    /// has it taken out.
    Sloped,
    // Later operations come last, since the keys of tuning records hash a variant's position.
    /// From a float to the unsigned integer with the same bits, or back. Its meaning is [`Scalar::bitcast`], since
    /// [`Op::apply`] does not know the operand's dtype.
    Bitcast,
    /// The upper half of the 64-bit product of two `u32` values.
    MulHigh,
    /// The third operand, plus the products of the parts of two `u32` words. Only rewrites for CPUs make it.
    Dot(tenweft_abi::Dot),
    /// The second and the fourth byte of a `u32`, as the two halves of a word.
    OddBytes,
    /// The nearest `f32` that has 10 bits after the point, with ties away from 0. Only rewrites for CUDA make it.
    Tf32,
    /// `Exp`, with a relative error that may grow with the operand's magnitude. Only lowering for CUDA makes it.
    QuickExp,
    /// `Max`, which may give either of two zeros. Only lowering for CUDA makes it.
    QuickMax,
}

use Op::*;
use Scalar::{Int, Large};

impl Op {
    /// The name of the operation, in lower case.
    pub fn name(self) -> String {
        match self {
            Dot(dot) => format!("dot_{}", dot.name()),
            _ => format!("{self:?}").to_lowercase(),
        }
    }

    /// Whether the result is `bool` whatever the operands are.
    pub fn is_comparison(self) -> bool {
        matches!(self, Eq | Ne | Lt | Le)
    }

    /// Whether this is a function of real numbers, which takes many instructions.
    pub fn is_real_function(self) -> bool {
        matches!(self, Exp | Expm1 | Log | Log1p | Tanh | Erf | Sqrt | Sin | Cos | Tan | Asin | Acos | Atan)
    }

    /// Roughly the number of vector instructions that the operation takes.
    pub fn cost(self) -> usize {
        match self {
            Div | Sqrt | MulHigh => 4,
            FloorDiv | FloorMod | Pow => 16,
            _ if self.is_real_function() => 16,
            _ => 1,
        }
    }

    /// The result of the operation, rounded or wrapped to `dtype`.
    #[inline]
    pub fn apply(self, dtype: DType, operands: &[Scalar]) -> Scalar {
        let result = match (self, operands) {
            (Cast | Sloped, &[a, ..]) => a,
            (Select, &[condition, taken, _]) if condition.is_true() => taken,
            (Select, &[_, _, other]) => other,
            (Fma, &[a, b, c]) if dtype == DType::F32 => {
                Scalar::Float((a.to_f64() as f32).mul_add(b.to_f64() as f32, c.to_f64() as f32).into())
            }
            (Fma, &[a, b, c]) => Scalar::Float(a.to_f64().mul_add(b.to_f64(), c.to_f64())),
            (Dot(dot), &[a, b, sum]) => dot.apply(a.to_i64() as u32, b.to_i64() as u32, sum),
            (Not, &[a]) if dtype == DType::Bool => (!a.is_true()).into(),
            (_, &[a @ (Int(_) | Large(_)), b @ (Int(_) | Large(_))]) if self.is_comparison() => {
                self.compare(a.to_i128(), b.to_i128()).into()
            }
            (_, &[a, b]) if self.is_comparison() => self.compare(a.to_f64(), b.to_f64()).into(),
            (_, &[Scalar::Float(a)]) => Scalar::Float(self.on_floats(a, 0.0)),
            (_, &[a]) => Int(self.on_integers(a.to_i128(), 0) as i64),
            (_, &[a @ (Int(_) | Large(_)), b]) => Int(self.on_integers(a.to_i128(), b.to_i128()) as i64),
            (FloorDiv, &[a, b]) if dtype == DType::F32 => {
                Scalar::Float(float_floor_div(a.to_f64() as f32, b.to_f64() as f32).into())
            }
            (_, &[a, b]) => Scalar::Float(self.on_floats(a.to_f64(), b.to_f64())),
            _ => unreachable!("{self:?} does not take {} operands", operands.len()),
        };
        result.cast(dtype)
    }

    fn compare<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Eq => a == b,
            Ne => a != b,
            Lt => a < b,
            _ => a <= b,
        }
    }

    /// An operation with one operand ignores `b`. Only the low 64 bits of the result count.
    fn on_integers(self, a: i128, b: i128) -> i128 {
        let shift = u32::try_from(b).unwrap_or(u32::MAX);
        match self {
            Neg => a.wrapping_neg(),
            Abs => a.wrapping_abs(),
            Not => !a,
            Add => a.wrapping_add(b),
            Sub => a.wrapping_sub(b),
            Mul => a.wrapping_mul(b),
            OddBytes => a >> 8 & 0x00ff_00ff,
            MulHigh => (a * b) >> 32,
            FloorDiv => floor_div(a, b),
            FloorMod => floor_mod(a, b),
            Pow => integer_power(a, b),
            Max => a.max(b),
            Min => a.min(b),
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
            Shl => a.unbounded_shl(shift),
            Shr => a.unbounded_shr(shift),
            _ => unreachable!("{self:?} is not defined on integers"),
        }
    }

    /// An operation with one operand ignores `b`.
    fn on_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Neg => -a,
            Abs => a.abs(),
            Exp | QuickExp => a.exp(),
            Expm1 => a.exp_m1(),
            Log => a.ln(),
            Log1p => a.ln_1p(),
            Tanh => a.tanh(),
            Erf => libm::erf(a),
            Sqrt => a.sqrt(),
            Sin => a.sin(),
            Cos => a.cos(),
            Tan => a.tan(),
            Asin => a.asin(),
            Acos => a.acos(),
            Atan => a.atan(),
            Floor => a.floor(),
            Ceil => a.ceil(),
            Round => a.round_ties_even(),
            Trunc => a.trunc(),
            Tf32 => round_to_tf32(a as f32).into(),
            Add => a + b,
            Sub => a - b,
            Mul => a * b,
            Div => a / b,
            FloorDiv => float_floor_div(a, b),
            FloorMod => float_floor_mod(a, b),
            Pow => a.powf(b),
            Max | QuickMax if b > a || b.is_nan() => b,
            Min if b < a || b.is_nan() => b,
            Max | QuickMax | Min => a,
            _ => unreachable!("{self:?} is not defined on floats"),
        }
    }
}

fn round_to_tf32(value: f32) -> f32 {
    const DROPPED_BITS: u32 = 13;
    if value.is_nan() {
        return value;
    }
    let half_step = 1 << (DROPPED_BITS - 1);
    f32::from_bits((value.to_bits() + half_step) >> DROPPED_BITS << DROPPED_BITS)
}

/// `base` to the power `exponent`, wrapped. A negative exponent gives 0, unless the base is 1 or -1.
fn integer_power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    let mut power: i128 = 1;
    for bit in (0..i64::BITS).rev() {
        power = power.wrapping_mul(power);
        if exponent >> bit & 1 == 1 {
            power = power.wrapping_mul(base);
        }
    }
    power
}

/// Python's `%`, whose result has the sign of the divisor.
fn float_floor_mod<T: Float>(a: T, b: T) -> T {
    let remainder = a % b;
    if !remainder.is_zero() && (remainder < T::zero()) != (b < T::zero()) { remainder + b } else { remainder }
}

/// Python's `//`. It goes through the exact remainder, since `floor(1.0 / 0.1)` is 10 and the answer is 9.
fn float_floor_div<T: Float>(a: T, b: T) -> T {
    let remainder = a % b;
    let borrow = if float_floor_mod(a, b) == remainder { T::zero() } else { T::one() };
    if b.is_zero() { a / b } else { ((a - remainder) / b - borrow).round() }
}
