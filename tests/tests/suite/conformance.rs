//! Runs the cases in `checks/conformance/cases` on each kind of device.

use std::path::{Path, PathBuf};

use tenweft::Device;
use tenweft_tests::{conformance, gpus, in_own_process, is_required, present, report};

pub fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("checks/conformance/cases")
}

/// `CASES=grad/,core/` runs only the cases whose names start in one of those ways.
fn is_wanted(case: &str) -> bool {
    match std::env::var("CASES") {
        Ok(prefixes) => prefixes.split(',').any(|prefix| case.starts_with(prefix)),
        Err(_) => true,
    }
}

fn check_on(device: &Device, is_chosen: fn(&str) -> bool) {
    let outcome = conformance::check(&folder(), device, |case| is_chosen(case) && is_wanted(case));
    report(&outcome.unwrap_or_else(|faults| panic!("{faults}")));
}

fn check(name: &str, is_chosen: fn(&str) -> bool) {
    for device in present("conformance", &[name]) {
        check_on(&device, is_chosen);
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
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn awkward_values_at_narrower_vector_widths() {
    for device in ["cpu:avx2", "cpu:portable"] {
        check(device, |name| name.starts_with("values/") || name.starts_with("elementwise/cast"));
    }
}

/// `CC=clang cargo test` runs every test with clang.
#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn with_clang() -> tenweft::Result<()> {
    if std::process::Command::new("clang").arg("--version").output().is_err() {
        assert!(!is_required("clang"), "clang is required, and absent");
        report("conformance: skipped with clang");
        return Ok(());
    }
    in_own_process("conformance::with_clang", &[("CC", "clang")], || {
        check("cpu", |name| ["core/", "values/"].iter().any(|group| name.starts_with(group)));
        Ok(())
    })
}

#[test]
fn on_a_gpu() {
    for device in gpus("conformance", &["cuda"]) {
        check_on(&device, |_| true);
    }
}

/// PoCL takes a second or two for a kernel. `GPUS=opencl` makes `on_a_gpu` run all cases.
#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn the_core_on_opencl() {
    check("opencl", |name| name.starts_with("core/"));
}

/// lavapipe takes minutes to compile the two groups with the longest kernels. `GPUS=vulkan` makes `on_a_gpu` run them too.
#[test]
fn on_vulkan() {
    check("vulkan", |name| !["sizes/", "grad/"].iter().any(|group| name.starts_with(group)));
}

/// This target gets the very source that Metal is given.
#[test]
fn within_the_limits_of_metal() {
    check("vulkan:portable", |name| ["core/", "network/", "reduce/"].iter().any(|group| name.starts_with(group)));
}

#[test]
fn the_core_on_an_amd_gpu() {
    check("rocm", |name| name.starts_with("core/"));
}
