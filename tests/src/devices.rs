//! Finds the devices that a test runs on. An absent device is reported as skipped, unless it is required.

use std::env;

use tenweft::prelude::*;

use crate::report;

/// Every backend's name. The first three are the CPU at each vector width.
pub const BACKENDS: [&str; 9] =
    ["llvm", "cpu:avx2", "cpu:portable", "nvptx", "cuda", "opencl", "metal", "vulkan", "rocm"];

/// The devices that every machine has.
const ALWAYS_PRESENT: [&str; 3] = ["cpu", "llvm", "reference"];

/// Opens the CPU.
pub fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

/// Opens the devices among `names` that this machine has, and reports that `test` is skipped on the rest.
pub fn present(test: &str, names: &[&str]) -> Vec<Device> {
    let mut devices = Vec::new();
    let mut absent = Vec::new();
    for name in names {
        match Device::open(name) {
            Err(error) if error.is_unavailable() => absent.push(*name),
            opened => devices.push(opened.unwrap()),
        }
    }
    if !absent.is_empty() {
        report(&format!("{test}: skipped on {}", absent.join(", ")));
    }
    for name in absent {
        assert!(may_be_absent(name), "{name} is required, and absent");
    }
    devices
}

fn may_be_absent(device_name: &str) -> bool {
    if ALWAYS_PRESENT.contains(&device_name) {
        return false;
    }
    // A CPU may lack a vector width, such as `cpu:avx2`, whatever is required.
    let backend = device_name.split(':').next().unwrap();
    backend == "cpu" || !is_required(backend)
}

/// Opens the GPUs among `usual` that this machine has.
///
/// Software devices are too slow for all tests, so they are seldom among the usual GPUs. `GPUS` in the environment
/// lists the GPUs to use instead.
pub fn gpus(test: &str, usual: &[&str]) -> Vec<Device> {
    match env::var("GPUS") {
        Ok(names) => present(test, &names.split(',').collect::<Vec<_>>()),
        Err(_) => present(test, usual),
    }
}

/// Opens the evaluator, the CPU at its widest and narrowest vectors, and any CUDA GPU.
pub fn usual_devices(test: &str) -> Vec<Device> {
    let mut devices = present(test, &["reference", "llvm", "cpu:portable"]);
    devices.extend(gpus(test, &["cuda"]));
    devices
}

/// Whether `TENWEFT_TEST_REQUIRE` lists this backend or tool. CI sets that variable, so that no suite is skipped there.
pub fn is_required(name: &str) -> bool {
    env::var("TENWEFT_TEST_REQUIRE").is_ok_and(|list| list.split(',').any(|required| required == name))
}
