//! Where copies of NVRTC may be, in the order in which they are tried.

use std::cmp::Reverse;
use std::path::{self, Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs};

use tenweft_abi::Error;

use crate::os::{LIBRARY_PATH, lock, variable};

/// Names the one NVRTC to use: its file, or its folder.
const OVERRIDE: &str = "TENWEFT_NVRTC";
/// The names to ask the loader for. The last is that of every version from 11.2 to 11.8, which an error can then name.
const LOADERS_NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so", "libnvrtc.so.11.2"]
};
/// What the name of every version starts with.
const NAME: &str = if cfg!(windows) { "nvrtc64_" } else { "libnvrtc.so" };
/// The folders of a toolkit that hold its libraries.
const TOOLKIT_FOLDERS: &[&str] = if cfg!(windows) { &["bin/x64", "bin"] } else { &["lib64"] };

static ADDED_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Has NVRTC looked for in these folders too, such as those of Python's packages.
pub fn add_nvrtc_folders(folders: Vec<PathBuf>) {
    lock(&ADDED_FOLDERS).extend(folders);
}

/// The files to try, and the error for when none of them is there.
pub(super) fn candidates() -> (Vec<PathBuf>, Error) {
    if let Some(chosen) = variable(OVERRIDE) {
        return chosen_candidates(Path::new(&chosen));
    }
    let advice = format!(
        "install the CUDA toolkit, or `pip install nvidia-cuda-nvrtc` and set {OVERRIDE} to the folder of its library"
    );
    (usual_files(), Error::unavailable(format!("no CUDA compiler: {NAME}* was not found")).help(advice))
}

/// The name of the library that a version of NVRTC needs beside it.
pub(super) fn builtins_name(major: i32, minor: i32) -> String {
    if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    }
}

fn chosen_candidates(chosen: &Path) -> (Vec<PathBuf>, Error) {
    let message = format!("no CUDA compiler: {OVERRIDE} is {}, where there is no NVRTC", chosen.display());
    let absent = Error::unavailable(message).help("set it to NVRTC's library or to its folder, or unset it");
    let chosen = path::absolute(chosen).unwrap_or_else(|_| chosen.to_owned());
    let files = if chosen.is_dir() { files_in(&chosen) } else { vec![chosen] };
    (files, absent)
}

/// The files on the loader's path and in the added folders, then whatever the loader finds, and last the toolkits' files.
fn usual_files() -> Vec<PathBuf> {
    // The folders are searched here, since the loader would give only the first of several files with one name.
    let mut folders = Vec::new();
    if let Some(list) = variable(LIBRARY_PATH) {
        folders.extend(env::split_paths(&list));
    }
    folders.extend_from_slice(&lock(&ADDED_FOLDERS));
    let mut files: Vec<PathBuf> = folders.iter().flat_map(|folder| files_in(folder)).collect();
    files.extend(LOADERS_NAMES.iter().map(PathBuf::from));

    let mut toolkits: Vec<PathBuf> =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).map(PathBuf::from).collect();
    toolkits.extend(entries(Path::new("/usr/local"), |name| name.starts_with("cuda")));
    for toolkit in toolkits {
        files.extend(TOOLKIT_FOLDERS.iter().flat_map(|folder| files_in(&toolkit.join(folder))));
    }
    files
}

/// The copies of NVRTC in a folder. A wheel may have added a hash to the name, as in `libnvrtc-672ee683.so.12`.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let has_hash = |name: &str| name.starts_with("libnvrtc-") && name.contains(".so") && !name.contains("builtins");
    entries(folder, |name| name.starts_with(NAME) || has_hash(name))
}

/// The entries of a folder whose name `is_wanted`, as absolute paths. Later versions come first.
fn entries(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let Ok(listing) = path::absolute(folder).and_then(fs::read_dir) else { return Vec::new() };
    let wanted = listing.flatten().filter(|file| is_wanted(&file.file_name().to_string_lossy()));
    let mut paths: Vec<PathBuf> = wanted.map(|file| file.path()).collect();
    paths.sort_by_key(|path| Reverse(path.clone()));
    paths
}
