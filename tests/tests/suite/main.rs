//! The suites that cross crates and backends, as one binary so that they link once.

mod accuracy;
#[rustfmt::skip]
mod api;
mod backends;
mod cells;
mod conformance;
mod errors;
mod export;
mod files;
mod gpu_compiler;
mod gpu_hosts;
mod gpu_limits;
mod gpu_rules;
mod gpu_runtime;
mod gpu_schedules;
mod gradients;
mod growth;
mod hard_text;
mod modules;
mod operators;
mod other_compilers;
mod random_graphs;
mod random_schedules;
mod ranks;
mod rules;
mod scale;
mod schedules;
mod threads;
mod traces;
mod training;
mod tuning;
mod wgsl_math;
