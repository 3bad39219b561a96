//! The suites that cross crates and backends are one binary so that they link once.
//!
//! Those that only Linux has read its reports on a process, set its threads' cores, or link and load its libraries.

mod accuracy;
#[rustfmt::skip]
mod allocations;
mod aliases;
mod api;
mod backends;
mod bad_indices;
mod blocks;
mod blow_ups;
mod cells;
mod conformance;
mod errors;
#[cfg(target_os = "linux")]
mod export;
mod files;
mod gguf;
mod gpu_compiler;
#[cfg(target_os = "linux")]
mod gpu_hosts;
mod gpu_limits;
mod gpu_products;
mod gpu_rules;
mod gpu_runtime;
mod gpu_schedules;
mod gpu_streams;
mod gradients;
#[cfg(target_os = "linux")]
mod growth;
mod hard_text;
mod infinities;
mod language;
#[cfg(target_os = "linux")]
mod large_files;
mod long_sums;
mod loops;
mod lowering;
mod masks;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(feature = "wgpu")]
mod metal_source;
mod modules;
mod narrow;
mod onnx;
mod operators;
mod other_compilers;
#[cfg(target_os = "linux")]
mod other_systems;
mod plans;
mod random_graphs;
mod random_numbers;
mod random_schedules;
mod ranks;
mod rewrites;
mod rules;
mod scale;
mod schedules;
mod shapes;
mod sorting;
mod state;
#[cfg(target_os = "linux")]
mod threads;
mod traces;
mod training;
mod tuning;
mod wgsl_math;
