//! A large file whose arrays are used where they are.
//!
//! A loaded array keeps its values whatever happens to its file. So a mapped file is [leased](crate::os::lease), and
//! moves into memory before anything can write to it. The arrays of a file that cannot be leased are copied.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use tenweft_abi::{DType, Result, ensure};

use crate::array::NdArray;
use crate::os::lease;
use crate::os::mapping::Mapping;

/// A file of this size is mapped. A smaller file is read, which costs less than keeping it open and watching it.
const MAPPED_BYTES: u64 = 16 << 20;
/// How long a writer may have to wait until it is noticed.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// Whether a file is worth mapping, and can be mapped. A pipe has no size.
pub(super) fn is_worth_mapping(file: &File) -> bool {
    file.metadata().is_ok_and(|status| status.is_file() && status.len() >= MAPPED_BYTES)
}

/// A user's file of arrays, mapped.
#[derive(Clone)]
pub(super) struct ArrayFile {
    mapping: Arc<Mapping>,
    is_leased: bool,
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

    /// The array at `place`. It is copied if the file is not leased, or if its elements are not aligned.
    pub fn array(&self, place: Range<usize>, shape: &[usize], dtype: DType) -> Result<NdArray> {
        ensure!(place.end <= self.bytes().len(), "the file is truncated");
        if !self.is_leased || place.is_empty() || !place.start.is_multiple_of(dtype.bytes()) {
            return self.mapping.copy_array(place, shape, dtype).map(NdArray::from_host);
        }
        Ok(NdArray::in_mapping(self.mapping.clone(), place, shape, dtype))
    }
}

/// Runs until the mapping is dropped, or until a writer has come and has been let through.
fn watch(mapping: &Weak<Mapping>) {
    while let Some(mapping) = mapping.upgrade() {
        if lease::yield_to_writer(&mapping) {
            return;
        }
        drop(mapping);
        thread::sleep(WATCH_INTERVAL);
    }
}
