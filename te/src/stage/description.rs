//! Writes definitions down as bytes, so that they can be compared, and can be the key of a cache.
//!
//! Equal bytes mean equal definitions. The bytes are what `Hash` feeds a hasher, so they may change from build to build.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use super::{Body, Form, Stage};
use crate::Tensor;
use crate::code::Kind;
use crate::graph::Graph;
use crate::index::Index;

/// The bytes of some definitions. Anything that implements `Hash` can be added to them.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Description(Vec<u8>);

impl Hasher for Description {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("a description is used whole")
    }
}

impl Description {
    /// All about a graph that its module depends on: definitions, names, checks and the order of the arguments. The values
    /// of constants are left out, since a module is given those.
    pub fn of_graph(graph: &Graph) -> Self {
        let mut description = Self::default();
        let mut positions: FxHashMap<u64, u64> = FxHashMap::default();
        let mut recurrences = IndexSet::new();
        (graph.inputs.len(), graph.stages.len()).hash(&mut description);
        // An input that nothing reads is not among the stages.
        for (position, tensor) in (0..).zip(graph.inputs.iter().chain(&graph.stages)) {
            let stage = tensor.stage();
            description.add_definition(stage, |input| positions[&input.stage().id]);
            let first_position = *positions.entry(stage.id).or_insert(position);
            (first_position, &stage.name, &stage.axis_names, &stage.requirements).hash(&mut description);
            (stage.is_partial_product, stage.is_layout, stage.is_transient).hash(&mut description);
            stage.extents().iter().map(Index::hint).collect::<Vec<_>>().hash(&mut description);
            stage.within.map(|id| recurrences.insert_full(id).0).hash(&mut description);
        }
        graph.outputs.len().hash(&mut description);
        for output in &graph.outputs {
            (positions[&output.stage().id], output.output()).hash(&mut description);
        }
        description
    }

    /// The bytes so far.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Adds all that decides a stage's values and failures, but no names. `number_of` stands in for the stage of a tensor.
    pub(crate) fn add_definition(&mut self, stage: &Stage, number_of: impl Fn(&Tensor) -> u64) {
        let key = |tensor: &Tensor| (number_of(tensor), tensor.output());
        (&stage.dtypes, stage.shape.len(), discriminant(&stage.form)).hash(self);
        for size in &stage.shape {
            size.index().hash(self);
        }
        match &stage.form {
            Form::Input | Form::Map(_) | Form::StepInput => {}
            Form::Recurrence(recurrence) => {
                (&recurrence.length, recurrence.is_reversed, recurrence.running).hash(self);
                (recurrence.states.len(), recurrence.sequences.len()).hash(self);
            }
            Form::Last { state, .. } => state.hash(self),
            Form::Stack(stack) => stack.needs_all_steps.hash(self),
            Form::Param(values) => values.is_some().hash(self),
            Form::Reduce { extents, combiner, .. } => (extents, combiner).hash(self),
            Form::Pieces { axis, pieces } => {
                let ranges: Vec<_> = pieces.iter().map(|piece| (&piece.start, &piece.end)).collect();
                (axis, ranges).hash(self);
            }
            Form::Update { extents, dependences, target, .. } => (extents, dependences, target).hash(self),
            Form::Exchange { collective, party, .. } => {
                (format!("{collective:?} {:?}", party.members), &party.purpose.0).hash(self);
            }
        }
        (stage.control.is_some(), &stage.relevant).hash(self);
        for body in stage.form.bodies().into_iter().chain(&stage.control) {
            self.add_body(body, key);
        }
        // The stored inputs include an update's base, a collective's sources, a recurrence's tensors and the assertion.
        stage.stored_inputs.iter().map(key).collect::<Vec<_>>().hash(self);
        stage.failure.as_ref().map(|failures| &failures.0).hash(self);
        stage.measures.as_ref().map(|size| &size.name).hash(self);
        (stage.assigns.as_ref().map(key), stage.is_size).hash(self);
    }

    fn add_body(&mut self, body: &Body, key: impl Fn(&Tensor) -> (u64, usize)) {
        (body.nodes.len(), &body.results).hash(self);
        for node in &body.nodes {
            (node.dtype, discriminant(&node.kind), node.operands()).hash(self);
            match &node.kind {
                Kind::Constant(value) => value.hash(self),
                Kind::Index(index) | Kind::Holds(index) => index.hash(self),
                Kind::Read(read) | Kind::Lookup(read, _) => (key(&read.tensor), &read.indices, &read.checks).hash(self),
                Kind::Apply(op, _) => op.hash(self),
            }
        }
    }
}
