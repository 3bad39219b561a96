//! `.safetensors` files.

use std::io::Write;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tenweft_abi::{DType, Error, HostArray, Result, ensure, list};

use super::{Entry, io_error};

const DTYPES: [(DType, Dtype); 10] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

pub(super) fn read(bytes: &[u8]) -> Result<Vec<Entry>> {
    let file = SafeTensors::deserialize(bytes)
        .map_err(|error| Error::invalid(format!("not a whole .safetensors file: {error}")))?;
    let copy = |view: TensorView<'_>| {
        let unsupported = || {
            Error::invalid(format!("the array holds {}", view.dtype()))
                .help(format!("save it as one of {}", list(DType::ALL)))
        };
        let (dtype, _) = DTYPES.iter().find(|(_, stored)| *stored == view.dtype()).ok_or_else(unsupported)?;
        let mut array = HostArray::zeros(view.shape(), *dtype)?;
        array.bytes_mut().copy_from_slice(view.data());
        Ok(array)
    };
    let mut entries: Vec<Entry> = file.iter().map(|(name, view)| (name.to_owned(), copy(view))).collect();
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(entries)
}

pub(super) fn write(writer: &mut impl Write, arrays: &[(&str, &HostArray)]) -> Result<()> {
    let mut views = Vec::new();
    for (name, array) in arrays {
        ensure!(*name != "__metadata__", ".safetensors reserves the name `{name}`");
        let unsupported = || Error::invalid(format!(".safetensors has no {}", array.dtype()));
        let (_, stored) = DTYPES.iter().find(|(dtype, _)| *dtype == array.dtype()).ok_or_else(unsupported)?;
        views.push((*name, TensorView::new(*stored, array.shape().to_vec(), array.bytes()).map_err(io_error)?));
    }
    writer.write_all(&safetensors::serialize(views, None).map_err(io_error)?).map_err(io_error)
}
