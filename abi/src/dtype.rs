//! Element types, and how they promote.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, list};

/// The type of a tensor's elements. A dtype parses from a name such as `"f32"` or `"float32"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DType {
    /// A truth value, stored as one byte that is 0 or 1.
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
    /// An IEEE half-precision float. Arithmetic on `f16` values is done in `f32`.
    F16,
    /// A float that is the upper 16 bits of an `f32`. Arithmetic on `bf16` values is done in `f32`.
    BF16,
    /// An IEEE single-precision float.
    F32,
    /// An IEEE double-precision float.
    F64,
    // Later dtypes come last, since the keys of tuning records hash a variant's position.
    /// An unsigned 16-bit integer.
    U16,
    /// An unsigned 32-bit integer.
    U32,
    /// An unsigned 64-bit integer.
    U64,
}

use DType::*;

/// A row of the table of dtypes.
struct Row {
    name: &'static str,
    /// The name in NumPy and PyTorch, which is parsed too.
    long_name: &'static str,
    bytes: usize,
}

impl DType {
    /// Every dtype.
    pub const ALL: &[DType] = &[Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64];

    const fn row(self) -> Row {
        match self {
            Bool => Row { name: "bool", long_name: "bool", bytes: 1 },
            U8 => Row { name: "u8", long_name: "uint8", bytes: 1 },
            U16 => Row { name: "u16", long_name: "uint16", bytes: 2 },
            U32 => Row { name: "u32", long_name: "uint32", bytes: 4 },
            U64 => Row { name: "u64", long_name: "uint64", bytes: 8 },
            I8 => Row { name: "i8", long_name: "int8", bytes: 1 },
            I16 => Row { name: "i16", long_name: "int16", bytes: 2 },
            I32 => Row { name: "i32", long_name: "int32", bytes: 4 },
            I64 => Row { name: "i64", long_name: "int64", bytes: 8 },
            F16 => Row { name: "f16", long_name: "float16", bytes: 2 },
            BF16 => Row { name: "bf16", long_name: "bfloat16", bytes: 2 },
            F32 => Row { name: "f32", long_name: "float32", bytes: 4 },
            F64 => Row { name: "f64", long_name: "float64", bytes: 8 },
        }
    }

    /// The short name of the dtype, such as `f32`.
    pub fn name(self) -> &'static str {
        self.row().name
    }

    /// The size of one element, in bytes.
    pub const fn bytes(self) -> usize {
        self.row().bytes
    }

    /// Whether the dtype is `f16`, `bf16`, `f32` or `f64`.
    pub fn is_float(self) -> bool {
        matches!(self, F16 | BF16 | F32 | F64)
    }

    /// The dtype of an operation on values of this dtype and of `other`, by PyTorch's table.
    ///
    /// PyTorch has no entry for `u16`, `u32` or `u64` with another integer, so those entries are NumPy's. NumPy gives
    /// `f64` for `u64` with a signed integer. Operators refuse that pair, since `f64` would round both values.
    pub fn promote(self, other: DType) -> DType {
        // A float outranks any integer, and an integer outranks `bool`. Within a kind, the wider dtype wins.
        let rank = |dtype: DType| (dtype.is_float(), dtype != Bool, dtype.bytes());
        match (self, other) {
            (U8, I8) | (I8, U8) => I16,
            (U16, I8 | I16) | (I8 | I16, U16) => I32,
            (U32, I8 | I16 | I32) | (I8 | I16 | I32, U32) => I64,
            (U64, I8 | I16 | I32 | I64) | (I8 | I16 | I32 | I64, U64) => F64,
            (F16, BF16) | (BF16, F16) => F32,
            _ if rank(self) >= rank(other) => self,
            _ => other,
        }
    }

    /// [`Self::promote`], or an error for two integer dtypes whose values no integer dtype holds.
    #[doc(hidden)]
    pub fn try_promote(self, other: DType) -> Result<DType, Error> {
        let promoted = self.promote(other);
        if promoted.is_float() && !self.is_float() && !other.is_float() {
            let error = Error::invalid(format!("no integer dtype holds both {self} and {other}"));
            return Err(error.help("cast one of the operands"));
        }
        Ok(promoted)
    }

    /// Whether the elements are integers, which those of `bool` are not.
    #[doc(hidden)]
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Bool
    }

    /// Whether the dtype is `u8`, `u16`, `u32` or `u64`.
    #[doc(hidden)]
    pub fn is_unsigned(self) -> bool {
        matches!(self, U8 | U16 | U32 | U64)
    }

    /// The unsigned integer that is as wide as this dtype.
    #[doc(hidden)]
    pub fn unsigned(self) -> DType {
        [U8, U16, U32, U64][self.bytes().ilog2() as usize]
    }

    /// The signed integer that is as wide as this dtype.
    #[doc(hidden)]
    pub fn signed(self) -> DType {
        [I8, I16, I32, I64][self.bytes().ilog2() as usize]
    }

    /// The dtype in which `sum`, `prod` and `cumsum` combine integers of this dtype.
    #[doc(hidden)]
    pub fn widest_integer(self) -> DType {
        if self == U64 { U64 } else { I64 }
    }

    /// The dtype that arithmetic on this dtype is done in. `f16` and `bf16` only store values, and compute in `f32`.
    #[doc(hidden)]
    pub fn arithmetic(self) -> DType {
        if matches!(self, F16 | BF16) { F32 } else { self }
    }

    /// The dtype that a function such as `exp` gives for an operand of this dtype.
    #[doc(hidden)]
    pub fn floating(self) -> DType {
        if self.is_float() { self } else { F32 }
    }

    /// DLPack's code for the dtype's kind of number, and the dtype's width in bits.
    #[doc(hidden)]
    pub fn dlpack(self) -> (u8, u8) {
        let code = match self {
            I8 | I16 | I32 | I64 => 0,
            U8 | U16 | U32 | U64 => 1,
            F16 | F32 | F64 => 2,
            BF16 => 4,
            Bool => 6,
        };
        (code, 8 * self.bytes() as u8)
    }

    /// The least and greatest value of an integer or `bool` dtype.
    #[doc(hidden)]
    pub fn integer_range(self) -> (i64, u64) {
        let unused_bits = 64 - 8 * self.bytes();
        match self {
            Bool => (0, 1),
            U8 | U16 | U32 | U64 => (0, u64::MAX >> unused_bits),
            _ => (i64::MIN >> unused_bits, u64::MAX >> (unused_bits + 1)),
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
        let found = Self::ALL.iter().find(|dtype| name == dtype.name() || name == dtype.row().long_name);
        let unknown = || Error::invalid(format!("`{name}` is not a dtype")).help(format!("use {}", list(Self::ALL)));
        found.copied().ok_or_else(unknown)
    }
}
