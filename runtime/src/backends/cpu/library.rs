//! Loads shared libraries of kernels. The system's loader takes only files, and knows a library by its path.

use std::path::Path;
use std::sync::Once;
use std::{env, fs};

use object::BinaryFormat;
use tempfile::TempDir;
use tenweft_abi::{Error, Result};

use super::compiler::workshop;
use crate::compile::Binary;
use crate::os::{self, dynamic, is_noexec};

/// See [`tenweft_abi::plan::Kernel`].
pub(super) type Function =
    unsafe extern "C" fn(buffers: *const *mut u8, sizes: *const i64, task: i64, scratch: *mut u8);

pub(super) struct Library {
    loaded: libloading::Library,
    /// The folder of a copy that cannot be removed until the library has been unloaded, and so is the last field.
    _folder: Option<TempDir>,
}

impl Library {
    /// Loads a binary: from its file in the cache if that works, and else from a copy.
    pub fn of_binary(binary: &Binary) -> Result<Self> {
        if let Some(path) = &binary.path
            && let Ok(library) = Self::open(path)
        {
            return Ok(library);
        }
        let noexec_cache = binary.path.as_deref().and_then(Path::parent).filter(|folder| is_noexec(folder));

        let workshop = workshop()?;
        if let Some(cache) = noexec_cache {
            report_noexec_cache(cache, workshop.path())?;
        }
        // The loader goes by path, so the copy too needs a name that no other library has.
        let copy = workshop.path().join(&binary.name);
        fs::write(&copy, &binary.bytes)
            .map_err(|error| Error::system(format!("cannot write {}: {error}", copy.display())))?;
        match Self::open(&copy) {
            Ok(library) => Ok(library.copied_to(workshop)),
            Err(error) if is_noexec(&copy) => Err(error),
            Err(error) => Err(error.help("to run a program, CC must compile for this machine and its C library")),
        }
    }

    /// Loads the exported library at `path`, which holds `bytes`.
    ///
    /// The loader maps a library's file and remembers its path, so it is given a private copy where one can be made. The
    /// original may then be replaced, and loaded again.
    pub fn of_export(path: &Path, bytes: &[u8]) -> Result<Self> {
        if let Ok(folder) = tempfile::tempdir() {
            let copy = folder.path().join("module").with_extension(env::consts::DLL_EXTENSION);
            if fs::write(&copy, bytes).is_ok()
                && let Ok(library) = Self::open(&copy)
            {
                return Ok(library.copied_to(folder));
            }
        }
        // A bare name would be searched for.
        Self::open(&Path::new(".").join(path))
    }

    /// Removes the `folder` that the library was loaded from, as soon as the system allows.
    fn copied_to(self, folder: TempDir) -> Self {
        Self { _folder: (!os::CAN_REMOVE_LOADED_FILE).then_some(folder), ..self }
    }

    /// `path` must hold a library that was compiled from a plan's source.
    fn open(path: &Path) -> Result<Self> {
        // SAFETY: generated source initializes only itself, and the cache and a package check what they hand over.
        let library = unsafe { libloading::Library::new(path.as_os_str()) };
        library.map(|loaded| Self { loaded, _folder: None }).map_err(|error| {
            // The loader says only that it "failed to map segment from shared object".
            if is_noexec(path) {
                let message = format!("cannot load {}: its file system is mounted noexec", path.display());
                return Error::system(message).help("set TMPDIR to a folder from which programs may run");
            }
            load_error(&path.display().to_string(), &error)
        })
    }

    /// The function is valid while the library lives.
    pub fn function(&self, symbol: &str) -> Result<Function> {
        // SAFETY: every kernel has this signature.
        let function = unsafe { self.loaded.get::<Function>(symbol) };
        function.map(|function| *function).map_err(|error| load_error(symbol, &error))
    }

    /// The functions in an exported library's `table`, which has `count` of them.
    pub fn functions(&self, table: &str, count: usize) -> Result<Vec<Function>> {
        // SAFETY: the table is named after the hash of the plan that has so many kernels.
        unsafe {
            let start = self.loaded.get::<*const Function>(table).map_err(|error| load_error("its kernels", &error))?;
            Ok(std::slice::from_raw_parts(*start, count).to_vec())
        }
    }
}

/// Refuses a `library` for another system, of which the loader would say only that it is invalid.
pub(super) fn check_system(library: &[u8]) -> Result<()> {
    let system_of = |format| match format {
        BinaryFormat::MachO => "macOS",
        BinaryFormat::Pe | BinaryFormat::Coff => "Windows",
        _ => "Linux",
    };
    match object::File::parse(library).map(|file| system_of(file.format())) {
        Ok(system) if system != system_of(BinaryFormat::native_object()) => {
            Err(Error::unavailable(format!("it is a library for {system}")).help("export it again for this system"))
        }
        _ => Ok(()),
    }
}

/// Kernels in such a `cache` are loaded from copies in the `workshop`. It is an error if they cannot be run there either.
fn report_noexec_cache(cache: &Path, workshop: &Path) -> Result<()> {
    static WARNING: Once = Once::new();
    let cause = format!("the kernel cache {} is on a file system that is mounted noexec", cache.display());
    let advice = "set TENWEFT_CACHE_DIR to a folder from which programs may run";
    if is_noexec(workshop) {
        let temporary = workshop.parent().unwrap_or(workshop).display();
        return Err(Error::system(format!("{cause}, and so is the temporary folder {temporary}")).help(advice));
    }
    WARNING
        .call_once(|| tenweft_abi::warn(&format!("{cause}, so each kernel is copied before it is loaded: {advice}")));
    Ok(())
}

/// Whether the C library or its math library defines `name`, so that an exported function would take its place.
pub fn is_in_c_library(name: &str) -> bool {
    os::C_LIBRARIES.iter().any(|&file| {
        // SAFETY: these libraries are the system's, and the symbol is not used.
        unsafe { libloading::Library::new(file).is_ok_and(|library| library.get::<*const ()>(name).is_ok()) }
    })
}

fn load_error(what: &str, error: &libloading::Error) -> Error {
    Error::system(format!("cannot load {what}: {}", dynamic::cause(error)))
}
