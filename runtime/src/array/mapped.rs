//! Elements that stay in their file, which the system reads as they are touched.

use std::ops::Range;
use std::sync::Arc;

use tenweft_abi::{DType, HostArray, Result};

use crate::os::mapping::Mapping;

/// Linux maps at least this much around each page that is touched.
const SMALL_BYTES: usize = 64 << 10;

/// A row-major array in a leased file, aligned to its elements.
pub(super) struct Mapped {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub mapping: Arc<Mapping>,
    pub place: Range<usize>,
}

impl Mapped {
    /// The elements as stored.
    pub fn bytes(&self) -> &[u8] {
        &self.mapping.bytes()[self.place.clone()]
    }

    pub fn is_small(&self) -> bool {
        self.place.len() < SMALL_BYTES
    }

    pub fn copy(&self) -> Result<HostArray> {
        self.mapping.copy_array(self.place.clone(), &self.shape, self.dtype)
    }

    /// Lets the system take back the memory that reading the elements took.
    pub fn release(&self) {
        self.mapping.release(self.place.clone());
    }
}
