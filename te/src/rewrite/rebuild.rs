//! Makes the graph in which some tensors are replaced.
//!
//! A stage cannot be changed, so every computed stage is made again, to read the *successors* of the tensors that it read.
//! The stages are made in their old order, which is also the order in which ranks run their collectives.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tenweft_abi::{Result, ensure};

use super::{Dataflow, Replacements, Rewritten, replace_stage};
use crate::index::Index;
use crate::measure::RemadeMeasurements;
use crate::size::Requirement;
use crate::stage::{Form, Stage};
use crate::{Tensor, assign};

/// `None` if the new graph would lack a stage that it [must keep](must_be_kept).
pub(super) fn rebuild(old: &Dataflow, replacements: &Replacements) -> Result<Option<Rewritten>> {
    let mut successors = Replacements::default();
    let mut measurements = RemadeMeasurements::default();
    for first in &old.stages {
        for tensor in first.siblings() {
            let replacement = replacements.get(&tensor).unwrap_or(&tensor);
            let has_same_type = replacement.dtype() == tensor.dtype() && replacement.shape() == tensor.shape();
            ensure!(has_same_type, "{tensor} cannot be replaced by {replacement}");
            let successor = successor_of(replacement, replacements, &tensor, &mut successors, &mut measurements);
            successors.insert(tensor, successor);
        }
    }
    let mut outputs = named_outputs(&old.outputs, &successors)?;
    let mut graph = Dataflow::new(outputs.clone());

    let lost = lost_requirements(old, &graph);
    if !lost.is_empty() {
        outputs[0] = match outputs[0].stage().assignment() {
            Some((state, value)) => assign(state, value)?.named(outputs[0].name()),
            None => outputs[0].copy(outputs[0].name())?,
        };
        Arc::get_mut(&mut outputs[0].stage).expect("the copy is new").requirements.extend(lost);
        graph = Dataflow::new(outputs.clone());
    }
    successors.extend(old.outputs.iter().cloned().zip(outputs));

    let kept: FxHashSet<u64> = graph.stages.iter().map(|tensor| tensor.stage().id).collect();
    successors.retain(|_, successor| kept.contains(&successor.stage().id));
    if old.stages.iter().any(|tensor| must_be_kept(tensor.stage()) && !successors.contains_key(tensor)) {
        return Ok(None);
    }
    Ok(Some(Rewritten { graph, successors }))
}

/// Whether a stage matters even if no value depends on it. An assertion can fail the call, checks may need a
/// measurement, other ranks wait for a collective, and the inputs and params are the module's arguments.
fn must_be_kept(stage: &Stage) -> bool {
    stage.is_read_by_host() || matches!(stage.form, Form::Exchange { .. } | Form::Input | Form::Param(None))
}

/// Finds or makes the successor of `tensor`, which replaces `replaced`. The stages below it get theirs on the way.
fn successor_of(
    tensor: &Tensor,
    replacements: &Replacements,
    replaced: &Tensor,
    successors: &mut Replacements,
    measurements: &mut RemadeMeasurements,
) -> Tensor {
    // A replacement may read a later tensor, which is then replaced ahead of its turn. Where that leads back to a tensor
    // that is waiting for its own replacement, the tensor is computed as written.
    let mut waiting = FxHashSet::from_iter([replaced]);
    let mut pending = vec![tensor];
    while let Some(&next) = pending.last() {
        let stage = next.stage();
        let replacement = replacements.get(next);
        if successors.contains_key(next) {
            pending.pop();
        } else if let Some(successor) = replacement.and_then(|replacement| successors.get(replacement)) {
            successors.insert(next.clone(), successor.clone());
        } else if let Some(replacement) = replacement.filter(|_| waiting.insert(next)) {
            pending.push(replacement);
        } else if stage.is_given() || matches!(stage.form, Form::StepInput) {
            successors.insert(next.clone(), next.clone());
        } else if stage.inputs.iter().all(|input| successors.contains_key(input)) {
            let copy = stage.with_inputs_mapped(|input| successors[input].clone());
            replace_stage(successors, next, &measurements.adopt(stage, copy));
        } else {
            pending.extend(&stage.inputs);
        }
    }
    successors[tensor].clone()
}

/// The successors of the outputs. A successor that is given, repeated or named otherwise is copied under the output's name.
fn named_outputs(old_outputs: &[Tensor], successors: &Replacements) -> Result<Vec<Tensor>> {
    let mut seen = FxHashSet::default();
    let mut outputs = Vec::new();
    for old in old_outputs {
        let successor = &successors[old];
        let needs_copy = successor.stage().is_given() || successor.name() != old.name() || !seen.insert(successor);
        outputs.push(if needs_copy { successor.copy(old.name())? } else { successor.clone() });
    }
    Ok(outputs)
}

/// The conditions on run-time sizes that the old graph checks, and the new graph does not.
fn lost_requirements(old: &Dataflow, new: &Dataflow) -> Vec<Requirement> {
    let mut checked: FxHashSet<&Index> = requirements(new).map(|requirement| &requirement.slack).collect();
    requirements(old).filter(|requirement| checked.insert(&requirement.slack)).cloned().collect()
}

fn requirements(graph: &Dataflow) -> impl Iterator<Item = &Requirement> {
    graph.stages.iter().flat_map(|tensor| &tensor.stage().requirements)
}
