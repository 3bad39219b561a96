//! What the reader of every format gives: arrays whose types are known, and whose elements are read on demand.

use tenweft_abi::plan::ArrayType;
use tenweft_abi::{DType, Error, Result};

use crate::array::NdArray;

/// A stored array and its name. An array that cannot be read, such as a complex one, matters only if it is used.
pub type Entry = (String, Result<Stored>);

/// An array in a file, of which only the type has been read.
pub struct Stored {
    /// The dtype and the shape.
    pub array_type: ArrayType,
    load: Box<dyn FnOnce() -> Result<NdArray>>,
}

impl Stored {
    pub(super) fn new(dtype: DType, shape: &[usize], load: impl FnOnce() -> Result<NdArray> + 'static) -> Self {
        Self { array_type: ArrayType(dtype, shape.to_vec()), load: Box::new(load) }
    }

    /// An array that needs no file.
    pub fn of_array(array: NdArray) -> Self {
        Self { array_type: ArrayType(array.dtype(), array.shape().to_vec()), load: Box::new(|| Ok(array)) }
    }

    /// The array, on the host.
    pub fn load(self) -> Result<NdArray> {
        (self.load)()
    }

    /// Makes the errors of loading the array start with `origin`.
    pub(super) fn with_origin(self, origin: String) -> Self {
        let Self { array_type, load } = self;
        Self { array_type, load: Box::new(move || load().map_err(|error| error.context(origin))) }
    }
}

pub(super) fn io_error(error: impl ToString) -> Error {
    Error::system(error.to_string())
}
