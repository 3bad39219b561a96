//! Straight-line code: a hash-consed DAG of values, stored in order so that no walk recurses.
//!
//! Every node is evaluated, on both sides of a `Select`, so every node is total: a read that
//! might be out of bounds carries its own checks.

use std::collections::BTreeSet;
use std::hash::Hash;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use tenweft_abi::{DType, Scalar};

use crate::index::Index;
use crate::op::Op;

/// A node's position in its [`Code`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

/// How a value is made. `R` describes a read: of a tensor in a stage, of a buffer in a loop nest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind<R> {
    /// A number.
    Constant(Scalar),
    /// An index as an `i64`.
    Index(Index),
    /// Whether an index is at least 0.
    Holds(Index),
    /// An element.
    Read(R),
    /// The element that lies an `i64` number of elements past a read's, in row-major order.
    Lookup(R, Value),
    /// An operation on earlier values.
    Apply(Op, Vec<Value>),
}

/// A value and its dtype.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Node<R> {
    pub dtype: DType,
    pub kind: Kind<R>,
}

/// Nodes, each after its operands, and those among them that are the results. None is dead.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Code<R> {
    pub nodes: Vec<Node<R>>,
    pub results: Vec<Value>,
}

impl<R> Node<R> {
    fn renumbered(mut self, new: impl Fn(Value) -> Value) -> Self {
        match &mut self.kind {
            Kind::Apply(_, operands) => operands.iter_mut().for_each(|operand| *operand = new(*operand)),
            Kind::Lookup(_, offset) => *offset = new(*offset),
            _ => {}
        }
        self
    }

    /// The values that this one is made from.
    pub fn operands(&self) -> &[Value] {
        match &self.kind {
            Kind::Apply(_, operands) => operands,
            Kind::Lookup(_, offset) => std::slice::from_ref(offset),
            _ => &[],
        }
    }
}

impl<R: Clone + Eq + Hash> Code<R> {
    /// Every read, those of lookups included.
    pub fn reads(&self) -> impl Iterator<Item = &R> {
        self.nodes.iter().filter_map(|node| {
            if let Kind::Read(read) | Kind::Lookup(read, _) = &node.kind { Some(read) } else { None }
        })
    }

    /// The reads of lookups.
    pub fn lookups(&self) -> impl Iterator<Item = &R> {
        self.nodes.iter().filter_map(|node| if let Kind::Lookup(read, _) = &node.kind { Some(read) } else { None })
    }

    /// The part that computes some of the results.
    pub(crate) fn part(&self, results: std::ops::Range<usize>) -> Self {
        Self { nodes: self.nodes.clone(), results: self.results[results].to_vec() }.map(Kind::clone)
    }

    /// Every index that is used as a value or a condition.
    pub fn index_values(&self) -> impl Iterator<Item = &Index> {
        self.nodes.iter().filter_map(|node| match &node.kind {
            Kind::Index(index) | Kind::Holds(index) => Some(index),
            _ => None,
        })
    }

    /// Roughly the number of vector instructions, apart from reads.
    pub fn cost(&self) -> usize {
        let cost = |node: &Node<R>| match &node.kind {
            Kind::Apply(op, _) => op.cost(),
            Kind::Index(_) | Kind::Holds(_) | Kind::Lookup(..) => 1,
            Kind::Constant(_) | Kind::Read(_) => 0,
        };
        self.nodes.iter().map(cost).sum()
    }

    /// How often each value is an operand or a result.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        self.nodes.iter().flat_map(Node::operands).chain(&self.results).for_each(|value| counts[value.0] += 1);
        counts
    }

    /// The same operations on other leaves. See [`Builder::splice`].
    pub fn map<S: Clone + Eq + Hash>(&self, leaf: impl FnMut(&Kind<R>) -> Kind<S>) -> Code<S> {
        let (mut builder, mut leaf) = (Builder::default(), leaf);
        let results = builder.splice(self, |builder, node| builder.push(node.dtype, leaf(&node.kind)));
        builder.finish(results)
    }

    pub(crate) fn has_slopes(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.kind, Kind::Apply(Op::Sloped, _)))
    }

    /// The code that computes the values, without what it states of their derivatives.
    pub(crate) fn without_slopes(&self) -> Self {
        let (mut builder, mut values) = (Builder::default(), Vec::<Value>::new());
        for node in &self.nodes {
            values.push(match &node.kind {
                Kind::Apply(Op::Sloped, operands) => values[operands[0].0],
                _ => builder.copy(node, &values, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone())),
            });
        }
        builder.finish(self.results.iter().map(|result| values[result.0]).collect()).with_fused_products()
    }

    /// Fuses each float product that has one reader into the sum or difference that reads it.
    pub(crate) fn with_fused_products(&self) -> Self {
        let counts = self.use_counts();
        let (mut builder, mut values) = (Builder::default(), Vec::<Value>::new());
        for node in &self.nodes {
            let factors = |value: Value| match &self.nodes[value.0].kind {
                Kind::Apply(Op::Mul, factors) if counts[value.0] == 1 && node.dtype.is_float() => {
                    Some((values[factors[0].0], values[factors[1].0]))
                }
                _ => None,
            };
            let fused = match &node.kind {
                Kind::Apply(op @ (Op::Add | Op::Sub), pair) => {
                    let mut signed =
                        |value| if *op == Op::Sub { builder.apply(Op::Neg, node.dtype, &[value]) } else { value };
                    match (factors(pair[0]), factors(pair[1])) {
                        (_, Some((a, b))) => Some([signed(a), b, values[pair[0].0]]),
                        (Some((a, b)), _) => Some([a, b, signed(values[pair[1].0])]),
                        _ => None,
                    }
                }
                _ => None,
            };
            let value = match fused {
                Some(operands) => builder.apply(Op::Fma, node.dtype, &operands),
                None => builder.copy(node, &values, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone())),
            };
            values.push(value);
        }
        builder.finish(self.results.iter().map(|result| values[result.0]).collect())
    }
}

impl<R> Kind<R> {
    /// A leaf with its index, or its read, mapped.
    pub fn map_leaf<S>(&self, index: impl FnOnce(&Index) -> Index, read: impl FnOnce(&R) -> Kind<S>) -> Kind<S> {
        match self {
            Self::Constant(value) => Kind::Constant(*value),
            Self::Index(value) => Kind::Index(index(value)),
            Self::Holds(condition) => Kind::Holds(index(condition)),
            Self::Read(inner) => read(inner),
            Self::Apply(..) | Self::Lookup(..) => unreachable!("an operation is not a leaf"),
        }
    }
}

/// Makes [`Code`], sharing equal nodes and applying only rewrites that are exact.
pub struct Builder<R> {
    nodes: IndexSet<Node<R>, FxBuildHasher>,
}

impl<R> Default for Builder<R> {
    fn default() -> Self {
        Self { nodes: IndexSet::default() }
    }
}

impl<R: Clone + Eq + Hash> Builder<R> {
    /// The node of a value.
    pub fn node(&self, value: Value) -> &Node<R> {
        &self.nodes[value.0]
    }

    /// Adds a node.
    pub fn push(&mut self, dtype: DType, kind: Kind<R>) -> Value {
        let kind = match kind {
            Kind::Constant(value) => Kind::Constant(value.cast(dtype)),
            Kind::Index(index) if index.terms().is_empty() => Kind::Constant(Scalar::Int(index.constant() as i64)),
            Kind::Holds(index) if index.terms().is_empty() => Kind::Constant((index.constant() >= 0).into()),
            kind => kind,
        };
        Value(self.nodes.insert_full(Node { dtype, kind }).0)
    }

    fn constant_of(&self, value: Value) -> Option<Scalar> {
        if let Kind::Constant(constant) = self.node(value).kind { Some(constant) } else { None }
    }

    /// Adds an operation whose result has `dtype`.
    pub fn apply(&mut self, op: Op, dtype: DType, operands: &[Value]) -> Value {
        let constants: Vec<Option<Scalar>> = operands.iter().map(|&operand| self.constant_of(operand)).collect();
        let truth = |position: usize| constants[position].filter(|_| dtype == DType::Bool).map(Scalar::is_true);
        match op {
            Op::Cast => return self.cast(operands[0], dtype),
            Op::Select if operands[1] == operands[2] => return operands[1],
            Op::Select if constants[0].is_some() => {
                return operands[1 + usize::from(constants[0] == Some(false.into()))];
            }
            Op::And | Op::Or if truth(0).or(truth(1)).is_some() => {
                let known = usize::from(truth(0).is_none());
                return operands[if truth(known) == Some(op == Op::Or) { known } else { 1 - known }];
            }
            _ => {}
        }
        // A kernel's `exp` may differ from Rust's in the last bit, and a value must not depend on what was inlined.
        match constants.into_iter().collect::<Option<Vec<_>>>() {
            Some(constants) if !op.is_real_function() && op != Op::Pow => {
                self.push(dtype, Kind::Constant(op.apply(dtype, &constants)))
            }
            _ => self.push(dtype, Kind::Apply(op, operands.to_vec())),
        }
    }

    /// Adds a cast. What is left as [`Op::Cast`] never involves `bool`, and has `f16` or `bf16` only beside a wider float.
    pub fn cast(&mut self, value: Value, to: DType) -> Value {
        let Node { dtype: from, kind } = self.node(value).clone();
        let number = |value| Kind::Constant(Scalar::Int(value));
        match kind {
            _ if from == to => value,
            Kind::Constant(constant) => self.push(to, Kind::Constant(constant)),
            Kind::Apply(Op::Cast, source) if to.arithmetic() == from && self.node(source[0]).dtype == to => source[0],
            _ if from.arithmetic() != from && to != DType::F32 => {
                let wide = self.cast(value, DType::F32);
                self.cast(wide, to)
            }
            _ if to.arithmetic() != to && !from.is_float() => {
                // An integer that `f32` rounds is too large for `f16` anyway.
                let exact =
                    self.cast(value, if from.bytes() < 4 || to == DType::F16 { DType::F32 } else { DType::F64 });
                self.cast(exact, to)
            }
            _ if to == DType::Bool => {
                let zero = self.push(from, number(0));
                self.apply(Op::Ne, to, &[value, zero])
            }
            _ if from == DType::Bool => {
                let choice = [value, self.push(to, number(1)), self.push(to, number(0))];
                self.apply(Op::Select, to, &choice)
            }
            _ => self.push(to, Kind::Apply(Op::Cast, vec![value])),
        }
    }

    /// Adds the element `offset` past the one that `start` reads. A read whose checks fail is 0 at any offset.
    pub(crate) fn lookup(&mut self, start: Value, offset: Value) -> Value {
        let Node { dtype, kind: Kind::Read(read) } = self.node(start).clone() else { return start };
        self.push(dtype, Kind::Lookup(read, offset))
    }

    /// Adds a node of other code, given the values of that code's earlier nodes. `leaf` adds one without operands.
    pub fn copy<S: Clone>(
        &mut self,
        node: &Node<S>,
        earlier: &[Value],
        leaf: impl FnOnce(&mut Self, &Node<S>) -> Value,
    ) -> Value {
        match &node.kind {
            Kind::Apply(op, operands) => {
                self.apply(*op, node.dtype, &operands.iter().map(|operand| earlier[operand.0]).collect::<Vec<_>>())
            }
            Kind::Lookup(read, offset) => {
                let start = leaf(self, &Node { dtype: node.dtype, kind: Kind::Read(read.clone()) });
                self.lookup(start, earlier[offset.0])
            }
            _ => leaf(self, node),
        }
    }

    /// Adds all of `code`, and gives its results. `leaf` adds each node that has no operands.
    pub fn splice<S: Clone>(
        &mut self,
        code: &Code<S>,
        mut leaf: impl FnMut(&mut Self, &Node<S>) -> Value,
    ) -> Vec<Value> {
        let mut values = Vec::with_capacity(code.nodes.len());
        for node in &code.nodes {
            values.push(self.copy(node, &values, &mut leaf));
        }
        code.results.iter().map(|result| values[result.0]).collect()
    }

    /// The code that computes `result`, in time for that code alone.
    pub(crate) fn part(&self, result: Value) -> Code<R> {
        let (mut needed, mut pending) = (BTreeSet::new(), vec![result.0]);
        while let Some(position) = pending.pop() {
            if needed.insert(position) {
                pending.extend(self.nodes[position].operands().iter().map(|operand| operand.0));
            }
        }
        let needed = Vec::from_iter(needed);
        let moved = |&position: &usize| {
            self.nodes[position].clone().renumbered(|old| Value(needed.partition_point(|&it| it < old.0)))
        };
        Code { nodes: needed.iter().map(moved).collect(), results: vec![Value(needed.len() - 1)] }
    }

    /// The code that computes `results`.
    pub fn finish(self, results: Vec<Value>) -> Code<R> {
        let mut live = vec![false; self.nodes.len()];
        results.iter().for_each(|result| live[result.0] = true);
        for (position, node) in self.nodes.iter().enumerate().rev() {
            if live[position] {
                node.operands().iter().for_each(|operand| live[operand.0] = true);
            }
        }
        let (mut nodes, mut moved) = (Vec::new(), Vec::new());
        for (node, live) in self.nodes.into_iter().zip(live) {
            moved.push(Value(nodes.len()));
            nodes.extend(live.then(|| node.renumbered(|old| moved[old.0])));
        }
        Code { nodes, results: results.iter().map(|result| moved[result.0]).collect() }
    }
}
