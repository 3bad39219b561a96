//! Makes [`Code`], node by node.
//!
//! Adding a node that is already there gives the old value. The builder also folds constants and drops choices that are
//! already made, so `select(true, a, b)` is `a`. It applies only rewrites that keep every bit: `x * 0` stays, since `x`
//! may be NaN.

use std::collections::BTreeSet;
use std::hash::Hash;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use tenweft_abi::{DType, Scalar};

use super::{Code, Kind, Node, Value};
use crate::op::Op;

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
    /// The node that defines `value`.
    pub fn node(&self, value: Value) -> &Node<R> {
        &self.nodes[value.0]
    }

    /// Adds a node. A constant is cast to `dtype`, and an index without terms becomes a constant.
    pub fn push(&mut self, dtype: DType, kind: Kind<R>) -> Value {
        let kind = match kind {
            Kind::Constant(value) => Kind::Constant(value.cast(dtype)),
            Kind::Index(index) if index.terms().is_empty() => {
                Kind::Constant(Scalar::Int(index.constant() as i64).cast(dtype))
            }
            Kind::Holds(index) if index.terms().is_empty() => Kind::Constant((index.constant() >= 0).into()),
            kind => kind,
        };
        let (position, _) = self.nodes.insert_full(Node { dtype, kind });
        Value(position)
    }

    /// Adds an operation whose result has `dtype`.
    pub fn apply(&mut self, op: Op, dtype: DType, operands: &[Value]) -> Value {
        if op == Op::Cast {
            return self.cast(operands[0], dtype);
        }
        if op == Op::Bitcast {
            return self.bitcast(operands[0], dtype);
        }
        if let Some(operand) = self.decided_operand(op, dtype, operands) {
            return operand;
        }
        // A kernel's `exp` may differ from Rust's in the last bit, and a value must not depend on what was inlined.
        let folds_exactly = !op.is_real_function() && op != Op::Pow;
        let constants: Option<Vec<Scalar>> = operands.iter().map(|&operand| self.constant_of(operand)).collect();
        match constants {
            Some(constants) if folds_exactly => self.push(dtype, Kind::Constant(op.apply(dtype, &constants))),
            _ => self.push(dtype, Kind::Apply(op, operands.to_vec())),
        }
    }

    fn constant_of(&self, value: Value) -> Option<Scalar> {
        if let Kind::Constant(constant) = self.node(value).kind { Some(constant) } else { None }
    }

    /// The operand that a select, or a logical `and` or `or`, is already known to give.
    fn decided_operand(&self, op: Op, dtype: DType, operands: &[Value]) -> Option<Value> {
        match (op, operands) {
            (Op::Select, &[_, taken, other]) if taken == other => Some(taken),
            (Op::Select, &[condition, taken, other]) => {
                Some(if self.constant_of(condition)? == false.into() { other } else { taken })
            }
            (Op::And | Op::Or, &[a, b]) if dtype == DType::Bool => {
                let (constant, other) = if self.constant_of(a).is_some() { (a, b) } else { (b, a) };
                // `true` decides an `or`, and `false` decides an `and`.
                let decides = self.constant_of(constant)?.is_true() == (op == Op::Or);
                Some(if decides { constant } else { other })
            }
            _ => None,
        }
    }

    /// Adds a cast of `value` to the dtype `to`.
    ///
    /// What is left as [`Op::Cast`] never involves `bool`, and has `f16` or `bf16` only beside a wider float.
    pub fn cast(&mut self, value: Value, to: DType) -> Value {
        let from = self.node(value).dtype;
        if from == to {
            return value;
        }
        match &self.node(value).kind {
            &Kind::Constant(constant) => return self.push(to, Kind::Constant(constant)),
            // A counter or a hash of positions then needs no `i64`, which halves a CPU's lanes, and which some GPUs lack.
            Kind::Index(index) if matches!(to, DType::U32 | DType::I32) => {
                return self.push(to, Kind::Index(index.clone()));
            }
            // Widening an `f16` or a `bf16` and narrowing it again changes nothing.
            Kind::Apply(Op::Cast, source) if to.arithmetic() == from && self.node(source[0]).dtype == to => {
                return source[0];
            }
            _ => {}
        }
        let is_half = |dtype: DType| dtype.arithmetic() != dtype;
        if is_half(from) && to != DType::F32 {
            let wide = self.cast(value, DType::F32);
            self.cast(wide, to)
        } else if is_half(to) && !from.is_float() {
            // The integer must be rounded only once. An integer that `f32` rounds is too large for `f16` anyway.
            let exact = match from.bytes() {
                4 | 8 if to == DType::BF16 => self.with_sticky_low_bits(value),
                _ => self.cast(value, DType::F32),
            };
            self.cast(exact, to)
        } else if to == DType::Bool {
            let zero = self.push(from, Kind::Constant(Scalar::Int(0)));
            self.apply(Op::Ne, to, &[value, zero])
        } else if from == DType::Bool {
            let if_true = self.push(to, Kind::Constant(Scalar::Int(1)));
            let if_false = self.push(to, Kind::Constant(Scalar::Int(0)));
            self.apply(Op::Select, to, &[value, if_true, if_false])
        } else {
            self.push(to, Kind::Apply(Op::Cast, vec![value]))
        }
    }

    /// Adds an integer of 32 or 64 bits as a float of the same width, which rounds to the same `bf16` as the integer.
    ///
    /// Where the float is too short for the integer, one bit stands for the low bits, and says whether any of them is set.
    fn with_sticky_low_bits(&mut self, value: Value) -> Value {
        let dtype = self.node(value).dtype;
        let (float, exact_bits, low_bits) = if dtype.bytes() == 4 { (DType::F32, 24, 8) } else { (DType::F64, 53, 11) };
        let low_mask = self.push(dtype, Kind::Constant(Scalar::Int((1 << low_bits) - 1)));
        let low = self.apply(Op::And, dtype, &[value, low_mask]);
        let carry = self.apply(Op::Add, dtype, &[low, low_mask]);
        let marked = self.apply(Op::Or, dtype, &[value, carry]);
        let filled = self.apply(Op::Or, dtype, &[marked, low_mask]);
        let sticky = self.apply(Op::Xor, dtype, &[filled, low_mask]);

        let (plain, sticky) = (self.cast(value, float), self.cast(sticky, float));
        let magnitude = self.apply(Op::Abs, float, &[plain]);
        let limit = self.push(float, Kind::Constant(Scalar::Float(2_f64.powi(exact_bits))));
        let is_exact = self.apply(Op::Lt, DType::Bool, &[magnitude, limit]);
        self.apply(Op::Select, float, &[is_exact, plain, sticky])
    }

    /// Adds the value of the dtype `to` that has the bits of `value`. One of the two is a float, and the other unsigned.
    fn bitcast(&mut self, value: Value, to: DType) -> Value {
        let Node { dtype: from, kind } = self.node(value);
        match kind {
            Kind::Apply(Op::Bitcast, source) if self.node(source[0]).dtype == to => source[0],
            // A constant NaN would be printed without its payload.
            Kind::Constant(constant) if !constant.bitcast(*from, to).to_f64().is_nan() => {
                self.push(to, Kind::Constant(constant.bitcast(*from, to)))
            }
            _ => self.push(to, Kind::Apply(Op::Bitcast, vec![value])),
        }
    }

    /// Adds the element that lies `offset` past the element that `start` reads.
    ///
    /// If `start` has become a constant, as a read whose checks fail does, the result is that constant at any offset.
    pub(crate) fn lookup(&mut self, start: Value, offset: Value) -> Value {
        let Node { dtype, kind: Kind::Read(read) } = self.node(start).clone() else { return start };
        self.push(dtype, Kind::Lookup(read, offset))
    }

    /// Adds a node of other code, given the values that the earlier nodes of that code have here.
    ///
    /// `add_leaf` adds a leaf. For a lookup, it is given the plain read that the offset starts from.
    pub fn copy<S: Clone>(
        &mut self,
        node: &Node<S>,
        earlier: &[Value],
        add_leaf: impl FnOnce(&mut Self, &Node<S>) -> Value,
    ) -> Value {
        match &node.kind {
            Kind::Apply(op, operands) => {
                let operands: Vec<Value> = operands.iter().map(|operand| earlier[operand.0]).collect();
                self.apply(*op, node.dtype, &operands)
            }
            Kind::Lookup(read, offset) => {
                let start = add_leaf(self, &Node { dtype: node.dtype, kind: Kind::Read(read.clone()) });
                self.lookup(start, earlier[offset.0])
            }
            _ => add_leaf(self, node),
        }
    }

    /// Like [`Self::copy`], with a leaf added as it is.
    pub(crate) fn copy_unchanged(&mut self, node: &Node<R>, earlier: &[Value]) -> Value {
        self.copy(node, earlier, |builder, leaf| builder.push(leaf.dtype, leaf.kind.clone()))
    }

    /// Adds all of `code`, and gives its results. `add_leaf` adds each leaf, as for [`Self::copy`].
    pub fn splice<S: Clone>(
        &mut self,
        code: &Code<S>,
        mut add_leaf: impl FnMut(&mut Self, &Node<S>) -> Value,
    ) -> Vec<Value> {
        let mut copies = Vec::with_capacity(code.nodes.len());
        for node in &code.nodes {
            copies.push(self.copy(node, &copies, &mut add_leaf));
        }
        code.results.iter().map(|result| copies[result.0]).collect()
    }

    /// Adds a call of `function`, such as a combiner, whose reads are positions in `arguments`. Gives its results.
    pub fn call(&mut self, function: &Code<usize>, arguments: &[Value]) -> Vec<Value> {
        self.splice(function, |builder, leaf| match leaf.kind {
            Kind::Read(position) => arguments[position],
            _ => builder.push(leaf.dtype, leaf.kind.map_leaf(Clone::clone, |_| unreachable!("the leaf is not a read"))),
        })
    }

    /// The code that computes `result`. The time that this takes depends on that code alone, not on the other nodes.
    pub(crate) fn part(&self, result: Value) -> Code<R> {
        let mut needed = BTreeSet::new();
        let mut pending = vec![result];
        while let Some(value) = pending.pop() {
            if needed.insert(value.0) {
                pending.extend(self.node(value).operands());
            }
        }
        let needed = Vec::from_iter(needed);
        let new_value = |old: Value| Value(needed.partition_point(|&position| position < old.0));
        let nodes = needed.iter().map(|&position| renumbered(self.nodes[position].clone(), new_value)).collect();
        Code { nodes, results: vec![new_value(result)] }
    }

    /// The code that computes `results`. Nodes that the results do not need are dropped.
    pub fn finish(self, results: Vec<Value>) -> Code<R> {
        let mut is_live = vec![false; self.nodes.len()];
        for result in &results {
            is_live[result.0] = true;
        }
        for (position, node) in self.nodes.iter().enumerate().rev() {
            if is_live[position] {
                for operand in node.operands() {
                    is_live[operand.0] = true;
                }
            }
        }
        let mut nodes = Vec::new();
        let mut new_values = Vec::new();
        for (node, is_live) in self.nodes.into_iter().zip(is_live) {
            new_values.push(Value(nodes.len()));
            if is_live {
                nodes.push(renumbered(node, |old| new_values[old.0]));
            }
        }
        Code { nodes, results: results.iter().map(|result| new_values[result.0]).collect() }
    }

    /// The code that computes the results of `original`, each of whose nodes has the value in `copies` here.
    pub(crate) fn finish_copy(self, original: &Code<R>, copies: &[Value]) -> Code<R> {
        self.finish(original.results.iter().map(|result| copies[result.0]).collect())
    }
}

/// The node with each of its operands put through `new_value`.
fn renumbered<R>(mut node: Node<R>, new_value: impl Fn(Value) -> Value) -> Node<R> {
    match &mut node.kind {
        Kind::Apply(_, operands) => {
            for operand in operands {
                *operand = new_value(*operand);
            }
        }
        Kind::Lookup(_, offset) => *offset = new_value(*offset),
        _ => {}
    }
    node
}
