//! `tenweft cache`, which shows or clears what the cache holds.

use tenweft::{Error, Result};
use tenweft_abi::count;
use tenweft_runtime::cache::{self, INDEX, KERNELS, TUNING};

use crate::streams;

/// Empties the folders that the flags name, and reports what is left.
pub fn run(clears_kernels: bool, clears_tuning: bool) -> Result<String> {
    let Some(root) = cache::place("") else {
        return Err(Error::system("there is no cache folder").help("set TENWEFT_CACHE_DIR"));
    };
    if clears_kernels {
        clear(INDEX)?;
        clear(KERNELS)?;
    }
    if clears_tuning {
        clear(TUNING)?;
    }
    let lines = [
        format!("folder   {}\n", root.display()),
        format!("index    {}\n", summary(INDEX)),
        format!("kernels  {} of at most {}\n", summary(KERNELS), mebibytes(cache::bound())),
        format!("tuning   {}\n", summary(TUNING)),
    ];
    Ok(lines.concat())
}

/// A file that cannot be removed is an error, but the others are still removed.
fn clear(folder: &str) -> Result<()> {
    let mut outcome = Ok(());
    for file in cache::files(folder) {
        if let Err(error) = file.remove() {
            outcome = Err(Error::system(format!("cannot remove {}: {error}", file.path.display())));
        }
    }
    outcome
}

fn summary(folder: &str) -> String {
    if cache::has_folder(folder) && cache::folder(folder).is_none() {
        streams::warn(format!("the folder `{folder}` is not used, since another user could write to it"));
    }
    let files = cache::files(folder);
    let bytes = files.iter().map(|file| file.bytes).sum();
    format!("{}, {:.1} MiB", count(files.len(), "file"), mebibytes(bytes))
}

fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
