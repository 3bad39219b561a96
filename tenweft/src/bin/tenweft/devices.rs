//! `tenweft devices`, which lists what this machine can run on.

use tenweft::{Device, Target};

/// Gives a line for each device that is here, and for each backend that has no device.
pub fn list() -> String {
    let mut text = describe("cpu") + &describe("reference");
    for backend in Target::GPU_NAMES {
        text += &describe(backend);
        // `nvptx` reaches the same GPUs as `cuda`, so its further GPUs are not listed again.
        if backend == "nvptx" {
            continue;
        }
        for number in 1_usize.. {
            let name = format!("{backend}:{number}");
            if Device::open(&name).is_err() {
                break;
            }
            text += &describe(&name);
        }
    }
    text
}

fn describe(name: &str) -> String {
    match Device::open(name) {
        Ok(device) => format!("{name:10} {device:?}\n"),
        Err(error) => {
            let reason = error.to_string().replace("\n  = help:", ";");
            format!("{name:10} unavailable: {reason}\n")
        }
    }
}
