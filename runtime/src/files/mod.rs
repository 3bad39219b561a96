//! Array files: `.npy`, `.npz` and `.safetensors`. Opening one reads only its headers.

mod numpy;
mod numpy_archive;
mod safetensors;
mod shards;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use tenweft_abi::plan::ArrayType;
use tenweft_abi::{DType, Error, Result, bail, ensure};

use crate::NdArray;

/// A file of this size is mapped. A smaller one is read, which costs less than keeping it open and watching it.
const MAPPED_BYTES: u64 = 16 << 20;

/// A stored array and its name. One that cannot be read, such as a complex one, matters only if it is used.
pub type Entry = (String, Result<Stored>);

/// An array in a file, of which only the type has been read.
pub struct Stored {
    /// Its dtype and shape.
    pub array_type: ArrayType,
    load: Box<dyn FnOnce() -> Result<NdArray>>,
}

impl Stored {
    fn new(dtype: DType, shape: &[usize], load: impl FnOnce() -> Result<NdArray> + 'static) -> Self {
        Self { array_type: ArrayType(dtype, shape.to_vec()), load: Box::new(load) }
    }

    /// The array, on the host.
    pub fn load(self) -> Result<NdArray> {
        (self.load)()
    }
}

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

/// Whether a file is worth mapping, and can be. A pipe has no size.
fn is_mapped(file: &File) -> bool {
    file.metadata().is_ok_and(|status| status.is_file() && status.len() >= MAPPED_BYTES)
}

/// The arrays in a file, or in the shards that an index lists. That of a `.npy` file is named after the file.
pub fn open(path: &Path) -> Result<Vec<Entry>> {
    if shards::is_index(path) {
        return shards::open(path);
    }
    let format = Format::of(path)?;
    let entries = open_as(format, path).map_err(|error| error.context(path.display()))?;
    Ok(entries.into_iter().map(|entry| with_origin(path, entry)).collect())
}

fn open_as(format: Format, path: &Path) -> Result<Vec<Entry>> {
    let mut reader = BufReader::new(File::open(path).map_err(io_error)?);
    format.check_start(reader.fill_buf().map_err(io_error)?)?;
    match format {
        Format::Npy => {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            Ok(vec![(name.into(), numpy::open(reader))])
        }
        Format::Npz => numpy_archive::open(reader),
        Format::Safetensors => safetensors::open(reader),
    }
}

/// Makes the entry's errors, those of loading it included, name the file and the array.
fn with_origin(path: &Path, (name, stored): Entry) -> Entry {
    let origin = format!("{}: `{name}`", path.display());
    let stored = match stored {
        Ok(Stored { array_type, load }) => {
            Ok(Stored { array_type, load: Box::new(move || load().map_err(|error| error.context(origin))) })
        }
        Err(error) => Err(error.context(origin)),
    };
    (name, stored)
}

/// Writes the arrays, one at a time. A failure leaves an existing file as it was.
pub fn save(path: &Path, arrays: &[(&str, &NdArray)]) -> Result<()> {
    let format = Format::of(path)?;
    replace(path, |writer| {
        format.check(&arrays.iter().map(|(_, array)| array.dtype()).collect::<Vec<_>>())?;
        let mut names = HashSet::new();
        for (name, _) in arrays {
            ensure!(names.insert(name), "two arrays are called `{name}`");
        }
        match format {
            Format::Npy => numpy::write(writer, arrays[0].1),
            Format::Npz => numpy_archive::write(writer, arrays),
            Format::Safetensors => safetensors::write(writer, arrays),
        }
    })
}

/// Writes a file that has no name until it is whole, so that neither a failure nor a signal leaves a part of it behind.
pub fn replace(path: &Path, fill: impl FnOnce(&mut BufWriter<AtomicWriteFile>) -> Result<()>) -> Result<()> {
    let write = || {
        // Through a symbolic link, not over it.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(io_error)?;
        let file = AtomicWriteFile::open(path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io_error("its folder does not exist"),
            _ => io_error(error),
        })?;
        let mut writer = BufWriter::new(file);
        fill(&mut writer)?;
        let file = writer.into_inner().map_err(|error| io_error(error.error()))?;
        file.commit().map_err(io_error)
    };
    write().map_err(|error: Error| error.context(format!("cannot write {}", path.display())))
}
