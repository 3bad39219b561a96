//! What an exported library holds beside its code: the plan, a GPU's images, and values.
//!
//! | bytes | hold |
//! |---|---|
//! | 0 to 16 | `MAGIC` |
//! | 16 to 24 | the format's version. Numbers are little-endian |
//! | 24 to 32 | the length of the package |
//! | 32 to 40 | where the manifest starts |
//! | 40 to 72 | the BLAKE3 hash of all that follows |
//! | then | the bytes that [`Span`]s point at, and last the [`Manifest`] as JSON |

use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tenweft_abi::{DType, Error, HostArray, Plan, Result, ensure};

use crate::mapping::Mapping;

const MAGIC: &[u8; 16] = b"\x89tenweft module\n";
/// A change to the manifest or the plan gets a new number, and every earlier one must still load.
///
/// Version 2 added preparations, derived sizes, sized offsets, and assertions that give an index's value.
const VERSION: u64 = 2;
const HASH: Range<usize> = 40..72;
/// Of the package in its library, and of each span in the package. It suits any array on any device.
pub const ALIGNMENT: usize = 256;

/// Bytes of a package.
pub type Span = Range<usize>;

/// An array in a package.
#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub span: Span,
}

/// What `bind` had made. Only what calls read is kept.
#[derive(Serialize, Deserialize)]
pub struct Binding {
    pub sizes: Vec<i64>,
    pub params: Vec<Option<Stored>>,
    pub slots: Vec<Option<Stored>>,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub plan: Plan,
    pub constants: Vec<Stored>,
    pub binding: Option<Binding>,
    /// For each of a GPU's units: machine code, and then PTX.
    pub images: Vec<Vec<Span>>,
}

/// Writes a package to a file, so that no copy of all its values is ever in memory.
pub struct Writer {
    file: File,
    /// Of all that follows the hash's own place.
    hasher: blake3::Hasher,
    position: usize,
}

/// A whole package that has been checked.
pub struct Package<'a> {
    pub manifest: Manifest,
    pub bytes: &'a [u8],
}

impl Writer {
    pub fn create(path: &Path) -> Result<Self> {
        let mut file = File::create_new(path).map_err(cannot_write)?;
        file.write_all(&[0; HASH.end]).map_err(cannot_write)?;
        let mut writer = Self { file, hasher: blake3::Hasher::new(), position: HASH.end };
        writer.add(&[])?;
        Ok(writer)
    }

    /// Where the next span starts.
    pub fn position(&self) -> usize {
        self.position
    }

    pub fn add(&mut self, bytes: &[u8]) -> Result<Span> {
        let span = self.position..self.position + bytes.len();
        self.append(bytes)?;
        self.append(&[0; ALIGNMENT][..span.end.next_multiple_of(ALIGNMENT) - span.end])?;
        Ok(span)
    }

    pub fn store(&mut self, array: &HostArray) -> Result<Stored> {
        Ok(Stored { dtype: array.dtype(), shape: array.shape().to_vec(), span: self.add(array.bytes())? })
    }

    /// Completes the file, and maps it.
    pub fn finish(mut self, manifest: &Manifest) -> Result<Mapping> {
        let start = self.position;
        self.append(&serde_json::to_vec(manifest).map_err(|error| Error::system(error.to_string()))?)?;
        let numbers = [VERSION, self.position as u64, start as u64].map(u64::to_le_bytes);
        let header = [MAGIC, numbers.as_flattened(), self.hasher.finalize().as_bytes()].concat();
        self.file.rewind().and_then(|()| self.file.write_all(&header)).map_err(cannot_write)?;
        Mapping::new(self.file)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.position += bytes.len();
        self.file.write_all(bytes).map_err(cannot_write)
    }
}

fn cannot_write(error: io::Error) -> Error {
    Error::system(format!("cannot write a temporary file: {error}")).help("set TMPDIR to a folder with more room")
}

fn damaged() -> Error {
    Error::invalid("the module in it is damaged")
}

/// The little-endian number in `place`.
fn number(bytes: &[u8], place: Range<usize>) -> Option<usize> {
    bytes.get(place)?.iter().rev().try_fold(0_usize, |value, &byte| value.checked_mul(256)?.checked_add(byte.into()))
}

/// Whether an ELF file has its section headers, which come last. The system's loader crashes on one that is cut short.
fn is_whole(library: &[u8]) -> bool {
    let end = || number(library, 40..48)?.checked_add(number(library, 58..60)? * number(library, 60..62)?);
    end().is_some_and(|end| end <= library.len())
}

impl<'a> Package<'a> {
    /// Finds the package in a library's file.
    pub fn find(library: &'a [u8]) -> Result<Self> {
        let start = (0..library.len()).step_by(ALIGNMENT).find(|&start| library[start..].starts_with(MAGIC));
        ensure!(!library.starts_with(b"\x7fELF") || is_whole(library), "the file is cut short");
        Self::read(&library[start.ok_or_else(|| Error::invalid("it is not a library that tenweft exported"))?..])
    }

    /// Reads the package that `bytes` start with.
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        let version = number(bytes, 16..24).ok_or_else(damaged)?;
        if version as u64 > VERSION {
            let message = format!("its format is version {version}, and this release reads up to version {VERSION}");
            return Err(Error::invalid(message).help("update tenweft"));
        }
        let bytes = number(bytes, 24..32).and_then(|length| bytes.get(..length)).ok_or_else(damaged)?;
        let is_intact = bytes.get(HASH.end..).is_some_and(|rest| blake3::hash(rest).as_bytes()[..] == bytes[HASH]);
        let text =
            number(bytes, 32..40).and_then(|start| bytes.get(start..)).filter(|_| is_intact).ok_or_else(damaged)?;
        let manifest = serde_json::from_slice(text)
            .map_err(|error| Error::invalid(format!("its plan cannot be read: {error}")))?;
        Ok(Self { manifest, bytes })
    }

    /// The symbol of a CPU library's table of kernels. No other package gives the same one.
    pub fn table_symbol(&self) -> String {
        self.bytes[HASH].iter().take(16).fold("tenweft_kernels_".to_owned(), |name, byte| format!("{name}{byte:02x}"))
    }

    pub fn span(&self, span: &Span) -> Result<&'a [u8]> {
        self.bytes.get(span.clone()).ok_or_else(damaged)
    }

    pub fn array(&self, stored: &Stored) -> Result<HostArray> {
        let (mut array, bytes) = (HostArray::zeros(&stored.shape, stored.dtype)?, self.span(&stored.span)?);
        if array.bytes().len() != bytes.len() {
            return Err(damaged());
        }
        array.bytes_mut().copy_from_slice(bytes);
        Ok(array)
    }
}
