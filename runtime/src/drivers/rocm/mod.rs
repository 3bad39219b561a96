//! AMD's GPUs, through HIP's module API and hiprtc. Both are loaded when they are first needed.

mod device;
mod hiprtc;

use std::env;
use std::path::{self, Path, PathBuf};

pub(super) use device::{Rocm, open};
pub use hiprtc::Hiprtc;
use libloading::Library;
use tenweft_abi::{Error, Result};

use crate::dynamic;

/// The functions that `find` finds in the first library called `name` that has them all.
///
/// The one in `ROCM_PATH` comes first, then those on the loader's path, and then the one in ROCm's usual folder.
fn load<T>(name: &str, find: impl FnMut(&'static Library, &Path) -> Result<T>) -> Result<T> {
    let chosen = env::var_os("ROCM_PATH").and_then(|home| path::absolute(home).ok());
    let mut folders: Vec<PathBuf> = chosen.map(|home| home.join("lib")).into_iter().collect();
    // A name that is joined to the empty path stays bare, and so is left to the loader.
    folders.extend([PathBuf::new(), PathBuf::from("/opt/rocm/lib")]);
    let mut files = Vec::new();
    for folder in folders {
        files.extend(["", ".7", ".6"].map(|version| folder.join(format!("{name}.so{version}"))));
    }
    let absent = Error::unavailable(format!("no ROCm: {name}.so was not found"))
        .help("install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm");
    dynamic::first_suitable(files, absent, find)
}
