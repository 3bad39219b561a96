//! The Rust types that stand for dtypes.

use half::{bf16, f16};
use num_traits::AsPrimitive;

use crate::{DType, Scalar};

/// A Rust type that arrays can hold: `bool`, `u8`, `i8` to `i64`, `f16`, `bf16`, `f32` or `f64`.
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

/// Implements [`Element`] for each Rust type, given its variant of [`Scalar`] and the method that reads that variant.
macro_rules! numbers {
    ($variant:ident, $widen:ident: $($type:ty => $dtype:ident),+) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Stored for $type {
            type Bits = Self;
            fn from_bits(bits: Self) -> Self { bits }
            fn into_bits(self) -> Self { self }
            fn into_scalar(self) -> Scalar { Scalar::$variant(self.as_()) }
            fn from_scalar(scalar: Scalar) -> Self { scalar.$widen().as_() }
        }
    )+};
}

numbers!(Int, to_i64: u8 => U8, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
numbers!(Float, to_f64: f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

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
        with_element!($dtype, $type => $body; Bool bool, U8 u8, I8 i8, I16 i16, I32 i32, I64 i64,
            F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $type:ident => $body:expr; $($variant:ident $element:ty),+) => {
        match $dtype { $(DType::$variant => { type $type = $element; $body })+ }
    };
}
pub(crate) use with_element;
