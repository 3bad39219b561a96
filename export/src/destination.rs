//! Puts an export's files where the user asked for them. A failure to write a file leaves the file of that name as it was.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tenweft_abi::{Error, Result};
use tenweft_runtime::{Platform, files};

use crate::archive;

/// The files of the library `name`, which lie in the folder of `path`.
pub(crate) struct Destination<'a> {
    path: &'a Path,
    name: &'a str,
    platform: Platform,
}

impl<'a> Destination<'a> {
    /// Makes the folder if it is absent.
    pub fn create(path: &'a Path, name: &'a str, platform: Platform) -> Result<Self> {
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder).map_err(|error| cannot_export(path, &error))?;
        }
        Ok(Self { path, name, platform })
    }

    /// Copies the shared library and any import library from the `workshop`, and gives the shared library's new path.
    pub fn copy_shared_library(&self, workshop: &Path) -> Result<PathBuf> {
        let shared_library = self.platform.shared_library(self.name);
        self.copy(workshop, &shared_library)?;
        if let Some(import_library) = self.platform.import_library(self.name) {
            self.copy(workshop, &import_library)?;
        }
        Ok(self.path.with_file_name(shared_library))
    }

    pub fn write_static_library(&self, objects: &[PathBuf]) -> Result<()> {
        archive::write(&self.static_library(), objects, self.platform)
    }

    pub fn remove_static_library(&self) -> Result<()> {
        let library = self.static_library();
        if library.exists() {
            fs::remove_file(library).map_err(|error| cannot_export(self.path, &error))?;
        }
        Ok(())
    }

    pub fn write_header(&self, header: &str) -> Result<()> {
        self.replace(&format!("{}.h", self.name), header.as_bytes())
    }

    fn static_library(&self) -> PathBuf {
        self.path.with_file_name(self.platform.static_library(self.name))
    }

    fn copy(&self, workshop: &Path, file_name: &str) -> Result<()> {
        let source = fs::File::open(workshop.join(file_name)).map_err(|error| cannot_export(self.path, &error))?;
        self.replace(file_name, source)
    }

    fn replace(&self, file_name: &str, mut contents: impl io::Read) -> Result<()> {
        files::replace(&self.path.with_file_name(file_name), |file| {
            io::copy(&mut contents, file).map_err(|error| Error::system(error.to_string()))?;
            Ok(())
        })
    }
}

pub(crate) fn cannot_export(path: &Path, error: &io::Error) -> Error {
    Error::system(format!("cannot export to {}: {error}", path.display()))
}
