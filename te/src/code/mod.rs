//! Straight-line code: a hash-consed DAG of values, stored in order so that no walk recurses.
//!
//! The expression `x[i - 1].when(i >= 1, 0)` becomes:
//!
//! ```text
//! 0: bool  Holds(i - 1)
//! 1: f32   Read(x[i - 1], checks: [i - 1])
//! 2: f32   Constant(0)
//! 3: f32   Apply(Select, [0, 1, 2])          the result
//! ```
//!
//! Every node is evaluated, on both sides of a `Select`, so every node must be total: a read that might be out of
//! bounds carries its own checks. Code is never changed in place; a [`Builder`] makes new code from old.

mod builder;
mod fuse;

use std::hash::Hash;
use std::ops::Range;

use tenweft_abi::{DType, Scalar};

pub use builder::Builder;

use crate::index::Index;
use crate::op::Op;

/// A node's position in its [`Code`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

/// How a value is made. `R` describes a read: of a tensor in a stage, or of a buffer in a loop nest.
///
/// The first four kinds have no operands, and are called *leaves*.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind<R> {
    /// A number.
    Constant(Scalar),
    /// An index as an `i64`, or its low bits as an `i32` or a `u32`.
    Index(Index),
    /// Whether an index is at least 0.
    Holds(Index),
    /// An element of an array.
    Read(R),
    /// The element that lies an `i64` number of elements past a read's element, in row-major order.
    ///
    /// A rewrite may give a `u32` instead. That is less than 16, and 16 elements of `f32` follow the read's.
    Lookup(R, Value),
    /// An operation on earlier values.
    Apply(Op, Vec<Value>),
}

/// The definition of one value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node<R> {
    /// The type of the value.
    pub dtype: DType,
    /// How the value is made.
    pub kind: Kind<R>,
}

/// The code of one or more results. It has no dead nodes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Code<R> {
    /// The nodes, each after its operands.
    pub nodes: Vec<Node<R>>,
    /// The values that the code computes.
    pub results: Vec<Value>,
}

impl<R> Kind<R> {
    /// A leaf with its index put through `map_index`, or its read put through `map_read`.
    ///
    /// # Panics
    /// If the kind is not a leaf.
    pub fn map_leaf<S>(
        &self,
        map_index: impl FnOnce(&Index) -> Index,
        map_read: impl FnOnce(&R) -> Kind<S>,
    ) -> Kind<S> {
        match self {
            Self::Constant(value) => Kind::Constant(*value),
            Self::Index(index) => Kind::Index(map_index(index)),
            Self::Holds(condition) => Kind::Holds(map_index(condition)),
            Self::Read(read) => map_read(read),
            Self::Apply(..) | Self::Lookup(..) => unreachable!("an operation is not a leaf"),
        }
    }
}

impl<R> Node<R> {
    /// The values that this node is made from.
    pub fn operands(&self) -> &[Value] {
        match &self.kind {
            Kind::Apply(_, operands) => operands,
            Kind::Lookup(_, offset) => std::slice::from_ref(offset),
            _ => &[],
        }
    }

    /// The read, if the node is a read or a lookup.
    pub(crate) fn read(&self) -> Option<&R> {
        if let Kind::Read(read) | Kind::Lookup(read, _) = &self.kind { Some(read) } else { None }
    }
}

impl<R: Clone + Eq + Hash> Code<R> {
    /// Every read, including the reads of lookups.
    pub fn reads(&self) -> impl Iterator<Item = &R> {
        self.nodes.iter().filter_map(Node::read)
    }

    /// The reads of lookups.
    pub fn lookups(&self) -> impl Iterator<Item = &R> {
        self.nodes.iter().filter_map(|node| if let Kind::Lookup(read, _) = &node.kind { Some(read) } else { None })
    }

    /// Every index that is used as a value or as a condition.
    pub fn index_values(&self) -> impl Iterator<Item = &Index> {
        self.nodes.iter().filter_map(|node| match &node.kind {
            Kind::Index(index) | Kind::Holds(index) => Some(index),
            _ => None,
        })
    }

    /// The dtype of the first result.
    pub fn dtype(&self) -> DType {
        self.nodes[self.results[0].0].dtype
    }

    /// Roughly the number of vector instructions that the code takes, apart from its reads.
    pub fn cost(&self) -> usize {
        let cost = |node: &Node<R>| match &node.kind {
            Kind::Apply(op, _) => op.cost(),
            Kind::Index(_) | Kind::Holds(_) | Kind::Lookup(..) => 1,
            Kind::Constant(_) | Kind::Read(_) => 0,
        };
        self.nodes.iter().map(cost).sum()
    }

    /// How many of the operations are [`Op::Dot`].
    pub fn dot_count(&self) -> usize {
        self.nodes.iter().filter(|node| matches!(node.kind, Kind::Apply(Op::Dot(_), _))).count()
    }

    /// For each value, how often it is an operand or a result.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        for value in self.nodes.iter().flat_map(Node::operands).chain(&self.results) {
            counts[value.0] += 1;
        }
        counts
    }

    /// The same operations on the leaves that `map_leaf` gives. See [`Builder::splice`].
    pub fn map<S: Clone + Eq + Hash>(&self, mut map_leaf: impl FnMut(&Kind<R>) -> Kind<S>) -> Code<S> {
        let mut builder = Builder::default();
        let results = builder.splice(self, |builder, leaf| builder.push(leaf.dtype, map_leaf(&leaf.kind)));
        builder.finish(results)
    }

    /// The code that computes only some of the results.
    pub(crate) fn part(&self, results: Range<usize>) -> Self {
        // Mapping drops the nodes that have become dead.
        Self { nodes: self.nodes.clone(), results: self.results[results].to_vec() }.map(Kind::clone)
    }

    /// The code of one of this code's values.
    pub fn of_value(&self, value: Value) -> Self {
        Self { nodes: self.nodes[..=value.0].to_vec(), results: vec![value] }.map(Kind::clone)
    }

    /// Whether the code states any derivative, with [`Op::Sloped`].
    pub(crate) fn has_slopes(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.kind, Kind::Apply(Op::Sloped, _)))
    }

    /// The code that computes the values, without what it states of their derivatives.
    pub(crate) fn without_slopes(&self) -> Self {
        let mut builder = Builder::default();
        let mut copies: Vec<Value> = Vec::new();
        for node in &self.nodes {
            copies.push(match &node.kind {
                Kind::Apply(Op::Sloped, operands) => copies[operands[0].0],
                _ => builder.copy_unchanged(node, &copies),
            });
        }
        // A product that a slope also read may be left with one reader, so that it can be fused.
        builder.finish_copy(self, &copies).with_fused_products()
    }
}
