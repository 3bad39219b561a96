//! Finds the states whose next value can be computed straight into the state's second array.
//!
//! A next value is a private copy of what the step gives. The copy merges with its source unless something else reads the
//! source too, as the outputs of a step often do. The source can then live in the copy's array instead.

use rustc_hash::FxHashSet;
use tenweft_te::Tensor;
use tenweft_te::ir::Form;

use super::in_place::copied_by;
use crate::Schedule;

/// Each such source, with the copy that has become needless.
pub(super) fn sources_and_copies(schedule: &Schedule) -> Vec<(Tensor, Tensor)> {
    let mut pairs = Vec::new();
    for recurrence in schedule.recurrences() {
        // A stacked tensor lives in its stack.
        let mut housed: FxHashSet<Tensor> = schedule.stacks(recurrence.id).map(|(_, value)| value.clone()).collect();
        for state in &recurrence.states {
            let Some(source) = copied_by(schedule, schedule.id_of(&state.next)) else { continue };
            let stage = source.stage();
            let is_computed = matches!(stage.form, Form::Map(_) | Form::Reduce { .. });
            if is_computed && stage.within == Some(recurrence.id) && housed.insert(source.clone()) {
                pairs.push((source, state.next.clone()));
            }
        }
    }
    pairs
}
