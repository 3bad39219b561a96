//! Says in which array each tensor lives. Most have their own.
//!
//! | tensor | its home |
//! |---|---|
//! | a step's row of a sequence | that row of the sequence |
//! | a step's tensor that is stacked | that row of the stack |
//! | a state's initial, current and last values | the first of the state's two arrays |
//! | a state's next value, and perhaps [its source](super::next_states) | the second array. The two trade places after each step |
//! | an assigned input, and a value that is [computed in place](super::in_place) | the assignment's output |

use rustc_hash::FxHashMap;
use tenweft_abi::Target;
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Index, Recurrence, row_bytes};

use super::launch::{Array, Operand};
use crate::Schedule;

enum Home<'a> {
    /// Where this other tensor lives.
    With(&'a Tensor),
    /// In this tensor's row for the current step of the recurrence.
    Row(&'a Tensor, &'a Recurrence),
    /// In an array of a state, which goes by the tensor's name.
    State,
}

pub(super) struct Homes<'a> {
    schedule: &'a Schedule,
    target: &'a Target,
    homes: FxHashMap<&'a Tensor, Home<'a>>,
}

impl<'a> Homes<'a> {
    /// Each of the `moved` tensors lives where the tensor that it is paired with does.
    pub fn new(schedule: &'a Schedule, target: &'a Target, moved: &'a [(Tensor, Tensor)]) -> Self {
        let mut homes: FxHashMap<_, _> = moved.iter().map(|(tensor, host)| (tensor, Home::With(host))).collect();
        for recurrence in schedule.recurrences() {
            for state in &recurrence.states {
                homes.insert(&state.initial, Home::With(&state.current));
                homes.insert(&state.current, Home::State);
                homes.insert(&state.next, Home::State);
            }
            for sequence in &recurrence.sequences {
                homes.insert(&sequence.row, Home::Row(&sequence.whole, recurrence));
            }
            for (stack, value) in schedule.stacks(recurrence.id) {
                match homes.get(value) {
                    Some(&Home::Row(equal_stack, _)) => homes.insert(stack, Home::With(equal_stack)),
                    _ => homes.insert(value, Home::Row(stack, recurrence)),
                };
            }
        }
        Self { schedule, target, homes }
    }

    /// The operand for the place that lies `byte_offset` into `tensor`.
    pub fn operand(&self, tensor: &Tensor, mut byte_offset: Index, written: bool) -> Operand {
        let mut strides = Vec::new();
        let mut tensor = tensor;
        let array = loop {
            if let Form::Last { owner, state } = &tensor.stage().form {
                tensor = &Recurrence::of(owner).states[*state].current;
            }
            match self.homes.get(tensor) {
                Some(Home::State) => break Array::State(tensor.clone()),
                Some(Home::With(other)) => tensor = other,
                Some(Home::Row(whole, recurrence)) => {
                    let mut stride =
                        self.schedule.padded_row_bytes(whole, self.target).unwrap_or_else(|| row_bytes(whole));
                    if recurrence.is_reversed {
                        byte_offset = byte_offset + (&recurrence.length - 1) * &stride;
                        stride = -stride;
                    }
                    strides.push((recurrence.id, stride));
                    tensor = whole;
                }
                None => break self.array_of(tensor),
            }
        };
        Operand { array, byte_offset, strides, written }
    }

    fn array_of(&self, tensor: &Tensor) -> Array {
        match self.schedule.padded_row_bytes(tensor, self.target) {
            Some(row_bytes) => Array::Padded { tensor: tensor.clone(), row_bytes },
            None => Array::Tensor(tensor.clone()),
        }
    }
}
