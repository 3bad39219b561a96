//! NumPy's `.npy` files, and `.npz` archives of them.

use std::io::{self, Read, Seek, Write};

use npyz::{Endianness, NpyHeader, Order};
use tenweft_abi::{DType, Error, HostArray, Result, byte_count, list};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::Entry;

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
    NpyHeader::from_reader(&bytes[..])
}

/// `most_bytes` is the file's size, so that a false header allocates nothing.
pub(super) fn read(mut reader: impl Read, most_bytes: u64) -> Result<HostArray> {
    let header = header(&mut reader).map_err(|error| Error::invalid(format!("not a whole .npy file: {error}")))?;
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
    let dtype =
        *DType::ALL.iter().find(|&&dtype| code(dtype).as_ref() == Some(&stored_code)).ok_or_else(unsupported)?;
    let shape: Vec<usize> = header.shape().iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
    let truncated = || Error::invalid(format!("the file is truncated: its header promises {dtype}{shape:?}"));
    if byte_count(&shape, dtype).is_some_and(|bytes| bytes as u64 > most_bytes) {
        return Err(truncated());
    }
    let mut array = HostArray::zeros(&shape, dtype)?;
    let damaged = |error: io::Error| match error.kind() {
        io::ErrorKind::UnexpectedEof => truncated(),
        _ => Error::invalid(error.to_string()),
    };
    reader.read_exact(array.bytes_mut()).map_err(damaged)?;
    // An archive checks a member's checksum when its end is read.
    io::copy(&mut reader, &mut io::sink()).map_err(damaged)?;
    if ![Endianness::of_machine(), Endianness::Irrelevant].contains(&stored.endianness()) {
        array.bytes_mut().chunks_exact_mut(dtype.bytes()).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran { row_major(&array) } else { Ok(array) }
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

pub(super) fn read_archive(reader: impl Read + Seek) -> Result<Vec<Entry>> {
    let damaged = |error| Error::invalid(format!("not a whole .npz file: {error}"));
    let mut archive = ZipArchive::new(reader).map_err(damaged)?;
    let mut entries = Vec::new();
    for position in 0..archive.len() {
        let member = archive.by_index(position).map_err(damaged)?;
        if let Some(name) = String::from_utf8_lossy(member.name_raw()).strip_suffix(".npy").map(str::to_owned) {
            let bytes = member.size();
            entries.push((name, read(member, bytes)));
        }
    }
    Ok(entries)
}

/// Version 1.0 of the format. `npyz` writes element by element, and needs a Rust type for each dtype.
pub(super) fn write(writer: &mut impl Write, array: &HostArray) -> io::Result<()> {
    let (order, code) = (Endianness::of_machine().to_str(), code(array.dtype()).unwrap_or_default());
    let shape: String = array.shape().iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape})}}");
    let before = MAGIC.len() + 4;
    let length = (before + header.len() + 1).next_multiple_of(64) - before;
    writer.write_all(
        &[MAGIC, &[1, 0], &(length as u16).to_le_bytes(), format!("{header:0$}\n", length - 1).as_bytes()].concat(),
    )?;
    writer.write_all(array.bytes())
}

pub(super) fn write_archive(writer: impl Write + Seek, arrays: &[(&str, &HostArray)]) -> io::Result<()> {
    let mut archive = ZipWriter::new(writer);
    for (name, array) in arrays {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        archive.start_file(format!("{name}.npy"), options)?;
        write(&mut archive, array)?;
    }
    archive.finish()?;
    Ok(())
}
