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
    /// A `u64` from 2^63 up. A smaller `u64` is an `Int`, so that each integer has one form.
    Large(u64),
    /// A float.
    Float(f64),
}

impl Scalar {
    /// The `f64` that is nearest to the value.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Large(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// The value as an integer. A float is truncated and saturated, NaN gives 0, and a large `u64` wraps.
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Large(value) => value as i64,
            Self::Float(value) => value as i64,
        }
    }

    /// The exact value of an integer. A float is truncated and saturated, and NaN gives 0.
    pub fn to_i128(self) -> i128 {
        match self {
            Self::Int(value) => value.into(),
            Self::Large(value) => value.into(),
            Self::Float(value) => value as i128,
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
            (_, Self::Float(value)) if value.is_nan() && dtype.is_float() => {
                Self::from_bits(self.to_bits(dtype), dtype)
            }
            (DType::F32, Self::Int(value)) => Self::Float(f64::from(value as f32)),
            (DType::F32, Self::Large(value)) => Self::Float(f64::from(value as f32)),
            (DType::F32, Self::Float(value)) => Self::Float(f64::from(value as f32)),
            (DType::F16, _) => Self::Float(f16::from_f32(round_to_odd(self.to_f64())).to_f64()),
            (DType::BF16, _) => Self::Float(bf16::from_f32(round_to_odd(self.to_f64())).to_f64()),
            (DType::U64, Self::Float(value)) => (value as u64).into(),
            (_, Self::Float(value)) => {
                let (least, greatest) = dtype.integer_range();
                Self::Int((value as i64).clamp(least, greatest as i64))
            }
            _ => Self::wrapped(self.to_i64() as u64, dtype),
        }
    }

    /// The value of the integer `dtype` that has the low bits of `bits`.
    #[inline]
    fn wrapped(bits: u64, dtype: DType) -> Self {
        let unused_bits = 64 - 8 * dtype.bytes();
        if dtype.is_unsigned() {
            (bits << unused_bits >> unused_bits).into()
        } else {
            Self::Int((bits as i64) << unused_bits >> unused_bits)
        }
    }

    /// The value of `dtype` that is encoded as `bits`. A NaN keeps its sign and its payload.
    #[inline]
    pub fn from_bits(bits: u64, dtype: DType) -> Self {
        let value = match dtype {
            DType::F16 => f16::from_bits(bits as u16).to_f64(),
            DType::BF16 => bf16::from_bits(bits as u16).to_f64(),
            DType::F32 => f32::from_bits(bits as u32).into(),
            DType::F64 => f64::from_bits(bits),
            _ => return Self::wrapped(bits, dtype),
        };
        Self::Float(if value.is_nan() { f64::from_bits(convert_nan(bits, dtype, DType::F64)) } else { value })
    }

    /// The encoding of a value that was cast to `dtype`, in the low bits of the result.
    #[inline]
    pub fn to_bits(self, dtype: DType) -> u64 {
        match (dtype, self) {
            (_, Self::Float(value)) if value.is_nan() => convert_nan(value.to_bits(), DType::F64, dtype),
            (DType::F16, _) => f16::from_f64(self.to_f64()).to_bits().into(),
            (DType::BF16, _) => bf16::from_f64(self.to_f64()).to_bits().into(),
            (DType::F32, _) => (self.to_f64() as f32).to_bits().into(),
            (DType::F64, _) => self.to_f64().to_bits(),
            _ => self.to_i64() as u64 & dtype.unsigned().integer_range().1,
        }
    }

    /// The value of the dtype `to` that is encoded as this value of the dtype `from` is.
    pub fn bitcast(self, from: DType, to: DType) -> Self {
        Self::from_bits(self.cast(from).to_bits(from), to)
    }

    /// The number of the variant, and the value's bits.
    fn identity(self) -> (u8, u64) {
        match self {
            Self::Int(value) => (0, value as u64),
            Self::Float(value) => (1, value.to_bits()),
            Self::Large(value) => (2, value),
        }
    }
}

/// Encodes a NaN in another float dtype, with as much of its payload as fits.
///
/// A processor's own conversion would set the payload's first bit, which a `bitcast` would then show.
fn convert_nan(bits: u64, from: DType, to: DType) -> u64 {
    let fraction_bits = |dtype| match dtype {
        DType::F16 => 10,
        DType::BF16 => 7,
        DType::F32 => 23,
        _ => 52,
    };
    let sign_position = |dtype: DType| 8 * dtype.bytes() - 1;
    let sign = bits >> sign_position(from) << sign_position(to);
    let exponent = (1 << sign_position(to)) - (1 << fraction_bits(to));
    let payload = bits << (64 - fraction_bits(from)) >> (64 - fraction_bits(to));
    // Without a payload, the result would be an infinity.
    sign | exponent | if payload == 0 { 1 << (fraction_bits(to) - 1) } else { payload }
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

impl From<u64> for Scalar {
    fn from(value: u64) -> Self {
        i64::try_from(value).map_or(Self::Large(value), Self::Int)
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Large(value) => write!(f, "{value}"),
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
        assert_eq!(Scalar::Int(-1).cast(DType::U64), Scalar::Large(u64::MAX));
        assert_eq!(Scalar::Float(1e30).cast(DType::U64), Scalar::Large(u64::MAX));
        assert_eq!(Scalar::Float(-3.0).cast(DType::U32), Scalar::Int(0));
    }

    #[test]
    fn every_half_keeps_its_bits() {
        for dtype in [DType::F16, DType::BF16] {
            for bits in 0..=u64::from(u16::MAX) {
                assert_eq!(Scalar::from_bits(bits, dtype).cast(DType::F32).cast(dtype).to_bits(dtype), bits);
            }
        }
    }
}
