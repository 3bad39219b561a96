//! The arrays that `-i` supplies.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tenweft::prelude::*;
use tenweft_abi::plan::identifier;
use tenweft_abi::{bail, count};
use tenweft_runtime::files;

/// By the name that the program would use.
pub struct Inputs(BTreeMap<String, NdArray>);

impl Inputs {
    /// A fault in an array matters only if the program mentions it. `NAME=file` overrides what other files hold.
    pub fn load(arguments: &[OsString], program: &Program) -> Result<Self> {
        // For each name: whether it was given by `NAME=`, where it is from, and the array.
        let mut found: BTreeMap<String, (bool, String, Result<NdArray>)> = BTreeMap::new();
        for argument in arguments {
            let (given_name, path) = split(argument);
            let entries = files::load(path)?;
            if let Some(name) = given_name.filter(|_| entries.len() != 1) {
                bail!(
                    "`{name}=` needs a file with one array, and {} has {}",
                    path.display(),
                    count(entries.len(), "array")
                );
            }
            if let Some(name) = given_name.filter(|name| !program.mentions(&identifier(name))) {
                crate::streams::warn(format!("the program does not use `{name}`"));
            }
            for (stored, array) in entries {
                let (name, origin) =
                    (identifier(given_name.unwrap_or(&stored)), format!("`{stored}` in {}", path.display()));
                let array = match found.get(&name) {
                    Some((true, ..)) if given_name.is_none() => continue,
                    Some((is_explicit, other, _)) if *is_explicit == given_name.is_some() => {
                        Err(Error::invalid(format!("`{name}` is supplied twice: by {other}, and by {origin}")))
                    }
                    _ => array.map(NdArray::from_host),
                };
                found.insert(name, (given_name.is_some(), origin, array));
            }
        }
        let needed = found.into_iter().filter(|(name, (.., array))| array.is_ok() || program.mentions(name));
        needed.map(|(name, (.., array))| Ok((name, array?))).collect::<Result<_>>().map(Self)
    }

    pub fn named(&self) -> impl Iterator<Item = (&String, &NdArray)> {
        self.0.iter()
    }

    /// The array for each tensor, on `device`.
    pub fn into_arguments(mut self, tensors: &[Tensor], device: &Device) -> Result<Vec<NdArray>> {
        self.check(tensors)?;
        tensors.iter().filter_map(|tensor| self.0.remove(tensor.name())).map(|array| array.moved_to(device)).collect()
    }

    /// Checks that there is an array for each tensor.
    pub fn check(&self, tensors: &[Tensor]) -> Result<()> {
        let missing = |name: &str| {
            let error = Error::invalid(format!("no array was supplied for the input `{name}`"));
            error.help(format!("add `-i {name}=FILE.npy`")).suggest(name, self.0.keys().map(String::as_str))
        };
        tensors
            .iter()
            .find(|tensor| !self.0.contains_key(tensor.name()))
            .map_or(Ok(()), |tensor| Err(missing(tensor.name())))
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
