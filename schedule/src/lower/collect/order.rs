//! The order in which roots run.

use rustc_hash::FxHashSet;
use tenweft_te::Tensor;
use tenweft_te::ir::Form;

use crate::Schedule;
use crate::schedule::{Placement, StageId};

/// A step of the depth-first search, which keeps its own stack since a chain of roots is as long as users make it.
enum Step {
    Enter(StageId),
    Leave(StageId),
}

/// The stages that are not given and not computed inside others, each after those that it reads. Collectives keep the graph's order.
pub(super) fn roots(schedule: &Schedule) -> Vec<StageId> {
    let mut stack: Vec<Step> = schedule.ids().rev().filter(|&id| is_root(schedule, id)).map(Step::Enter).collect();
    let mut seen = FxHashSet::default();
    let mut order = Vec::new();
    while let Some(step) = stack.pop() {
        match step {
            Step::Enter(root) => {
                if seen.insert(root) {
                    stack.push(Step::Leave(root));
                    stack.extend(roots_read_by(schedule, root).into_iter().rev().map(Step::Enter));
                }
            }
            Step::Leave(root) => order.push(root),
        }
    }
    order
}

fn is_root(schedule: &Schedule, id: StageId) -> bool {
    schedule[id].placement == Placement::Root && !schedule[id].stage().is_given()
}

/// The roots whose tensors the kernel of `root` reads, sorted.
pub(super) fn roots_read_by(schedule: &Schedule, root: StageId) -> Vec<StageId> {
    let mut sources: Vec<Tensor> = schedule.nested_in(root).into_iter().flat_map(|id| schedule.sources(id)).collect();
    // A recurrence comes after all of its step, which a gradient may have added to.
    if let Form::Recurrence(recurrence) = &schedule[root].stage().form {
        sources.extend(schedule.stacks(recurrence.id).map(|(_, value)| value.clone()));
    }
    let mut producers: Vec<StageId> = sources.iter().map(|tensor| schedule.leader(schedule.id_of(tensor))).collect();
    producers.retain(|&producer| is_root(schedule, producer));
    producers.sort_unstable();
    producers
}
