//! A stage's code as it will run: inlined stages expanded, and caches in place of what they copy.

use std::borrow::Cow;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::DType;
use tenweft_te::Tensor;
use tenweft_te::ir::{Body, Builder, Facts, Form, Index, Kind, Node, Op, Read, Stage, Value, Var};

use super::{Placement, Schedule, StageId};

/// One body that is being expanded for one read of it.
struct Frame<'a> {
    body: Cow<'a, Body>,
    read: Read,
    values: Vec<Value>,
}

impl Schedule {
    pub(super) fn redirected<'a>(&'a self, reader: StageId, tensor: &'a Tensor) -> &'a Tensor {
        self[reader]
            .redirects
            .iter()
            .fold(tensor, |tensor, (source, cache)| if source == tensor { cache } else { tensor })
    }

    /// Whether `reader` computes this tensor's elements itself. Members of a group share values that way.
    fn is_expanded(&self, reader: StageId, tensor: &Tensor) -> bool {
        let id = self.id_of(tensor);
        self[id].placement == Placement::Inline || self.leader(id) == reader
    }

    /// The tensors that a stage reads, those that it inlines included.
    pub(crate) fn sources(&self, reader: StageId) -> FxHashSet<Tensor> {
        let mut pending: Vec<&Tensor> = self.members(reader).flat_map(|id| &self[id].stage().inputs).collect();
        let mut sources = FxHashSet::default();
        while let Some(tensor) = pending.pop().map(|tensor| self.redirected(reader, tensor)) {
            if sources.insert(tensor.clone()) && self.is_expanded(reader, tensor) {
                pending.extend(&tensor.stage().inputs);
            }
        }
        sources
    }

    /// The code of a stage and its followers, which reads only stored tensors: one for each of its pieces.
    pub(crate) fn resolved(&self, id: StageId) -> Vec<Body> {
        let stage = self[id].stage();
        let mut facts = Facts::default();
        let extents = stage.extents();
        (0..).zip(&extents).for_each(|(axis, extent)| facts.declare(Var(axis), &0.into(), extent));
        let own_axes = Index::axes(extents.len());
        let resolve = |own: &Body| {
            let mut expansion = Expansion {
                schedule: self,
                reader: id,
                facts: &facts,
                builder: Builder::default(),
                done: FxHashMap::default(),
            };
            let mut results = Vec::new();
            for member in self.members(id) {
                let body = if member == id { Cow::Borrowed(own) } else { as_map(self[member].stage()) };
                results.extend(expansion.expand(
                    body,
                    Read { tensor: self[member].tensor.clone(), indices: own_axes.clone(), checks: Vec::new() },
                ));
            }
            expansion.builder.finish(results)
        };
        stage.form.bodies().into_iter().map(resolve).collect()
    }
}

struct Expansion<'a> {
    schedule: &'a Schedule,
    reader: StageId,
    facts: &'a Facts,
    builder: Builder<Read>,
    done: FxHashMap<Read, Value>,
}

impl<'a> Expansion<'a> {
    /// Keeps its own stack, since chains of inlined stages are as long as users make them.
    fn expand(&mut self, body: Cow<'a, Body>, read: Read) -> Vec<Value> {
        let mut stack = vec![Frame { body, read, values: Vec::new() }];
        let mut results = Vec::new();
        while let Some(frame) = stack.last_mut() {
            let Some(node) = frame.body.nodes.get(frame.values.len()) else {
                results = frame.body.results.iter().map(|result| frame.values[result.0]).collect();
                self.done.insert(frame.read.clone(), results[0]);
                stack.pop();
                continue;
            };
            let place = |index: &Index| self.facts.simplify(&index.at(&frame.read.indices));
            let placed = |inner: &Read, tensor: &Tensor| {
                let mut checks: Vec<Index> =
                    inner.checks.iter().map(place).chain(frame.read.checks.iter().cloned()).collect();
                checks.sort();
                checks.dedup();
                checks.retain(|check| !self.facts.proves(check));
                Read { tensor: tensor.clone(), indices: inner.indices.iter().map(place).collect(), checks }
            };
            let value = if let Kind::Read(inner) = &node.kind {
                let read = placed(inner, self.schedule.redirected(self.reader, &inner.tensor));
                match self.done.get(&read) {
                    Some(&value) => value,
                    None if self.schedule.is_expanded(self.reader, &read.tensor) => {
                        let body = as_map(self.schedule[self.schedule.id_of(&read.tensor)].stage());
                        stack.push(Frame { body, read, values: Vec::new() });
                        continue;
                    }
                    None => self.builder.push(node.dtype, Kind::Read(read)),
                }
            } else {
                // A lookup reads the whole tensor, never a cache of it.
                let leaf = |builder: &mut Builder<Read>, leaf: &Node<Read>| {
                    builder
                        .push(leaf.dtype, leaf.kind.map_leaf(place, |inner| Kind::Read(placed(inner, &inner.tensor))))
                };
                self.builder.copy(node, &frame.values, leaf)
            };
            frame.values.push(value);
        }
        results
    }
}

/// A map's body, a short reduction written out, or pieces as a chain of selects. Lowering cuts the loops where their
/// conditions change.
fn as_map(stage: &Stage) -> Cow<'_, Body> {
    if let Some(body) = stage.written_out() {
        return Cow::Owned(body);
    }
    let Form::Pieces { axis, pieces } = &stage.form else { return Cow::Borrowed(stage.form.bodies()[0]) };
    let (position, mut builder) = (Index::from(Var(*axis as u64)), Builder::default());
    let mut later = None;
    for (number, piece) in pieces.iter().enumerate().rev() {
        let before_end = &piece.end - 1 - &position;
        let inside = [(number > 0).then(|| &position - &piece.start), later.map(|_| before_end.clone())];
        let guard = |read: &Read| {
            Kind::Read(Read {
                checks: read.checks.iter().chain(inside.iter().flatten()).cloned().collect(),
                ..read.clone()
            })
        };
        let value = builder
            .splice(&piece.body, |builder, node| builder.push(node.dtype, node.kind.map_leaf(Index::clone, guard)))[0];
        let condition = builder.push(DType::Bool, Kind::Holds(before_end));
        later =
            Some(later.map_or(value, |later| builder.apply(Op::Select, stage.dtypes[0], &[condition, value, later])));
    }
    Cow::Owned(builder.finish(later.into_iter().collect()))
}
