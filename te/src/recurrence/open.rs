//! A recurrence that is still being made. Closing it moves work out of the step, and makes its stages.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use rustc_hash::FxHashSet;
use tenweft_abi::Result;

use super::after::Departures;
use super::{Recurrence, RecurrenceId, Sequence, Stack, State, before};
use crate::index::Int;
use crate::stage::{Form, Stage};
use crate::{Expr, Size, Tensor, compute_dyn};

/// What a run-time size counts as, when work is weighed against memory.
const ASSUMED_SIZE: Int = 64;

/// A stage is worth doing for all steps at once if it has this many terms for each element that must be kept for it.
const MIN_REUSE: Int = 4;

/// The fields are as in [`Recurrence`].
pub(crate) struct Open {
    pub name: String,
    pub id: RecurrenceId,
    pub length: Size,
    pub is_reversed: bool,
    pub states: Vec<State>,
    pub sequences: Vec<Sequence>,
    pub running: Option<usize>,
    /// The step's tensors that are wanted with a row for each step.
    pub outputs: Vec<Tensor>,
    /// The step's tensors that are wanted summed over all steps.
    pub terms: Vec<Tensor>,
}

/// The results for the lists of an [`Open`] recurrence. Only a stage that plainly reads them may be given to users.
pub(crate) struct Closed {
    pub states: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub sums: Vec<Tensor>,
}

impl Open {
    pub fn new(name: &str, length: Size, is_reversed: bool) -> Self {
        Self {
            name: name.to_owned(),
            id: RecurrenceId::fresh(),
            length,
            is_reversed,
            states: Vec::new(),
            sequences: Vec::new(),
            running: None,
            outputs: Vec::new(),
            terms: Vec::new(),
        }
    }

    /// Adds a state that no step changes until its `next` is set. Gives the state's position.
    pub fn add_state(&mut self, initial: &Tensor) -> usize {
        let current = self.id.step_input(initial.name(), initial.shape(), initial.dtype());
        self.states.push(State { initial: initial.clone(), next: current.clone(), current });
        self.states.len() - 1
    }

    /// Adds a state of rank 0, as [`Self::add_state`] does.
    pub fn add_scalar_state(&mut self, name: &str, initial: Expr) -> Result<usize> {
        Ok(self.add_state(&compute_dyn(name, Vec::<Size>::new(), |_| initial)?))
    }

    /// Adds a sequence, and gives its row.
    pub fn add_sequence(&mut self, whole: &Tensor) -> Tensor {
        let row = self.id.step_input(whole.name(), &whole.shape()[1..], whole.dtype());
        self.sequences.push(Sequence { whole: whole.clone(), row: row.clone() });
        row
    }

    /// All that a step must compute.
    pub fn results(&self) -> Vec<Tensor> {
        let nexts = self.states.iter().map(|state| &state.next);
        nexts.chain(&self.outputs).chain(&self.terms).cloned().collect()
    }

    pub fn results_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.states.iter_mut().map(|state| &mut state.next).chain(&mut self.outputs).chain(&mut self.terms)
    }

    /// The first tensor of each stage of the step, after those that it reads.
    pub fn stages(&self) -> Vec<Tensor> {
        stages_behind(&self.results(), &|tensor| self.id.contains(tensor))
    }

    /// The ids of those of the step's `stages` that can be computed for all steps at once, from the sequences alone.
    pub fn free_of_states(&self, stages: &[Tensor]) -> FxHashSet<u64> {
        free_of_states(self.id, &self.sequences, stages)
    }

    pub fn close(mut self) -> Result<Closed> {
        let state_count = self.states.len();
        before::move_out(&mut self);
        let departures = Departures::take_from(&mut self)?;
        let Closed { mut states, outputs: stacks, .. } = self.close_as_it_is();
        let (outputs, sums) = departures.compute(&self, &states, &stacks);
        states.truncate(state_count);
        Ok(Closed { states, outputs, sums })
    }

    /// Makes the stages with all work left in the step. It gives no sums of [`Self::terms`].
    pub fn close_as_it_is(&self) -> Closed {
        let owner = self.owner();
        let last = |(state, State { initial, .. }): (usize, &State)| {
            let form = Form::Last { owner: owner.clone(), state };
            Tensor::from(Stage::new(initial.name(), initial.shape(), vec![initial.dtype()], form))
        };
        let stack = |value: &Tensor| Stack { owner: owner.clone(), value: value.clone(), needs_all_steps: false };
        Closed {
            states: self.states.iter().enumerate().map(last).collect(),
            outputs: self.outputs.iter().map(|value| stack(value).into_tensor()).collect(),
            sums: Vec::new(),
        }
    }

    fn owner(&self) -> Tensor {
        let results = self.results();
        let stages = self.stages();
        let read: IndexSet<&Tensor> =
            stages.iter().flat_map(|tensor| tensor.stage().sources()).chain(&results).collect();
        let recurrence = Recurrence {
            id: self.id,
            length: self.length.index().clone(),
            is_reversed: self.is_reversed,
            states: self.states.clone(),
            sequences: self.sequences.iter().filter(|sequence| read.contains(&sequence.row)).cloned().collect(),
            captures: read.iter().filter(|tensor| !self.id.contains(tensor)).map(|tensor| tensor.original()).collect(),
            running: self.running,
        };
        // The stage has no elements. It counts as a float, so that gradients pass through it.
        let mut stage = Stage::new(&self.name, &[], vec![tenweft_abi::DType::F32], recurrence.into_form());
        stage.requirements.extend_from_slice(&self.length.requirements);
        stage.into()
    }
}

/// The first tensor of each stage that `roots` or their gradients need, as far back as `is_inside` holds, in order.
pub(crate) fn stages_behind(roots: &[Tensor], is_inside: &dyn Fn(&Tensor) -> bool) -> Vec<Tensor> {
    let mut pending: Vec<&Tensor> = roots.iter().collect();
    let mut stages = BTreeMap::new();
    while let Some(tensor) = pending.pop() {
        if is_inside(tensor) && stages.insert(tensor.stage().id, tensor.sibling(0)).is_none() {
            pending.extend(tensor.stage().sources());
        }
    }
    stages.into_values().collect()
}

/// See [`Open::free_of_states`].
pub(crate) fn free_of_states(id: RecurrenceId, sequences: &[Sequence], stages: &[Tensor]) -> FxHashSet<u64> {
    let mut free: FxHashSet<u64> = sequences.iter().map(|sequence| sequence.row.stage().id).collect();
    for tensor in stages {
        let stage = tensor.stage();
        let is_free = |input: &Tensor| !id.contains(input) || free.contains(&input.stage().id);
        if super::batch::can_batch(id, stage) && stage.sources().all(is_free) {
            free.insert(stage.id);
        }
    }
    free
}

/// Whether `stage` has many terms for each element of `kept`, as a product with a weight has.
pub(super) fn has_reuse<'a>(stage: &Stage, kept: impl Iterator<Item = &'a Tensor>) -> bool {
    let kept_elements = kept.map(assumed_elements).fold(0, Int::saturating_add);
    assumed_product(&stage.extents()) >= kept_elements.saturating_mul(MIN_REUSE)
}

/// Whether `tensor` is a reduction that would read an operand from outside the step once in place of once for each step.
pub(super) fn is_product_with_weight(id: RecurrenceId, tensor: &Tensor) -> bool {
    let stage = tensor.stage();
    let of_step = stage.inputs.iter().filter(|input| id.contains(input));
    matches!(stage.form, Form::Reduce { .. })
        && stage.inputs.iter().any(|input| !id.contains(input))
        && has_reuse(stage, of_step.chain([tensor]))
}

pub(crate) fn assumed_elements(tensor: &Tensor) -> Int {
    assumed_product(&tensor.extents())
}

fn assumed_product(extents: &[crate::index::Index]) -> Int {
    extents.iter().map(|extent| extent.with_sizes(|_| ASSUMED_SIZE).constant()).fold(1, Int::saturating_mul)
}
