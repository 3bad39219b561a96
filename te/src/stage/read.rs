//! Reads of tensors, and the code that is made of them.

use std::hash::{Hash, Hasher};

use crate::Tensor;
use crate::code::{Builder, Code, Kind, Value};
use crate::index::{Facts, Index, Var};

/// Code over a stage's axes: first the axes of its shape, then the axes that it reduces.
pub type Body = Code<Read>;

/// A read of one element of a tensor.
#[derive(Clone, Debug, Eq)]
pub struct Read {
    /// The tensor that is read.
    pub tensor: Tensor,
    /// The element's index along each dimension.
    pub indices: Vec<Index>,
    /// The read is in bounds where each of these conditions is at least 0. Elsewhere its value is not used.
    pub checks: Vec<Index>,
}

/// A read of an alias differs from a read of its original, so that each tensor gets its own gradient.
impl PartialEq for Read {
    fn eq(&self, other: &Self) -> bool {
        self.tensor.alias_key() == other.tensor.alias_key()
            && self.indices == other.indices
            && self.checks == other.checks
    }
}

impl Hash for Read {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.tensor, &self.indices, &self.checks).hash(state);
    }
}

impl Read {
    /// A read that is always in bounds.
    pub fn unchecked(tensor: Tensor, indices: Vec<Index>) -> Self {
        Self { tensor, indices, checks: Vec::new() }
    }

    /// The read with each of its indices and checks put through `map`.
    pub(crate) fn map_indices(&self, map: &dyn Fn(&Index) -> Index) -> Self {
        Self {
            tensor: self.tensor.clone(),
            indices: self.indices.iter().map(map).collect(),
            checks: self.checks.iter().map(map).collect(),
        }
    }
}

impl Body {
    /// The same code, with each read checked against its tensor's bounds and nothing else.
    pub fn checked_everywhere(&self) -> Self {
        self.map_reads(&mut |read| Read {
            checks: Index::inside(&read.indices, &read.tensor.extents()),
            ..read.clone()
        })
    }

    /// The same code, with each read put through `map`.
    pub(crate) fn map_reads(&self, map: &mut dyn FnMut(&Read) -> Read) -> Self {
        self.map(|leaf| leaf.map_leaf(Index::clone, |read| Kind::Read(map(read))))
    }

    /// Every index in the code: the indices and checks of its reads, and then the indices that are values.
    pub(crate) fn indices(&self) -> impl Iterator<Item = &Index> {
        self.reads().flat_map(|read| read.indices.iter().chain(&read.checks)).chain(self.index_values())
    }

    /// Whether any of the code's indices uses the stage's axis number `axis`.
    pub fn uses_axis(&self, axis: usize) -> bool {
        self.indices().any(|index| index.uses(Var(axis as u64)))
    }

    /// The same code where its axes are `axes`, with its indices simplified by `facts`.
    pub(crate) fn at(&self, axes: &[Index], facts: &Facts) -> Self {
        let place = |index: &Index| facts.simplify(&index.at(axes));
        self.map(|leaf| leaf.map_leaf(place, |read| Kind::Read(read.map_indices(&place))))
    }

    /// Whether the code has neither stated derivatives nor reads of aliases.
    pub(super) fn is_plain(&self) -> bool {
        !self.has_slopes() && self.reads().all(|read| read.tensor.alias.is_none())
    }

    /// The code that computes the values, without stated derivatives or aliases.
    pub(super) fn plain(&self) -> Self {
        self.map_reads(&mut |read| Read { tensor: read.tensor.original(), ..read.clone() }).without_slopes()
    }
}

impl Builder<Read> {
    /// Adds a read, in the dtype of its tensor.
    pub fn push_read(&mut self, read: Read) -> Value {
        self.push(read.tensor.dtype(), Kind::Read(read))
    }

    /// Adds `body` with each index put through `place`, and with `checks` added to each read. Gives its results.
    pub(crate) fn splice_placed(
        &mut self,
        body: &Body,
        place: &dyn Fn(&Index) -> Index,
        checks: &[Index],
    ) -> Vec<Value> {
        let place_read = |read: &Read| {
            let mut read = read.map_indices(place);
            read.checks.extend_from_slice(checks);
            Kind::Read(read)
        };
        self.splice(body, |builder, leaf| builder.push(leaf.dtype, leaf.kind.map_leaf(place, place_read)))
    }
}
