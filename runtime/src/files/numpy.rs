//! NumPy's `.npy` files.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};

use npyz::{Endianness, NpyHeader, Order};
use tenweft_abi::{DType, Error, HostArray, Result, byte_count, list};

use super::{Stored, io_error, is_mapped};
use crate::NdArray;
use crate::mapping::ArrayFile;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's code for a dtype, without the byte order.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::BF16 => return None,
        DType::Bool => 'b',
        DType::U8 => 'u',
        _ if dtype.is_float() => 'f',
        _ => 'i',
    };
    Some(format!("{kind}{}", dtype.bytes()))
}

/// `npyz` trusts the header's length, and multiplies its sizes unchecked, so both are checked first.
fn header(reader: &mut impl Read) -> io::Result<NpyHeader> {
    let mut bytes = vec![0; 12];
    reader.read_exact(&mut bytes)?;
    let length = match bytes[MAGIC.len()..] {
        _ if !bytes.starts_with(MAGIC) => return Err(io::Error::other("it does not start like one")),
        [1, _, low, high, ..] => u16::from_le_bytes([low, high]).saturating_sub(2),
        [_, _, low, high, 0, 0] => u16::from_le_bytes([low, high]),
        _ => return Err(io::Error::other("its header is too long")),
    };
    reader.take(length.into()).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes[10..]);
    let mut numbers = text.split(|it: char| !it.is_ascii_digit()).filter_map(|digits| digits.parse::<u64>().ok());
    numbers
        .try_fold(1, |product: u64, number| product.checked_mul(number.max(1)))
        .ok_or_else(|| io::Error::other("its shape is larger than any memory"))?;
    blank_python_2_suffixes(&mut bytes[10..]);
    NpyHeader::from_reader(&bytes[..])
}

/// Python 2 wrote a size as `3L`.
fn blank_python_2_suffixes(text: &mut [u8]) {
    for position in 1..text.len() {
        if text[position] == b'L' && text[position - 1].is_ascii_digit() {
            text[position] = b' ';
        }
    }
}

/// How an array's elements follow its header.
#[derive(Clone)]
pub(super) struct Layout {
    pub dtype: DType,
    pub shape: Vec<usize>,
    is_swapped: bool,
    is_column_major: bool,
}

impl Layout {
    /// Reads a header. `most_bytes` is the file's size, so that a false header allocates nothing.
    pub fn read(reader: &mut impl Read, most_bytes: u64) -> Result<Self> {
        let header = header(reader).map_err(|error| Error::invalid(format!("not a whole .npy file: {error}")))?;
        let unsupported = || {
            let what = if header.uses_pickled_array() {
                "pickled Python objects".to_owned()
            } else {
                format!("NumPy's dtype {}", header.dtype().descr())
            };
            Error::invalid(format!("the array holds {what}")).help(format!("save it as one of {}", list(DType::ALL)))
        };
        let npyz::DType::Plain(stored) = header.dtype() else { return Err(unsupported()) };
        let stored_code = format!("{}{}", stored.type_char().to_str(), stored.size_field());
        let is_stored = |&&dtype: &&DType| code(dtype).as_ref() == Some(&stored_code);
        let layout = Self {
            dtype: *DType::ALL.iter().find(is_stored).ok_or_else(unsupported)?,
            shape: header.shape().iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect(),
            is_swapped: ![Endianness::of_machine(), Endianness::Irrelevant].contains(&stored.endianness()),
            is_column_major: header.order() == Order::Fortran,
        };
        if layout.bytes() as u64 > most_bytes {
            return Err(layout.truncated());
        }
        Ok(layout)
    }

    fn bytes(&self) -> usize {
        byte_count(&self.shape, self.dtype).unwrap_or(usize::MAX)
    }

    fn truncated(&self) -> Error {
        Error::invalid(format!("the file is truncated: its header promises {}{:?}", self.dtype, self.shape))
    }

    /// Reads the elements that follow the header.
    pub fn read_elements(&self, reader: &mut impl Read) -> Result<NdArray> {
        let mut array = HostArray::zeros(&self.shape, self.dtype)?;
        let damaged = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.truncated(),
            _ => Error::invalid(error.to_string()),
        };
        reader.read_exact(array.bytes_mut()).map_err(damaged)?;
        // An archive checks a member's checksum when its end is read.
        io::copy(reader, &mut io::sink()).map_err(damaged)?;
        if self.is_swapped {
            array.bytes_mut().chunks_exact_mut(self.dtype.bytes()).for_each(<[u8]>::reverse);
        }
        if self.is_column_major {
            array = row_major(&array)?;
        }
        Ok(NdArray::from_host(array))
    }
}

pub(super) fn open(mut reader: BufReader<File>) -> Result<Stored> {
    let status = reader.get_ref().metadata().map_err(io_error)?;
    let layout = Layout::read(&mut reader, if status.is_file() { status.len() } else { u64::MAX })?;
    let Layout { dtype, shape, .. } = layout.clone();
    if !is_mapped(reader.get_ref()) {
        // It is read now, since a command may name more small files than a process can keep open.
        let array = layout.read_elements(&mut reader)?;
        return Ok(Stored::new(dtype, &shape, || Ok(array)));
    }
    if layout.is_swapped || layout.is_column_major {
        return Ok(Stored::new(dtype, &shape, move || layout.read_elements(&mut reader)));
    }
    let start = reader.stream_position().map_err(io_error)? as usize;
    let file = ArrayFile::new(reader.into_inner())?;
    Ok(Stored::new(dtype, &shape, move || file.array(start..start + layout.bytes(), &layout.shape, dtype)))
}

/// The array whose column-major elements are the bytes of `stored`.
fn row_major(stored: &HostArray) -> Result<HostArray> {
    let (shape, width) = (stored.shape(), stored.dtype().bytes());
    let mut array = HostArray::zeros(shape, stored.dtype())?;
    for (position, element) in array.bytes_mut().chunks_exact_mut(width).enumerate() {
        let (_, source) =
            shape.iter().rev().fold((position, 0), |(rest, source), size| (rest / size, source * size + rest % size));
        element.copy_from_slice(&stored.bytes()[source * width..][..width]);
    }
    Ok(array)
}

/// Version 1.0 of the format. `npyz` writes element by element, and needs a Rust type for each dtype.
pub(super) fn write(writer: &mut impl Write, array: &NdArray) -> Result<()> {
    let (order, code) = (Endianness::of_machine().to_str(), code(array.dtype()).unwrap_or_default());
    let shape: String = array.shape().iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape})}}");
    let before = MAGIC.len() + 4;
    let length = (before + header.len() + 1).next_multiple_of(64) - before;
    let padded = format!("{header:0$}\n", length - 1);
    writer
        .write_all(&[MAGIC, &[1, 0], &(length as u16).to_le_bytes(), padded.as_bytes()].concat())
        .map_err(io_error)?;
    array.with_bytes(|bytes| writer.write_all(bytes).map_err(io_error))
}
