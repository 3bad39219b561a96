//! The C types of values, and their constants.

use std::fmt;

use tenweft_abi::{DType, Scalar};

/// A scalar or a vector. `f16` and `bf16` are their bits. A `bool` value is an `i32` mask, and is stored as a `u8`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Type {
    /// The dtype of each lane.
    pub dtype: DType,
    /// A scalar has no lanes.
    pub lanes: Option<usize>,
}

impl From<DType> for Type {
    fn from(dtype: DType) -> Self {
        Self::value(dtype, None)
    }
}

impl Type {
    /// The type that a value of `dtype` is computed with.
    pub fn value(dtype: DType, lanes: Option<usize>) -> Self {
        Self { dtype: if dtype == DType::Bool { DType::I32 } else { dtype }, lanes }
    }

    /// The type that a value of `dtype` has in memory.
    pub fn stored(dtype: DType, lanes: Option<usize>) -> Self {
        Self { dtype: if dtype == DType::Bool { DType::U8 } else { dtype }, lanes }
    }

    /// Reads `f32` or `f32x16`.
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let (dtype_name, lanes) = match name.split_once('x') {
            Some((dtype_name, lanes)) => (dtype_name, Some(lanes.parse().ok()?)),
            None => (name, None),
        };
        let &dtype = DType::ALL.iter().find(|dtype| dtype.name() == dtype_name)?;
        (dtype != DType::Bool).then_some(Self { dtype, lanes })
    }

    /// Whether the type has lanes.
    pub fn is_vector(self) -> bool {
        self.lanes.is_some()
    }

    /// The type with as many lanes of another dtype.
    pub(crate) fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The type of one lane.
    pub fn element(self) -> Self {
        Self { lanes: None, ..self }
    }

    /// The size of all lanes together.
    pub fn bytes(self) -> usize {
        self.dtype.bytes() * self.lanes.unwrap_or(1)
    }

    /// Converts `value` to this type as C does. It is of another integer or native float type with as many lanes.
    pub(crate) fn convert(self, value: &str) -> String {
        if self.is_vector() {
            format!("__builtin_convertvector({value}, {self})")
        } else {
            format!("({self})({value})")
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lanes {
            Some(lanes) => write!(f, "{}x{lanes}", self.dtype),
            None => self.dtype.fmt(f),
        }
    }
}

/// A constant as C spells it, in parentheses if it is negative.
pub fn constant(value: Scalar, dtype: DType) -> String {
    let text = match (value, dtype) {
        (Scalar::Int(truth), DType::Bool) => (-truth).to_string(),
        // C reads a minus sign as an operator, and the number after this one would not fit.
        (Scalar::Int(i64::MIN), _) => format!("{} - 1", i64::MIN + 1),
        // The suffix keeps C from widening a `u32` beside its constant, and from reading a `u64` as signed.
        (_, DType::U32 | DType::U64) => format!("{value}{}", if dtype == DType::U32 { "u" } else { "lu" }),
        (Scalar::Int(_) | Scalar::Large(_), _) => value.to_string(),
        (_, DType::F16 | DType::BF16) => format!("{:#x}", value.to_bits(dtype)),
        (Scalar::Float(value), _) if value.is_nan() => format!("NAN_{dtype}"),
        (Scalar::Float(value), _) if value.is_infinite() => {
            format!("{}INFINITY_{dtype}", if value < 0.0 { "-" } else { "" })
        }
        (Scalar::Float(value), DType::F32) => format!("{:?}f", value as f32),
        (Scalar::Float(value), _) => format!("{value:?}"),
    };
    if text.starts_with('-') { format!("({text})") } else { text }
}
