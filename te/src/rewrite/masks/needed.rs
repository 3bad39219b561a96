//! Follows masks back, to the elements of each stage that some reader needs.

use rustc_hash::FxHashMap;

use super::conditions::{Bodies, mask_of_select};
use crate::code::Kind;
use crate::index::Index;
use crate::op::Op;
use crate::rewrite::Dataflow;
use crate::stage::{Body, Form, Read, Stage};

/// For each stage, conditions that hold at every element which a reader needs.
pub(super) struct Needed(FxHashMap<u64, Vec<Index>>);

impl Needed {
    /// The conditions of a reduction. Other stages cost too little to skip.
    pub fn of_reduction(&self, stage: &Stage) -> Vec<Index> {
        if matches!(stage.form, Form::Reduce { .. }) { self.of(stage) } else { Vec::new() }
    }

    fn of(&self, stage: &Stage) -> Vec<Index> {
        self.0.get(&stage.id).cloned().unwrap_or_default()
    }

    fn add_reader(&mut self, stage: &Stage, conditions: Vec<Index>) {
        self.0.entry(stage.id).and_modify(|known| known.retain(|old| conditions.contains(old))).or_insert(conditions);
    }
}

pub(super) fn find(graph: &Dataflow, bodies: &Bodies) -> Needed {
    let mut needed = Needed(FxHashMap::default());
    for output in &graph.outputs {
        needed.add_reader(output.stage(), Vec::new());
    }
    for stage in graph.stages.iter().rev().map(|tensor| tensor.stage()) {
        let body = bodies.of(stage);
        for whole in if body.is_some() { &stage.stored_inputs } else { &stage.inputs } {
            needed.add_reader(whole.stage(), Vec::new());
        }
        let Some(body) = body else { continue };
        for (node, conditions) in body.nodes.iter().zip(of_nodes(body, stage, needed.of(stage))) {
            if let Some(read) = node.read() {
                let of_tensor = conditions.iter().filter_map(|condition| on_axes_of_tensor(condition, read));
                needed.add_reader(read.tensor.stage(), of_tensor.collect());
            }
        }
    }
    needed
}

/// For each node, conditions that hold wherever its value reaches a result that is needed.
fn of_nodes(body: &Body, stage: &Stage, of_results: Vec<Index>) -> Vec<Vec<Index>> {
    let mut of_nodes: Vec<Option<Vec<Index>>> = vec![None; body.nodes.len()];
    for result in &body.results {
        of_nodes[result.0] = Some(of_results.clone());
    }
    for (position, node) in body.nodes.iter().enumerate().rev() {
        for (number, operand) in node.operands().iter().enumerate() {
            let mut conditions = of_nodes[position].clone().unwrap_or_default();
            if number == 1 && matches!(node.kind, Kind::Apply(Op::Select, _)) {
                conditions.extend(mask_of_select(body, node.operands()[0], stage).unwrap_or_default());
            }
            of_nodes[operand.0].get_or_insert(conditions.clone()).retain(|old| conditions.contains(old));
        }
    }
    of_nodes.into_iter().map(Option::unwrap_or_default).collect()
}

/// A reader's condition in terms of the tensor's axes, if each of its variables is one of the read's indices.
fn on_axes_of_tensor(condition: &Index, read: &Read) -> Option<Index> {
    let axis_of = |var| read.indices.iter().position(|index| index.as_var() == Some(var)).map(Index::axis);
    condition.vars().into_iter().all(|var| axis_of(var).is_some()).then(|| condition.substitute(axis_of))
}
