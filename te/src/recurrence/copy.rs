//! Makes a step again, with some of its tensors replaced. Unlike a rewrite, this keeps what gradients need.

use rustc_hash::FxHashMap;

use super::RecurrenceId;
use super::open::{Open, stages_behind};
use crate::Tensor;
use crate::stage::{Form, Stage};

/// For some tensors of a step, the tensor to read in their place.
pub(crate) type Substitutes = FxHashMap<Tensor, Tensor>;

/// Copies those stages behind the results of `open` that the `substitutes` change.
///
/// The stages of the recurrence `source` join the step too. The step loses its own assertions: see [`super::assertions`].
pub(crate) fn copy_step(open: &mut Open, source: RecurrenceId, substitutes: Substitutes) {
    let is_copied = |tensor: &Tensor| source.contains(tensor) && !substitutes.contains_key(tensor);
    let stages = stages_behind(&open.results(), &is_copied);
    let mut copier = Copier { source, home: open.id, copies: substitutes };
    for tensor in &stages {
        if !matches!(tensor.stage().form, Form::StepInput) {
            copier.add(tensor);
        }
    }
    for result in open.results_mut() {
        *result = copier.copy_of(result);
    }
}

struct Copier {
    source: RecurrenceId,
    home: RecurrenceId,
    copies: Substitutes,
}

impl Copier {
    fn copy_of(&self, tensor: &Tensor) -> Tensor {
        self.copies.get(tensor).unwrap_or(tensor).clone()
    }

    fn is_changed(&self, stage: &Stage) -> bool {
        stage.failure.is_some() || stage.sources().any(|input| self.copies.contains_key(input))
    }

    fn add(&mut self, first: &Tensor) {
        let stage = first.stage();
        let within = if stage.within == Some(self.source) { Some(self.home) } else { stage.within };
        // Each step changes the base of an update, so each step must make that base anew. No two updates share one.
        if let Form::Update { base, .. } = &stage.form
            && (self.copy_of(base).stage().within != within
                || (self.is_changed(stage) && !self.copies.contains_key(base)))
        {
            let copy = self.copied_stage(base.stage(), within);
            self.copies.insert(base.clone(), copy.into());
        }
        if within == stage.within && !self.is_changed(stage) {
            return;
        }
        let copy = Tensor::from(self.copied_stage(stage, within));
        for (tensor, copy) in first.siblings().into_iter().zip(copy.siblings()) {
            self.copies.entry(tensor).or_insert(copy);
        }
    }

    fn copied_stage(&self, stage: &Stage, within: Option<RecurrenceId>) -> Stage {
        let assertion = stage.assertion().filter(|assertion| !self.source.contains(assertion));
        let mut copy = stage.as_written_with(&|tensor| self.copy_of(tensor), assertion);
        copy.within = within;
        copy
    }
}
