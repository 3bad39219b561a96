//! All bytes of a file whose arrays lie side by side, mapped if the file is large.

use std::fs::File;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use tenweft_abi::{DType, HostArray, Result};

use super::leased::{ArrayFile, is_worth_mapping};
use super::stored::io_error;
use crate::array::NdArray;

#[derive(Clone)]
pub(super) enum Contents {
    Mapped(ArrayFile),
    Read(Arc<Vec<u8>>),
}

impl Contents {
    pub fn of(mut reader: BufReader<File>) -> Result<Self> {
        if is_worth_mapping(reader.get_ref()) {
            return Ok(Self::Mapped(ArrayFile::new(reader.into_inner())?));
        }
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map_err(io_error)?;
        Ok(Self::Read(Arc::new(bytes)))
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Mapped(file) => file.bytes(),
            Self::Read(bytes) => bytes,
        }
    }

    pub fn array(&self, place: Range<usize>, shape: &[usize], dtype: DType) -> Result<NdArray> {
        match self {
            Self::Mapped(file) => file.array(place, shape, dtype),
            Self::Read(bytes) => {
                let mut array = HostArray::zeros(shape, dtype)?;
                array.bytes_mut().copy_from_slice(&bytes[place]);
                Ok(NdArray::from_host(array))
            }
        }
    }
}
