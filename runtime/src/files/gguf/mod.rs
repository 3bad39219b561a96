//! `.gguf` files: metadata, then each tensor's name, shape, type and place, and then the tensors' bytes.
//!
//! A quantized tensor is an array of `u8`, whose rows are its blocks as they are stored.

mod values;

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::BufReader;

use tenweft_abi::{BlockFormat, DType, Error, Result, bail, byte_count, ensure, list};
use values::Cursor;
pub use values::Value;

use super::contents::Contents;
use super::stored::{Entry, Stored};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
/// Tensors start on multiples of this, unless the metadata says otherwise.
const DEFAULT_ALIGNMENT: usize = 32;
/// The most dimensions that ggml gives a tensor.
const MAX_RANK: u32 = 4;

/// The name of each type, at the position of its number. Numbers that were withdrawn have none.
const TYPE_NAMES: [&str; 42] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64",
    "F64", "IQ1_M", "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4", "Q1_0",
];

/// A file whose header has been read.
pub struct Gguf {
    contents: Contents,
    /// Where each value starts. A vocabulary takes megabytes, so a value is read when it is asked for.
    metadata: BTreeMap<String, usize>,
    tensors: Vec<TensorHeader>,
    data_start: usize,
}

struct TensorHeader {
    name: String,
    /// In elements, with the contiguous dimension last.
    shape: Vec<usize>,
    type_number: u32,
    offset: u64,
}

impl Gguf {
    pub(super) fn read(reader: BufReader<File>) -> Result<Self> {
        let contents = Contents::of(reader)?;
        let all_bytes = contents.bytes();
        let position = |cursor: Cursor<'_>| all_bytes.len() - cursor.0.len();
        let mut cursor = Cursor(all_bytes);
        ensure!(cursor.bytes()? == *MAGIC, "it is not a GGUF file");
        match cursor.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 2 | 3) => bail!("the file is big-endian, which is not supported"),
            version => bail!("the file has version {version} of GGUF, and only 2 and 3 are supported"),
        }
        let (tensor_count, key_count) = (cursor.u64()?, cursor.u64()?);

        let mut metadata = BTreeMap::new();
        let mut alignment = DEFAULT_ALIGNMENT;
        for _ in 0..key_count {
            let key = cursor.text()?;
            let start = position(cursor);
            match cursor.value(false).map_err(|error| error.context(format!("the metadata {}", quoted(&key))))? {
                Value::Integer(bytes @ 1..=0xffff_ffff) if key == "general.alignment" => alignment = bytes as usize,
                _ => ensure!(key != "general.alignment", "`general.alignment` is not a positive integer"),
            }
            ensure!(!metadata.contains_key(&key), "the metadata has {} twice", quoted(&key));
            metadata.insert(key, start);
        }
        let mut tensors = Vec::new();
        let mut names = HashSet::new();
        for _ in 0..tensor_count {
            let name = cursor.text()?;
            ensure!(names.insert(name.clone()), "two tensors are called {}", quoted(&name));
            tensors.push(TensorHeader::read(&name, &mut cursor).map_err(|error| error.context(quoted(&name)))?);
        }
        let data_start = position(cursor).next_multiple_of(alignment);
        let file = Self { contents, metadata, tensors, data_start };
        for tensor in &file.tensors {
            // A type that cannot be read matters only if its tensor is used. Damage matters at once.
            if let Ok(encoding) = tensor.encoding() {
                file.stored(tensor, encoding).map_err(|error| error.context(quoted(&tensor.name)))?;
            }
        }
        Ok(file)
    }

    /// The keys of the metadata, in alphabetical order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.metadata.keys().map(String::as_str)
    }

    /// The metadata under `key`.
    pub fn value(&self, key: &str) -> Option<Value> {
        Cursor(&self.contents.bytes()[*self.metadata.get(key)?..]).value(true).ok()
    }

    /// The arrays, in the file's order.
    pub fn entries(&self) -> Vec<Entry> {
        let entry = |tensor: &TensorHeader| {
            (tensor.name.clone(), tensor.encoding().and_then(|encoding| self.stored(tensor, encoding)))
        };
        self.tensors.iter().map(entry).collect()
    }

    /// The format of the tensor called `name`, if it is quantized.
    pub fn block_format(&self, name: &str) -> Option<BlockFormat> {
        match self.tensors.iter().find(|tensor| tensor.name == name)?.encoding() {
            Ok(Encoding::Blocks(format)) => Some(format),
            _ => None,
        }
    }

    fn stored(&self, tensor: &TensorHeader, encoding: Encoding) -> Result<Stored> {
        let mut shape = tensor.shape.clone();
        let dtype = match encoding {
            Encoding::Plain(dtype) => dtype,
            Encoding::Blocks(format) => {
                let row = shape.last_mut().filter(|row| row.is_multiple_of(format.elements()));
                let row = row.ok_or_else(|| Error::invalid(format!("its rows are not whole blocks of {format}")))?;
                *row = (*row / format.elements()).saturating_mul(format.bytes());
                DType::U8
            }
        };
        let start = usize::try_from(tensor.offset).ok().and_then(|offset| offset.checked_add(self.data_start));
        let place = start.and_then(|start| Some(start..start.checked_add(byte_count(&shape, dtype)?)?));
        let place = place.filter(|place| place.end <= self.contents.bytes().len());
        let place = place
            .ok_or_else(|| Error::invalid("the tensor lies past the end of the file, which is truncated or damaged"))?;
        let contents = self.contents.clone();
        Ok(Stored::new(dtype, &shape.clone(), move || contents.array(place, &shape, dtype)))
    }
}

/// A damaged length can make a name of much of the file.
fn quoted(name: &str) -> String {
    format!("`{:.80}`", name.escape_debug().to_string())
}

#[derive(Clone, Copy)]
enum Encoding {
    Plain(DType),
    Blocks(BlockFormat),
}

impl TensorHeader {
    fn read(name: &str, cursor: &mut Cursor<'_>) -> Result<Self> {
        let rank = cursor.u32()?;
        ensure!(rank <= MAX_RANK, "the file is damaged: no tensor has {rank} dimensions");
        let mut shape = Vec::new();
        for _ in 0..rank {
            shape.insert(0, usize::try_from(cursor.u64()?).unwrap_or(usize::MAX));
        }
        Ok(Self { name: name.to_owned(), shape, type_number: cursor.u32()?, offset: cursor.u64()? })
    }

    fn encoding(&self) -> Result<Encoding> {
        let name = TYPE_NAMES.get(self.type_number as usize).copied().unwrap_or_default();
        if let Ok(format) = name.parse() {
            return Ok(Encoding::Blocks(format));
        }
        if let Some(&dtype) = DType::ALL.iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name)) {
            return Ok(Encoding::Plain(dtype));
        }
        let name = if name.is_empty() { format!("number {}", self.type_number) } else { name.to_owned() };
        let error = Error::invalid(format!("the tensor has the type {name}, which is not supported"));
        Err(error.help(format!("convert the model to F32, F16, BF16, {}", list(BlockFormat::ALL))))
    }
}
