//! A file whose bytes the system reads as they are touched.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;

use memmap2::{Mmap, UncheckedAdvice};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use tenweft_abi::{DType, Error, HostArray, Result};

/// A copy gives the file's pages back after each part of this size, so that the array takes memory only once.
const COPIED_BYTES: usize = 2 << 20;

/// Touching a page may map its neighbours too, up to this much, so those are given back with it.
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A whole file, mapped for reading.
pub struct Mapping {
    file: File,
    memory: Mmap,
}

impl Mapping {
    /// Nothing may write to the file while the bytes are in use.
    pub(crate) fn new(file: File) -> Result<Self> {
        // SAFETY: the file is private, or it is leased, or it is mapped only while it is being loaded.
        let memory = unsafe { Mmap::map(&file) }.map_err(|error| Error::system(error.to_string()))?;
        Ok(Self { file, memory })
    }

    /// The file's contents.
    pub fn bytes(&self) -> &[u8] {
        &self.memory
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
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
        // SAFETY: the mapping is shared and never written, so dropping its pages changes no byte.
        let _ = unsafe { self.memory.unchecked_advise_range(UncheckedAdvice::DontNeed, bytes.start, bytes.len()) };
    }

    /// Puts a copy of the file in the file's place, at the same address. Later writes to the file change nothing here.
    pub(crate) fn detach(&self) -> io::Result<()> {
        let mut copy = File::from(memfd_create("tenweft-arrays", MemfdFlags::CLOEXEC)?);
        copy.write_all(&self.memory)?;
        let address = self.memory.as_ptr().cast_mut().cast();
        // SAFETY: the range belongs to this mapping, and it holds the same bytes afterwards.
        unsafe { mmap(address, self.memory.len(), ProtFlags::READ, MapFlags::SHARED | MapFlags::FIXED, &copy, 0)? };
        Ok(())
    }
}
