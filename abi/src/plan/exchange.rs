//! The steps of a plan in which ranks exchange arrays.

use std::fmt;
use std::sync::Arc;

use super::{Argument, Formula};
use crate::{DType, list};

/// How the ranks' values of an element are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduce {
    /// Their sum. Integers wrap.
    Sum,
    /// Their product. Integers wrap.
    Product,
    /// The greatest, or NaN if there is one.
    Max,
    /// The least, or NaN if there is one.
    Min,
}

/// What ranks do together. Each works on row-major elements, whatever the shapes, and its *parts* are equal runs of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Each gets the combination.
    AllReduce(Reduce),
    /// Each gets its part of the combination.
    ReduceScatter(Reduce),
    /// Each gets all arrays, one after another.
    AllGather,
    /// Each gets this one's array.
    Broadcast(usize),
    /// This one gets the sum, and the others zeros.
    SumTo(usize),
    /// Each gets its part of all arrays, one after another.
    AllToAll,
    /// The same, for parts of so many rows as two further `i64` arrays say: to each rank, and from each. Zeros follow them.
    AllSwap,
}

/// The ranks that take part, as one of them sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Members {
    /// Their numbers in the world.
    pub ranks: Arc<[usize]>,
    /// This one's position among them.
    pub position: usize,
}

/// A collective between two launches.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Exchange {
    /// How many of the phase's launches come before it.
    pub position: usize,
    pub collective: Collective,
    pub members: Members,
    pub dtype: DType,
    /// The source, any counts, and the result.
    pub arguments: Vec<Argument>,
    pub source_shape: Vec<Formula>,
    pub result_shape: Vec<Formula>,
    /// What it is a step of.
    pub purpose: Purpose<Formula>,
}

/// What the user asked for, which all ranks must agree on: texts, each followed by a list of sizes.
#[derive(Clone, Debug)]
pub struct Purpose<S>(pub Vec<(String, Vec<S>)>);

impl<S> Purpose<S> {
    /// With other kinds of size.
    pub fn map<T>(&self, size: impl Fn(&S) -> T) -> Purpose<T> {
        Purpose(self.0.iter().map(|(text, sizes)| (text.clone(), sizes.iter().map(&size).collect())).collect())
    }
}

impl<S: fmt::Debug> fmt::Display for Purpose<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&list(self.0.iter().map(|(text, sizes)| format!("{text}{sizes:?}"))))
    }
}

impl Members {
    /// How many they are.
    pub fn count(&self) -> usize {
        self.ranks.len()
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllReduce(reduce) => write!(f, "all_reduce ({reduce:?})"),
            Self::ReduceScatter(reduce) => write!(f, "reduce_scatter ({reduce:?})"),
            Self::AllGather => f.write_str("all_gather"),
            Self::Broadcast(root) => write!(f, "broadcast (from {root})"),
            Self::SumTo(root) => write!(f, "the gradient of broadcast (from {root})"),
            Self::AllToAll => f.write_str("all_to_all"),
            Self::AllSwap => f.write_str("all_swap"),
        }
    }
}
