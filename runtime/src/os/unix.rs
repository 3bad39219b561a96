//! Linux, macOS and their relatives. `windows.rs` defines the same names.

use std::ffi::{CStr, OsStr, c_void};
use std::fs::{DirBuilder, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use memmap2::{Mmap, UncheckedAdvice};

use super::platform::Platform;

const IS_APPLE: bool = cfg!(target_vendor = "apple");

/// What every C compiler for this system makes. `None` if the compiler must be asked, as on a Mac, whose `gcc` is clang.
pub(crate) const PLATFORM: Option<Platform> = if IS_APPLE { None } else { Some(Platform::Elf) };
/// How a user gets a C compiler.
pub(crate) const COMPILER_ADVICE: &str = if IS_APPLE {
    "run `xcode-select --install`, or set CC to a C compiler"
} else {
    "install gcc or clang, or set CC to a C compiler"
};
/// The files that hold C's standard functions.
pub(crate) const C_LIBRARIES: &[&str] =
    if IS_APPLE { &["/usr/lib/libSystem.B.dylib"] } else { &["libc.so.6", "libm.so.6"] };
/// The variable that lists the folders in which the loader looks for libraries.
pub(crate) const LIBRARY_PATH: &str = if IS_APPLE { "DYLD_LIBRARY_PATH" } else { "LD_LIBRARY_PATH" };
/// Whether a library's file can be removed while the library is loaded.
pub(crate) const CAN_REMOVE_LOADED_FILE: bool = true;

/// The permission bits that let the group or others write.
const WRITABLE_BY_OTHERS: u32 = 0o022;

/// Where an installer may have put a C compiler that is not on the path.
pub(crate) fn unlisted_compiler() -> Option<PathBuf> {
    None
}

/// Makes a folder if it is absent, and says whether only this user can write to it.
pub(crate) fn make_private_folder(folder: &Path) -> io::Result<bool> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let status = folder.metadata()?;
    Ok(status.uid() == rustix::process::geteuid().as_raw() && status.mode() & WRITABLE_BY_OTHERS == 0)
}

/// The file whose lock stands for a folder's.
pub(crate) fn lock_file_of(folder: &Path) -> io::Result<File> {
    File::open(folder)
}

/// A function that is called around `fork`.
type Handler = Option<unsafe extern "C" fn()>;

/// Has `fork` call these: before it starts, and afterwards in the parent and in the child.
///
/// # Safety
/// `in_child` must not wait for anything that another thread might have held.
pub(crate) unsafe fn around_fork(before: Handler, in_parent: Handler, in_child: Handler) {
    // SAFETY: the caller's promise.
    unsafe { libc::pthread_atfork(before, in_parent, in_child) };
}

/// The file that holds a loaded `function`, with links followed.
pub(crate) fn file_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is all pointers. `dladdr` takes any address, and gives a name that lasts while the library is loaded.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(function, &raw mut info) == 0 || info.dli_fname.is_null() {
            return None;
        }
        CStr::from_ptr(info.dli_fname)
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
}

/// Lets the system take back the memory of these `bytes` of a mapped file.
pub(super) fn release_pages(memory: &Mmap, bytes: Range<usize>) {
    // SAFETY: the mapping is shared and never written, so dropping its pages changes no byte.
    let _ = unsafe { memory.unchecked_advise_range(UncheckedAdvice::DontNeed, bytes.start, bytes.len()) };
}
