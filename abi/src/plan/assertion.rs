//! How a launch reports an index that is out of range.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// An argument of a launch that says, afterwards, whether the call fails.
///
/// The argument keeps its slot to the end of the phase, and later launches are safe to run either way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Assertion {
    /// The argument points at an `i64`.
    Code {
        /// The position among the launch's arguments.
        argument: usize,
        /// What the `i64` means.
        failures: Failures,
    },
    /// The argument points at a `bool`. Only exported modules of version 1 have this kind.
    Flag {
        /// The position among the launch's arguments.
        argument: usize,
        /// The error if the `bool` is set.
        message: String,
    },
}

/// The start of a message for each index that can be out of range. The index's value completes the message.
///
/// A failure's code is its value times the number of messages, plus the position of its message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failures(pub Vec<String>);

impl Failures {
    /// The code when nothing failed. It is the least, so the maximum of many codes is a failure if any is.
    pub const NONE: i64 = i64::MIN;

    /// The greatest magnitude that a code holds. A value beyond it is clamped.
    pub fn value_limit(&self) -> i64 {
        i64::MAX / self.0.len() as i64 - 1
    }

    /// The error that `code` stands for, if any.
    pub fn check(&self, code: i64) -> Result<()> {
        if code == Self::NONE {
            return Ok(());
        }
        let count = self.0.len() as i64;
        let message = &self.0[code.rem_euclid(count) as usize];
        let value = code.div_euclid(count);
        let ending = if value.abs() == self.value_limit() { " or beyond" } else { "" };
        Err(Error::invalid(format!("{message} {value}{ending}")))
    }
}

impl Assertion {
    /// The position of the argument.
    pub fn argument(&self) -> usize {
        match self {
            Self::Code { argument, .. } | Self::Flag { argument, .. } => *argument,
        }
    }

    /// The error that the launch reported, if any. `read` fills a buffer from where the argument points.
    pub fn check(&self, read: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        match self {
            Self::Code { failures, .. } => {
                let mut code = [0; size_of::<i64>()];
                read(&mut code)?;
                failures.check(i64::from_ne_bytes(code))
            }
            Self::Flag { message, .. } => {
                let mut has_failed = [0];
                read(&mut has_failed)?;
                if has_failed == [0] { Ok(()) } else { Err(Error::invalid(message)) }
            }
        }
    }
}
