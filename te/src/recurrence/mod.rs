//! Recurrences: loops over tensors, whose step is a graph of ordinary stages.
//!
//! ```text
//! h = initial                            current = StepInput        the state as a step finds it
//! for t in 0..length:                    row     = StepInput        one row of a sequence
//!     h = tanh(xs[t] + h)                next    = Map of tanh(row + current)
//!     ys[t] = h                          owner   = Recurrence       ties those to `initial`, `xs` and `length`
//! last = h                               ys      = Stack of next,  last = Last of owner
//! ```
//!
//! The step's stages are in the same graph as all others, and [`Stage::within`] says which recurrence repeats them. No
//! stage sees the number of the step, so a step is scheduled and compiled like any program, and only the addresses
//! of its arrays move.
//!
//! [`define`] runs the user's function once, and gives an [`Open`](open::Open) recurrence. [`before`] and [`after`] move
//! work out of that, with the help of [`batch`] and [`copy`]. A gradient is another open recurrence, which takes the
//! same way.

mod after;
mod assertions;
mod batch;
mod before;
pub(crate) mod copy;
mod define;
pub(crate) mod open;

use std::sync::atomic::{AtomicU64, Ordering};

pub use define::{LoopOptions, LoopResults, Step, recur, recur_with};
use tenweft_abi::DType;
use tenweft_abi::plan::GPU_ARRAY_ALIGNMENT;

use crate::index::Index;
use crate::stage::{Form, Stage, copying, innermost};
use crate::{Size, Tensor};

/// Tells recurrences apart. A recurrence has a greater id than those around it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecurrenceId(u64);

impl RecurrenceId {
    pub(crate) fn fresh() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// A new tensor that each step of this recurrence is given.
    pub(crate) fn step_input(self, name: &str, shape: &[Size], dtype: DType) -> Tensor {
        let mut stage = Stage::new(name, shape, vec![dtype], Form::StepInput);
        stage.within = Some(self);
        stage.into()
    }

    /// Whether `tensor` is part of this recurrence's step, or of a recurrence inside that step.
    ///
    /// The answer holds for what the step reads, which is either its own or belongs to what is around it.
    pub(crate) fn contains(self, tensor: &Tensor) -> bool {
        tensor.stage().within >= Some(self)
    }
}

/// How the steps of a recurrence are tied to each other, and to the tensors around them.
#[derive(Clone)]
pub struct Recurrence {
    /// What the step's stages have as [`Stage::within`].
    pub id: RecurrenceId,
    /// The number of steps.
    pub length: Index,
    /// Whether the steps go from the last row of each sequence and stack to the first.
    pub is_reversed: bool,
    /// What each step hands to the next.
    pub states: Vec<State>,
    /// What each step gets one row of.
    pub sequences: Vec<Sequence>,
    /// The other tensors from outside that the step reads.
    pub captures: Vec<Tensor>,
    /// The position of a state that is a `bool` of rank 0. A step that finds it false changes no state, and neither
    /// does any later step.
    pub running: Option<usize>,
}

/// A tensor that each step hands to the next. Its three forms have one shape and dtype.
#[derive(Clone)]
pub struct State {
    /// What the first step finds.
    pub initial: Tensor,
    /// What a step finds.
    pub current: Tensor,
    /// What a step leaves.
    pub next: Tensor,
}

/// A tensor that has a row for each step.
#[derive(Clone)]
pub struct Sequence {
    /// All rows.
    pub whole: Tensor,
    /// A step's row.
    pub row: Tensor,
}

/// One tensor of the step, with a row for each step.
#[derive(Clone)]
pub struct Stack {
    /// The recurrence's stage.
    pub owner: Tensor,
    /// The step's tensor.
    pub value: Tensor,
    /// Whether the rows of steps that are no longer [running](Recurrence::running) are read too, as a gradient reads them.
    pub needs_all_steps: bool,
}

impl Recurrence {
    /// The recurrence of a stage that is known to be one.
    pub fn of(owner: &Tensor) -> &Self {
        let Form::Recurrence(recurrence) = &owner.stage().form else { unreachable!("an owner is a recurrence") };
        recurrence
    }

    /// The tensors from outside the step.
    pub(crate) fn operands(&self) -> impl Iterator<Item = &Tensor> {
        let initials = self.states.iter().map(|state| &state.initial);
        initials.chain(self.sequences.iter().map(|sequence| &sequence.whole)).chain(&self.captures)
    }

    /// The step's own tensors that the recurrence names.
    pub(crate) fn ports(&self) -> impl Iterator<Item = &Tensor> {
        let of_states = self.states.iter().flat_map(|state| [&state.current, &state.next]);
        of_states.chain(self.sequences.iter().map(|sequence| &sequence.row))
    }

    /// The same recurrence with each of its tensors put through `map`.
    pub(crate) fn mapped(&self, map: &dyn Fn(&Tensor) -> Tensor) -> Self {
        let map_state = |state: &State| State {
            initial: map(&state.initial),
            current: map(&state.current),
            next: map(&state.next),
        };
        let map_sequence = |sequence: &Sequence| Sequence { whole: map(&sequence.whole), row: map(&sequence.row) };
        Self {
            states: self.states.iter().map(map_state).collect(),
            sequences: self.sequences.iter().map(map_sequence).collect(),
            captures: self.captures.iter().map(map).collect(),
            length: self.length.clone(),
            ..*self
        }
    }

    /// The form of the recurrence's stage. Each tensor that lowering stores in its own way becomes a private copy.
    ///
    /// A state lives in two halves of one array, which take turns. On a GPU the rows of a sequence may need padding.
    pub(crate) fn into_form(mut self) -> Form {
        let around = innermost(self.operands());
        for state in &mut self.states {
            state.initial = private_copy(&state.initial, around);
            state.next = private_copy(&state.next, Some(self.id));
        }
        for Sequence { whole, .. } in &mut self.sequences {
            if !has_aligned_rows(whole) && !matches!(whole.stage().form, Form::Stack(_)) {
                *whole = private_copy(whole, whole.stage().within);
            }
        }
        Form::Recurrence(Box::new(self))
    }
}

impl Stack {
    /// The form of the stack's stage. The step writes the value straight into its row, so a kernel must compute the value.
    pub(crate) fn into_form(mut self) -> Form {
        let id = Some(Recurrence::of(&self.owner).id);
        let stage = self.value.stage();
        if !stage.has_loops() || stage.is_private || stage.within != id {
            self.value = copy_within(&self.value, id).into();
        }
        Form::Stack(self)
    }

    pub(crate) fn into_tensor(self) -> Tensor {
        let shape = [&[Size::from(&Recurrence::of(&self.owner).length)], self.value.shape()].concat();
        let value = self.value.clone();
        Stage::new(value.name(), &shape, vec![value.dtype()], self.into_form()).into()
    }
}

/// Whether each row of `tensor` is certain to start where a GPU's kernel may assume an array to start.
pub fn has_aligned_rows(tensor: &Tensor) -> bool {
    row_bytes(tensor).exact_div(&GPU_ARRAY_ALIGNMENT.into()).is_some()
}

/// The bytes of one row of `tensor`, without padding.
pub fn row_bytes(tensor: &Tensor) -> Index {
    tensor.extents()[1..].iter().fold(tensor.dtype().bytes().into(), |bytes: Index, size| bytes * size)
}

fn private_copy(tensor: &Tensor, within: Option<RecurrenceId>) -> Tensor {
    if tensor.stage().is_private && tensor.stage().within == within {
        return tensor.clone();
    }
    let mut copy = copy_within(tensor, within);
    copy.is_private = true;
    copy.into()
}

/// A copy that each step of a recurrence makes, whether or not `tensor` changes from step to step.
fn copy_within(tensor: &Tensor, within: Option<RecurrenceId>) -> Stage {
    let mut copy = Stage::new(tensor.name(), tensor.shape(), vec![tensor.dtype()], copying(tensor));
    copy.within = copy.within.max(within);
    copy
}
