//! Turns the list of launches into the two phases of a plan: `bind`, which runs once when params are bound, and the call.
//!
//! [`split_phases`] decides which phase a launch is in, [`preparations`] sorts those of `bind` into independent parts, and
//! [`memory`] gives each array its storage. [`limits`] then refuses what the target lacks.

mod limits;
mod memory;
mod preparations;
mod print;

pub(super) use limits::check_limits;
use memory::Planner;
pub(super) use print::print_phase;
use rustc_hash::FxHashSet;
use tenweft_abi::Target;
use tenweft_abi::plan::{Formula, Storage};
use tenweft_te::ir::Graph;

use super::Program;
use super::collect::{Array, Launch, Work};
use super::ir::Kernel;

pub(super) fn program(graph: Graph, kernels: Vec<Kernel>, launches: &[Launch], target: &Target) -> Program {
    let (at_bind, in_call) = split_phases(&graph, launches);
    let used_by_calls: FxHashSet<&Array> = in_call.iter().flat_map(|launch| launch.arrays()).collect();

    let groups = preparations::independent_groups(&at_bind);
    let preparations =
        groups.iter().map(|group| preparations::describe(group, &kernels, &used_by_calls, target)).collect();
    let at_bind = groups.concat();

    let mut planner = Planner::new(&graph, &at_bind, &in_call);
    let bind = planner.phase(&at_bind, Storage::Bound, &used_by_calls);
    let mut call = planner.phase(&in_call, Storage::Temporary, &FxHashSet::default());
    call.first_overwrite = first_overwrite(&in_call);
    let is_taken = vec![Formula::Constant(1); kernels.len()];
    Program { graph, kernels, is_taken, bind, preparations, call }
}

/// The position, among the launches of kernels, of the first launch that writes to an assignment's array.
fn first_overwrite(launches: &[&Launch]) -> Option<usize> {
    let is_assignment = |array: &Array| matches!(array, Array::Tensor(tensor) if tensor.stage().assignment().is_some());
    let mut of_kernels = launches.iter().filter(|launch| matches!(launch.work, Work::Kernel(_)));
    of_kernels.position(|launch| launch.written_arrays().any(is_assignment))
}

/// The launches of `bind`, and those of the call, each in their given order.
fn split_phases<'a>(graph: &Graph, launches: &'a [Launch]) -> (Vec<&'a Launch>, Vec<&'a Launch>) {
    // An output is written on every call, and so is whatever is made from an output.
    let ports: Vec<Array> = graph.inputs.iter().chain(&graph.outputs).cloned().map(Array::Tensor).collect();
    let mut per_call: FxHashSet<&Array> = ports.iter().collect();
    // The pieces of a stage write one array from several launches, which must all be in one phase. So a later launch can move
    // an earlier one into the call.
    loop {
        let known = per_call.len();
        for launch in launches {
            if !runs_at_bind(launch, &per_call) {
                per_call.extend(launch.written_arrays());
            }
        }
        if per_call.len() == known {
            return launches.iter().partition(|launch| runs_at_bind(launch, &per_call));
        }
    }
}

fn runs_at_bind(launch: &Launch, per_call: &FxHashSet<&Array>) -> bool {
    launch.can_run_at_bind && !launch.arrays().any(|array| per_call.contains(array))
}
