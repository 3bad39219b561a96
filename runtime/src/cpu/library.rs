//! Loaded kernels.

use std::path::Path;
use std::sync::Once;

use tenweft_abi::plan::Unit;
use tenweft_abi::{Error, Result};

use super::Compiler;
use crate::cache::Entry;

/// See [`tenweft_abi::plan::Kernel`].
pub(crate) type Function =
    unsafe extern "C" fn(buffers: *const *mut u8, sizes: *const i64, task: i64, scratch: *mut u8);

pub(crate) struct Library(libloading::Library);

impl Library {
    /// The library of `unit`, from the cache if it is there.
    pub fn of(unit: &Unit, compiler: &Compiler) -> Result<Self> {
        let entry = Entry::new(unit, &compiler.identity(), "so");
        let cached = entry.read();
        if cached.is_some()
            && let Some(library) = entry.path.as_deref().and_then(|path| Self::open(path).ok())
        {
            return Ok(library);
        }
        let beside_entry = || tempfile::tempdir_in(entry.path.as_ref()?.parent()?).ok();
        let workshop = tempfile::tempdir().or_else(|error| beside_entry().ok_or(error));
        let workshop =
            workshop.map_err(|error| Error::system(format!("cannot make a folder to compile in: {error}")))?;
        let noexec_cache = entry.path.as_deref().and_then(Path::parent).filter(|folder| is_noexec(folder));
        let bytes = match cached {
            Some(bytes) if noexec_cache.is_some() => bytes,
            _ => {
                let (bytes, stored) = entry.fill(|| compiler.compile(unit, workshop.path()))?;
                if let Some(library) = stored.and_then(|path| Self::open(path).ok()) {
                    return Ok(library);
                }
                bytes
            }
        };
        if let Some(folder) = noexec_cache {
            report_noexec_cache(folder, workshop.path())?;
        }
        // The loader goes by path, so the name must be the key's here too.
        let private = workshop.path().join(&entry.name);
        std::fs::write(&private, bytes)
            .map_err(|error| Error::system(format!("cannot write {}: {error}", private.display())))?;
        Self::open(&private)
    }

    /// An exported library. The loader knows libraries by their paths and maps their files, so it is given a private copy
    /// where one can be made: the original may then be replaced, and loaded again.
    pub fn of_copy(path: &Path, bytes: &[u8]) -> Result<Self> {
        let copy = || {
            let folder = tempfile::tempdir().ok()?;
            let private = folder.path().join("module.so");
            std::fs::write(&private, bytes).ok().and_then(|()| Self::open(&private).ok())
        };
        // A bare name would be searched for.
        copy().map_or_else(|| Self::open(&Path::new(".").join(path)), Ok)
    }

    /// `path` must hold a library that was compiled from a plan's source.
    fn open(path: &Path) -> Result<Self> {
        // SAFETY: generated source initializes only itself, and the cache and a package check what they hand over.
        let library = unsafe { libloading::Library::new(path.as_os_str()) };
        library.map(Self).map_err(|error| {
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
        let function = unsafe { self.0.get::<Function>(symbol) };
        function.map(|function| *function).map_err(|error| load_error(symbol, &error))
    }

    /// The functions in an exported library's `table`, which has `count` of them.
    pub fn functions(&self, table: &str, count: usize) -> Result<Vec<Function>> {
        // SAFETY: the table is named after the hash of the plan that has so many kernels.
        unsafe {
            let start = self.0.get::<*const Function>(table).map_err(|error| load_error("its kernels", &error))?;
            Ok(std::slice::from_raw_parts(*start, count).to_vec())
        }
    }
}

/// Whether the file system of `path` forbids running code from its files.
fn is_noexec(path: &Path) -> bool {
    #[cfg(target_os = "linux")]
    return rustix::fs::statvfs(path).is_ok_and(|status| status.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC));
    #[cfg(not(target_os = "linux"))]
    return false;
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
    // SAFETY: these are the system's, and the symbol is not used.
    let defines = |file| unsafe { libloading::Library::new(file).is_ok_and(|it| it.get::<*const ()>(name).is_ok()) };
    ["libc.so.6", "libm.so.6"].into_iter().any(defines)
}

fn load_error(what: &str, error: &libloading::Error) -> Error {
    let cause = std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string);
    Error::system(format!("cannot load {what}: {cause}"))
}
