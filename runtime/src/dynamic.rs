//! Finds a vendor's library and its functions when they are first needed.

use std::ffi::OsStr;

use libloading::Library;

/// The first of the files that loads. It stays loaded.
pub(crate) fn load(files: impl IntoIterator<Item: AsRef<OsStr>>) -> Option<&'static Library> {
    // SAFETY: loading it runs only its vendor's initializers.
    let library = files.into_iter().find_map(|file| unsafe { Library::new(file.as_ref()) }.ok())?;
    Some(Box::leak(Box::new(library)))
}

/// A struct of a library's functions, with a `load` that finds them. `$library` gives the library, or why it is absent.
macro_rules! functions {
    ($name:ident, $library:expr, $($function:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct $name {
            $($function: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $name {
            fn load() -> Result<&'static Self> {
                static LOADED: std::sync::OnceLock<Result<$name>> = std::sync::OnceLock::new();
                let find = || {
                    let library = $library?;
                    let too_old = |error| Error::unavailable(format!("a library is too old: {error}"));
                    // SAFETY: these are their signatures in the library's headers.
                    unsafe { Ok(Self { $($function: *library.get(stringify!($function)).map_err(too_old)?,)* }) }
                };
                LOADED.get_or_init(find).as_ref().map_err(Error::clone)
            }
        }
    };
}

pub(crate) use functions;
