//! NumPy's `.npy` files.
//!
//! A file is the magic, two bytes of version, the header's length, the header, and the elements. The header is a Python
//! dictionary as text. Its length takes two bytes in version 1, and four in later versions.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};

use npyz::{Endianness, NpyHeader, Order};
use tenweft_abi::{DType, Error, HostArray, Result, byte_count, list};

use super::leased::{ArrayFile, is_worth_mapping};
use super::stored::{Stored, io_error};
use crate::array::NdArray;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// The bytes before the header in version 1, and in later versions.
const SHORT_PREFIX_BYTES: usize = MAGIC.len() + 4;
const LONG_PREFIX_BYTES: usize = MAGIC.len() + 6;
/// A header is padded so that the elements start on a multiple of this.
const ELEMENTS_ALIGNMENT: usize = 64;

/// NumPy's code for a dtype, without the byte order.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::BF16 => return None,
        DType::Bool => 'b',
        _ if dtype.is_unsigned() => 'u',
        _ if dtype.is_float() => 'f',
        _ => 'i',
    };
    Some(format!("{kind}{}", dtype.bytes()))
}

/// `npyz` trusts the header's length, and multiplies its sizes unchecked, so both are checked first.
fn read_header(reader: &mut impl Read) -> io::Result<NpyHeader> {
    let mut bytes = vec![0; LONG_PREFIX_BYTES];
    reader.read_exact(&mut bytes)?;
    if !bytes.starts_with(MAGIC) {
        return Err(io::Error::other("it does not start like one"));
    }
    let unread = match bytes[MAGIC.len()..] {
        // In version 1, two bytes of the header have been read already.
        [1, _, low, high, ..] => u16::from_le_bytes([low, high]).saturating_sub(2),
        [_, _, low, high, 0, 0] => u16::from_le_bytes([low, high]),
        _ => return Err(io::Error::other("its header is too long")),
    };
    reader.take(unread.into()).read_to_end(&mut bytes)?;
    let text = &mut bytes[SHORT_PREFIX_BYTES..];
    if product_of_numbers(&String::from_utf8_lossy(text)).is_none() {
        return Err(io::Error::other("its shape is larger than any memory"));
    }
    blank_python_2_suffixes(text);
    NpyHeader::from_reader(&bytes[..])
}

/// The product of all numbers in `text` other than 0, or `None` if that overflows.
fn product_of_numbers(text: &str) -> Option<u64> {
    let words = text.split(|character: char| !character.is_ascii_digit());
    let mut numbers = words.filter_map(|digits| digits.parse::<u64>().ok());
    numbers.try_fold(1_u64, |product, number| product.checked_mul(number.max(1)))
}

/// The dtype of a header's elements, and whether their bytes are in the other order than this machine's.
fn element_type(header: &NpyHeader) -> Result<(DType, bool)> {
    if let npyz::DType::Plain(stored) = header.dtype() {
        let stored_code = format!("{}{}", stored.type_char().to_str(), stored.size_field());
        if let Some(&dtype) = DType::ALL.iter().find(|&&dtype| code(dtype).as_ref() == Some(&stored_code)) {
            let is_swapped = ![Endianness::of_machine(), Endianness::Irrelevant].contains(&stored.endianness());
            return Ok((dtype, is_swapped));
        }
    }
    let what = if header.uses_pickled_array() {
        "pickled Python objects".to_owned()
    } else {
        format!("NumPy's dtype {}", header.dtype().descr())
    };
    Err(Error::invalid(format!("the array holds {what}")).help(format!("save it as one of {}", list(DType::ALL))))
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
        let header = read_header(reader).map_err(|error| Error::invalid(format!("not a whole .npy file: {error}")))?;
        let (dtype, is_swapped) = element_type(&header)?;
        let layout = Self {
            dtype,
            shape: header.shape().iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect(),
            is_swapped,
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
            for element in array.bytes_mut().chunks_exact_mut(self.dtype.bytes()) {
                element.reverse();
            }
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
    if !is_worth_mapping(reader.get_ref()) {
        // The array is read at once, since a command may name more small files than a process can keep open.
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
    let width = stored.dtype().bytes();
    let mut array = HostArray::zeros(stored.shape(), stored.dtype())?;
    for (position, element) in array.bytes_mut().chunks_exact_mut(width).enumerate() {
        let source = column_major_position(position, stored.shape());
        element.copy_from_slice(&stored.bytes()[source * width..][..width]);
    }
    Ok(array)
}

fn column_major_position(row_major_position: usize, shape: &[usize]) -> usize {
    let mut rest = row_major_position;
    let mut position = 0;
    for size in shape.iter().rev() {
        position = position * size + rest % size;
        rest /= size;
    }
    position
}

/// Writes version 1.0 of the format. `npyz` is not used, since it writes element by element, and needs a Rust type for
/// each dtype.
pub(super) fn write(writer: &mut impl Write, array: &NdArray) -> Result<()> {
    let byte_order = Endianness::of_machine().to_str();
    let code = code(array.dtype()).unwrap_or_default();
    let shape: String = array.shape().iter().map(|size| format!("{size}, ")).collect();
    let dictionary = format!("{{'descr': '{byte_order}{code}', 'fortran_order': False, 'shape': ({shape})}}");
    // The header is padded with spaces, and ends in a line break.
    let length = (SHORT_PREFIX_BYTES + dictionary.len() + 1).next_multiple_of(ELEMENTS_ALIGNMENT) - SHORT_PREFIX_BYTES;
    let header = format!("{dictionary:0$}\n", length - 1);
    let version = [1, 0];
    let start = [MAGIC, &version, &(length as u16).to_le_bytes(), header.as_bytes()].concat();
    writer.write_all(&start).map_err(io_error)?;
    array.with_bytes(|bytes| writer.write_all(bytes).map_err(io_error))
}
