//! The cases in `checks/cases`, on each kind of device.

use std::path::{Path, PathBuf};

use tenweft_tests::{conformance, gpus, present, report};

pub fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("checks/cases")
}

fn check(name: &str, is_chosen: fn(&str) -> bool) {
    for device in present("conformance", &[name]) {
        report(&conformance::check(&folder(), &device, is_chosen).unwrap_or_else(|faults| panic!("{faults}")));
    }
}

#[test]
fn on_the_evaluator() {
    check("reference", |_| true);
}

#[test]
fn on_the_cpu() {
    check("cpu", |_| true);
}

#[test]
fn awkward_values_at_narrower_vector_widths() {
    for device in ["cpu:avx2", "cpu:portable"] {
        check(device, |name| name.starts_with("values/") || name.starts_with("elementwise/cast"));
    }
}

#[test]
fn on_a_gpu() {
    for device in gpus("conformance", &["cuda"]) {
        report(&conformance::check(&folder(), &device, |_| true).unwrap_or_else(|faults| panic!("{faults}")));
    }
}

/// PoCL takes a second or two for a kernel. `GPUS=opencl` makes `on_a_gpu` run all cases.
#[test]
fn the_core_on_opencl() {
    check("opencl", |name| name.starts_with("core/"));
}

#[test]
fn on_vulkan() {
    check("vulkan", |_| true);
}

/// The very source that Metal is given.
#[test]
fn within_the_limits_of_metal() {
    check("vulkan:portable", |name| ["core/", "network/", "reduce/"].iter().any(|group| name.starts_with(group)));
}

#[test]
fn the_core_on_an_amd_gpu() {
    check("rocm", |name| name.starts_with("core/"));
}
