//! AMD's GPUs, through HIP's module API and hiprtc. Both are loaded when they are first needed.

mod device;
mod hiprtc;

use std::env;
use std::path::PathBuf;

pub(super) use device::{Rocm, open};
pub use hiprtc::Hiprtc;
use libloading::Library;
use tenweft_abi::{Error, Result};

/// The library on the loader's path, or else in ROCm's folder.
fn library(name: &str) -> Result<&'static Library> {
    let home = env::var_os("ROCM_PATH").map_or_else(|| PathBuf::from("/opt/rocm"), PathBuf::from).join("lib");
    let files = ["", ".7", ".6"].map(|version| format!("{name}.so{version}"));
    crate::dynamic::load(files.iter().map(PathBuf::from).chain(files.iter().map(|file| home.join(file)))).ok_or_else(
        || {
            Error::unavailable(format!("no ROCm: {name}.so was not found"))
                .help("install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm")
        },
    )
}
