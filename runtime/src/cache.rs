//! The cache's folders and files. `compile.rs` stores binaries here, `link.rs` where each kernel is, and `plans.rs` whole
//! plans. The tuner keeps its records here too.
//!
//! All but those records are disposable: whatever is wrong with an entry, it is made again. An entry's *seal* is a hash of
//! its key and its bytes. The seal follows the bytes, except that a binary's is a file in the index, since macOS refuses
//! a library with anything after its signature. Past a bound on their size, the entries that were used longest ago are removed.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use tenweft_abi::Source;

use crate::os::{self, variable};

/// The folder of compiled kernels.
pub const KERNELS: &str = "kernels";
/// The folder of plans, of the binaries' seals, and of the entries that say which binary has a kernel.
pub const INDEX: &str = "index";
/// The folder of the tuner's records, which the bound leaves alone.
pub const TUNING: &str = "tuning";
/// What a file of records starts with, before its version.
pub const RECORDS_MARK: &str = "tenweft-tuning";
/// How much of a file is searched for that mark. A user's file in the same folder may be of any size.
const MARK_WITHIN_BYTES: u64 = 1 << 20;
/// What the name of a file starts with while it is written.
const UNFINISHED: &str = ".tenweft-";
/// The hexadecimal digits in an entry's name.
const NAME_DIGITS: usize = 32;
/// The default bound, which holds tens of thousands of kernels.
const DEFAULT_MEBIBYTES: u64 = 1024;
/// Counting the entries takes time, so a process does that only this often while it writes as much as the bound.
const COUNTS_PER_BOUND: u64 = 16;
/// An entry's time of modification says when the entry was last used, to within this.
const AGE_STEP: Duration = Duration::from_secs(3600);

/// The place of one disposable file.
pub(crate) struct Entry {
    pub key: blake3::Hash,
    /// The file's name, which no other key gives.
    pub name: String,
    /// `None` if the cache cannot be used.
    pub path: Option<PathBuf>,
    has_seal_apart: bool,
}

impl Entry {
    /// `key` must hold everything that decides the entry's bytes.
    pub fn new(folder_name: &str, key: &[u8], extension: &str) -> Self {
        Self::by_hash(folder_name, blake3::hash(key), extension)
    }

    /// The entry whose key has this hash.
    pub fn by_hash(folder_name: &str, key: blake3::Hash, extension: &str) -> Self {
        let name = format!("{}.{extension}", &key.to_hex()[..NAME_DIGITS]);
        let path = folder(folder_name).map(|folder| folder.join(&name));
        Self { key, name, path, has_seal_apart: folder_name == KERNELS }
    }

    /// The stored bytes, if they are there and intact.
    pub fn read(&self) -> Option<Vec<u8>> {
        let mut bytes = read_and_note_use(self.path.as_ref()?)?;
        let seal = if self.has_seal_apart {
            read_and_note_use(&self.seal_path()?)?
        } else {
            bytes.split_off(bytes.len().checked_sub(blake3::OUT_LEN)?)
        };
        (self.seal(&bytes) == seal[..]).then_some(bytes)
    }

    /// Stores `bytes`, and says whether that worked.
    pub fn store(&self, bytes: &[u8]) -> bool {
        let Some(path) = &self.path else { return false };
        let seal = self.seal(bytes);
        let is_stored = if self.has_seal_apart {
            write(path, bytes).is_ok() && self.seal_path().is_some_and(|path| write(&path, seal.as_bytes()).is_ok())
        } else {
            write(path, &[bytes, seal.as_bytes()].concat()).is_ok()
        };
        if is_stored {
            keep_bound(path, (bytes.len() + blake3::OUT_LEN) as u64);
        }
        is_stored
    }

    fn seal_path(&self) -> Option<PathBuf> {
        Some(folder(INDEX)?.join(&self.name).with_extension("seal"))
    }

    fn seal(&self, bytes: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(self.key.as_bytes(), bytes)
    }
}

fn read_and_note_use(path: &Path) -> Option<Vec<u8>> {
    let mut file = File::open(path).ok()?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok()?;
    let age = file.metadata().and_then(|status| status.modified()).ok().and_then(|last_use| last_use.elapsed().ok());
    if age.is_some_and(|age| age > AGE_STEP) {
        // Windows sets a time only through a handle that may write.
        let writable = File::options().append(true).open(path);
        let _ = writable.and_then(|file| file.set_modified(SystemTime::now()));
    }
    Some(bytes)
}

/// The most bytes of disposable entries: `TENWEFT_CACHE_MIB` mebibytes.
pub fn bound() -> u64 {
    chosen_mebibytes().unwrap_or(DEFAULT_MEBIBYTES).saturating_mul(1 << 20)
}

fn chosen_mebibytes() -> Option<u64> {
    let text = variable("TENWEFT_CACHE_MIB")?.into_string().ok()?;
    let mebibytes = text.trim().parse().ok();
    if mebibytes.is_none() {
        tracing::warn!(text, "TENWEFT_CACHE_MIB is not a number");
    }
    mebibytes
}

/// Removes old entries, but not the `new` entry. A process does that at its first entry, and then each time that it has
/// added one step of the bound. So one step is left free.
fn keep_bound(new: &Path, new_bytes: u64) {
    static WRITTEN: AtomicU64 = AtomicU64::new(0);
    let written_before = WRITTEN.fetch_add(new_bytes, Relaxed);
    let bound = bound();
    let step = (bound / COUNTS_PER_BOUND).max(1);
    if written_before > 0 && written_before / step == (written_before + new_bytes) / step {
        return;
    }
    let mut files = [files(KERNELS), files(INDEX)].concat();
    files.sort_unstable_by_key(|file| file.last_use);
    let mut total: u64 = files.iter().map(|file| file.bytes).sum();
    for file in files {
        if total <= bound - bound / COUNTS_PER_BOUND {
            break;
        }
        if file.path != new && file.remove().is_ok() {
            total -= file.bytes;
        }
    }
}

/// A file that tenweft has written in the cache.
#[derive(Clone)]
pub struct CachedFile {
    /// Where the file is.
    pub path: PathBuf,
    /// The file's size.
    pub bytes: u64,
    last_use: SystemTime,
}

impl CachedFile {
    /// Removes the file. A process that has the file loaded keeps its mapping, except on Windows, where removing it fails.
    pub fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            // Another process has got there first.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}

/// Each of tenweft's files in the cache's folder `name`.
pub fn files(name: &str) -> Vec<CachedFile> {
    let Some(Ok(listing)) = place(name).map(fs::read_dir) else { return Vec::new() };
    let mut files = Vec::new();
    for file in listing.flatten() {
        if let Ok(status) = file.metadata()
            && status.is_file()
            && is_tenwefts(name, &file.path())
            && let Ok(last_use) = status.modified()
        {
            files.push(CachedFile { path: file.path(), bytes: status.len(), last_use });
        }
    }
    files
}

/// Whether tenweft wrote a file of the folder `name`. The folder may be a user's, with other files in it.
fn is_tenwefts(name: &str, path: &Path) -> bool {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    if stem.starts_with(UNFINISHED) {
        true
    } else if name == TUNING {
        has_records_mark(path)
    } else {
        stem.len() == NAME_DIGITS && stem.bytes().all(|digit| digit.is_ascii_hexdigit())
    }
}

/// An editor may have saved the records in any form that the tuner reads: in UTF-16, or after blank lines.
fn has_records_mark(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MARK_WITHIN_BYTES).read_to_end(&mut start));
    read.is_ok() && Source::decode(&start).trim_start().starts_with(RECORDS_MARK)
}

/// Where the cache's folder `name` is, or would be.
pub fn place(name: &str) -> Option<PathBuf> {
    let root = match variable("TENWEFT_CACHE_DIR") {
        Some(chosen) => PathBuf::from(chosen),
        None => dirs::cache_dir()?.join("tenweft"),
    };
    std::path::absolute(root.join(name)).ok()
}

/// Whether the cache's folder `name` exists.
pub fn has_folder(name: &str) -> bool {
    place(name).is_some_and(|folder| folder.exists())
}

/// Makes the cache's folder `name` if it is absent. `None` if another user could put code in the folder.
pub fn folder(name: &str) -> Option<PathBuf> {
    let folder = place(name)?;
    os::make_private_folder(&folder).ok()?.then_some(folder)
}

/// Waits for the lock on a folder, and holds the lock while the result lives.
pub fn lock(folder: &Path) -> io::Result<File> {
    let file = os::lock_file_of(folder)?;
    file.lock()?;
    Ok(file)
}

/// Writes a file by renaming a finished one, so that no process sees half of it.
pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::with_prefix_in(UNFINISHED, path.parent().unwrap_or(path))?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}
