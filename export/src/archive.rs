//! Writes a static library. That needs no `ar`, of which a cross-compiler would have to have its own.

use std::path::{Path, PathBuf};

use ar_archive_writer::{ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember, write_archive_to_stream};
use tenweft_abi::{Error, Result};
use tenweft_runtime::package::Mapping;
use tenweft_runtime::{Platform, files};

/// Replaces the file at `path`. A failure leaves an existing file as it was.
pub(crate) fn write(path: &Path, objects: &[PathBuf], platform: Platform) -> Result<()> {
    let mappings: Vec<Mapping> =
        objects.iter().map(|object| Mapping::of_temporary_file(object)).collect::<Result<_>>()?;
    let mut members = Vec::new();
    for (number, mapping) in mappings.iter().enumerate() {
        members.push(NewArchiveMember::new(mapping.bytes(), &DEFAULT_OBJECT_READER, format!("{number}.o")));
    }
    let kind = match platform {
        Platform::Elf | Platform::MinGw => ArchiveKind::Gnu,
        Platform::Apple => ArchiveKind::Darwin,
        Platform::Msvc => ArchiveKind::Coff,
    };
    files::replace(path, |file| {
        write_archive_to_stream(file, &members, kind, false, None).map_err(|error| Error::system(error.to_string()))
    })
}
