//! The gradient of a recurrence, which is a recurrence in the other direction.
//!
//! ```text
//! forward:   for t:             next = f(current, xs[t], w);  ys[t] = g(next)
//! backward:  for t in reverse:  d_current, d_xs[t], a term of d_w = the gradient of one step, given d_next and d_ys[t]
//! ```
//!
//! The step is differentiated like any graph. Its gradient reads tensors of the forward step, and the backward step gets
//! each of those either from a new [`Stack`] of the forward recurrence, or by computing it again.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::Result;

use super::site::Site;
use super::stack::Stacks;
use super::terms::{self, Term};
use super::{Arrival, Sweep, terms_of};
use crate::op::Op;
use crate::recurrence::copy::{Substitutes, copy_step};
use crate::recurrence::open::{Open, assumed_elements, free_of_states, stages_behind};
use crate::recurrence::{Recurrence, Stack};
use crate::stage::Form;
use crate::{Size, Tensor};

/// The adjoint of a result of a recurrence, which is a last state or a stack.
pub(super) struct ResultAdjoint {
    result: Tensor,
    adjoint: Term,
}

/// The backward recurrence while it still reads the forward step, and whom its results are for.
struct Backward {
    open: Open,
    /// For each state, the forward recurrence's initial state.
    initials: Vec<Tensor>,
    /// For each output, the forward recurrence's sequence, and the adjoint of its row.
    sequences: Vec<(Tensor, Term)>,
    /// For each term, the tensor from outside the step that the term is for.
    captures: Vec<Arrival>,
    /// Whether a step's adjoint of any state is [guarded](Term::is_guarded).
    has_guarded_state: bool,
}

impl Sweep {
    /// Keeps the adjoint of a `result` of `owner` until the sweep gets there, when those of all its results are known.
    pub(super) fn pass_to_owner(&mut self, owner: &Tensor, result: &Tensor, adjoint: &Term) {
        let adjoints = self.result_adjoints.entry(owner.stage().id).or_default();
        adjoints.push(ResultAdjoint { result: result.clone(), adjoint: adjoint.clone() });
        // The term itself means nothing. It makes the sweep stop at the owner.
        self.add(owner, Term::whole(owner.clone()));
    }

    pub(super) fn pass_through_recurrence(&mut self, owner: &Tensor) -> Result<()> {
        let adjoints = self.result_adjoints.remove(&owner.stage().id).unwrap_or_default();
        let mut backward = self.backward(owner, &adjoints, false)?;
        // What one step gives is the next step's seed, so the step is differentiated again if that needs more care.
        if backward.has_guarded_state {
            backward = self.backward(owner, &adjoints, true)?;
        }
        let Backward { mut open, initials, sequences, captures, has_guarded_state } = backward;
        let substitutes = forward_values(owner, &mut open);
        copy_step(&mut open, Recurrence::of(owner).id, substitutes);
        let closed = open.close()?;

        let copied = |of: &Tensor, result: &Tensor| Site::within(of, owner.stage()).copy(result);
        for (initial, last) in initials.iter().zip(&closed.states) {
            self.add(initial, Term { tensor: copied(initial, last), start: None, is_guarded: has_guarded_state });
        }
        for ((whole, of_row), stack) in sequences.into_iter().zip(&closed.outputs) {
            self.add(&whole, Term { tensor: copied(&whole, stack), ..of_row });
        }
        for (Arrival { read_as, term }, sum) in captures.into_iter().zip(&closed.sums) {
            self.add(&read_as, Term { tensor: copied(&read_as, sum), ..term });
        }
        Ok(())
    }

    /// Differentiates the step of `owner`, given the `adjoints` of its results.
    fn backward(&mut self, owner: &Tensor, adjoints: &[ResultAdjoint], are_states_guarded: bool) -> Result<Backward> {
        let forward = Recurrence::of(owner);
        let mut length = Size::from(&forward.length);
        length.requirements = owner.stage().requirements[..].into();
        let mut open = Open::new(&format!("d_{}", owner.name()), length, !forward.is_reversed);
        let mut sweep = self.of_step(forward);

        let zeros = |state: &Tensor| Site::of(state).filled(&state.extents(), state.dtype().arithmetic(), 0.0);
        let float_states =
            Vec::from_iter(forward.states.iter().enumerate().filter(|(_, state)| state.next.dtype().is_float()));
        let mut has_guarded_state = false;
        for &(position, state) in &float_states {
            let is_last =
                |result: &Tensor| matches!(result.stage().form, Form::Last { state, .. } if state == position);
            let seeds = adjoints.iter().filter(|of| is_last(&of.result)).map(|of| of.adjoint.clone()).collect();
            let seed = terms::total(&state.next, seeds, &mut Stacks::default())?;
            has_guarded_state |= seed.as_ref().is_some_and(|seed| seed.is_guarded);
            let added = open.add_state(&seed.map_or_else(|| zeros(&state.next), |seed| seed.tensor));
            let tensor = open.states[added].current.clone();
            sweep.add(&state.next, Term { tensor, start: None, is_guarded: are_states_guarded });
        }
        for ResultAdjoint { result, adjoint } in adjoints {
            if let Form::Stack(stack) = &result.stage().form {
                sweep.add(&stack.value, Term { tensor: open.add_sequence(&adjoint.tensor), ..adjoint.clone() });
            }
        }

        let (mut of_step_inputs, captures) = sweep.run_step(forward)?;
        for (backward_state, (_, state)) in open.states.iter_mut().zip(&float_states) {
            let adjoint = of_step_inputs.remove(&state.current);
            has_guarded_state |= adjoint.as_ref().is_some_and(|adjoint| adjoint.is_guarded);
            backward_state.next = adjoint.map_or_else(|| zeros(&state.next), |adjoint| adjoint.tensor);
        }
        let mut sequences = Vec::new();
        for sequence in &forward.sequences {
            if let Some(adjoint) = of_step_inputs.remove(&sequence.row) {
                open.outputs.push(adjoint.tensor.clone());
                sequences.push((sequence.whole.clone(), adjoint));
            }
        }
        open.terms = captures.iter().map(|arrival| arrival.term.tensor.clone()).collect();
        let initials = float_states.iter().map(|(_, state)| state.initial.clone()).collect();
        Ok(Backward { open, initials, sequences, captures, has_guarded_state })
    }

    /// A sweep over one step, which wants the adjoints of the states, and of the operands whose adjoints this sweep needs.
    fn of_step(&mut self, forward: &Recurrence) -> Self {
        let mut wanted: Vec<&Tensor> = forward.states.iter().map(|state| &state.current).collect();
        wanted.extend(forward.sequences.iter().filter(|of| self.is_active(&of.whole)).map(|of| &of.row));
        wanted.extend(forward.captures.iter().filter(|capture| self.is_active(capture)));
        Self {
            wanted: wanted.into_iter().map(|tensor| (tensor.clone(), Vec::new())).collect(),
            leads_to_wanted: forward.captures.iter().map(|capture| (capture.stage().id, false)).collect(),
            ..Self::default()
        }
    }

    /// Passes the pending terms back through the step. Gives the adjoints of the step's inputs, and the terms that are
    /// for tensors outside the step.
    fn run_step(&mut self, forward: &Recurrence) -> Result<(FxHashMap<Tensor, Term>, Vec<Arrival>)> {
        let mut of_step_inputs = FxHashMap::default();
        let mut outside = Vec::new();
        let mut stacks = Stacks::default();
        while let Some((_, arrivals)) = self.pending.pop_last() {
            let tensor = arrivals[0].read_as.original();
            if !forward.id.contains(&tensor) {
                outside.extend(arrivals);
                continue;
            }
            let mut adjoints = Vec::new();
            for sibling in tensor.siblings() {
                adjoints.push(terms::total(&sibling, terms_of(&sibling, &arrivals), &mut stacks)?);
            }
            if let (Form::StepInput, Some(adjoint)) = (&tensor.stage().form, &adjoints[0]) {
                of_step_inputs.insert(tensor.clone(), adjoint.clone());
            }
            self.pass_on(&tensor, &adjoints)?;
        }
        Ok((of_step_inputs, outside))
    }
}

/// Gives `backward` a sequence for each tensor of the forward step that it reads and does not compute again.
fn forward_values(owner: &Tensor, backward: &mut Open) -> Substitutes {
    let forward = Recurrence::of(owner);
    let results = backward.results();
    let all_stages = stages_behind(&results, &|tensor| forward.id.contains(tensor));
    let free = free_of_states(forward.id, &forward.sequences, &all_stages);
    let is_kept = |tensor: &Tensor| tensor.stage().within == Some(forward.id) && should_keep(owner, tensor, &free);
    let computed = stages_behind(&results, &|tensor| forward.id.contains(tensor) && !is_kept(tensor));

    let mut rows = Substitutes::default();
    for tensor in computed.iter().flat_map(|tensor| tensor.stage().sources()).chain(&results) {
        if !is_kept(tensor) || rows.contains_key(tensor) {
            continue;
        }
        let whole = match forward.sequences.iter().find(|sequence| sequence.row == *tensor) {
            Some(sequence) => sequence.whole.clone(),
            None => Stack { owner: owner.clone(), value: tensor.original(), needs_all_steps: true }.into_tensor(),
        };
        rows.insert(tensor.clone(), backward.add_sequence(&whole));
    }
    rows
}

/// Whether the forward recurrence should keep a `tensor` of its step. `free` has the stages that need no state.
fn should_keep(owner: &Tensor, tensor: &Tensor, free: &FxHashSet<u64>) -> bool {
    let stage = tensor.stage();
    let is_part_of_gradient = |tensor: &Tensor| tensor.stage().id > owner.stage().id;
    match &stage.form {
        Form::StepInput => true,
        Form::Last { owner: inner, .. } | Form::Stack(Stack { owner: inner, .. }) => !is_part_of_gradient(inner),
        _ if is_part_of_gradient(tensor) => false,
        Form::Map(body) => {
            // A slice is less to keep than what it is cut from.
            let is_larger =
                |input: &Tensor| input.stage().within.is_some() && assumed_elements(input) > assumed_elements(tensor);
            !free.contains(&stage.id) && (body.cost() >= Op::Exp.cost() || stage.inputs.iter().any(is_larger))
        }
        Form::Pieces { .. } => false,
        _ => true,
    }
}
