//! Tests how many threads run kernels, on which cores, and in which floating-point mode.
#![allow(unsafe_code)]

mod exported;
#[cfg(target_arch = "x86_64")]
mod float_modes;
mod pools;

use std::thread;

use rustix::thread::{CpuSet, sched_getaffinity};
use tenweft_tests::report;

/// The cores that the calling thread may use.
fn allowed_cores() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()
}

/// The usual number of threads, if it is more than one. Otherwise the `test` is reported as skipped.
fn several_threads(test: &str) -> Option<usize> {
    let threads = thread::available_parallelism().unwrap().get();
    if threads < 2 {
        report(&format!("{test}: skipped, since there is one core"));
        return None;
    }
    Some(threads)
}
