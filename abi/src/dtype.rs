//! Element types, and how they promote.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, list};

/// The type of a tensor's elements. Parses from `"f32"` or `"float32"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    /// An unsigned 8-bit integer.
    U8,
    /// A signed 8-bit integer.
    I8,
    /// A signed 16-bit integer.
    I16,
    /// A signed 32-bit integer.
    I32,
    /// A signed 64-bit integer.
    I64,
    /// IEEE half precision. Arithmetic on it is done in `f32`.
    F16,
    /// The upper half of an `f32`. Arithmetic on it is done in `f32`.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
}

use DType::*;

impl DType {
    /// Every dtype.
    pub const ALL: &[DType] = &[Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64];

    fn facts(self) -> (&'static str, &'static str, usize) {
        match self {
            Bool => ("bool", "bool", 1),
            U8 => ("u8", "uint8", 1),
            I8 => ("i8", "int8", 1),
            I16 => ("i16", "int16", 2),
            I32 => ("i32", "int32", 4),
            I64 => ("i64", "int64", 8),
            F16 => ("f16", "float16", 2),
            BF16 => ("bf16", "bfloat16", 2),
            F32 => ("f32", "float32", 4),
            F64 => ("f64", "float64", 8),
        }
    }

    /// The short name, such as `f32`.
    pub fn name(self) -> &'static str {
        self.facts().0
    }

    /// The size of one element.
    pub fn bytes(self) -> usize {
        self.facts().2
    }

    /// Whether this is `f16`, `bf16`, `f32` or `f64`.
    pub fn is_float(self) -> bool {
        matches!(self, F16 | BF16 | F32 | F64)
    }

    /// The dtype of an operation on both, by PyTorch's table.
    pub fn promote(self, other: DType) -> DType {
        let rank = |dtype: DType| (dtype.is_float(), dtype != Bool, dtype.bytes());
        match (self, other) {
            (U8, I8) | (I8, U8) => I16,
            (F16, BF16) | (BF16, F16) => F32,
            _ if rank(self) >= rank(other) => self,
            _ => other,
        }
    }

    /// The dtype that arithmetic on this one is done in: `f16` and `bf16` only store values.
    #[doc(hidden)]
    pub fn arithmetic(self) -> DType {
        if matches!(self, F16 | BF16) { F32 } else { self }
    }

    /// The dtype of a function such as `exp` of this one.
    #[doc(hidden)]
    pub fn floating(self) -> DType {
        if self.is_float() { self } else { F32 }
    }

    /// DLPack's code for its kind of number, and its bits.
    #[doc(hidden)]
    pub fn dlpack(self) -> (u8, u8) {
        let code = match self {
            I8 | I16 | I32 | I64 => 0,
            U8 => 1,
            F16 | F32 | F64 => 2,
            BF16 => 4,
            Bool => 6,
        };
        (code, 8 * self.bytes() as u8)
    }

    /// The least and greatest value of an integer or `bool` dtype.
    #[doc(hidden)]
    pub fn integer_range(self) -> (i64, i64) {
        let unused_bits = 64 - 8 * self.bytes();
        match self {
            Bool => (0, 1),
            U8 => (0, 255),
            _ => (i64::MIN >> unused_bits, i64::MAX >> unused_bits),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|dtype| name == dtype.facts().0 || name == dtype.facts().1);
        let unknown = || Error::invalid(format!("`{name}` is not a dtype")).help(format!("use {}", list(Self::ALL)));
        found.copied().ok_or_else(unknown)
    }
}
