//! NumPy's `.npz` files: zip archives of `.npy` files.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom, Write};
use std::rc::Rc;

use tenweft_abi::{Error, Result};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::numpy::{self, Layout};
use super::stored::{Entry, Stored, io_error};
use crate::array::NdArray;

/// The arrays of an archive share its open file.
type Archive = Rc<RefCell<ZipArchive<BufReader<File>>>>;

fn damaged(error: ZipError) -> Error {
    Error::invalid(format!("not a whole .npz file: {error}"))
}

pub(super) fn open(reader: BufReader<File>) -> Result<Vec<Entry>> {
    let archive: Archive = Rc::new(RefCell::new(ZipArchive::new(reader).map_err(damaged)?));
    let mut members = archive.borrow_mut();
    let mut entries = Vec::new();
    for position in 0..members.len() {
        let mut member = members.by_index(position).map_err(damaged)?;
        let Some(name) = String::from_utf8_lossy(member.name_raw()).strip_suffix(".npy").map(str::to_owned) else {
            continue;
        };
        let size = member.size();
        let archive = archive.clone();
        let stored = |layout: Layout| Stored::new(layout.dtype, &layout.shape, move || load(&archive, position));
        entries.push((name, Layout::read(&mut member, size).map(stored)));
    }
    Ok(entries)
}

fn load(archive: &Archive, position: usize) -> Result<NdArray> {
    let mut members = archive.borrow_mut();
    let mut member = members.by_index(position).map_err(damaged)?;
    let size = member.size();
    Layout::read(&mut member, size)?.read_elements(&mut member)
}

pub(super) fn write(writer: impl Write + Seek, arrays: &[(&str, &NdArray)]) -> Result<()> {
    let mut writer = DeferringErrors { inner: writer, position: 0, end: 0, error: None };
    let mut archive = ZipWriter::new(&mut writer);
    for (name, array) in arrays {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        archive.start_file(format!("{name}.npy"), options).map_err(io_error)?;
        numpy::write(&mut archive, array)?;
    }
    archive.finish().map_err(io_error)?;
    match writer.error {
        Some(error) => Err(io_error(error)),
        None => Ok(()),
    }
}

/// Keeps the first error to itself, and discards what follows. A `ZipWriter` that meets an error prints to stderr.
struct DeferringErrors<W> {
    inner: W,
    /// Where the writer would be, and where the file would end, if nothing had failed.
    position: u64,
    end: u64,
    error: Option<io::Error>,
}

impl<W> DeferringErrors<W> {
    fn attempt<T>(&mut self, operation: impl FnOnce(&mut W) -> io::Result<T>) {
        if self.error.is_none() {
            self.error = operation(&mut self.inner).err();
        }
    }
}

impl<W: Write> Write for DeferringErrors<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|inner| inner.write_all(bytes));
        self.position += bytes.len() as u64;
        self.end = self.end.max(self.position);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(Write::flush);
        Ok(())
    }
}

impl<W: Seek> Seek for DeferringErrors<W> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        self.attempt(|inner| inner.seek(target));
        self.position = match target {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(step) => self.position.saturating_add_signed(step),
            SeekFrom::End(step) => self.end.saturating_add_signed(step),
        };
        Ok(self.position)
    }
}
