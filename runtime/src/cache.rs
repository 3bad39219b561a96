//! The kernel cache. It is disposable: whatever is wrong with an entry, its source is compiled again.
//!
//! An entry is a compiler's output followed by a hash of its key and its bytes, which a library's loader ignores.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use tenweft_abi::Result;
use tenweft_abi::plan::Unit;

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
        let name = format!("{}.{extension}", &key.to_hex()[..32]);
        Self { key, path: folder("kernels").map(|folder| folder.join(&name)), name }
    }

    /// The compiler's output, if it is there and intact.
    pub fn read(&self) -> Option<Vec<u8>> {
        let bytes = fs::read(self.path.as_ref()?).ok()?;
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
        if path.is_none() {
            tracing::warn!("the kernel cache cannot be used");
        }
        Ok((output, path))
    }

    fn seal(&self, output: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(self.key.as_bytes(), output)
    }
}

fn place(name: &str) -> Option<PathBuf> {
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
    let mut file = tempfile::NamedTempFile::new_in(entry.parent().unwrap_or(entry))?;
    file.write_all(bytes)?;
    file.persist(entry)?;
    Ok(())
}
