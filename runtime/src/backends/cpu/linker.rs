//! Links objects into a shared library, in each platform's way.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use object::{Object, ObjectSymbol};
use tenweft_abi::{Error, Result};

use crate::os::Platform;

/// A shared library that is to be linked.
pub struct Linkage<'a> {
    /// The name that its files are called after.
    pub name: &'a str,
    /// The objects whose global symbols the library exports.
    pub public_objects: &'a [PathBuf],
    /// The other objects.
    pub private_objects: &'a [PathBuf],
    /// The version of the exported symbols, which only ELF's loader checks.
    pub version: Option<&'a str>,
    /// Code reaches only 2 GiB to its data, so this section of an ELF file is placed after everything else.
    pub large_section: Option<&'a str>,
}

impl Linkage<'_> {
    /// What the compiler is given to link the library. Any scripts that those name are written to `folder`.
    pub(super) fn arguments(&self, platform: Platform, folder: &Path) -> Result<Vec<OsString>> {
        let objects = self.public_objects.iter().chain(self.private_objects);
        let mut arguments: Vec<OsString> = objects.map(OsString::from).collect();
        arguments.extend(platform.linker_flags().iter().map(OsString::from));
        if platform == Platform::Elf {
            arguments.extend(["-pthread", "-ldl"].map(OsString::from));
        }
        for argument in self.arguments_for_linker(platform, folder)? {
            arguments.extend(["-Xlinker".into(), argument]);
        }
        Ok(arguments)
    }

    fn arguments_for_linker(&self, platform: Platform, folder: &Path) -> Result<Vec<OsString>> {
        let file = platform.shared_library(self.name);
        let import_library = || folder.join(platform.import_library(self.name).unwrap_or_default()).into_os_string();
        let exports = || write_script(&folder.join("exports.def"), &self.list_of_exports()?);
        Ok(match platform {
            Platform::Elf => self.elf_arguments(&file, folder)?,
            Platform::Apple => vec!["-install_name".into(), format!("@rpath/{file}").into()],
            Platform::MinGw => vec![exports()?, "--out-implib".into(), import_library()],
            Platform::Msvc => vec![joined("/def:", &exports()?), joined("/implib:", &import_library())],
        })
    }

    fn elf_arguments(&self, file: &str, folder: &Path) -> Result<Vec<OsString>> {
        let mut arguments = vec!["-soname".into(), file.into()];
        if let Some(version) = self.version {
            let script = format!("{version} {{ global: *; }};");
            arguments.extend(["--version-script".into(), write_script(&folder.join("versions"), &script)?]);
        }
        if let Some(section) = self.large_section {
            let output = format!("{section} ALIGN(CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE) : {{ *({section}) }}");
            let script = format!("SECTIONS {{ {output} }} INSERT AFTER .bss;");
            arguments.extend(["--script".into(), write_script(&folder.join("sections"), &script)?]);
        }
        Ok(arguments)
    }

    /// Windows's objects do not say which symbols are visible, so its linkers are given a list.
    fn list_of_exports(&self) -> Result<String> {
        let mut list = "EXPORTS\n".to_owned();
        for path in self.public_objects {
            let unreadable =
                |error: &dyn std::fmt::Display| Error::system(format!("cannot read {}: {error}", path.display()));
            let bytes = fs::read(path).map_err(|error| unreadable(&error))?;
            let object = object::File::parse(&bytes[..]).map_err(|error| unreadable(&error))?;
            for symbol in object.symbols().filter(|symbol| symbol.is_global() && symbol.is_definition()) {
                let name = symbol.name().map_err(|error| unreadable(&error))?;
                // The compiler's own symbols, such as those of constants, start with a dot or an underscore.
                if name.starts_with(|first: char| first.is_ascii_alphabetic()) {
                    // The quotes keep a name from being taken for a keyword, such as `DATA`.
                    list += &format!("\"{name}\"\n");
                }
            }
        }
        Ok(list)
    }
}

/// Writes a script for the linker, and gives its path.
fn write_script(path: &Path, script: &str) -> Result<OsString> {
    fs::write(path, script).map_err(|error| Error::system(format!("cannot write {}: {error}", path.display())))?;
    Ok(path.into())
}

fn joined(flag: &str, path: &OsStr) -> OsString {
    [OsStr::new(flag), path].into_iter().collect()
}
