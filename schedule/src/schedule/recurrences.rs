//! What a schedule knows of its recurrences. No primitive changes any of that.

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::Target;
use tenweft_abi::plan::GPU_ARRAY_ALIGNMENT;
use tenweft_te::Tensor;
use tenweft_te::ir::{Form, Index, Recurrence, RecurrenceId, has_aligned_rows, row_bytes};

use super::{Schedule, StageId};

#[derive(Clone, Default)]
pub(super) struct Recurrences {
    owners: FxHashMap<RecurrenceId, StageId>,
    stacks: FxHashMap<RecurrenceId, Vec<Tensor>>,
    /// The sequences and the stacks, of which a step's kernels are given one row at a time.
    with_rows: FxHashSet<Tensor>,
}

impl Schedule {
    /// Notes what the new stage `id` has to do with a recurrence.
    pub(super) fn note_recurrence(&mut self, tensor: &Tensor, id: StageId) {
        let Recurrences { owners, stacks, with_rows } = &mut self.recurrences;
        match &tensor.stage().form {
            Form::Recurrence(recurrence) => {
                owners.insert(recurrence.id, id);
                with_rows.extend(recurrence.sequences.iter().map(|sequence| sequence.whole.clone()));
            }
            Form::Stack(stack) => {
                stacks.entry(Recurrence::of(&stack.owner).id).or_default().push(tensor.clone());
                with_rows.insert(tensor.clone());
            }
            _ => {}
        }
    }

    /// The innermost recurrence that computes a stage in each of its steps.
    pub(crate) fn within(&self, id: StageId) -> Option<RecurrenceId> {
        self[id].tensor.stage().within
    }

    /// The tensor of a recurrence's own stage.
    pub(crate) fn owner(&self, id: RecurrenceId) -> &Tensor {
        &self[self.recurrences.owners[&id]].tensor
    }

    /// Every recurrence, in the order of their stages.
    pub(crate) fn recurrences(&self) -> Vec<&Recurrence> {
        let mut owners = Vec::from_iter(self.recurrences.owners.values().copied());
        owners.sort_unstable();
        owners.into_iter().map(|owner| Recurrence::of(&self[owner].tensor)).collect()
    }

    /// Each stack of a recurrence, with the step's tensor that fills its rows.
    pub(crate) fn stacks(&self, id: RecurrenceId) -> impl Iterator<Item = (&Tensor, &Tensor)> {
        self.recurrences.stacks.get(&id).into_iter().flatten().filter_map(|tensor| match &tensor.stage().form {
            Form::Stack(stack) => Some((tensor, &stack.value)),
            _ => None,
        })
    }

    /// How many times a call computes a stage.
    pub(crate) fn repeats(&self, id: StageId) -> Index {
        let mut repeats = Index::from(1);
        let mut within = self.within(id);
        while let Some(recurrence) = within {
            let owner = self.owner(recurrence);
            repeats = repeats * &Recurrence::of(owner).length;
            within = owner.stage().within;
        }
        repeats
    }

    /// The bytes from one row of `tensor` to the next, if the rows are padded.
    ///
    /// A GPU's kernel assumes that its arguments are aligned, and a row of a sequence or a stack is such an argument.
    pub(crate) fn padded_row_bytes(&self, tensor: &Tensor, target: &Target) -> Option<Index> {
        if !target.is_gpu() || !self.recurrences.with_rows.contains(tensor) || has_aligned_rows(tensor) {
            return None;
        }
        Some(row_bytes(tensor).ceil_div(GPU_ARRAY_ALIGNMENT) * GPU_ARRAY_ALIGNMENT)
    }
}
