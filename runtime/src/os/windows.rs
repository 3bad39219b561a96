//! Windows. `unix.rs` defines the same names, and says what each is for.

use std::ffi::{OsString, c_void};
use std::fs::{self, File};
use std::ops::Range;
use std::os::windows::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{env, io, ptr};

use memmap2::Mmap;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, GetModuleFileNameW,
    GetModuleHandleExW,
};

use super::platform::Platform;

/// A compiler here may follow MinGW's conventions or Microsoft's.
pub(crate) const PLATFORM: Option<Platform> = None;
pub(crate) const COMPILER_ADVICE: &str = "Microsoft's compiler cannot build kernels. If you have its Build Tools, \
    add clang with `winget install LLVM.LLVM`. Otherwise install MinGW's gcc for 64 bits. CC may name either";
pub(crate) const C_LIBRARIES: &[&str] = &["ucrtbase.dll", "kernel32.dll"];
pub(crate) const LIBRARY_PATH: &str = "PATH";
pub(crate) const CAN_REMOVE_LOADED_FILE: bool = false;

/// The most UTF-16 units in a path.
const MAX_PATH_UNITS: usize = 1 << 15;

/// LLVM's installer leaves the path alone unless it is told otherwise.
pub(crate) fn unlisted_compiler() -> Option<PathBuf> {
    Some(Path::new(&env::var_os("ProgramFiles")?).join(r"LLVM\bin\clang.exe"))
}

/// A folder inherits who may write to it, and the usual cache lies in the user's own profile.
pub(crate) fn make_private_folder(folder: &Path) -> io::Result<bool> {
    fs::create_dir_all(folder).map(|()| true)
}

/// A folder itself cannot be locked.
pub(crate) fn lock_file_of(folder: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).open(folder.with_extension("lock"))
}

type Handler = Option<unsafe extern "C" fn()>;

/// There is no `fork`.
pub(crate) unsafe fn around_fork(_before: Handler, _in_parent: Handler, _in_child: Handler) {}

pub(crate) fn file_of(function: *const c_void) -> Option<PathBuf> {
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    let mut module = ptr::null_mut();
    let mut name = vec![0; MAX_PATH_UNITS];
    // SAFETY: with these flags the first call takes any address. The second writes no more units than it is told of.
    let length = unsafe {
        if GetModuleHandleExW(flags, function.cast(), &raw mut module) == 0 {
            return None;
        }
        GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32)
    };
    Path::new(&OsString::from_wide(&name[..length as usize])).canonicalize().ok()
}

/// Windows takes such pages back only when it needs them.
pub(super) fn release_pages(_memory: &Mmap, _bytes: Range<usize>) {}
