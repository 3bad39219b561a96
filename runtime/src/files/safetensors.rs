//! `.safetensors` files: a header in JSON that gives each array's type and place, and then the arrays' bytes.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{BufReader, Write};

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use tenweft_abi::{DType, Error, Result, byte_count, ensure, list};

use super::contents::Contents;
use super::stored::{Entry, Stored, io_error};
use crate::array::NdArray;

/// The header's length comes first, as a `u64`. A header is padded to a multiple of this too, which aligns every dtype.
const LENGTH_BYTES: usize = 8;

const DTYPES: [(DType, Dtype); 13] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

pub(super) fn open(reader: BufReader<File>) -> Result<Vec<Entry>> {
    let contents = Contents::of(reader)?;
    let (header_bytes, header) = SafeTensors::read_metadata(contents.bytes())
        .map_err(|error| Error::invalid(format!("not a whole .safetensors file: {error}")))?;
    let data_start = LENGTH_BYTES + header_bytes;
    let mut entries: Vec<Entry> =
        header.tensors().into_iter().map(|(name, info)| (name, stored(&contents, data_start, info))).collect();
    entries.sort_by(|(first_name, _), (second_name, _)| first_name.cmp(second_name));
    Ok(entries)
}

fn stored(contents: &Contents, data_start: usize, info: &TensorInfo) -> Result<Stored> {
    let Some(&(dtype, _)) = DTYPES.iter().find(|(_, stored)| *stored == info.dtype) else {
        let error = Error::invalid(format!("the array holds {}", info.dtype));
        return Err(error.help(format!("save it as one of {}", list(DType::ALL))));
    };
    let contents = contents.clone();
    let shape = info.shape.clone();
    let (start, end) = info.data_offsets;
    let place = data_start + start..data_start + end;
    Ok(Stored::new(dtype, &info.shape, move || contents.array(place, &shape, dtype)))
}

/// The `safetensors` crate's writer needs all arrays in the host's memory at once, so only its header is used.
pub(super) fn write(writer: &mut impl Write, arrays: &[(&str, &NdArray)]) -> Result<()> {
    // With the widest dtypes first, each array starts on a multiple of its element's size.
    let mut arrays = arrays.to_vec();
    arrays.sort_by_key(|&(name, array)| (Reverse(array.dtype().bytes()), name));
    let header = header(&arrays)?;
    writer.write_all(&(header.len() as u64).to_le_bytes()).map_err(io_error)?;
    writer.write_all(&header).map_err(io_error)?;
    for (_, array) in arrays {
        array.with_bytes(|bytes| writer.write_all(bytes).map_err(io_error))?;
    }
    Ok(())
}

fn header(arrays: &[(&str, &NdArray)]) -> Result<Vec<u8>> {
    let mut infos = Vec::new();
    let mut start = 0;
    for &(name, array) in arrays {
        ensure!(name != "__metadata__", ".safetensors reserves the name `{name}`");
        let unsupported = || Error::invalid(format!(".safetensors has no {}", array.dtype()));
        let &(_, dtype) = DTYPES.iter().find(|(dtype, _)| *dtype == array.dtype()).ok_or_else(unsupported)?;
        let end = start + byte_count(array.shape(), array.dtype()).unwrap_or_default();
        infos.push((name.to_owned(), TensorInfo { dtype, shape: array.shape().to_vec(), data_offsets: (start, end) }));
        start = end;
    }
    let mut header = serde_json::to_vec(&Metadata::new(None, infos).map_err(io_error)?).map_err(io_error)?;
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    Ok(header)
}
