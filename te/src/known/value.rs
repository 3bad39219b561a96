//! One value that is known before a call, and the operations on such values.
//!
//! Arithmetic on floats is followed only where it is exact, as in `floor(n * 0.5)`. Anything else gives an unknown value,
//! which the kernels then compute. A size that is cast to `i32` or `f32` is taken to be under two million.

use tenweft_abi::{DType, Scalar};

use crate::Size;
use crate::index::{Facts, Index, Int};
use crate::op::Op;

/// A longer expression of sizes would cost proofs more than measuring it costs a call.
const MAX_WEIGHT: usize = 48;
/// A float is followed if it is a multiple of one over this number.
const MAX_DENOMINATOR: Int = 256;
/// An `f32` holds a size exactly if that is multiplied by up to this number, and by any power of two.
const MAX_F32_FACTOR: Int = 7;
/// It also holds the sum of a size and up to this number.
const MAX_F32_OFFSET: Int = 1 << 20;
/// The greatest number that takes part in arithmetic with sizes. Slices end at `i64::MAX`, where arithmetic would wrap.
const MAX_MAGNITUDE: Int = 1 << 40;

/// The value of one element.
#[derive(Clone, Debug, PartialEq)]
pub enum Known {
    /// A number, or a `bool`.
    Number(Scalar),
    /// An expression of run-time sizes, divided by a positive number. For an integer, that number is 1.
    Fraction(Index, Int),
    /// A `bool` that is true where an expression of run-time sizes is at least 0.
    Condition(Index),
}

impl Known {
    pub(super) fn integer(index: Index) -> Self {
        Self::Fraction(index, 1)
    }

    /// The value as a size, if it is a whole number. A `bool` is 0 or 1.
    pub fn as_size(&self) -> Option<Size> {
        if let Self::Number(Scalar::Int(value)) = self {
            return Some((*value).into());
        }
        let (numerator, denominator) = self.as_fraction()?;
        (denominator == 1).then(|| numerator.into())
    }

    /// The value as a numerator and a denominator.
    pub fn as_fraction(&self) -> Option<(Index, Int)> {
        match self {
            Self::Number(Scalar::Float(value)) => {
                let mut denominators = (0..=MAX_DENOMINATOR.ilog2()).map(|power| 1 << power);
                let denominator: Int = denominators.find(|&denominator| (value * denominator as f64).fract() == 0.0)?;
                Some((moderate((value * denominator as f64) as Int)?, denominator))
            }
            Self::Number(value) => Some((moderate(value.to_i128())?, 1)),
            Self::Fraction(numerator, denominator) => Some((numerator.clone(), *denominator)),
            Self::Condition(condition) => Some(((condition + 1).greater(0).lesser(1), 1)),
        }
    }

    /// The condition under which the value is not 0.
    pub fn as_condition(&self) -> Index {
        match self {
            Self::Number(value) => Index::from(Int::from(value.is_true())) - 1,
            Self::Fraction(numerator, _) => numerator.greater(-numerator) - 1,
            Self::Condition(condition) => condition.clone(),
        }
    }

    /// The shortest form of a value of `dtype`, or `None` if that is too long.
    pub(super) fn simplified(self, dtype: DType, facts: &Facts) -> Option<Self> {
        let is_short = |index: &Index| {
            index.weight() <= MAX_WEIGHT && index.terms().iter().all(|term| term.coefficient.abs() <= MAX_MAGNITUDE)
        };
        match self {
            Self::Number(_) => Some(self),
            Self::Condition(condition) => match facts.decide(&condition) {
                Some(holds) => Some(Self::Number(holds.into())),
                None => is_short(&condition).then(|| Self::Condition(facts.simplify(&condition))),
            },
            Self::Fraction(numerator, denominator) => {
                let numerator = facts.simplify(&numerator);
                if let Some(number) = numerator.as_constant() {
                    let float = Scalar::Float(number as f64 / denominator as f64);
                    return Some(Self::Number(
                        if dtype.is_float() { float } else { Scalar::Int(number as i64) }.cast(dtype),
                    ));
                }
                if !holds_exactly(dtype, &numerator) || !is_short(&numerator) || denominator > MAX_MAGNITUDE {
                    return None;
                }
                Some(
                    numerator
                        .exact_div(&denominator.into())
                        .map_or(Self::Fraction(numerator, denominator), Self::integer),
                )
            }
        }
    }
}

fn holds_exactly(dtype: DType, numerator: &Index) -> bool {
    let odd_part = |factor: Int| factor.abs() >> factor.trailing_zeros();
    match dtype {
        DType::F32 => {
            let has_small_factors = numerator.terms().iter().all(|term| odd_part(term.coefficient) <= MAX_F32_FACTOR);
            has_small_factors && numerator.constant().abs() <= MAX_F32_OFFSET
        }
        _ => matches!(dtype, DType::I32 | DType::I64 | DType::F64),
    }
}

fn moderate(number: Int) -> Option<Index> {
    (number.unsigned_abs() <= MAX_MAGNITUDE.unsigned_abs()).then(|| number.into())
}

/// The result of `op`, which has `dtype`.
pub(super) fn apply(op: Op, dtype: DType, operands: &[Option<&Known>]) -> Option<Known> {
    if let (Op::Select, [Some(Known::Number(condition)), taken, other]) = (op, operands) {
        return if condition.is_true() { taken.cloned() } else { other.cloned() };
    }
    let operands: Vec<&Known> = operands.iter().copied().collect::<Option<_>>()?;
    let as_number = |operand: &&Known| if let Known::Number(value) = operand { Some(*value) } else { None };
    if let Some(numbers) = operands.iter().map(as_number).collect::<Option<Vec<Scalar>>>() {
        return (op != Op::Bitcast).then(|| Known::Number(op.apply(dtype, &numbers)));
    }
    if dtype == DType::Bool && !op.is_comparison() {
        let conditions: Vec<Index> = operands.iter().map(|operand| operand.as_condition()).collect();
        return on_conditions(op, &conditions).map(Known::Condition);
    }
    match (op, &operands[..]) {
        // A comparison of `bool` values casts them to `u8` first.
        (Op::Cast, [Known::Condition(_)]) if dtype == DType::U8 => Some(operands[0].clone()),
        (Op::Fma, &[a, b, c]) => apply(Op::Add, dtype, &[apply(Op::Mul, dtype, &[Some(a), Some(b)]).as_ref(), Some(c)]),
        (Op::Select, [condition, taken, other]) => {
            let (one_if_taken, _) = condition.as_fraction()?;
            let ([taken, other], denominator) = with_one_denominator(taken, other)?;
            Some(Known::Fraction(one_if_taken * (taken - &other) + other, denominator))
        }
        (_, [operand]) => on_fraction(op, dtype, operand.as_fraction()?),
        (_, [a, b]) => on_fractions(op, a, b),
        _ => None,
    }
}

fn on_conditions(op: Op, conditions: &[Index]) -> Option<Index> {
    Some(match (op, conditions) {
        (Op::Cast, [a]) => a.clone(),
        (Op::Not, [a]) => a.complement(),
        (Op::And, [a, b]) => a.and(b),
        (Op::Or, [a, b]) => a.or(b),
        (Op::Xor, [a, b]) => a.and(b.complement()).or(b.and(a.complement())),
        (Op::Select, [condition, a, b]) => condition.and(a).or(condition.complement().and(b)),
        _ => return None,
    })
}

fn on_fraction(op: Op, dtype: DType, (numerator, denominator): (Index, Int)) -> Option<Known> {
    let truncated = || numerator.greater(0).floor_div(denominator) - (-&numerator).greater(0).floor_div(denominator);
    Some(match op {
        Op::Cast if dtype.is_float() => Known::Fraction(numerator, denominator),
        Op::Cast | Op::Trunc if denominator == 1 => Known::integer(numerator),
        Op::Cast | Op::Trunc => Known::integer(truncated()),
        Op::Floor => Known::integer(numerator.floor_div(denominator)),
        Op::Ceil => Known::integer(numerator.ceil_div(denominator)),
        Op::Neg => Known::Fraction(-numerator, denominator),
        Op::Abs => Known::Fraction(numerator.greater(-&numerator), denominator),
        _ => return None,
    })
}

/// The numerators of two exact values over one denominator, and that denominator.
fn with_one_denominator(a: &Known, b: &Known) -> Option<([Index; 2], Int)> {
    let (a, of_a) = a.as_fraction()?;
    let (b, of_b) = b.as_fraction()?;
    // A third is rounded, so it may only be made a whole number.
    let is_exact = |denominator: Int| denominator.count_ones() == 1 && denominator <= MAX_DENOMINATOR;
    let common = of_a.max(of_b);
    (is_exact(of_a) && is_exact(of_b)).then(|| ([a * (common / of_a), b * (common / of_b)], common))
}

fn on_fractions(op: Op, a: &Known, b: &Known) -> Option<Known> {
    let ([a, b], denominator) = with_one_denominator(a, b)?;
    Some(match op {
        Op::Add => Known::Fraction(a + b, denominator),
        Op::Sub => Known::Fraction(a - b, denominator),
        Op::Min => Known::Fraction(a.lesser(b), denominator),
        Op::Max => Known::Fraction(a.greater(b), denominator),
        Op::Mul if denominator == 1 => Known::integer(a * b),
        Op::Mul => {
            let product = a * b;
            let reduced = product.exact_div(&denominator.into());
            reduced
                .map_or(Known::Fraction(product, denominator * denominator), |rest| Known::Fraction(rest, denominator))
        }
        Op::Div => Known::Fraction(a, b.as_constant().filter(|&divisor| divisor > 0)?),
        Op::FloorDiv => Known::integer(a.floor_div(b)),
        Op::FloorMod => Known::Fraction(a.floor_mod(b), denominator),
        Op::Lt => Known::Condition(b - a - 1),
        Op::Le => Known::Condition(b - a),
        Op::Eq => Known::Condition((&a - &b).and(b - a)),
        Op::Ne => Known::Condition((&a - &b).and(b - a).complement()),
        _ => return None,
    })
}
