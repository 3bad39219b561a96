//! The arrays that `-i` supplies.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tenweft::Supplied;
use tenweft::prelude::*;
use tenweft_abi::plan::identifier;
use tenweft_abi::{count, ensure};
use tenweft_runtime::files::{self, Stored};

/// By the name that the program would use. An array's elements are read only when it is taken.
pub struct Inputs(BTreeMap<String, Stored>);

/// An array that one of the arguments offers for a name.
struct Offer {
    /// It was given as `NAME=file`.
    is_explicit: bool,
    origin: String,
    stored: Result<Stored>,
}

impl Inputs {
    /// A fault in an array matters only if the program mentions it. `NAME=file` overrides what other files hold.
    pub fn open(arguments: &[OsString], program: &Program) -> Result<Self> {
        let mut offers: BTreeMap<String, Offer> = BTreeMap::new();
        for argument in arguments {
            let (given_name, path) = split(argument);
            let entries = files::open(path)?;
            if let Some(name) = given_name {
                let held = count(entries.len(), "array");
                ensure!(entries.len() == 1, "`{name}=` needs a file with one array, and {} has {held}", path.display());
                if !program.mentions(&identifier(name)) {
                    crate::streams::warn(format!("the program does not use `{name}`"));
                }
            }
            for (stored_name, stored) in entries {
                let name = identifier(given_name.unwrap_or(&stored_name));
                let origin = format!("`{stored_name}` in {}", path.display());
                let is_explicit = given_name.is_some();
                let stored = match offers.get(&name) {
                    Some(other) if other.is_explicit && !is_explicit => continue,
                    Some(other) if other.is_explicit == is_explicit => {
                        Err(Error::invalid(format!("`{name}` is supplied twice: by {}, and by {origin}", other.origin)))
                    }
                    _ => stored,
                };
                offers.insert(name, Offer { is_explicit, origin, stored });
            }
        }
        offers.retain(|name, offer| offer.stored.is_ok() || program.mentions(name));
        offers.into_iter().map(|(name, offer)| Ok((name, offer.stored?))).collect::<Result<_>>().map(Self)
    }

    /// The type of each array, for a program's graph.
    pub fn types(&self) -> impl Iterator<Item = (&str, Supplied<'_>)> {
        self.0.iter().map(|(name, stored)| (name.as_str(), Supplied::of_type(&stored.array_type)))
    }

    /// Loads the array of each tensor, on the host.
    pub fn take<'a>(&mut self, tensors: &'a [Tensor]) -> Result<Vec<(&'a str, NdArray)>> {
        let mut arrays = Vec::new();
        for name in tensors.iter().map(Tensor::name) {
            let stored = self.0.remove(name).ok_or_else(|| self.missing(name))?;
            arrays.push((name, stored.load()?));
        }
        Ok(arrays)
    }

    fn missing(&self, name: &str) -> Error {
        let error = Error::invalid(format!("no array was supplied for the input `{name}`"));
        error.help(format!("add `-i {name}=FILE.npy`")).suggest(name, self.0.keys().map(String::as_str))
    }
}

/// `NAME=path`, unless the whole argument is the path of a file.
fn split(argument: &OsStr) -> (Option<&str>, &Path) {
    let (bytes, whole) = (argument.as_bytes(), Path::new(argument));
    let named = bytes.iter().position(|&byte| byte == b'=').filter(|_| !whole.exists()).and_then(|at| {
        let name = str::from_utf8(&bytes[..at]).ok().filter(|name| !name.contains('/'))?;
        Some((Some(name), Path::new(OsStr::from_bytes(&bytes[at + 1..]))))
    });
    named.unwrap_or((None, whole))
}
