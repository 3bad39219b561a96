//! Integer expressions over run-time sizes.

use num_traits::{PrimInt, Signed};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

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
    /// The first divided by the second, as [`floor_div`] does it.
    FloorDiv(Box<[Formula; 2]>),
    /// The remainder of that division.
    FloorMod(Box<[Formula; 2]>),
}

impl Formula {
    /// The value, or `None` if it overflows or needs a size that is still unknown (negative).
    pub fn evaluate(&self, sizes: &[i64]) -> Option<i64> {
        match self {
            Self::Constant(value) => Some(*value),
            Self::Size(index) if sizes[*index] < 0 => None,
            Self::Size(index) => Some(sizes[*index]),
            Self::Sum(terms) => terms.iter().try_fold(0_i64, |sum, term| sum.checked_add(term.evaluate(sizes)?)),
            Self::Product(factors) => {
                factors.iter().try_fold(1_i64, |product, factor| product.checked_mul(factor.evaluate(sizes)?))
            }
            Self::Min(parts) => parts.iter().try_fold(i64::MAX, |least, part| Some(least.min(part.evaluate(sizes)?))),
            Self::FloorDiv(pair) => Some(floor_div(pair[0].evaluate(sizes)?, pair[1].evaluate(sizes)?)),
            Self::FloorMod(pair) => Some(floor_mod(pair[0].evaluate(sizes)?, pair[1].evaluate(sizes)?)),
        }
    }

    /// The value as a number of bytes, elements or tasks. A negative value counts as 0.
    pub fn count(&self, sizes: &[i64]) -> Result<usize> {
        let count = self.evaluate(sizes).and_then(|value| usize::try_from(value.max(0)).ok());
        count.ok_or_else(|| {
            Error::system("with these sizes, a temporary array or a number of tasks is larger than any memory")
        })
    }

    /// The greatest index of a run-time size that the formula uses.
    pub fn last_size(&self) -> Option<usize> {
        let operands = match self {
            Self::Constant(_) => return None,
            Self::Size(index) => return Some(*index),
            Self::Sum(operands) | Self::Product(operands) | Self::Min(operands) => &operands[..],
            Self::FloorDiv(pair) | Self::FloorMod(pair) => &pair[..],
        };
        operands.iter().filter_map(Self::last_size).max()
    }

    /// The index of the run-time size, if the formula is that size alone.
    pub fn as_size(&self) -> Option<usize> {
        match self {
            Self::Size(index) => Some(*index),
            _ => None,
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
