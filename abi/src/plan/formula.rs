//! Integer expressions over run-time sizes.

use num_traits::{PrimInt, Signed};
use serde::{Deserialize, Serialize};

/// An integer that depends on the sizes of a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Formula {
    Constant(i64),
    /// An index into [`Signature::sizes`](super::Signature::sizes).
    Size(usize),
    Sum(Vec<Formula>),
    Product(Vec<Formula>),
    Min(Vec<Formula>),
    FloorDiv(Box<[Formula; 2]>),
    FloorMod(Box<[Formula; 2]>),
}

impl Formula {
    /// The value, or `None` if it overflows or needs a size that is still unknown (negative).
    pub fn evaluate(&self, sizes: &[i64]) -> Option<i64> {
        let fold = |parts: &[Formula], start: i64, combine: fn(i64, i64) -> Option<i64>| {
            parts.iter().try_fold(start, |total, part| combine(total, part.evaluate(sizes)?))
        };
        match self {
            Self::Constant(value) => Some(*value),
            Self::Size(index) => Some(sizes[*index]).filter(|&size| size >= 0),
            Self::Sum(parts) => fold(parts, 0, i64::checked_add),
            Self::Product(parts) => fold(parts, 1, i64::checked_mul),
            Self::Min(parts) => fold(parts, i64::MAX, |a, b| Some(a.min(b))),
            Self::FloorDiv(pair) => Some(floor_div(pair[0].evaluate(sizes)?, pair[1].evaluate(sizes)?)),
            Self::FloorMod(pair) => Some(floor_mod(pair[0].evaluate(sizes)?, pair[1].evaluate(sizes)?)),
        }
    }
}

/// Python's `//`, except that a divisor of 0 gives 0 and overflow wraps.
pub fn floor_div<T: PrimInt + Signed>(a: T, b: T) -> T {
    match a.checked_div(&b) {
        Some(quotient) if !(a % b).is_zero() && a.is_negative() != b.is_negative() => quotient - T::one(),
        Some(quotient) => quotient,
        None if b.is_zero() => b,
        None => a,
    }
}

/// Python's `%`, except that a divisor of 0 gives 0.
pub fn floor_mod<T: PrimInt + Signed>(a: T, b: T) -> T {
    let remainder = if a.checked_div(&b).is_some() { a % b } else { T::zero() };
    if !remainder.is_zero() && remainder.is_negative() != b.is_negative() { remainder + b } else { remainder }
}
