//! ONNX's numbers for the types of elements.

use std::fmt;

use tenweft_abi::{DType, Result, bail};

/// A value of ONNX's `TensorProto.DataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ElementType(pub i64);

/// The name and any dtype of each type, in the order of their numbers.
const TYPES: &[(&str, Option<DType>)] = &[
    ("undefined", None),
    ("float", Some(DType::F32)),
    ("uint8", Some(DType::U8)),
    ("int8", Some(DType::I8)),
    ("uint16", Some(DType::U16)),
    ("int16", Some(DType::I16)),
    ("int32", Some(DType::I32)),
    ("int64", Some(DType::I64)),
    ("string", None),
    ("bool", Some(DType::Bool)),
    ("float16", Some(DType::F16)),
    ("double", Some(DType::F64)),
    ("uint32", Some(DType::U32)),
    ("uint64", Some(DType::U64)),
    ("complex64", None),
    ("complex128", None),
    ("bfloat16", Some(DType::BF16)),
    ("float8e4m3fn", None),
    ("float8e4m3fnuz", None),
    ("float8e5m2", None),
    ("float8e5m2fnuz", None),
    ("uint4", None),
    ("int4", None),
    ("float4e2m1", None),
    ("float8e8m0", None),
    ("uint2", None),
    ("int2", None),
];

impl ElementType {
    pub const UNDEFINED: Self = Self(0);
    pub const UINT4: Self = Self(21);
    pub const INT4: Self = Self(22);

    fn row(self) -> Option<&'static (&'static str, Option<DType>)> {
        TYPES.get(usize::try_from(self.0).ok()?)
    }

    pub fn dtype(self) -> Result<DType> {
        match self.row() {
            Some(&(_, Some(dtype))) => Ok(dtype),
            _ => bail!("the type {self} is not supported"),
        }
    }

    /// Whether a byte holds two integers of this type.
    pub fn is_nibble(self) -> bool {
        self == Self::UINT4 || self == Self::INT4
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.row() {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "number {}", self.0),
        }
    }
}
