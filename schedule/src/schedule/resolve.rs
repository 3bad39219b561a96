//! A stage's code as it will run: with inlined stages expanded, and with caches in place of the tensors that they copy.
//!
//! If `a[i] = x[i] * 2` is inlined into `b[i] = a[i + 1] + a[i]`, then `b` resolves to `x[i + 1] * 2 + x[i] * 2`.

use std::borrow::Cow;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::DType;
use tenweft_te::Tensor;
use tenweft_te::ir::{Body, Builder, Facts, Form, Index, Kind, Node, Op, Piece, Read, Stage, Value};

use super::{Placement, Schedule, StageId};

impl Schedule {
    /// The cache through which `reader` reads `tensor`, or else `tensor` itself. A cache may be cached in turn.
    pub(super) fn redirected<'a>(&'a self, reader: StageId, mut tensor: &'a Tensor) -> &'a Tensor {
        for (source, cache) in &self[reader].redirects {
            if source == tensor {
                tensor = cache;
            }
        }
        tensor
    }

    /// Whether `reader` computes this tensor's elements itself. The members of a group share values that way too.
    fn is_expanded(&self, reader: StageId, tensor: &Tensor) -> bool {
        let id = self.id_of(tensor);
        self[id].placement == Placement::Inline || self.leader(id) == reader
    }

    /// The tensors that a stage and its followers read, with the inlined tensors and what those read.
    pub(crate) fn sources(&self, reader: StageId) -> FxHashSet<Tensor> {
        let mut pending: Vec<&Tensor> = self.members(reader).flat_map(|id| &self[id].stage().inputs).collect();
        let mut sources = FxHashSet::default();
        while let Some(input) = pending.pop() {
            let source = self.redirected(reader, input);
            if sources.insert(source.clone()) && self.is_expanded(reader, source) {
                pending.extend(&source.stage().inputs);
            }
        }
        sources
    }

    /// The code of a stage and its followers, which reads only stored tensors. A concatenation has a body for each piece.
    pub(crate) fn resolved(&self, id: StageId) -> Vec<Body> {
        let stage = self[id].stage();
        let extents = stage.extents();
        let facts = Facts::of_axes(&extents);

        let mut resolved = Vec::new();
        for leader_body in stage.form.bodies() {
            let mut expansion = Expansion::new(self, id, &facts);
            let mut results = Vec::new();
            for member in self.members(id) {
                let body = if member == id { Cow::Borrowed(leader_body) } else { as_map(self[member].stage()) };
                let tensor = self[member].tensor.clone();
                let element = Read::unchecked(tensor, Index::axes(extents.len()));
                results.extend(expansion.expand(body, element));
            }
            resolved.push(expansion.builder.finish(results));
        }
        resolved
    }

    /// Other code over the axes of the stage `id`, as that stage would run it. It may use one more axis.
    pub(crate) fn resolve(&self, id: StageId, code: &Body) -> Body {
        let extents = self[id].stage().extents();
        let facts = Facts::of_axes(&extents);
        let mut expansion = Expansion::new(self, id, &facts);
        let element = Read::unchecked(self[id].tensor.clone(), Index::axes(extents.len() + 1));
        let results = expansion.expand(Cow::Borrowed(code), element);
        expansion.builder.finish(results)
    }
}

/// Builds the resolved code of one stage, the `reader`.
struct Expansion<'a> {
    schedule: &'a Schedule,
    reader: StageId,
    /// The ranges of the reader's axes.
    facts: &'a Facts,
    builder: Builder<Read>,
    /// The value of each read that has been expanded.
    expanded: FxHashMap<Read, Value>,
}

/// One body that is being expanded.
struct Frame<'a> {
    body: Cow<'a, Body>,
    /// The element of the body's stage that is wanted, in terms of the reader's axes.
    element: Read,
    /// The values of the body's nodes so far.
    values: Vec<Value>,
}

impl<'a> Expansion<'a> {
    fn new(schedule: &'a Schedule, reader: StageId, facts: &'a Facts) -> Self {
        Self { schedule, reader, facts, builder: Builder::default(), expanded: FxHashMap::default() }
    }

    /// Adds the code of `body` at `element`, and gives its results.
    ///
    /// Chains of inlined stages are as long as users make them, so this keeps its own stack. A frame that meets an inlined
    /// read pushes a frame for that read, and comes back to the same node once the read is among the `expanded`.
    fn expand(&mut self, body: Cow<'a, Body>, element: Read) -> Vec<Value> {
        let mut stack = vec![Frame { body, element, values: Vec::new() }];
        let mut results = Vec::new();
        while let Some(frame) = stack.last_mut() {
            let Some(node) = frame.body.nodes.get(frame.values.len()) else {
                results = frame.body.results.iter().map(|result| frame.values[result.0]).collect();
                self.expanded.insert(frame.element.clone(), results[0]);
                stack.pop();
                continue;
            };
            let Kind::Read(read) = &node.kind else {
                let value = self.copy_node(node, frame);
                frame.values.push(value);
                continue;
            };
            let source = self.schedule.redirected(self.reader, &read.tensor);
            let read = place_read(read, source, &frame.element, self.facts);
            if let Some(&value) = self.expanded.get(&read) {
                frame.values.push(value);
            } else if self.schedule.is_expanded(self.reader, source) {
                let body = as_map(self.schedule[self.schedule.id_of(source)].stage());
                stack.push(Frame { body, element: read, values: Vec::new() });
            } else {
                frame.values.push(self.builder.push(node.dtype, Kind::Read(read)));
            }
        }
        results
    }

    /// Adds a node that is not a plain read. A lookup reads the whole tensor, and never a cache of it.
    fn copy_node(&mut self, node: &Node<Read>, frame: &Frame<'_>) -> Value {
        let facts = self.facts;
        self.builder.copy(node, &frame.values, |builder, leaf| {
            let kind = leaf.kind.map_leaf(
                |index| place_index(index, &frame.element, facts),
                |read| Kind::Read(place_read(read, &read.tensor, &frame.element, facts)),
            );
            builder.push(leaf.dtype, kind)
        })
    }
}

/// An index of a body, when that body computes `element`.
fn place_index(index: &Index, element: &Read, facts: &Facts) -> Index {
    facts.simplify(&index.at(&element.indices))
}

/// A read of a body, when that body computes `element`. Where `element` is out of bounds, the read may be too.
fn place_read(read: &Read, tensor: &Tensor, element: &Read, facts: &Facts) -> Read {
    let mut checks: Vec<Index> = read.checks.iter().map(|check| place_index(check, element, facts)).collect();
    checks.extend_from_slice(&element.checks);
    checks.sort();
    checks.dedup();
    checks.retain(|check| !facts.proves(check));
    let indices = read.indices.iter().map(|index| place_index(index, element, facts)).collect();
    Read { tensor: tensor.clone(), indices, checks }
}

/// One body that gives any element of a stage that can be inlined.
fn as_map(stage: &Stage) -> Cow<'_, Body> {
    if let Some(body) = stage.written_out() {
        return Cow::Owned(body);
    }
    match &stage.form {
        Form::Pieces { axis, pieces } => Cow::Owned(chain_of_selects(*axis, pieces, stage.dtypes[0])),
        form => Cow::Borrowed(form.bodies()[0]),
    }
}

/// A concatenation as one body. Lowering cuts the loops where the selects' conditions change, so no select is left.
fn chain_of_selects(axis: usize, pieces: &[Piece], dtype: DType) -> Body {
    let position = Index::axis(axis);
    let mut builder = Builder::default();
    let mut later_pieces: Option<Value> = None;
    for (number, piece) in pieces.iter().enumerate().rev() {
        let is_before_end = &piece.end - 1 - &position;
        let mut is_inside = Vec::new();
        if number > 0 {
            is_inside.push(&position - &piece.start);
        }
        if later_pieces.is_some() {
            is_inside.push(is_before_end.clone());
        }

        let guarded =
            |read: &Read| Kind::Read(Read { checks: [&read.checks[..], &is_inside].concat(), ..read.clone() });
        let results = builder
            .splice(&piece.body, |builder, node| builder.push(node.dtype, node.kind.map_leaf(Index::clone, guarded)));
        let condition = builder.push(DType::Bool, Kind::Holds(is_before_end));
        later_pieces = Some(match later_pieces {
            Some(otherwise) => builder.apply(Op::Select, dtype, &[condition, results[0], otherwise]),
            None => results[0],
        });
    }
    builder.finish(Vec::from_iter(later_pieces))
}
