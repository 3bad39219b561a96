//! Takes the sequences that no step reads out of each recurrence.
//!
//! The recurrence of a gradient has sequences that only a second gradient would read. Each of them would make the
//! forward recurrence keep one more tensor for all steps.

use rustc_hash::FxHashSet;
use tenweft_abi::Result;

use super::{Dataflow, Replacements};
use crate::Tensor;
use crate::stage::{Form, Stage};

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let mut read: FxHashSet<&Tensor> = FxHashSet::default();
    for stage in graph.stages.iter().map(Tensor::stage) {
        match &stage.form {
            Form::Recurrence(recurrence) => read.extend(recurrence.operands()),
            _ => read.extend(&stage.inputs),
        }
    }
    let mut replacements = Replacements::default();
    for owner in &graph.stages {
        let Form::Recurrence(recurrence) = &owner.stage().form else { continue };
        let mut trimmed = recurrence.clone();
        trimmed.sequences.retain(|sequence| read.contains(&sequence.row));
        if trimmed.sequences.len() < recurrence.sequences.len() {
            let mut stage = Stage::new(owner.name(), &[], vec![owner.dtype()], Form::Recurrence(trimmed));
            stage.within = owner.stage().within;
            stage.requirements.clone_from(&owner.stage().requirements);
            replacements.insert(owner.clone(), stage.into());
        }
    }
    Ok(replacements)
}
