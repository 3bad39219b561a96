//! Arrays that stay in their file, which the system reads as they are touched.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::{Mmap, UncheckedAdvice};
use tenweft_abi::{DType, Error, HostArray, Result, ensure};

use crate::NdArray;
use crate::array::Elements;

/// A whole file, mapped for reading.
pub struct Mapping {
    path: PathBuf,
    file: File,
    memory: Mmap,
    /// What [`stamp`] gave when the file was mapped.
    stamp: (u64, SystemTime),
}

/// A file's size and the time of its last change.
fn stamp(file: &File) -> Result<(u64, SystemTime)> {
    let status = file.metadata().map_err(system)?;
    Ok((status.len(), status.modified().map_err(system)?))
}

fn system(error: std::io::Error) -> Error {
    Error::system(error.to_string())
}

impl Mapping {
    pub fn new(path: &Path, file: File) -> Result<Self> {
        let stamp = stamp(&file)?;
        // SAFETY: every use of an array checks first that the file has not been written to.
        let memory = unsafe { Mmap::map(&file) }.map_err(system)?;
        Ok(Self { path: path.to_owned(), file, memory, stamp })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory
    }

    /// The array in these bytes. It is copied only if its elements are not aligned.
    pub fn array(self: &Arc<Self>, place: Range<usize>, shape: &[usize], dtype: DType) -> Result<NdArray> {
        ensure!(place.end <= self.memory.len(), "the file is truncated");
        if place.is_empty() || !place.start.is_multiple_of(dtype.bytes()) {
            return self.copy(place.start, shape, dtype).map(NdArray::from_host);
        }
        Ok(NdArray(Elements::Mapped(Arc::new(Mapped { dtype, shape: shape.to_vec(), mapping: self.clone(), place }))))
    }

    /// A copy of the array that starts at `offset`. It is read from the file, so that it takes memory only once.
    fn copy(&self, offset: usize, shape: &[usize], dtype: DType) -> Result<HostArray> {
        let mut array = HostArray::zeros(shape, dtype)?;
        let outcome = self.file.read_exact_at(array.bytes_mut(), offset as u64);
        self.check_is_unchanged()?;
        outcome.map_err(system).map(|()| array)
    }

    /// Lets the system take back the memory of these bytes. They are read again if they are touched again.
    pub fn release(&self, bytes: Range<usize>) {
        // SAFETY: the mapping is shared and never written, so dropping its pages changes no byte. It is only advice.
        let _ = unsafe { self.memory.unchecked_advise_range(UncheckedAdvice::DontNeed, bytes.start, bytes.len()) };
    }

    /// A file that is written over in place changes under its mapping, and one that is cut short would crash a reader.
    fn check_is_unchanged(&self) -> Result<()> {
        if stamp(&self.file)? == self.stamp {
            return Ok(());
        }
        let message =
            format!("{} was written over while arrays that were loaded from it were in use", self.path.display());
        Err(Error::system(message).help("load it again, or copy its arrays with `to_device` before it is changed"))
    }
}

/// A row-major array in a [`Mapping`], aligned to its elements.
pub(crate) struct Mapped {
    pub dtype: DType,
    pub shape: Vec<usize>,
    mapping: Arc<Mapping>,
    place: Range<usize>,
}

impl Mapped {
    /// The elements as stored, or an error if the file has changed.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.mapping.check_is_unchanged()?;
        Ok(&self.mapping.bytes()[self.place.clone()])
    }

    pub fn address(&self) -> usize {
        self.mapping.bytes()[self.place.clone()].as_ptr().expose_provenance()
    }

    pub fn copy(&self) -> Result<HostArray> {
        self.mapping.copy(self.place.start, &self.shape, self.dtype)
    }

    pub fn release(&self) {
        self.mapping.release(self.place.clone());
    }
}
