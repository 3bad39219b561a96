//! A file of arrays without any header, whose places and types the caller knows from elsewhere.

use std::fs::File;
use std::path::Path;

use tenweft_abi::{DType, Error, Result, byte_count};

use super::leased::ArrayFile;
use super::stored::io_error;
use crate::array::NdArray;

/// A mapped file. Its arrays keep their values if the file is changed or deleted.
pub struct RawFile(ArrayFile);

impl RawFile {
    /// Maps the file.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(io_error).and_then(ArrayFile::new);
        file.map(Self).map_err(|error| error.context(path.display()))
    }

    /// The row-major array that starts `offset` bytes into the file.
    pub fn array(&self, offset: u64, shape: &[usize], dtype: DType) -> Result<NdArray> {
        let start = usize::try_from(offset).ok();
        let place = start.and_then(|start| Some(start..start.checked_add(byte_count(shape, dtype)?)?));
        self.0.array(place.ok_or_else(|| Error::invalid("the file is truncated"))?, shape, dtype)
    }
}
