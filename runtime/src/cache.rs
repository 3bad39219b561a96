//! The kernel cache. It is disposable: whatever is wrong with an entry, its source is compiled again.
//!
//! An entry is a compiler's output followed by a hash of its key and its bytes, which a library's loader ignores.
//! Past a bound on their size, those that were used longest ago are removed.

use std::fs::{self, DirBuilder};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use tenweft_abi::plan::Unit;
use tenweft_abi::{Result, Source};

/// The folder of compiled kernels.
pub const KERNELS: &str = "kernels";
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
/// Tens of thousands of kernels.
const DEFAULT_MEBIBYTES: u64 = 1024;
/// An entry's time says when it was used, to within this.
const AGE_STEP: Duration = Duration::from_secs(3600);

/// The place of one unit in the cache.
pub(crate) struct Entry {
    key: blake3::Hash,
    pub name: String,
    /// `None` if the cache cannot be used.
    pub path: Option<PathBuf>,
}

impl Entry {
    /// `compiler` must change with anything else that decides the output.
    pub fn new(unit: &Unit, compiler: &str, extension: &str) -> Self {
        let key =
            blake3::hash(format!("{} {compiler} {:?}\n{}", std::env::consts::ARCH, unit.flags, unit.source).as_bytes());
        let name = format!("{}.{extension}", &key.to_hex()[..NAME_DIGITS]);
        Self { key, path: folder(KERNELS).map(|folder| folder.join(&name)), name }
    }

    /// The compiler's output, if it is there and intact.
    pub fn read(&self) -> Option<Vec<u8>> {
        let (mut file, mut bytes) = (fs::File::open(self.path.as_ref()?).ok()?, Vec::new());
        file.read_to_end(&mut bytes).ok()?;
        if file.metadata().and_then(|it| it.modified()).is_ok_and(|time| time.elapsed().is_ok_and(|age| age > AGE_STEP))
        {
            let _ = file.set_modified(SystemTime::now());
        }
        let (output, hash) = bytes.split_last_chunk()?;
        (self.seal(output).as_bytes() == hash)
            .then(|| output.to_vec())
            .inspect(|_| tracing::debug!(name = self.name, "found in the cache"))
    }

    /// Runs `compile`, and stores its output if it can. Gives the output, and the entry's path if it is stored.
    pub fn fill(&self, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<(Vec<u8>, Option<&Path>)> {
        let start = Instant::now();
        let output = compile()?;
        tracing::info!(name = self.name, seconds = start.elapsed().as_secs_f32(), "compiled");
        let sealed = [&output[..], self.seal(&output).as_bytes()].concat();
        let path = self.path.as_deref().filter(|path| write(path, &sealed).is_ok());
        match path {
            Some(path) => keep_bound(path, sealed.len() as u64),
            None => tracing::warn!(
                "the kernel cache cannot be used: its folder must have room, and be writable by you alone"
            ),
        }
        Ok((output, path))
    }

    fn seal(&self, output: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(self.key.as_bytes(), output)
    }
}

/// A text that changes when a compiler's file is replaced or upgraded.
pub(crate) fn stamp(file: &Path) -> String {
    let status = file.metadata().ok();
    format!("{file:?} {:?}", status.map(|status| (status.len(), status.modified().ok())))
}

/// The most bytes of kernels: `TENWEFT_CACHE_MIB` mebibytes.
pub fn bound() -> u64 {
    let chosen = std::env::var("TENWEFT_CACHE_MIB").ok().filter(|text| !text.is_empty());
    let parse = |text: String| {
        text.trim().parse().inspect_err(|_| tracing::warn!(text, "TENWEFT_CACHE_MIB is not a number")).ok()
    };
    chosen.and_then(parse).unwrap_or(DEFAULT_MEBIBYTES).saturating_mul(1 << 20)
}

/// Whether tenweft wrote a file of the folder `name`. The folder may be a user's, with other files in it.
fn is_own(name: &str, path: &Path) -> bool {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let is_hash = stem.len() == NAME_DIGITS && stem.bytes().all(|digit| digit.is_ascii_hexdigit());
    stem.starts_with(UNFINISHED) || if name == TUNING { has_records_mark(path) } else { is_hash }
}

/// An editor may have saved the records in any form that the tuner reads: in UTF-16, or after blank lines.
fn has_records_mark(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = fs::File::open(path).and_then(|file| file.take(MARK_WITHIN_BYTES).read_to_end(&mut start));
    read.is_ok() && Source::decode(&start).trim_start().starts_with(RECORDS_MARK)
}

/// Each of tenweft's files in one of the cache's folders, with its size, the longest unused first.
pub fn files(name: &str) -> Vec<(PathBuf, u64)> {
    let describe = |entry: fs::DirEntry| {
        let status = entry.metadata().ok().filter(|status| status.is_file() && is_own(name, &entry.path()))?;
        Some((status.modified().ok()?, entry.path(), status.len()))
    };
    let entries = place(name).and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    let mut all: Vec<_> = entries.filter_map(describe).collect();
    all.sort_unstable();
    all.into_iter().map(|(_, path, bytes)| (path, bytes)).collect()
}

/// Removes old kernels, but not the `new` one. Counting them takes time, so a process does that at its first
/// entry, and then each time it has added a sixteenth of the bound.
fn keep_bound(new: &Path, bytes: u64) {
    static WRITTEN: AtomicU64 = AtomicU64::new(0);
    let (before, bound) = (WRITTEN.fetch_add(bytes, Relaxed), bound());
    let step = (bound / 16).max(1);
    if before > 0 && before / step == (before + bytes) / step {
        return;
    }
    let files = files(KERNELS);
    let mut total: u64 = files.iter().map(|(_, bytes)| bytes).sum();
    for (path, bytes) in files.into_iter().filter(|(path, _)| path != new) {
        if total <= bound - bound / 16 {
            break;
        }
        // Another process may have got there first. One that has it loaded keeps its mapping.
        let _ = fs::remove_file(path);
        total -= bytes;
    }
}

/// Where one of the cache's folders is, or would be.
pub fn place(name: &str) -> Option<PathBuf> {
    let chosen = std::env::var_os("TENWEFT_CACHE_DIR").filter(|chosen| !chosen.is_empty()).map(PathBuf::from);
    std::path::absolute(chosen.or_else(|| Some(dirs::cache_dir()?.join("tenweft")))?.join(name)).ok()
}

/// Whether [`folder`] has made this one.
pub fn has_folder(name: &str) -> bool {
    place(name).is_some_and(|folder| folder.exists())
}

/// One of the cache's folders, unless another user could put code in it.
pub fn folder(name: &str) -> Option<PathBuf> {
    let folder = place(name)?;
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).ok()?;
    let status = folder.metadata().ok()?;
    (status.uid() == rustix::process::geteuid().as_raw() && status.mode() & 0o022 == 0).then_some(folder)
}

/// Waits for the lock on a folder, and holds it while the result lives.
pub fn lock(folder: &Path) -> io::Result<fs::File> {
    let file = fs::File::open(folder)?;
    rustix::fs::flock(&file, rustix::fs::FlockOperation::LockExclusive)?;
    Ok(file)
}

/// By rename, so that no process sees half an entry.
pub fn write(entry: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::with_prefix_in(UNFINISHED, entry.parent().unwrap_or(entry))?;
    file.write_all(bytes)?;
    file.persist(entry)?;
    Ok(())
}
