//! The Rust types that stand for dtypes.

use half::{bf16, f16};

use crate::{DType, Scalar};

/// A Rust type that arrays can hold: `bool`, `u8` to `u64`, `i8` to `i64`, `f16`, `bf16`, `f32` or `f64`.
pub trait Element: Copy + Send + Sync + 'static + sealed::Stored {
    /// The dtype that this Rust type stands for.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    use super::Scalar;

    /// How an element is kept in an array. Other crates cannot name this trait, so they cannot implement `Element`.
    pub trait Stored: Sized {
        /// The type in memory, for which every bit pattern is valid. It differs from `Self` only for `bool`.
        type Bits: bytemuck::Pod;
        fn from_bits(bits: Self::Bits) -> Self;
        fn into_bits(self) -> Self::Bits;
        fn into_scalar(self) -> Scalar;
        /// The conversion is exact for a scalar that was cast to this dtype.
        fn from_scalar(scalar: Scalar) -> Self;
    }
}

/// Implements [`Element`] for each Rust type, given its dtype and the unsigned integer that is as wide.
macro_rules! numbers {
    ($($type:ty => $dtype:ident as $unsigned:ty),+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Stored for $type {
            type Bits = Self;
            fn from_bits(bits: Self) -> Self { bits }
            fn into_bits(self) -> Self { self }
            fn into_scalar(self) -> Scalar {
                Scalar::from_bits(bytemuck::cast::<Self, $unsigned>(self).into(), Self::DTYPE)
            }
            fn from_scalar(scalar: Scalar) -> Self { bytemuck::cast(scalar.to_bits(Self::DTYPE) as $unsigned) }
        }
    )+};
}

numbers!(u8 => U8 as u8, u16 => U16 as u16, u32 => U32 as u32, u64 => U64 as u64);
numbers!(i8 => I8 as u8, i16 => I16 as u16, i32 => I32 as u32, i64 => I64 as u64);
numbers!(f16 => F16 as u16, bf16 => BF16 as u16, f32 => F32 as u32, f64 => F64 as u64);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Stored for bool {
    type Bits = u8;
    fn from_bits(bits: u8) -> Self {
        bits != 0
    }
    fn into_bits(self) -> u8 {
        self.into()
    }
    fn into_scalar(self) -> Scalar {
        self.into()
    }
    fn from_scalar(scalar: Scalar) -> Self {
        scalar.is_true()
    }
}

/// Evaluates `$body` with `$type` as the [`Element`] of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $type:ident => $body:expr) => {
        with_element!($dtype, $type => $body; Bool bool, U8 u8, U16 u16, U32 u32, U64 u64,
            I8 i8, I16 i16, I32 i32, I64 i64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $type:ident => $body:expr; $($variant:ident $element:ty),+) => {
        match $dtype { $(DType::$variant => { type $type = $element; $body })+ }
    };
}
pub(crate) use with_element;
