//! Finds a vendor's library and its functions when they are first needed.
//!
//! A machine may have several copies of a library, of which the first is too old. So each copy is tried until one suits.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use libloading::Library;
use tenweft_abi::{Error, Result};

/// What `accept` makes of the first of the `files` that it accepts. A bare name is left to the loader to find.
///
/// The error says of each file that is there why it was refused. If none is there, the error is `absent`.
pub(crate) fn first_suitable<T>(
    files: impl IntoIterator<Item = PathBuf>,
    absent: Error,
    mut accept: impl FnMut(&'static Library, &Path) -> Result<T>,
) -> Result<T> {
    let mut refusals: Vec<String> = Vec::new();
    let mut tried = HashSet::new();
    for file in files {
        // One library usually has several names, all but one of them links.
        if file.is_absolute() && !file.canonicalize().is_ok_and(|real| tried.insert(real)) {
            continue;
        }
        let outcome = match load(&file) {
            Ok(library) => accept(library, &file),
            Err(error) if file.is_absolute() => Err(error),
            Err(_) => continue,
        };
        match outcome {
            Ok(accepted) => return Ok(accepted),
            // The loader may have given a library that was tried by its path.
            Err(error) if refusals.contains(&error.to_string()) => {}
            Err(error) => refusals.push(error.to_string()),
        }
    }
    Err(if refusals.is_empty() { absent } else { Error::unavailable(refusals.join("\n")) })
}

/// Loads a library, which stays loaded until the process ends.
pub(crate) fn load(file: &Path) -> Result<&'static Library> {
    // SAFETY: loading the library runs only its vendor's initializers.
    match unsafe { Library::new(file.as_os_str()) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(Error::unavailable(format!("cannot load {}: {}", file.display(), cause(&error)))),
    }
}

/// The loader's message, which `libloading` wraps in a vaguer message.
pub(crate) fn cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Declares a struct of a library's functions. Its `find` gives them, or names the first that the library lacks.
macro_rules! functions {
    ($visibility:vis $name:ident, $($function:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        #[derive(Clone, Copy)]
        $visibility struct $name {
            $($visibility $function: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $name {
            fn find(library: &'static libloading::Library, file: &std::path::Path) -> Result<Self> {
                let lacks = |name| Error::unavailable(format!("{} is too old: it lacks {name}", file.display()));
                // SAFETY: these are their signatures in the library's headers.
                unsafe {
                    Ok(Self {
                        $($function: *library.get(stringify!($function)).map_err(|_| lacks(stringify!($function)))?,)*
                    })
                }
            }
        }
    };
}

pub(crate) use functions;
