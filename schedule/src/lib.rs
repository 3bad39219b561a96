//! How to compute a graph: schedules, the default rules, and lowering to loops. Users import the `tenweft` crate instead.

mod estimate;
mod gpu_facts;
mod hoisting;
mod lower;
mod parallel;
mod row_axes;
mod rules;
mod schedule;
mod teams;
mod versions;

pub use lower::{Program, ir, lower, pass_names, print_after};
pub use rules::{Choices, Decision, Decisions, Parameter, auto, auto_from, auto_with, gemm, injective, reduce};
pub use schedule::{Binding, Loop, RewrittenGraph, Schedule, Scope, Trace};
pub use versions::lower_with_versions;
