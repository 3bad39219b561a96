//! How much accuracy products may give up for speed.

use std::fmt;
use std::str::FromStr;

use crate::{Error, list};

/// How much accuracy the default schedules may give up in products of `f32` tensors. It parses from its name in lower case.
///
/// A precision only permits. A product stays exact where the device would gain nothing, or where the product is small.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Every product is computed as it is written.
    #[default]
    Exact,
    /// A product may round its operands to `bf16`. It still sums in `f32`.
    Bf16,
    /// A product with quantized weights may round its other operand to 8 bits, with a scale for each 32 elements.
    Int8,
    /// A product may round its operands to TF32, which has the digits of `f16` and the range of `f32`. It still sums in `f32`.
    Tf32,
}

impl Precision {
    const ALL: [Self; 4] = [Self::Exact, Self::Tf32, Self::Bf16, Self::Int8];

    fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Tf32 => "tf32",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::ALL.into_iter().find(|precision| precision.name() == text);
        found.ok_or_else(|| {
            Error::invalid(format!("`{text}` is not a precision")).help(format!("use {}", list(Self::ALL)))
        })
    }
}
