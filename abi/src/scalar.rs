//! One value of any dtype, and the meaning of casts.
//!
//! [`Scalar::cast`] is the definition that every backend must agree with. To `i8`, the float 300.7 saturates to 127,
//! and the integer 200 wraps to -56. A cast to a float rounds to the nearest value.

use std::fmt;
use std::hash::{Hash, Hasher};

use half::{bf16, f16};

use crate::DType;

/// A value in the widest type of its kind. Equality compares bits, so a NaN equals itself, and 0.0 differs from -0.0.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    /// An integer, or a `bool` as 0 or 1.
    Int(i64),
    /// A float.
    Float(f64),
}

impl Scalar {
    /// The `f64` that is nearest to the value.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// The value as an integer. A float is truncated and saturated, and NaN gives 0.
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    /// Whether the value is not 0.
    pub fn is_true(self) -> bool {
        self.to_f64() != 0.0
    }

    /// The value after a cast to `dtype`.
    #[inline]
    pub fn cast(self, dtype: DType) -> Self {
        match (dtype, self) {
            (DType::Bool, _) => self.is_true().into(),
            (DType::F64, _) => Self::Float(self.to_f64()),
            (DType::F32, Self::Int(value)) => Self::Float(f64::from(value as f32)),
            (DType::F32, Self::Float(value)) => Self::Float(f64::from(value as f32)),
            (DType::F16, _) => Self::Float(f16::from_f32(round_to_odd(self.to_f64())).to_f64()),
            (DType::BF16, _) => Self::Float(bf16::from_f32(round_to_odd(self.to_f64())).to_f64()),
            (_, Self::Float(value)) => {
                let (least, greatest) = dtype.integer_range();
                Self::Int((value as i64).clamp(least, greatest))
            }
            (DType::U8, Self::Int(value)) => Self::Int(value & 0xff),
            (_, Self::Int(value)) => {
                let unused_bits = 64 - 8 * dtype.bytes();
                Self::Int(value << unused_bits >> unused_bits)
            }
        }
    }

    /// The encoding of a value that was cast to `dtype`, which is `f16` or `bf16`.
    pub fn half_bits(self, dtype: DType) -> u16 {
        if dtype == DType::F16 {
            f16::from_f64(self.to_f64()).to_bits()
        } else {
            bf16::from_f64(self.to_f64()).to_bits()
        }
    }

    /// Whether the value is a float, and its bits.
    fn bits(self) -> (bool, u64) {
        match self {
            Self::Int(value) => (false, value as u64),
            Self::Float(value) => (true, value.to_bits()),
        }
    }
}

/// Rounds to `f32`. An inexact result gets an odd last bit, so that a second, narrower rounding cannot mistake it for a
/// tie.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    let is_rounded_away_from_zero = f64::from(nearest).abs() > value.abs();
    let toward_zero = if is_rounded_away_from_zero { nearest.to_bits() - 1 } else { nearest.to_bits() };
    f32::from_bits(toward_zero | 1)
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Int(value.into())
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrowing_rounds_once() {
        let just_above_a_tie = 1.0 + 2f64.powi(-11) + 2f64.powi(-40);
        assert_eq!(Scalar::Float(just_above_a_tie).cast(DType::F16), Scalar::Float(1.0 + 2f64.powi(-10)));
    }

    #[test]
    fn floats_saturate_and_integers_wrap() {
        assert_eq!(Scalar::Float(300.7).cast(DType::I8), Scalar::Int(127));
        assert_eq!(Scalar::Float(f64::NAN).cast(DType::I32), Scalar::Int(0));
        assert_eq!(Scalar::Int(200).cast(DType::I8), Scalar::Int(-56));
    }
}
