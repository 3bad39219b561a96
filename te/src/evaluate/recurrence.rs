//! Evaluates a recurrence, one step after another.

use tenweft_abi::{HostArray, Result};

use super::{Evaluator, Exchanger};
use crate::Tensor;
use crate::recurrence::Recurrence;

impl Evaluator<'_> {
    /// Fills the stacks of the recurrence `owner`, and leaves each last state as the state's current value.
    pub(super) fn run_recurrence(&mut self, owner: &Tensor, exchange: &mut Exchanger<'_>) -> Result<()> {
        let recurrence = Recurrence::of(owner);
        let stacks = Vec::from_iter(self.graph.stacks_of(owner));
        for (tensor, _) in &stacks {
            self.store((*tensor).clone(), HostArray::zeros(&self.shape(tensor.stage()), tensor.dtype())?);
        }
        for state in &recurrence.states {
            self.arrays.insert(state.current.clone(), self.arrays[&state.initial].clone());
        }
        let running = self.graph.flag_to_stop_by(owner);
        let length = self.number(&recurrence.length) as usize;
        for step in 0..length {
            if running.is_some_and(|running| !self.arrays[running].borrow().get(0).is_true()) {
                break;
            }
            let position = if recurrence.is_reversed { length - 1 - step } else { step };
            for sequence in &recurrence.sequences {
                let mut row = HostArray::zeros(&self.shape(sequence.row.stage()), sequence.row.dtype())?;
                let bytes = row.bytes().len();
                row.bytes_mut()
                    .copy_from_slice(&self.arrays[&sequence.whole].borrow().bytes()[position * bytes..][..bytes]);
                self.store(sequence.row.clone(), row);
            }
            self.run_stages(Some(recurrence.id), exchange)?;
            for (tensor, stack) in &stacks {
                let row = self.arrays[&stack.value].borrow();
                let bytes = row.bytes().len();
                self.arrays[*tensor].borrow_mut().bytes_mut()[position * bytes..][..bytes].copy_from_slice(row.bytes());
            }
            for state in &recurrence.states {
                self.arrays.insert(state.current.clone(), self.arrays[&state.next].clone());
            }
        }
        Ok(())
    }
}
