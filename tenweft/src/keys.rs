//! The keys under which plans and kernels are cached. A key holds everything that decides what is stored under it.

use std::hash::Hash;

use tenweft_abi::Target;
use tenweft_schedule::ir::Kernel;
use tenweft_schedule::{Choices, Trace};
use tenweft_te::ir::{Description, Graph};

/// The version and a hash of the compiler's source, which this crate's build script computes.
const BUILD_ID: &str = env!("TENWEFT_BUILD_ID");

/// How a graph gets its schedule.
pub(crate) enum Scheduling<'a> {
    /// By the default rules, with the tuner's choices.
    Rules(&'a Choices),
    /// By the rewrites and then the default rules. The key is of the graph as written, so finding its plan saves the rewrites too.
    RewritesAndRules(&'a Choices),
    /// By the primitives of a trace.
    Primitives(&'a Trace),
}

pub(crate) fn of_plan(graph: &Graph, scheduling: Scheduling<'_>, target: &Target) -> Description {
    let mut key = Description::of_graph(graph);
    (BUILD_ID, format!("{target:?}")).hash(&mut key);
    match scheduling {
        Scheduling::Rules(choices) => ("rules", choices).hash(&mut key),
        Scheduling::RewritesAndRules(choices) => ("rewrites and rules", choices).hash(&mut key),
        Scheduling::Primitives(trace) => ("primitives", trace.to_string()).hash(&mut key),
    }
    key
}

/// The key has no names of tensors in it, so other programs find the kernel too.
///
/// `size_positions` says where a call has the run-time sizes that the kernel uses.
pub(crate) fn of_kernel(kernel: &Kernel, size_positions: &[usize], target: &Target) -> String {
    // The number of threads decides a kernel's loops, but not how those loops are printed.
    let target = target.clone().with_threads(1);
    let mut key = Description::default();
    (BUILD_ID, format!("{target:?}"), kernel, size_positions).hash(&mut key);
    blake3::hash(key.bytes()).to_string()
}
