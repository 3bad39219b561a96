//! `tenweft cache`.

use std::{fs, io};

use tenweft::{Error, Result};
use tenweft_abi::count;
use tenweft_runtime::cache::{self, KERNELS, TUNING};

use crate::streams;

/// Empties the folders that are named, and says what is left.
pub fn run(clear_kernels: bool, clear_tuning: bool) -> Result<String> {
    let root =
        cache::place("").ok_or_else(|| Error::system("there is no cache folder").help("set TENWEFT_CACHE_DIR"))?;
    let cleared = [(KERNELS, clear_kernels), (TUNING, clear_tuning)].into_iter().filter(|(_, clears)| *clears);
    for (path, _) in cleared.flat_map(|(name, _)| cache::files(name)) {
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(Error::system(format!("cannot remove {}: {error}", path.display())));
            }
            _ => {}
        }
    }
    let mebibytes = |bytes: u64| bytes as f64 / f64::from(1 << 20);
    let summary = |name: &str| {
        if cache::has_folder(name) && cache::folder(name).is_none() {
            streams::warn(format!("the folder `{name}` is not used, since another user could write to it"));
        }
        let files = cache::files(name);
        format!(
            "{}, {:.1} MiB",
            count(files.len(), "file"),
            mebibytes(files.iter().fold(0, |total, file| total + file.1))
        )
    };
    let bound = mebibytes(cache::bound());
    Ok(format!(
        "folder   {}\nkernels  {} of at most {bound}\ntuning   {}\n",
        root.display(),
        summary(KERNELS),
        summary(TUNING)
    ))
}
