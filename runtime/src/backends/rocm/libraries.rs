//! Where ROCm's libraries may be, in the order in which they are tried.

use std::env;
use std::path::{self, Path, PathBuf};

use libloading::Library;
use tenweft_abi::{Error, Result};

use crate::os::dynamic;

/// The functions that `find` finds in the first library called `name` that has them all.
///
/// The library in `ROCM_PATH` comes first, then those on the loader's path, and then the one in ROCm's usual folder.
pub(super) fn load<T>(name: &str, find: impl FnMut(&'static Library, &Path) -> Result<T>) -> Result<T> {
    let mut folders = Vec::new();
    if let Some(Ok(home)) = env::var_os("ROCM_PATH").map(path::absolute) {
        folders.push(home.join("lib"));
    }
    // A name that is joined to the empty path stays bare, and so is left to the loader.
    folders.push(PathBuf::new());
    folders.push(PathBuf::from("/opt/rocm/lib"));
    let mut files = Vec::new();
    for folder in folders {
        files.extend(["", ".7", ".6"].map(|version| folder.join(format!("{name}.so{version}"))));
    }
    let absent = Error::unavailable(format!("no ROCm: {name}.so was not found"))
        .help("install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm");
    dynamic::first_suitable(files, absent, find)
}
