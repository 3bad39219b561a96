//! The C types of values, and their constants.

use std::fmt;

use tenweft_abi::{DType, Scalar};

/// A scalar or a vector. `f16` and `bf16` are their bits. A `bool` value is an `i32` mask, and is stored as a `u8`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Type {
    /// That of each lane.
    pub dtype: DType,
    /// `None` for a scalar.
    pub lanes: Option<usize>,
}

impl From<DType> for Type {
    fn from(dtype: DType) -> Self {
        Self::value(dtype, None)
    }
}

impl Type {
    /// As it is computed with.
    pub fn value(dtype: DType, lanes: Option<usize>) -> Self {
        Self { dtype: if dtype == DType::Bool { DType::I32 } else { dtype }, lanes }
    }

    /// As it is in memory.
    pub fn stored(dtype: DType, lanes: Option<usize>) -> Self {
        Self { dtype: if dtype == DType::Bool { DType::U8 } else { dtype }, lanes }
    }

    /// Reads `f32` or `f32x16`.
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let (dtype, lanes) = match name.split_once('x') {
            Some((dtype, lanes)) => (dtype, Some(lanes.parse().ok()?)),
            None => (name, None),
        };
        DType::ALL.iter().find(|it| it.name() == dtype && **it != DType::Bool).map(|&dtype| Self { dtype, lanes })
    }

    pub(crate) fn of(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// That of one lane.
    pub fn element(self) -> Self {
        Self { lanes: None, ..self }
    }

    /// Its size.
    pub fn bytes(self) -> usize {
        self.dtype.bytes() * self.lanes.unwrap_or(1)
    }

    /// `value`, of another integer or native float type with as many lanes, converted as C converts.
    pub(crate) fn convert(self, value: &str) -> String {
        if self.lanes.is_some() {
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

/// As C spells it.
pub fn constant(value: Scalar, dtype: DType) -> String {
    let text = match (value, dtype) {
        (Scalar::Int(truth), DType::Bool) => (-truth).to_string(),
        (Scalar::Int(i64::MIN), _) => format!("{} - 1", i64::MIN + 1),
        (Scalar::Int(value), _) => value.to_string(),
        (_, DType::F16 | DType::BF16) => format!("{:#x}", value.half_bits(dtype)),
        (Scalar::Float(value), _) if value.is_nan() => format!("NAN_{dtype}"),
        (Scalar::Float(value), _) if value.is_infinite() => {
            format!("{}INFINITY_{dtype}", if value < 0.0 { "-" } else { "" })
        }
        (Scalar::Float(value), DType::F32) => format!("{:?}f", value as f32),
        (Scalar::Float(value), _) => format!("{value:?}"),
    };
    if text.starts_with('-') { format!("({text})") } else { text }
}
