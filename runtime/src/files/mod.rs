//! Array files: `.npy`, `.npz`, `.safetensors` and `.gguf`. Opening a file reads only its headers.

mod contents;
mod format;
mod gguf;
mod leased;
mod numpy;
mod numpy_archive;
mod raw;
mod safetensors;
mod shards;
mod stored;

use std::collections::HashSet;
use std::io::{self, BufWriter};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
pub use format::Format;
pub use gguf::{Gguf, Value as GgufValue};
pub use raw::RawFile;
use stored::io_error;
pub use stored::{Entry, Stored};
use tenweft_abi::{DType, Result, ensure};

use crate::array::NdArray;
use crate::device::Location;

impl Location {
    /// The named arrays of a `.npz`, `.safetensors` or `.gguf` file, or of the shards that a `.safetensors.index.json` lists. That
    /// of a `.npy` file is named after the file.
    ///
    /// On the host, the arrays of a `.npy`, `.safetensors` or `.gguf` file of 16 MiB or more are mapped, and take memory only as
    /// they are read. They keep their values if the file is then changed or deleted.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Vec<(String, NdArray)>> {
        let mut arrays = Vec::new();
        for (name, stored) in open(path.as_ref())? {
            arrays.push((name, stored?.load()?.moved_to(self)?));
        }
        Ok(arrays)
    }
}

/// The arrays in a file, or in the shards that an index lists. The array of a `.npy` file is named after the file.
pub fn open(path: &Path) -> Result<Vec<Entry>> {
    if shards::is_index(path) { shards::open(path) } else { Format::of(path)?.open(path) }
}

/// Reads the header of a GGUF file, whatever its extension is.
pub fn open_gguf(path: &Path) -> Result<Gguf> {
    Format::Gguf.reader(path).and_then(Gguf::read).map_err(|error| error.context(path.display()))
}

/// Writes the arrays, one at a time. A failure leaves an existing file as it was.
pub fn save(path: &Path, arrays: &[(&str, &NdArray)]) -> Result<()> {
    let format = Format::of(path)?;
    replace(path, |writer| {
        let dtypes: Vec<DType> = arrays.iter().map(|(_, array)| array.dtype()).collect();
        format.check(&dtypes)?;
        let mut names = HashSet::new();
        for (name, _) in arrays {
            ensure!(names.insert(name), "two arrays are called `{name}`");
        }
        format.write(writer, arrays)
    })
}

/// Writes a file that has no name until it is whole, so that neither a failure nor a signal leaves a part of it behind.
pub fn replace(path: &Path, fill: impl FnOnce(&mut BufWriter<AtomicWriteFile>) -> Result<()>) -> Result<()> {
    let outcome = begin_replacement(path).and_then(|mut writer| {
        fill(&mut writer)?;
        let file = writer.into_inner().map_err(|error| io_error(error.error()))?;
        file.commit().map_err(io_error)
    });
    outcome.map_err(|error| error.context(format!("cannot write {}", path.display())))
}

fn begin_replacement(path: &Path) -> Result<BufWriter<AtomicWriteFile>> {
    // A symbolic link is followed, and not replaced.
    let path = path.canonicalize().or_else(|_| std::path::absolute(path)).map_err(io_error)?;
    match AtomicWriteFile::open(path) {
        Ok(file) => Ok(BufWriter::new(file)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(io_error("its folder does not exist")),
        Err(error) => Err(io_error(error)),
    }
}
