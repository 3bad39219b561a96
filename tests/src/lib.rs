//! What the suites, the benchmarks and `gpu-check` share: devices, seeded data, and comparison with the evaluator.
//!
//! Most tests start from a [`Problem`], which is a program with seeded arrays. These helpers are for tests alone, so
//! they panic where a library would return an error.

mod arrays;
mod compare;
pub mod conformance;
mod devices;
pub mod fuzz;
pub mod gpu_workloads;
pub mod models;
mod problem;
mod process;

pub use arrays::{filled, floats, random, random_array};
pub use compare::{difference, scaled_difference};
pub use devices::{BACKENDS, cpu, gpus, is_required, present, usual_devices};
pub use problem::{Problem, assert_matches_evaluator, run_program};
pub use process::{in_own_process, report, setting, status_bytes};

/// Runs the Rust code in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/deploy.md")]
#[doc = include_str!("../../docs/distributed.md")]
#[doc = include_str!("../../docs/gpu.md")]
#[doc = include_str!("../../docs/narrow.md")]
#[doc = include_str!("../../docs/onnx.md")]
#[doc = include_str!("../../docs/operators.md")]
#[doc = include_str!("../../docs/recurrences.md")]
#[doc = include_str!("../../docs/schedules.md")]
#[doc = include_str!("../../docs/training.md")]
#[doc = include_str!("../../docs/tuning.md")]
struct Manual;
