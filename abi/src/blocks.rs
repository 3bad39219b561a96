//! The formats in which GGUF files store quantized weights. The reader needs their sizes, and `topi` has their formulas.

use std::fmt;
use std::str::FromStr;

use crate::{Error, list};

/// A way to store a block of weights as bytes. It parses from its name in GGUF, in either case, as in `q4_k`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(non_camel_case_types)]
pub enum BlockFormat {
    /// 32 integers of 8 bits, and a scale.
    Q8_0,
    /// 32 integers of 4 bits, and a scale.
    Q4_0,
    /// 32 integers of 5 bits, and a scale.
    Q5_0,
    /// 256 integers of 4 bits, with a scale and a minimum for each 32.
    Q4_K,
    /// 256 integers of 6 bits, with a scale for each 16.
    Q6_K,
}

impl BlockFormat {
    /// Every format.
    pub const ALL: &[Self] = &[Self::Q8_0, Self::Q4_0, Self::Q5_0, Self::Q4_K, Self::Q6_K];

    /// The weights in a block.
    pub fn elements(self) -> usize {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 => 32,
            Self::Q4_K | Self::Q6_K => 256,
        }
    }

    /// The size of a block.
    pub fn bytes(self) -> usize {
        match self {
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
            Self::Q5_0 => 22,
            Self::Q4_K => 144,
            Self::Q6_K => 210,
        }
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl FromStr for BlockFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().copied().find(|format| format.to_string().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            Error::invalid(format!("`{text}` is not a block format")).help(format!("use {}", list(Self::ALL)))
        })
    }
}
