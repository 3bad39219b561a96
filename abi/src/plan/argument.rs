//! How a launch or an exchange names its memory.

use serde::{Deserialize, Serialize};

use super::formula::Formula;
use super::loops::Stride;

/// A pointer that a kernel is given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Argument {
    /// The buffer that the pointer is relative to.
    pub storage: Storage,
    /// Bytes added to the buffer's start. The sum may lie outside the buffer; what the kernel touches does not.
    pub offset: i64,
    /// More bytes to add, which depend on the call's sizes. They let one kernel serve each step of a sequence whose
    /// batch size is not fixed.
    pub sized_offset: Option<Formula>,
    /// More bytes to add for each step that the loops around the launch have taken.
    pub strides: Vec<Stride>,
}

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Storage {
    /// The call's input at this position.
    Input(usize),
    /// A param, or after the params one of [`Plan::constants`](super::Plan::constants).
    Param(usize),
    /// The call's output at this position.
    Output(usize),
    /// A slot of [`Plan::bind`](super::Plan::bind). A slot that calls read lives as long as the module.
    Bound(usize),
    /// A slot of [`Plan::call`](super::Plan::call).
    Temporary(usize),
}
