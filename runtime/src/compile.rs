//! Turns source into binaries, through the kernel cache. Every backend compiles here, and nothing else stores a binary.
//!
//! A backend supplies a [`Compiler`], which knows nothing of the cache or of threads. [`compile_all`] looks each unit up,
//! and runs the compiler on those that are missing, side by side.

use std::env;
use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::time::Instant;

use tenweft_abi::plan::Unit;
use tenweft_abi::{Error, Result, parallel_map};

use crate::cache::{Entry, KERNELS};
use crate::os::on_all_cores;
use crate::progress::{self, Progress};
use crate::threads::thread_count;

/// The most characters of a compiler's messages that an error repeats.
const COMPLAINT_CHARS: usize = 2000;

/// A compiler whose output can be kept in a file: the C compiler, NVRTC or hiprtc.
pub trait Compiler: Sync {
    /// A text that changes with everything that decides the output, other than the unit.
    fn identity(&self) -> String;
    /// The extension of the output's file.
    fn extension(&self) -> &'static str;
    /// Runs the compiler.
    fn translate(&self, unit: &Unit) -> Result<Vec<u8>>;
}

/// A compiler's output for one unit.
pub struct Binary {
    /// The output.
    pub bytes: Vec<u8>,
    /// The hash of the unit and the compiler, by which the cache finds the output.
    pub key: String,
    /// A name for a file of the output, which no other unit or compiler gives.
    pub name: String,
    /// The file in the cache, if the output is stored there.
    pub path: Option<PathBuf>,
    /// Whether the output was found in the cache, as opposed to being compiled just now.
    pub was_cached: bool,
}

impl Binary {
    /// The binary with this [key](Self::key), if the cache has it intact.
    pub(crate) fn cached(key: &str, extension: &str) -> Option<Self> {
        Self::read(&Entry::by_hash(KERNELS, key.parse().ok()?, extension))
    }

    fn read(entry: &Entry) -> Option<Self> {
        let bytes = entry.read()?;
        tracing::debug!(name = entry.name, "found in the cache");
        Some(Self {
            bytes,
            key: entry.key.to_string(),
            name: entry.name.clone(),
            path: entry.path.clone(),
            was_cached: true,
        })
    }
}

/// The binary of each unit, from the cache if it is there.
pub fn compile_all(compiler: &dyn Compiler, units: &[Unit]) -> Result<Vec<Binary>> {
    let identity = compiler.identity();
    side_by_side(units.len(), &|position| {
        let entry = entry_of(&identity, compiler.extension(), &units[position]);
        match Binary::read(&entry) {
            Some(binary) => Ok(binary),
            None => compile_into(entry, compiler, &units[position]),
        }
    })
}

/// Compiles units whose cached binaries have turned out to be useless, and replaces those binaries.
pub(crate) fn compile_afresh(compiler: &dyn Compiler, units: &[Unit]) -> Result<Vec<Binary>> {
    let identity = compiler.identity();
    side_by_side(units.len(), &|position| {
        compile_into(entry_of(&identity, compiler.extension(), &units[position]), compiler, &units[position])
    })
}

fn entry_of(identity: &str, extension: &str, unit: &Unit) -> Entry {
    // The first release's keys have no version. That keeps its entries, which end in their seals, apart from these.
    let version = env!("CARGO_PKG_VERSION");
    let key = format!("{version} {} {identity} {:?}\n{}", env::consts::ARCH, unit.flags, unit.source);
    Entry::new(KERNELS, key.as_bytes(), extension)
}

fn compile_into(entry: Entry, compiler: &dyn Compiler, unit: &Unit) -> Result<Binary> {
    let start = Instant::now();
    let bytes = compiler.translate(unit)?;
    tracing::info!(name = entry.name, seconds = start.elapsed().as_secs_f32(), "compiled");
    let is_stored = entry.store(&bytes);
    // Windows cannot replace a library that another process has just stored and loaded, which is no fault of the cache.
    if !is_stored && entry.read().is_none() {
        tracing::warn!("the kernel cache cannot be used: its folder must have room, and be writable by you alone");
    }
    let path = entry.path.filter(|_| is_stored);
    Ok(Binary { bytes, key: entry.key.to_string(), name: entry.name, path, was_cached: false })
}

/// The result of `job` for each number below `count`, computed on several threads.
pub(crate) fn side_by_side<T: Send>(count: usize, job: &(dyn Fn(usize) -> Result<T> + Sync)) -> Result<Vec<T>> {
    progress::report(Progress::Queued(count));
    let job = &|number| job(number).inspect(|_| progress::report(Progress::Finished));
    let threads = thread_count().min(count);
    if threads < 2 {
        return (0..count).map(job).collect();
    }
    let outcomes = on_all_cores(|| parallel_map(threads, count, job));
    // A compiler that was refused a process or memory beside the others may succeed alone.
    outcomes.into_iter().enumerate().map(|(number, outcome)| outcome.or_else(|_| job(number))).collect()
}

/// A text for [`Compiler::identity`] that changes when a compiler's file is replaced or upgraded.
pub(crate) fn stamp(file: &Path) -> String {
    let status = file.metadata().ok();
    format!("{file:?} {:?}", status.map(|status| (status.len(), status.modified().ok())))
}

/// The start of a compiler's messages, for an error.
pub(crate) fn complaint(log: &str) -> String {
    log.chars().take(COMPLAINT_CHARS).collect()
}

/// The error for a GPU's compiler that refused a unit.
pub(crate) fn refused(compiler: &str, log: &str) -> Error {
    let message = format!("{compiler} made no kernels\n{}", complaint(log.trim()));
    Error::system(message).help("`tenweft show` prints the source")
}

/// Source or a flag, for a compiler that is a C library.
pub(crate) fn c_source(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid("the source holds a 0 byte"))
}

/// A kernel's symbol, for a driver that is a C library.
pub(crate) fn c_symbol(symbol: &str) -> Result<CString> {
    CString::new(symbol).map_err(|_| Error::invalid("a kernel's name holds a 0 byte"))
}
