//! The arrays in a model: initializers, and the values of attributes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenweft_abi::{DType, Error, HostArray, Result, Scalar, bail, byte_count, count, ensure};

use super::external::Folder;
use super::{ElementType, proto};

/// An array whose elements are all there, though perhaps in another file.
#[derive(Clone)]
pub struct StoredArray {
    pub(crate) element_type: ElementType,
    /// The shape that the model gives the array.
    pub(crate) shape: Vec<usize>,
    /// The elements, unless they have a type that is not supported.
    pub data: Option<Data>,
}

/// Where an array's elements are. Integers of four bits are a vector of bytes.
#[derive(Clone)]
pub enum Data {
    /// They were in the model's file.
    Inline(Arc<HostArray>),
    /// They are in a file of external data, which has been seen to be long enough.
    #[allow(missing_docs)]
    External { path: PathBuf, offset: u64, dtype: DType, shape: Vec<usize> },
}

impl StoredArray {
    pub(super) fn decode(tensor: proto::Tensor, folder: &Folder) -> Result<Self> {
        let element_type = ElementType(tensor.data_type.into());
        let shape: Option<Vec<usize>> = tensor.dims.iter().map(|&size| usize::try_from(size).ok()).collect();
        let Some(shape) = shape.filter(|shape| byte_count(shape, DType::F64).is_some()) else {
            bail!("no array has the shape {:?}", tensor.dims)
        };
        let (dtype, stored_shape) = match element_type.dtype() {
            Ok(dtype) => (dtype, shape.clone()),
            Err(_) if element_type.is_nibble() => (DType::U8, vec![shape.iter().product::<usize>().div_ceil(2)]),
            Err(_) => return Ok(Self { element_type, shape, data: None }),
        };
        let data = if tensor.is_external {
            let bytes = stored_shape.iter().product::<usize>() * dtype.bytes();
            let (path, offset) = folder.find(&tensor.external_data, bytes as u64)?;
            Data::External { path, offset, dtype, shape: stored_shape }
        } else {
            Data::Inline(Arc::new(inline_array(&tensor, dtype, &stored_shape)?))
        };
        Ok(Self { element_type, shape, data: Some(data) })
    }

    pub(crate) fn data(&self) -> Result<&Data> {
        self.data.as_ref().ok_or_else(|| Error::invalid(format!("the type {} is not supported", self.element_type)))
    }
}

impl Data {
    pub(crate) fn array_type(&self) -> (DType, &[usize]) {
        match self {
            Self::Inline(array) => (array.dtype(), array.shape()),
            Self::External { dtype, shape, .. } => (*dtype, shape),
        }
    }

    /// The elements, in memory.
    pub(crate) fn read(&self) -> Result<Arc<HostArray>> {
        match self {
            Self::Inline(array) => Ok(array.clone()),
            Self::External { path, offset, dtype, shape } => {
                let mut array = HostArray::zeros(shape, *dtype)?;
                let outcome = read_at(path, *offset, array.bytes_mut());
                outcome.map_err(|error| Error::system(format!("{}: {error}", path.display())))?;
                Ok(Arc::new(with_plain_truths(array)))
            }
        }
    }
}

fn read_at(path: &Path, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(bytes)
}

/// Kernels rely on a `bool` being 0 or 1.
fn with_plain_truths(mut array: HostArray) -> HostArray {
    if array.dtype() == DType::Bool {
        for byte in array.bytes_mut() {
            *byte = u8::from(*byte != 0);
        }
    }
    array
}

/// The counts are compared before anything is allocated, so a damaged shape takes no memory.
fn inline_array(tensor: &proto::Tensor, dtype: DType, shape: &[usize]) -> Result<HostArray> {
    let element_count: usize = shape.iter().product();
    if !tensor.raw_data.is_empty() {
        let found = tensor.raw_data.len();
        ensure!(found == element_count * dtype.bytes(), "{} do not make a {dtype}{shape:?}", count(found, "byte"));
        let mut array = HostArray::zeros(shape, dtype)?;
        array.bytes_mut().copy_from_slice(&tensor.raw_data);
        return Ok(with_plain_truths(array));
    }
    let elements = listed_elements(tensor, dtype);
    ensure!(elements.len() == element_count, "{} do not make a {dtype}{shape:?}", count(elements.len(), "element"));
    let mut array = HostArray::zeros(shape, dtype)?;
    for (position, element) in elements.enumerate() {
        array.set(position, element);
    }
    Ok(array)
}

/// The elements of a tensor without raw data, from the list that ONNX uses for `dtype`.
fn listed_elements<'a>(tensor: &'a proto::Tensor, dtype: DType) -> Box<dyn ExactSizeIterator<Item = Scalar> + 'a> {
    match dtype {
        DType::F32 => Box::new(tensor.float_data.iter().map(|&value| Scalar::Float(value.into()))),
        DType::F64 => Box::new(tensor.double_data.iter().map(|&value| Scalar::Float(value))),
        DType::I64 => Box::new(tensor.int64_data.iter().map(|&value| Scalar::Int(value))),
        DType::U32 | DType::U64 => Box::new(tensor.uint64_data.iter().map(|&value| value.into())),
        DType::F16 | DType::BF16 => {
            Box::new(tensor.int32_data.iter().map(move |&bits| Scalar::from_bits((bits as u16).into(), dtype)))
        }
        _ => Box::new(tensor.int32_data.iter().map(|&value| Scalar::Int(value.into()))),
    }
}
