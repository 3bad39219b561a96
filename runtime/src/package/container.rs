//! Writes and reads the bytes of a package.
//!
//! | bytes | hold |
//! |---|---|
//! | 0 to 16 | [`MAGIC`] |
//! | 16 to 24 | the format's version. Numbers are little-endian |
//! | 24 to 32 | the length of the package |
//! | 32 to 40 | where the manifest starts |
//! | 40 to 72 | the BLAKE3 hash of all that follows |
//! | then | the bytes that [`Span`]s point at, and last the manifest as JSON |

use std::fs::File;
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::path::Path;

use object::{FileKind, Object, ObjectSegment};
use tenweft_abi::{Error, HostArray, Result, ensure};

use super::format::VERSION;
use super::manifest::{Manifest, Span, StoredArray};
use super::{decode, encode};
use crate::os::mapping::Mapping;

const MAGIC: &[u8; 16] = b"\x89tenweft module\n";
const VERSION_FIELD: Range<usize> = 16..24;
const LENGTH_FIELD: Range<usize> = 24..32;
const MANIFEST_START_FIELD: Range<usize> = 32..40;
const HASH_FIELD: Range<usize> = 40..72;
const HEADER_BYTES: usize = HASH_FIELD.end;

/// The alignment of the package in its library, and of each span in the package. It suits any array on any device.
pub const ALIGNMENT: usize = 256;

/// Writes a package to a file, so that no copy of all its values is ever in memory.
pub struct Writer {
    file: File,
    /// Hashes all that follows the header.
    hasher: blake3::Hasher,
    position: usize,
}

impl Writer {
    /// Starts a package in a new file.
    pub fn create(path: &Path) -> Result<Self> {
        let mut file = File::create_new(path).map_err(cannot_write)?;
        file.write_all(&[0; HEADER_BYTES]).map_err(cannot_write)?;
        let mut writer = Self { file, hasher: blake3::Hasher::new(), position: HEADER_BYTES };
        writer.pad()?;
        Ok(writer)
    }

    /// Where the next span starts.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Writes `bytes`, and gives their place.
    pub fn add(&mut self, bytes: &[u8]) -> Result<Span> {
        let span = self.position..self.position + bytes.len();
        self.append(bytes)?;
        self.pad()?;
        Ok(span)
    }

    /// Writes an array's elements.
    pub fn store(&mut self, array: &HostArray) -> Result<StoredArray> {
        Ok(StoredArray { dtype: array.dtype(), shape: array.shape().to_vec(), span: self.add(array.bytes())? })
    }

    /// Writes the manifest and the header, and maps the finished file.
    pub fn finish(mut self, manifest: &Manifest) -> Result<Mapping> {
        let manifest_start = self.position;
        let json =
            serde_json::to_vec(&encode::manifest(manifest)?).map_err(|error| Error::system(error.to_string()))?;
        self.append(&json)?;

        let mut header = [0; HEADER_BYTES];
        header[..MAGIC.len()].copy_from_slice(MAGIC);
        header[VERSION_FIELD].copy_from_slice(&VERSION.to_le_bytes());
        header[LENGTH_FIELD].copy_from_slice(&(self.position as u64).to_le_bytes());
        header[MANIFEST_START_FIELD].copy_from_slice(&(manifest_start as u64).to_le_bytes());
        header[HASH_FIELD].copy_from_slice(self.hasher.finalize().as_bytes());
        self.file.rewind().map_err(cannot_write)?;
        self.file.write_all(&header).map_err(cannot_write)?;
        Mapping::new(self.file)
    }

    fn pad(&mut self) -> Result<()> {
        let padding = self.position.next_multiple_of(ALIGNMENT) - self.position;
        self.append(&[0; ALIGNMENT][..padding])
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

/// A whole package whose hash is right.
pub struct Package<'a> {
    /// What the package holds.
    pub manifest: Manifest,
    /// All of the package, from its header on.
    pub bytes: &'a [u8],
}

impl<'a> Package<'a> {
    /// Finds the package in a library's file.
    pub fn find(library: &'a [u8]) -> Result<Self> {
        ensure!(!library.starts_with(b"!<arch>\n"), "it is a library for a linker; load the shared one beside it");
        // The system's loader crashes on a library that is cut short.
        ensure!(!is_cut_short(library), "the file is cut short");
        let start = (0..library.len()).step_by(ALIGNMENT).find(|&start| library[start..].starts_with(MAGIC));
        let start = start.ok_or_else(|| Error::invalid("it is not a library that tenweft exported"))?;
        Self::read(&library[start..])
    }

    /// Reads the package that `bytes` start with.
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        let version = number_at(bytes, VERSION_FIELD).ok_or_else(damaged)?;
        if version as u64 > VERSION {
            let message = format!("its format is version {version}, and this release reads up to version {VERSION}");
            return Err(Error::invalid(message).help("update tenweft"));
        }
        let length = number_at(bytes, LENGTH_FIELD).ok_or_else(damaged)?;
        let bytes = bytes.get(..length).ok_or_else(damaged)?;
        let body = bytes.get(HEADER_BYTES..).ok_or_else(damaged)?;
        if blake3::hash(body).as_bytes()[..] != bytes[HASH_FIELD] {
            return Err(damaged());
        }
        let manifest_start = number_at(bytes, MANIFEST_START_FIELD).ok_or_else(damaged)?;
        let json = bytes.get(manifest_start..).ok_or_else(damaged)?;
        let stored = serde_json::from_slice(json)
            .map_err(|error| Error::invalid(format!("its plan cannot be read: {error}")))?;
        Ok(Self { manifest: decode::manifest(stored), bytes })
    }

    /// The symbol of a CPU library's table of kernels. It holds half of the hash, so no other package has the same symbol.
    pub fn table_symbol(&self) -> String {
        let digits: String = self.bytes[HASH_FIELD][..16].iter().map(|byte| format!("{byte:02x}")).collect();
        format!("tenweft_kernels_{digits}")
    }

    /// The bytes that `span` points at.
    pub fn span(&self, span: &Span) -> Result<&'a [u8]> {
        self.bytes.get(span.clone()).ok_or_else(damaged)
    }

    /// A copy of a stored array.
    pub fn array(&self, stored: &StoredArray) -> Result<HostArray> {
        let mut array = HostArray::zeros(&stored.shape, stored.dtype)?;
        let bytes = self.span(&stored.span)?;
        if array.bytes().len() != bytes.len() {
            return Err(damaged());
        }
        array.bytes_mut().copy_from_slice(bytes);
        Ok(array)
    }
}

fn damaged() -> Error {
    Error::invalid("the module in it is damaged")
}

/// The little-endian number in a `field` of `bytes`.
fn number_at(bytes: &[u8], field: Range<usize>) -> Option<usize> {
    let digits = bytes.get(field)?;
    digits.iter().rev().try_fold(0_usize, |value, &byte| value.checked_mul(256)?.checked_add(byte.into()))
}

/// Whether the bytes start as a library of some system does, and lack a part that its header lists.
fn is_cut_short(library: &[u8]) -> bool {
    match object::File::parse(library) {
        Ok(file) => file.segments().any(|segment| segment.data().is_err()),
        Err(_) => matches!(FileKind::parse(library), Ok(FileKind::Elf64 | FileKind::MachO64 | FileKind::Pe64)),
    }
}
