//! A schedule's graph as text: each stage with its form and the nodes of its body.
//!
//! ```text
//! s: f32[8, 16] = reduce [N, M] over K in 32 by add
//!   %0: f32 = x[N, K]
//!   %1: f32 = w[K, M]
//!   %2: f32 = mul(%0, %1)
//!   gives %2
//! ```

use tenweft_abi::list;
use tenweft_te::ir::{Atom, Body, Form, Index, Kind, Read, Recurrence, Sequence, Stage, State, Value};

use super::{Schedule, StageId};

impl Schedule {
    /// The stages of the graph that is scheduled, after any rewrites. The stages that primitives added are left out.
    #[doc(hidden)]
    pub fn graph_listing(&self) -> String {
        let stages = tenweft_te::ir::Graph::stages_of(&self.outputs);
        stages.iter().flat_map(|tensor| self.stage_lines(self.id_of(tensor))).map(|line| line + "\n").collect()
    }

    fn stage_lines(&self, id: StageId) -> Vec<String> {
        let tensor = &self[id].tensor;
        let stage = tensor.stage();
        let mut lines = vec![format!("{}: {} = {}", self[id].name, tensor.declaration(), self.form_text(stage))];
        for body in stage.form.bodies() {
            lines.extend(self.body_lines(stage, body, "gives"));
        }
        if let Some(control) = &stage.control {
            lines.extend(self.body_lines(stage, control, "is controlled by"));
        }
        lines
    }

    fn form_text(&self, stage: &Stage) -> String {
        let spatial_axes = list((0..stage.spatial_rank()).map(|axis| stage.axis_name(axis)));
        match &stage.form {
            Form::Input => "input".to_owned(),
            Form::Param(None) => "param".to_owned(),
            Form::Param(Some(_)) => "constant".to_owned(),
            Form::Map(_) => format!("map [{spatial_axes}]"),
            Form::Reduce { extents, combiner, .. } => {
                let reduced = (stage.spatial_rank()..).zip(extents);
                let reduced = list(reduced.map(|(axis, extent)| format!("{} in {extent}", stage.axis_name(axis))));
                let operations = combiner.code.nodes.iter().filter_map(|node| match node.kind {
                    Kind::Apply(op, _) => Some(op.name()),
                    _ => None,
                });
                format!("reduce [{spatial_axes}] over {reduced} by {}", list(operations))
            }
            Form::Pieces { axis, pieces } => {
                let ends = list(pieces.iter().map(|piece| &piece.end));
                format!("pieces [{spatial_axes}] that end along {} at {ends}", stage.axis_name(*axis))
            }
            Form::Update { base, target, .. } => {
                format!("update [{spatial_axes}] of {}[{}]", self.tensor_name(base), indices_text(stage, target))
            }
            Form::Exchange { collective, sources, .. } => {
                format!("exchange {collective:?} of {}", list(sources.iter().map(|source| self.tensor_name(source))))
            }
            Form::StepInput => "given to each step".to_owned(),
            Form::Recurrence(recurrence) => self.recurrence_text(recurrence),
            Form::Last { owner, state } => {
                format!("last {}", self.tensor_name(&Recurrence::of(owner).states[*state].current))
            }
            Form::Stack(stack) => format!("stack of {}", self.tensor_name(&stack.value)),
        }
    }

    fn recurrence_text(&self, recurrence: &Recurrence) -> String {
        let name = |tensor| self.tensor_name(tensor);
        let direction = if recurrence.is_reversed { " backwards" } else { "" };
        let mut text = format!("loop of {} steps{direction}", recurrence.length);
        for State { initial, current, next } in &recurrence.states {
            text += &format!("\n  {} is first {} and then {}", name(current), name(initial), name(next));
        }
        for Sequence { whole, row } in &recurrence.sequences {
            text += &format!("\n  {} is a row of {}", name(row), name(whole));
        }
        text
    }

    fn body_lines(&self, stage: &Stage, body: &Body, role_of_results: &str) -> Vec<String> {
        let mut lines = Vec::new();
        for (position, node) in body.nodes.iter().enumerate() {
            let definition = match &node.kind {
                Kind::Constant(value) => value.to_string(),
                Kind::Index(index) => index_text(stage, index),
                Kind::Holds(condition) => format!("{} >= 0", index_text(stage, condition)),
                Kind::Read(read) => self.read_text(stage, read),
                Kind::Lookup(read, offset) => format!("lookup %{} past {}", offset.0, self.read_text(stage, read)),
                Kind::Apply(op, operands) => format!("{}({})", op.name(), values_text(operands)),
            };
            lines.push(format!("  %{position}: {} = {definition}", node.dtype));
        }
        lines.push(format!("  {role_of_results} {}", values_text(&body.results)));
        lines
    }

    fn read_text(&self, stage: &Stage, read: &Read) -> String {
        let mut text = format!("{}[{}]", self.tensor_name(&read.tensor), indices_text(stage, &read.indices));
        for check in &read.checks {
            text += &format!(" if {} >= 0", index_text(stage, check));
        }
        text
    }
}

/// An index with the stage's names for its axes.
fn index_text(stage: &Stage, index: &Index) -> String {
    index.print(&|atom| match atom {
        Atom::Var(axis) => Some(stage.axis_name(axis.0 as usize)),
        _ => None,
    })
}

fn indices_text(stage: &Stage, indices: &[Index]) -> String {
    list(indices.iter().map(|index| index_text(stage, index)))
}

fn values_text(values: &[Value]) -> String {
    list(values.iter().map(|value| format!("%{}", value.0)))
}
