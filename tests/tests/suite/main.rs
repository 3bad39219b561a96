//! The suites that cross crates and backends, as one binary so that they link once.

mod accuracy;
mod backends;
mod cells;
mod conformance;
mod cuda;
mod cuda_harness;
mod errors;
mod files;
mod modules;
mod operators;
mod random_graphs;
mod random_schedules;
mod rules;
mod schedules;
mod traces;
