//! Decides whether a thread may take one task of a recurrence through all steps, without waiting for other threads.

use rustc_hash::FxHashMap;
use tenweft_te::ir::Recurrence;

use crate::Schedule;
use crate::row_axes::StepReads;
use crate::schedule::{Mode, Placement, Scope, StageId};

/// Whether each kernel of the step has one task for each run of the same number of [independent rows](crate::row_axes).
pub(super) fn has_independent_tasks(schedule: &Schedule, recurrence: &Recurrence) -> bool {
    let Some(reads) = StepReads::of(schedule, recurrence) else { return false };
    // A global cache is filled by a launch of its own, whose tasks are others.
    if reads.hosts.iter().any(|&host| schedule[host].scope == Some(Scope::Global)) {
        return false;
    }
    let mut axes = FxHashMap::default();
    let mut first_cut = None;
    for &root in reads.hosts.iter().filter(|&&host| schedule[host].placement == Placement::Root) {
        let Some((axis, rows_per_task)) = only_parallel_split(schedule, root) else { return false };
        let cut = (schedule[root].stage().extents().swap_remove(axis), rows_per_task);
        if *first_cut.get_or_insert(cut.clone()) != cut {
            return false;
        }
        axes.insert(root, axis);
    }
    reads.row_axes(schedule, axes).is_some()
}

/// The axis and the factor, if the root's only parallel loop is its outermost, and goes over runs of one axis.
fn only_parallel_split(schedule: &Schedule, root: StageId) -> Option<(usize, usize)> {
    let nest = &schedule[root].nest;
    let [_whole, outermost, inner @ ..] = &nest.order[..] else { return None };
    if nest[*outermost].mode != Mode::Parallel || inner.iter().any(|&id| nest[id].mode == Mode::Parallel) {
        return None;
    }
    nest.split_axis_of(*outermost, schedule[root].tensor.rank())
}
