//! Launches that run once for each step of a loop.
//!
//! A kernel never learns the number of a step. Only the addresses of its arguments change from step to step: an argument
//! that is a row of a longer array moves by a [`Stride`], and the two slots of a state trade places.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::formula::Formula;

/// Consecutive launches that are repeated. None of them has an assertion, and no exchange lies between them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loop {
    /// The positions of one step's launches, of which there is at least one.
    pub launches: Range<usize>,
    /// The number of steps.
    pub steps: Formula,
    /// Pairs of temporary slots of one size, which trade their memory after each step, for the rest of the call.
    pub swaps: Vec<[usize; 2]>,
    /// A temporary slot that holds a `bool`. If that is false before a step, the remaining steps may be left out.
    pub running: Option<usize>,
    /// Whether all launches have as many tasks, and each task touches nothing that a task with another number writes.
    ///
    /// One thread can then take a task through all launches of all steps. Such a loop holds no loop, and never stops early.
    pub has_independent_tasks: bool,
}

/// How an argument moves with the steps of a loop around its launch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stride {
    /// A position in [`Phase::loops`](super::Phase::loops).
    pub of_loop: usize,
    /// The bytes that each step adds to the argument's offset. They may be negative.
    pub bytes: Formula,
}
