//! The functions that define a loop over tensors.
//!
//! A [`Recurrence`](super::Recurrence) always takes all of its steps for all rows. Stopping, and rows of different
//! lengths, are selects in the step that leave a state as it is, so gradients need no rule for either.

use std::ops::Range;

use tenweft_abi::{DType, Result, bail, count, ensure};

use super::State;
use super::assertions::{self, checked_copy};
use super::copy::{Substitutes, copy_step};
use super::open::Open;
use crate::tensor::owned;
use crate::{Expr, IndexVar, Size, Tensor, compute, compute_dyn, same_size};

/// What one step of [`recur`] gives.
#[derive(Clone, Debug)]
pub struct Step {
    states: Vec<Tensor>,
    outputs: Vec<Tensor>,
    stop: Option<Tensor>,
}

impl Step {
    /// A step that leaves `states` for the next step, and adds a row to each of the loop's `outputs`.
    pub fn new(states: impl IntoIterator<Item = Tensor>, outputs: impl IntoIterator<Item = Tensor>) -> Self {
        Self { states: Vec::from_iter(states), outputs: Vec::from_iter(outputs), stop: None }
    }

    /// Makes this step the last if `condition` holds, which is a `bool` of rank 0. The outputs' other rows are zeros.
    pub fn stop_if(mut self, condition: impl AsRef<Tensor>) -> Self {
        self.stop = Some(condition.as_ref().clone());
        self
    }
}

/// The options of [`recur_with`].
#[derive(Clone, Debug, Default)]
pub struct LoopOptions {
    length: Option<Size>,
    reverse: bool,
    row_lengths: Option<Tensor>,
}

impl LoopOptions {
    /// One step for each row of the sequences, from the first row on.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of steps, which a loop without sequences needs. For a loop that stops, it is the most steps.
    pub fn length(mut self, length: impl Into<Size>) -> Self {
        self.length = Some(length.into());
        self
    }

    /// Whether to go from the last row to the first. Each output's row still belongs to the same row of the sequences.
    pub fn reverse(mut self, reverse: bool) -> Self {
        self.reverse = reverse;
        self
    }

    /// A length for each row of a batch, which is the first axis of every state and of every output of the step.
    ///
    /// At the positions from its length on, a row keeps its states, and its outputs are zeros. A length that is negative
    /// or greater than the loop's fails the call. The step still runs on the padding, so an index there must be in range.
    pub fn row_lengths(mut self, lengths: impl AsRef<Tensor>) -> Self {
        self.row_lengths = Some(lengths.as_ref().clone());
        self
    }
}

/// What [`recur`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoopResults {
    /// The states after the last step, or the initial states if there are no steps.
    pub states: Vec<Tensor>,
    /// Each output of the step, with a new first axis that has a row for each step.
    pub outputs: Vec<Tensor>,
    /// The number of steps that were taken, as an `i64` of rank 0.
    pub steps: Tensor,
}

/// A loop over tensors, with one step for each index along the first axis of `sequences`.
///
/// `step` is called once, to define all steps. It is given the states, and one row of each sequence. It may use any
/// operators and any other tensors, but the tensors that it makes from its arguments have no meaning outside the loop.
///
/// The length may be a run-time size. The graph does not grow with the length, and [`grad`](crate::grad()) goes through
/// the loop.
pub fn recur(
    name: &str,
    states: impl IntoIterator<Item: AsRef<Tensor>>,
    sequences: impl IntoIterator<Item: AsRef<Tensor>>,
    step: impl FnOnce(&[Tensor], &[Tensor]) -> Result<Step>,
) -> Result<LoopResults> {
    recur_with(name, states, sequences, LoopOptions::new(), step)
}

/// [`recur`] with options.
pub fn recur_with(
    name: &str,
    states: impl IntoIterator<Item: AsRef<Tensor>>,
    sequences: impl IntoIterator<Item: AsRef<Tensor>>,
    options: LoopOptions,
    step: impl FnOnce(&[Tensor], &[Tensor]) -> Result<Step>,
) -> Result<LoopResults> {
    let (open, rows) = start(name, &owned(states), &owned(sequences), &options)?;
    let currents: Vec<Tensor> = open.states.iter().map(|state| state.current.clone()).collect();
    let step = step(&currents, &rows)?;
    finish(open, step, &options).map_err(|error| error.context(name))
}

/// A recurrence whose steps do nothing yet, and the row of each sequence.
fn start(name: &str, states: &[Tensor], sequences: &[Tensor], options: &LoopOptions) -> Result<(Open, Vec<Tensor>)> {
    let mut length = options.length.clone();
    for sequence in sequences {
        let Some(row_count) = sequence.shape().first() else { bail!("{name}: the sequence {sequence} has no rows") };
        let known = length.unwrap_or_else(|| row_count.clone());
        let mismatch = || format!("{name}: the sequence {sequence} must have a row for each of {known} steps");
        length = Some(same_size(&known, row_count, mismatch)?);
    }
    let Some(length) = length else { bail!("{name}: a loop needs a sequence or a length") };
    let length = length.requiring(&length, || format!("{name}: the length {length} is negative"))?;

    let mut open = Open::new(name, length, options.reverse);
    for state in states {
        open.add_state(state);
    }
    let mut rows = Vec::new();
    for sequence in sequences {
        let shape = [std::slice::from_ref(&open.length), &sequence.shape()[1..]].concat();
        rows.push(open.add_sequence(&with_shape(sequence, &shape)?));
    }
    Ok((open, rows))
}

fn finish(mut open: Open, step: Step, options: &LoopOptions) -> Result<LoopResults> {
    let state_count = open.states.len();
    let given = step.states.len();
    ensure!(given == state_count, "the loop has {}, but its step gives {given}", count(state_count, "state"));
    for (state, next) in open.states.iter_mut().zip(&step.states) {
        state.next = like_state(next, &state.initial)?;
    }
    open.outputs = step.outputs;
    if let Some(lengths) = &options.row_lengths {
        mask_rows(&mut open, lengths)?;
    }
    // The condition is among the outputs while the step is searched, so that its own checks are found too.
    open.outputs.extend(step.stop.clone());
    check_stages(&open)?;
    let carried_assertions = assertions::carry(&mut open)?;
    let mut step_counter = None;
    let mut results = 0..state_count;
    if step.stop.is_some()
        && let Some(condition) = open.outputs.pop()
    {
        let is_truth = condition.dtype() == DType::Bool && condition.rank() == 0;
        ensure!(is_truth, "the condition to stop is {condition}, and must be a bool of rank 0");
        results = hold_last_inputs(&mut open, state_count, &condition)?;
        step_counter = Some(mask_after_stop(&mut open, &condition)?);
    }
    let id = open.id;
    copy_step(&mut open, id, Substitutes::default());

    let length = open.length.clone();
    let closed = open.close()?;
    let assertion = assertions::after_last_step(carried_assertions, &closed.states);
    let checked = |tensor: &Tensor| Tensor::from(checked_copy(tensor, assertion.as_ref()));
    let mut outputs: Vec<Tensor> = closed.outputs.iter().map(checked).collect();
    let steps = match step_counter {
        Some(position) => {
            let steps = checked(&closed.states[position]);
            for output in &mut outputs {
                *output = taken_rows(output, &steps, options.reverse)?;
            }
            steps
        }
        None => compute("steps", (), |[]| Expr::from(&length).cast(DType::I64))?,
    };
    Ok(LoopResults { states: closed.states[results].iter().map(checked).collect(), outputs, steps })
}

/// `tensor` with sizes that are written as those of `shape`, to which they must be equal.
fn with_shape(tensor: &Tensor, shape: &[Size]) -> Result<Tensor> {
    if tensor.shape() == shape {
        Ok(tensor.clone())
    } else {
        compute_dyn(tensor.name(), shape, |index| tensor.at(index))
    }
}

fn like_state(next: &Tensor, initial: &Tensor) -> Result<Tensor> {
    let mismatch = || {
        format!(
            "a state keeps its dtype and shape, but the step turns {initial} into {next}; cast one, or give the initial state its full shape"
        )
    };
    ensure!(next.dtype() == initial.dtype() && next.rank() == initial.rank(), "{}", mismatch());
    let mut shape = Vec::new();
    for (size, next_size) in initial.shape().iter().zip(next.shape()) {
        shape.push(size.checked_with(&same_size(size, next_size, mismatch)?));
    }
    with_shape(next, &shape)
}

fn check_stages(open: &Open) -> Result<()> {
    for tensor in open.stages() {
        ensure!(!tensor.stage().is_exchanged(), "{tensor} is a collective, which a step cannot have");
    }
    for result in open.results() {
        let is_escaped = result.stage().within > Some(open.id);
        ensure!(!is_escaped, "{result} belongs to the step of an inner loop, and has no value outside that loop");
    }
    Ok(())
}

/// Keeps the states and zeroes the outputs of each row of the batch, at the positions from its length on.
fn mask_rows(open: &mut Open, lengths: &Tensor) -> Result<()> {
    ensure!(
        lengths.dtype().is_integer() && lengths.rank() == 1,
        "the row lengths {lengths} must be a vector of integers"
    );
    let batch = &lengths.shape()[0];
    let checked_lengths = compute("lengths", batch, |[row]| {
        let length = lengths.at(row).cast(DType::I64);
        let is_bad = length.less(0) | length.greater(&open.length);
        let message =
            format!("{}: a row's length must be from 0 to {}: `{}` holds", open.name, open.length, lengths.name());
        length.failing_if(is_bad, message, length.clone())
    })?;
    let is_live =
        compute("is_live", (&open.length, batch), |[position, row]| checked_lengths.at(row).greater(position))?;
    let is_live = open.add_sequence(&is_live);

    let masked = |value: &Tensor, otherwise: &dyn Fn(&[IndexVar]) -> Expr| {
        let mismatch = || format!("with the row lengths {lengths}, the first axis of {value} must be the batch");
        let mut shape = value.shape().to_vec();
        let Some(rows) = shape.first_mut() else { bail!("{}", mismatch()) };
        *rows = rows.checked_with(&same_size(rows, batch, mismatch)?);
        compute_dyn(value.name(), shape, |index| value.at(index).when(is_live.at(index[0]), otherwise(index)))
    };
    for state in &mut open.states {
        state.next = masked(&state.next, &|index| state.current.at(index))?;
    }
    for output in &mut open.outputs {
        *output = masked(output, &|_| Expr::from(0).cast(output.dtype()))?;
    }
    Ok(())
}

/// Leaves the first `state_count` states as the last step found them. Gives the positions of new states for its results.
///
/// A gradient runs the steps after the last one too. From a state that no step was meant to see they could make a NaN,
/// which a product would pass on.
fn hold_last_inputs(open: &mut Open, state_count: usize, condition: &Tensor) -> Result<Range<usize>> {
    let first_result = open.states.len();
    for position in 0..state_count {
        let State { initial, current, next } = open.states[position].clone();
        let result = open.add_state(&initial);
        open.states[position].next =
            compute_dyn(next.name(), next.shape(), |index| current.at(index).when(condition.at(()), next.at(index)))?;
        open.states[result].next = next;
    }
    Ok(first_result..open.states.len())
}

/// Keeps all states once `condition` has held. Gives the position of a new state that counts the steps up to there.
fn mask_after_stop(open: &mut Open, condition: &Tensor) -> Result<usize> {
    let counter = open.add_scalar_state("steps", Expr::from(0).cast(DType::I64))?;
    let running = open.add_scalar_state("running", true.into())?;
    let steps = open.states[counter].current.clone();
    let is_running = open.states[running].current.clone();
    open.states[counter].next = compute("steps", (), |[]| steps.at(()) + 1)?;
    open.states[running].next = compute("running", (), |[]| !condition.at(()))?;
    for state in &mut open.states {
        let masked = |index: &[IndexVar]| state.next.at(index).when(is_running.at(()), state.current.at(index));
        state.next = compute_dyn(state.next.name(), state.next.shape(), masked)?;
    }
    open.running = Some(running);
    Ok(counter)
}

/// `stack` with zeros in the rows of the steps after the first `steps`, which may never have been written.
fn taken_rows(stack: &Tensor, steps: &Tensor, is_reversed: bool) -> Result<Tensor> {
    compute_dyn(stack.name(), stack.shape(), |index| {
        let step = if is_reversed { Expr::from(&stack.shape()[0]) - 1 - index[0] } else { index[0].into() };
        stack.at(index).when(step.less(steps.at(())), Expr::from(0).cast(stack.dtype()))
    })
}
