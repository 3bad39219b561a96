//! The steps of a plan in which ranks exchange arrays.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::argument::Argument;
use super::formula::Formula;
use crate::{DType, list};

/// A collective between two launches.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exchange {
    /// How many of the phase's launches come before the exchange.
    pub position: usize,
    /// What the ranks do.
    pub collective: Collective,
    /// The ranks that take part.
    pub members: Members,
    /// The dtype of the source and of the result.
    pub dtype: DType,
    /// The source, then the two arrays of counts if the collective is [`Collective::AllSwap`], and last the result.
    pub arguments: Vec<Argument>,
    /// The shape of this rank's source.
    pub source_shape: Vec<Formula>,
    /// The shape of this rank's result.
    pub result_shape: Vec<Formula>,
    /// What the exchange is a step of.
    pub purpose: Purpose<Formula>,
}

/// What ranks do together. A collective works on row-major elements, whatever the shapes. An array's *parts* are equal
/// runs of its elements, one for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Collective {
    /// Each rank gets the combination of all arrays.
    AllReduce(#[serde(with = "SerializedReduce")] Reduce),
    /// Each rank gets its part of the combination.
    ReduceScatter(#[serde(with = "SerializedReduce")] Reduce),
    /// Each rank gets all arrays, one after another.
    AllGather,
    /// Each rank gets the array of this rank.
    Broadcast(usize),
    /// This rank gets the sum, and the others get zeros.
    SumTo(usize),
    /// Each rank gets its part of all arrays, one after another.
    AllToAll,
    /// As [`Self::AllToAll`], for parts of unequal size. Two further `i64` arrays count the rows that go to each rank,
    /// and the rows that come from each. Zeros follow the received rows.
    AllSwap,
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

/// [`Reduce`] is in the public API, where deriving serde's traits would promise them for good.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Reduce")]
enum SerializedReduce {
    Sum,
    Product,
    Max,
    Min,
}

/// The ranks that take part in a collective, as one of them sees the group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    /// The ranks' numbers in the world.
    #[serde(serialize_with = "serialize_ranks", deserialize_with = "deserialize_ranks")]
    pub ranks: Arc<[usize]>,
    /// This process's position in `ranks`.
    pub position: usize,
}

impl Members {
    /// How many ranks there are.
    pub fn count(&self) -> usize {
        self.ranks.len()
    }
}

fn serialize_ranks<S: Serializer>(ranks: &[usize], serializer: S) -> Result<S::Ok, S::Error> {
    ranks.serialize(serializer)
}

fn deserialize_ranks<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<[usize]>, D::Error> {
    Vec::deserialize(deserializer).map(Arc::from)
}

/// What the user asked for, which all ranks must agree on: texts, each followed by a list of sizes of type `S`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Purpose<S>(pub Vec<(String, Vec<S>)>);

impl<S> Purpose<S> {
    /// The same purpose, with each size converted.
    pub fn map<T>(&self, convert: impl Fn(&S) -> T) -> Purpose<T> {
        Purpose(self.0.iter().map(|(text, sizes)| (text.clone(), sizes.iter().map(&convert).collect())).collect())
    }
}

impl<S: fmt::Debug> fmt::Display for Purpose<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&list(self.0.iter().map(|(text, sizes)| format!("{text}{sizes:?}"))))
    }
}
