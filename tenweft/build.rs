//! Gives this build of the compiler an id, so that it never takes another build's plans or kernels from the cache.
//!
//! A version number is not enough, since a checkout keeps one version through many changes. So the id also covers the
//! source of the crates that decide plans and kernels. Those lie beside this crate only in a checkout; a published crate
//! depends on exact versions of them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

const CRATES: [&str; 8] = ["abi", "te", "schedule", "codegen-c", "codegen-cuda", "codegen-wgsl", "runtime", "tenweft"];

fn hash_folder(folder: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|file| Ok(file?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash_folder(&path, hasher)?;
        } else if path.is_file() {
            fs::read(&path)?.hash(hasher);
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for name in CRATES {
        let folder = Path::new("..").join(name).join("src");
        if folder.is_dir() {
            println!("cargo::rerun-if-changed={}", folder.display());
            hash_folder(&folder, &mut hasher)?;
        }
    }
    // Windows would give the main thread 1 MiB, and the limits on nesting need 2.
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|environment| environment == "msvc") {
        println!("cargo::rustc-link-arg=/STACK:8388608");
    }
    println!("cargo::rustc-env=TENWEFT_BUILD_ID={}-{:016x}", env!("CARGO_PKG_VERSION"), hasher.finish());
    Ok(())
}
