//! A file whose bytes the system reads as they are touched.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;
use tenweft_abi::{DType, Error, HostArray, Result};

#[cfg(unix)]
use super::unix::release_pages;
#[cfg(windows)]
use super::windows::release_pages;

/// A copy gives the file's pages back after each part of this size, so that the array takes memory only once.
const COPIED_BYTES: usize = 2 << 20;

/// Touching a page may map its neighbours too, up to this much, so those are given back with it.
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A whole file, mapped for reading.
pub struct Mapping {
    /// A lease lasts only while its file is open.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    pub(super) file: File,
    memory: Mmap,
}

impl Mapping {
    /// Nothing may write to the file while the bytes are in use.
    pub(crate) fn new(file: File) -> Result<Self> {
        // SAFETY: the file is private, or it is leased, or it is mapped only while it is being loaded.
        let memory = unsafe { Mmap::map(&file) }.map_err(|error| Error::system(error.to_string()))?;
        Ok(Self { file, memory })
    }

    /// Maps a file that only this process knows of.
    pub fn of_temporary_file(path: &Path) -> Result<Self> {
        Self::new(File::open(path).map_err(|error| Error::system(format!("cannot read {}: {error}", path.display())))?)
    }

    /// The file's contents.
    pub fn bytes(&self) -> &[u8] {
        &self.memory
    }

    /// A copy of the row-major array at `place`.
    pub(crate) fn copy_array(&self, place: Range<usize>, shape: &[usize], dtype: DType) -> Result<HostArray> {
        let mut array = HostArray::zeros(shape, dtype)?;
        for (start, part) in place.step_by(COPIED_BYTES).zip(array.bytes_mut().chunks_mut(COPIED_BYTES)) {
            let source = start..start + part.len();
            part.copy_from_slice(&self.memory[source.clone()]);
            self.release(source);
        }
        Ok(array)
    }

    /// Lets the system take back the memory of these bytes. They are read again if they are touched again.
    pub(crate) fn release(&self, bytes: Range<usize>) {
        let bytes = bytes.start / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
            ..bytes.end.next_multiple_of(HUGE_PAGE_BYTES).min(self.memory.len());
        release_pages(&self.memory, bytes);
    }
}
