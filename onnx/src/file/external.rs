//! Finds external data, which a model may keep only in its own folder.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use tenweft_abi::{Error, Result, bail, ensure};

use super::{LFS_POINTER, proto, refuse_lfs_pointer};

/// The folder of a model.
pub(super) struct Folder {
    /// Where locations start. It is `None` for a model that is in no file.
    named: Option<PathBuf>,
    /// The folders that data may really be in, once links are followed.
    allowed: Vec<PathBuf>,
}

impl Folder {
    pub fn none() -> Self {
        Self { named: None, allowed: Vec::new() }
    }

    /// A model hub's cache makes both the model and its data links into one other folder, so that folder counts too.
    pub fn of_model(path: &Path) -> Self {
        let named = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        let of_target = path.canonicalize().ok().and_then(|target| Some(target.parent()?.to_owned()));
        Self { named: Some(named.to_owned()), allowed: named.canonicalize().into_iter().chain(of_target).collect() }
    }

    /// The file and the offset of an array of so many `bytes`.
    pub fn find(&self, entries: &[proto::Entry], bytes: u64) -> Result<(PathBuf, u64)> {
        let entry = |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
        let number = |key: &str, default: u64| match entry(key) {
            Some(text) => text.parse().map_err(|_| Error::invalid(format!("the {key} of external data is `{text}`"))),
            None => Ok(default),
        };
        let Some(location) = entry("location") else { bail!("external data has no location") };
        let offset = number("offset", 0)?;
        let length = number("length", bytes)?;
        ensure!(length == bytes || length == 0, "the external data has {length} bytes, and the array needs {bytes}");

        let path = self.resolve(location)?;
        let file_bytes = fs::metadata(&path).map_or(0, |status| status.len());
        if offset.checked_add(bytes).is_none_or(|end| end > file_bytes) {
            refuse_lfs_pointer(&start_of(&path)).map_err(|error| error.context(location))?;
            bail!("the external data `{location}` is truncated: it has only {file_bytes} bytes");
        }
        Ok((path, offset))
    }

    fn resolve(&self, location: &str) -> Result<PathBuf> {
        let Some(folder) = &self.named else { bail!("a model with external data must be loaded from its file") };
        let outside = || format!("the external data `{location}` lies outside the model's folder");
        let goes_down = |part: Component<'_>| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(Path::new(location).components().all(goes_down), "{}", outside());
        let path = folder.join(location).canonicalize().map_err(|error| {
            let message = format!("the external data `{location}` cannot be opened: {error}");
            Error::invalid(message).help("put that file beside the model")
        })?;
        ensure!(self.allowed.iter().any(|allowed| path.starts_with(allowed)), "{}", outside());
        ensure!(path.is_file(), "the external data `{location}` is not a file");
        Ok(path)
    }
}

/// Enough of a file to tell a Git LFS pointer, or nothing if the file cannot be read.
fn start_of(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(LFS_POINTER.len() as u64).read_to_end(&mut start));
    start
}
