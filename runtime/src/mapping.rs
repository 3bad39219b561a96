//! Arrays that stay in their file, which the system reads as they are touched.
//!
//! A loaded array keeps its values whatever happens to its file. So a mapped file is [leased](crate::lease), and moves into
//! memory before anything can write to it. The arrays of a file that cannot be leased are copied.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use memmap2::{Mmap, UncheckedAdvice};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use tenweft_abi::{DType, Error, HostArray, Result, ensure};

use crate::array::Elements;
use crate::{NdArray, lease};

/// How long a writer may have to wait until it is noticed.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// A copy gives the file's pages back after each part of this size, so that it takes memory only once.
const COPIED_BYTES: usize = 2 << 20;

/// A whole file, mapped for reading.
pub struct Mapping {
    file: File,
    memory: Mmap,
}

/// A user's file of arrays.
#[derive(Clone)]
pub(crate) struct ArrayFile {
    mapping: Arc<Mapping>,
    is_leased: bool,
}

impl Mapping {
    /// Nothing may write to the file while the bytes are in use.
    pub(crate) fn new(file: File) -> Result<Self> {
        // SAFETY: the file is a private one, or it is leased, or it is mapped only while it is being loaded.
        let memory = unsafe { Mmap::map(&file) }.map_err(|error| Error::system(error.to_string()))?;
        Ok(Self { file, memory })
    }

    /// The file's contents.
    pub fn bytes(&self) -> &[u8] {
        &self.memory
    }

    fn copy(&self, place: Range<usize>, shape: &[usize], dtype: DType) -> Result<HostArray> {
        let mut array = HostArray::zeros(shape, dtype)?;
        for (start, part) in place.step_by(COPIED_BYTES).zip(array.bytes_mut().chunks_mut(COPIED_BYTES)) {
            let source = start..start + part.len();
            part.copy_from_slice(&self.memory[source.clone()]);
            self.release(source);
        }
        Ok(array)
    }

    /// Lets the system take back the memory of these bytes. They are read again if they are touched again.
    fn release(&self, bytes: Range<usize>) {
        // SAFETY: the mapping is shared and never written, so dropping its pages changes no byte. It is only advice.
        let _ = unsafe { self.memory.unchecked_advise_range(UncheckedAdvice::DontNeed, bytes.start, bytes.len()) };
    }

    /// Puts a copy of the file in the file's place, at the same address, and ends the lease.
    fn detach(&self) -> io::Result<()> {
        let mut copy = File::from(memfd_create("tenweft-arrays", MemfdFlags::CLOEXEC)?);
        copy.write_all(&self.memory)?;
        let address = self.memory.as_ptr().cast_mut().cast();
        // SAFETY: the range is this mapping's own, and it holds the same bytes afterwards.
        unsafe { mmap(address, self.memory.len(), ProtFlags::READ, MapFlags::SHARED | MapFlags::FIXED, &copy, 0)? };
        lease::end(&self.file)
    }
}

/// Runs until the mapping is dropped or detached.
fn watch(mapping: &Weak<Mapping>) {
    while let Some(mapping) = mapping.upgrade() {
        if lease::has_waiting_writer(&mapping.file) && mapping.detach().is_ok() {
            return;
        }
        drop(mapping);
        thread::sleep(WATCH_INTERVAL);
    }
}

impl ArrayFile {
    pub fn new(file: File) -> Result<Self> {
        let has_lease = lease::take(&file).is_ok();
        let mapping = Arc::new(Mapping::new(file)?);
        let watched = Arc::downgrade(&mapping);
        let watcher = thread::Builder::new().name("tenweft-lease".to_owned());
        let is_leased = has_lease && watcher.spawn(move || watch(&watched)).is_ok();
        Ok(Self { mapping, is_leased })
    }

    pub fn bytes(&self) -> &[u8] {
        self.mapping.bytes()
    }

    /// The array in these bytes. It is copied if the file is not leased, or if its elements are not aligned.
    pub fn array(&self, place: Range<usize>, shape: &[usize], dtype: DType) -> Result<NdArray> {
        ensure!(place.end <= self.bytes().len(), "the file is truncated");
        if !self.is_leased || place.is_empty() || !place.start.is_multiple_of(dtype.bytes()) {
            return self.mapping.copy(place, shape, dtype).map(NdArray::from_host);
        }
        let array = Mapped { dtype, shape: shape.to_vec(), mapping: self.mapping.clone(), place };
        Ok(NdArray(Elements::Mapped(Arc::new(array))))
    }
}

/// A row-major array in a leased [`Mapping`], aligned to its elements.
pub(crate) struct Mapped {
    pub dtype: DType,
    pub shape: Vec<usize>,
    mapping: Arc<Mapping>,
    place: Range<usize>,
}

impl Mapped {
    /// The elements as stored.
    pub fn bytes(&self) -> &[u8] {
        &self.mapping.bytes()[self.place.clone()]
    }

    pub fn copy(&self) -> Result<HostArray> {
        self.mapping.copy(self.place.clone(), &self.shape, self.dtype)
    }

    pub fn release(&self) {
        self.mapping.release(self.place.clone());
    }
}
