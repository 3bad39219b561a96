//! Finds ROCm's libraries and their functions.

use std::env;
use std::path::PathBuf;

use libloading::Library;
use tenweft_abi::{Error, Result};

/// The library on the loader's path, or else in ROCm's folder. It stays loaded.
pub(super) fn load(name: &str) -> Result<&'static Library> {
    let home = env::var_os("ROCM_PATH").map_or_else(|| PathBuf::from("/opt/rocm"), PathBuf::from).join("lib");
    let files = ["", ".7", ".6"].map(|version| format!("{name}.so{version}"));
    let mut paths = files.iter().map(PathBuf::from).chain(files.iter().map(|file| home.join(file)));
    // SAFETY: loading it runs only AMD's initializers.
    let library = paths.find_map(|path| unsafe { Library::new(path) }.ok()).ok_or_else(|| {
        Error::unavailable(format!("no ROCm: {name}.so was not found"))
            .help("install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm")
    })?;
    Ok(Box::leak(Box::new(library)))
}

/// A struct of a library's functions, with a `load` that finds them.
macro_rules! functions {
    ($name:ident, $file:literal, $($function:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct $name {
            $($function: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $name {
            fn load() -> Result<&'static Self> {
                static LOADED: std::sync::OnceLock<Result<$name>> = std::sync::OnceLock::new();
                let find = || {
                    let library = super::library::load($file)?;
                    let too_old = |error| Error::unavailable(format!("{error}")).help("install ROCm 6 or later");
                    // SAFETY: these are their signatures in HIP's headers.
                    unsafe { Ok(Self { $($function: *library.get(stringify!($function)).map_err(too_old)?,)* }) }
                };
                LOADED.get_or_init(find).as_ref().map_err(Error::clone)
            }
        }
    };
}

pub(super) use functions;
