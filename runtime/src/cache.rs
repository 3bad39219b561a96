//! The kernel cache. It is disposable: whatever is wrong with it, the library is compiled again.
//!
//! An entry is a shared library followed by a hash of its key and its bytes, which the loader ignores.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use tenweft_abi::plan::Unit;
use tenweft_abi::{Error, Result};

use crate::Compiler;
use crate::library::Library;

/// The library of `unit`, from the cache if it is there.
pub(crate) fn library(unit: &Unit, compiler: &Compiler) -> Result<Library> {
    let described = format!("{} {} {:?}\n{}", std::env::consts::ARCH, compiler.identity(), unit.flags, unit.source);
    let key = blake3::hash(described.as_bytes());
    let name = format!("{}.so", &key.to_hex()[..32]);
    let entry = folder().map(|folder| folder.join(&name));
    if let Some(library) =
        entry.as_deref().filter(|entry| is_intact(entry, &key)).and_then(|entry| Library::open(entry).ok())
    {
        tracing::debug!(name, "found in the cache");
        return Ok(library);
    }

    let beside_entry = || tempfile::tempdir_in(entry.as_ref()?.parent()?).ok();
    let workshop = tempfile::tempdir().or_else(|error| beside_entry().ok_or(error));
    let workshop = workshop.map_err(|error| Error::system(format!("cannot make a folder to compile in: {error}")))?;
    let start = Instant::now();
    let mut bytes = compiler.compile(unit, workshop.path())?;
    tracing::info!(name, seconds = start.elapsed().as_secs_f32(), "compiled");
    bytes.extend(blake3::keyed_hash(key.as_bytes(), &bytes).as_bytes());
    if let Some(library) =
        entry.filter(|entry| write(entry, &bytes).is_ok()).and_then(|entry| Library::open(&entry).ok())
    {
        return Ok(library);
    }
    tracing::warn!("the kernel cache cannot be used");
    // The loader goes by path, so the name must be the key's here too.
    let private = workshop.path().join(name);
    write(&private, &bytes).map_err(|error| Error::system(format!("cannot write {}: {error}", private.display())))?;
    Library::open(&private)
}

/// The cache's folder, unless another user could put code in it.
fn folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("TENWEFT_CACHE_DIR").filter(|chosen| !chosen.is_empty()).map(PathBuf::from);
    let folder =
        std::path::absolute(chosen.or_else(|| Some(dirs::cache_dir()?.join("tenweft")))?.join("kernels")).ok()?;
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).ok()?;
    let status = folder.metadata().ok()?;
    (status.uid() == rustix::process::geteuid().as_raw() && status.mode() & 0o022 == 0).then_some(folder)
}

fn is_intact(entry: &Path, key: &blake3::Hash) -> bool {
    let bytes = fs::read(entry).unwrap_or_default();
    bytes
        .split_last_chunk()
        .is_some_and(|(library, hash)| blake3::keyed_hash(key.as_bytes(), library).as_bytes() == hash)
}

/// By rename, so that no process sees half an entry.
fn write(entry: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(entry.parent().unwrap_or(entry))?;
    file.write_all(bytes)?;
    file.persist(entry)?;
    Ok(())
}
