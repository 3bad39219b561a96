//! What a module says of its arguments and results.

use std::fmt;

use tenweft_abi::DType;
use tenweft_abi::plan::{self, Formula};

/// An input, param or output of a module. It prints as `x: f32[B, 784]`.
#[derive(Clone, Copy)]
pub struct Port<'a>(&'a plan::Port);

impl<'a> Port<'a> {
    #[doc(hidden)]
    pub fn all(ports: &'a [plan::Port]) -> Vec<Self> {
        ports.iter().map(Self).collect()
    }

    /// Its name in the program.
    pub fn name(&self) -> &'a str {
        &self.0.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The size of each dimension, or `None` where that depends on a run-time size.
    pub fn shape(&self) -> Vec<Option<usize>> {
        self.0.shape.iter().map(fixed_size).collect()
    }
}

fn fixed_size(size: &Formula) -> Option<usize> {
    match *size {
        Formula::Constant(value) => value.try_into().ok(),
        _ => None,
    }
}

impl fmt::Display for Port<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.0, f)
    }
}

impl fmt::Debug for Port<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
