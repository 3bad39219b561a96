//! Array files: `.npy`, `.npz` and `.safetensors`.

mod numpy;
mod safetensors;

use std::fs::{self, File, Permissions};
use std::io::{BufReader, BufWriter, Write};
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
}

fn io_error(error: impl ToString) -> Error {
    Error::system(error.to_string())
}

/// The arrays in a file. That of a `.npy` file is named after the file.
pub fn load(path: &Path) -> Result<Vec<Entry>> {
    let open = || File::open(path).map(BufReader::new).map_err(io_error);
    // A pipe has none.
    let known_size = path.metadata().ok().filter(fs::Metadata::is_file);
    let entries = match Format::of(path)? {
        Format::Npy => open()
            .and_then(|file| numpy::read(file, known_size.map_or(u64::MAX, |it| it.len())))
            .map(|array| vec![(path.file_stem().unwrap_or_default().to_string_lossy().into(), Ok(array))]),
        Format::Npz => open().and_then(numpy::read_archive),
        Format::Safetensors => fs::read(path).map_err(io_error).and_then(|bytes| safetensors::read(&bytes)),
    };
    let in_file = |(name, array): Entry| {
        let array = array.map_err(|error| error.context(format!("{}: `{name}`", path.display())));
        (name, array)
    };
    Ok(entries.map_err(|error| error.context(path.display()))?.into_iter().map(in_file).collect())
}

/// Writes the arrays. A failure leaves an existing file as it was.
pub fn save(path: &Path, arrays: &[(&str, &HostArray)]) -> Result<()> {
    let format = Format::of(path)?;
    replace(path, |writer| {
        format.check(&arrays.iter().map(|(_, array)| array.dtype()).collect::<Vec<_>>())?;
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
        let permissions = path.metadata().map_or(Permissions::from_mode(0o666), |old| old.permissions());
        let file = tempfile::Builder::new().permissions(permissions).tempfile_in(path.parent().unwrap_or(&path));
        let file = file.map_err(|error| io_error(error.kind()))?;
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
