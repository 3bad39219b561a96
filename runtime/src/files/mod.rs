//! Array files: `.npy`, `.npz` and `.safetensors`.

mod numpy;
mod safetensors;

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tenweft_abi::{DType, Error, HostArray, Result, bail, ensure};

/// A stored array and its name. One that cannot be read, such as a complex one, matters only if it is used.
pub type Entry = (String, Result<HostArray>);

/// A kind of array file.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Format {
    Npy,
    Npz,
    Safetensors,
}

impl Format {
    /// The format that a path's extension names.
    pub fn of(path: &Path) -> Result<Self> {
        match path.extension().and_then(|extension| extension.to_str()).map(str::to_lowercase).as_deref() {
            Some("npy") => Ok(Self::Npy),
            Some("npz") => Ok(Self::Npz),
            Some("safetensors") => Ok(Self::Safetensors),
            _ => bail!("{}: the extension must be .npy, .npz or .safetensors", path.display()),
        }
    }

    /// Whether a file of this format can hold arrays of these dtypes.
    pub fn check(self, dtypes: &[DType]) -> Result<()> {
        ensure!(self != Self::Npy || dtypes.len() == 1, "a .npy file holds one array, not {}; use .npz", dtypes.len());
        ensure!(self == Self::Safetensors || !dtypes.contains(&DType::BF16), "NumPy has no bf16; use .safetensors");
        Ok(())
    }

    /// Names what a file is, if its first bytes show that it is not of this format.
    fn check_start(self, start: &[u8]) -> Result<()> {
        ensure!(!start.is_empty(), "the file is empty");
        ensure!(
            !start.starts_with(b"version https://git-lfs"),
            "it is a Git LFS pointer; `git lfs pull` fetches the file"
        );
        ensure!(self == Self::Npy || !start.starts_with(numpy::MAGIC), "it is a .npy file with another extension");
        ensure!(
            self == Self::Npz || !start.starts_with(b"PK\x03\x04"),
            "it is a zip archive, as a .npz file or PyTorch's own is, with another extension"
        );
        Ok(())
    }
}

fn io_error(error: impl ToString) -> Error {
    Error::system(error.to_string())
}

/// The arrays in a file. That of a `.npy` file is named after the file.
pub fn load(path: &Path) -> Result<Vec<Entry>> {
    let format = Format::of(path)?;
    let read = || {
        let mut file = BufReader::new(File::open(path).map_err(io_error)?);
        format.check_start(file.fill_buf().map_err(io_error)?)?;
        match format {
            Format::Npy => {
                // A pipe has no size.
                let size = path.metadata().ok().filter(fs::Metadata::is_file).map_or(u64::MAX, |it| it.len());
                Ok(vec![(path.file_stem().unwrap_or_default().to_string_lossy().into(), numpy::read(file, size))])
            }
            Format::Npz => numpy::read_archive(file),
            Format::Safetensors => {
                let mut bytes = Vec::new();
                file.read_to_end(&mut bytes).map_err(io_error)?;
                safetensors::read(&bytes)
            }
        }
    };
    let in_file = |(name, array): Entry| {
        let array = array.map_err(|error| error.context(format!("{}: `{name}`", path.display())));
        (name, array)
    };
    Ok(read().map_err(|error| error.context(path.display()))?.into_iter().map(in_file).collect())
}

/// Writes the arrays. A failure leaves an existing file as it was.
pub fn save(path: &Path, arrays: &[(&str, &HostArray)]) -> Result<()> {
    let format = Format::of(path)?;
    replace(path, |writer| {
        format.check(&arrays.iter().map(|(_, array)| array.dtype()).collect::<Vec<_>>())?;
        let mut names = HashSet::new();
        arrays.iter().try_for_each(|(name, _)| {
            ensure!(names.insert(name), "two arrays are called `{name}`");
            Ok(())
        })?;
        match format {
            Format::Npy => numpy::write(writer, arrays[0].1).map_err(io_error),
            Format::Npz => numpy::write_archive(writer, arrays).map_err(io_error),
            Format::Safetensors => safetensors::write(writer, arrays),
        }
    })
}

/// Writes a file by rename, so that a failure leaves an existing one as it was.
pub fn replace(path: &Path, fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let write = || {
        // Through a symbolic link, not over it.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(io_error)?;
        let (old, folder) = (path.metadata().ok().map(|old| old.permissions()), path.parent().unwrap_or(&path));
        let permissions = old.clone().unwrap_or(Permissions::from_mode(0o666));
        let file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder).map_err(|error| {
            if error.kind() == io::ErrorKind::NotFound {
                io_error("its folder does not exist")
            } else {
                io_error(error.kind())
            }
        })?;
        // The umask has narrowed them. Some file systems have none to set.
        let _ = old.map(|old| file.as_file().set_permissions(old));
        let mut writer = BufWriter::new(file.as_file());
        fill(&mut writer)?;
        writer.flush().map_err(io_error)?;
        drop(writer);
        // Or a power cut could leave the new name on an empty file.
        file.as_file().sync_all().map_err(io_error)?;
        file.persist(path).map(drop).map_err(|error| io_error(error.error))
    };
    write().map_err(|error: Error| error.context(format!("cannot write {}", path.display())))
}
