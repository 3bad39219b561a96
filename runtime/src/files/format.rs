//! Tells the formats apart, and hands a file to the reader or the writer of its format.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};
use std::path::Path;

use tenweft_abi::{DType, Result, bail, ensure};

use super::stored::{Entry, io_error};
use super::{gguf, numpy, numpy_archive, safetensors};
use crate::array::NdArray;

/// A kind of array file.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Format {
    Npy,
    Npz,
    Safetensors,
    Gguf,
}

impl Format {
    /// The format that a path's extension names.
    pub fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().and_then(|extension| extension.to_str()).map(str::to_lowercase);
        match extension.as_deref() {
            Some("npy") => Ok(Self::Npy),
            Some("npz") => Ok(Self::Npz),
            Some("safetensors") => Ok(Self::Safetensors),
            Some("gguf") => Ok(Self::Gguf),
            _ => bail!("{}: the extension must be .npy, .npz or .safetensors, or .gguf to read", path.display()),
        }
    }

    /// Whether a file of this format can hold arrays of these dtypes.
    pub fn check(self, dtypes: &[DType]) -> Result<()> {
        ensure!(self != Self::Gguf, ".gguf files are only read; use .safetensors");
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
        ensure!(self == Self::Gguf || !start.starts_with(gguf::MAGIC), "it is a .gguf file with another extension");
        ensure!(
            self == Self::Npz || !start.starts_with(b"PK\x03\x04"),
            "it is a zip archive, as a .npz file or PyTorch's own is, with another extension"
        );
        Ok(())
    }

    /// The arrays in a file of this format. Their errors, those of loading them included, name the file and the array.
    pub(super) fn open(self, path: &Path) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for (name, stored) in self.read_headers(path).map_err(|error| error.context(path.display()))? {
            let origin = format!("{}: `{name}`", path.display());
            let stored = match stored {
                Ok(stored) => Ok(stored.with_origin(origin)),
                Err(error) => Err(error.context(origin)),
            };
            entries.push((name, stored));
        }
        Ok(entries)
    }

    /// Opens a file, unless its first bytes show that it is not of this format.
    pub(super) fn reader(self, path: &Path) -> Result<BufReader<File>> {
        let mut reader = BufReader::new(File::open(path).map_err(io_error)?);
        self.check_start(reader.fill_buf().map_err(io_error)?)?;
        Ok(reader)
    }

    fn read_headers(self, path: &Path) -> Result<Vec<Entry>> {
        let reader = self.reader(path)?;
        match self {
            Self::Npy => {
                let name = path.file_stem().unwrap_or_default().to_string_lossy();
                Ok(vec![(name.into(), numpy::open(reader))])
            }
            Self::Npz => numpy_archive::open(reader),
            Self::Safetensors => safetensors::open(reader),
            Self::Gguf => Ok(gguf::Gguf::read(reader)?.entries()),
        }
    }

    /// The arrays must have passed [`Self::check`].
    pub(super) fn write(self, writer: &mut (impl Write + Seek), arrays: &[(&str, &NdArray)]) -> Result<()> {
        match self {
            Self::Npy => {
                let (_, array) = arrays[0];
                numpy::write(writer, array)
            }
            Self::Npz => numpy_archive::write(writer, arrays),
            Self::Safetensors => safetensors::write(writer, arrays),
            Self::Gguf => unreachable!("`check` refuses this format"),
        }
    }
}
