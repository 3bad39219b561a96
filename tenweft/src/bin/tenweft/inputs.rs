//! The arrays that `-i` supplies.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;

use clap_lex::OsStrExt;
use tenweft::Supplied;
use tenweft::ndarray::arr0;
use tenweft::prelude::*;
use tenweft_abi::plan::{ArrayType, identifier};
use tenweft_abi::{HostArray, count, ensure};
use tenweft_runtime::files::{self, Stored};

use crate::source::Source;

/// The arrays, by the names that the program would use. An array's elements are read only when the array is taken.
pub struct Inputs(BTreeMap<String, Stored>);

/// An array that one of the arguments offers for a name.
struct Offer {
    /// Whether the argument had the form `NAME=file`.
    is_explicit: bool,
    /// Where the array comes from, for error messages.
    origin: String,
    stored: Result<Stored>,
}

impl Inputs {
    /// Opens the files. `NAME=7` gives one `i64`, as a size needs. `NAME=file` overrides an array of that
    /// name in another file. A fault in an array matters only if the program mentions the array.
    pub fn open(arguments: &[OsString], source: &Source) -> Result<Self> {
        let mut offers = BTreeMap::new();
        for argument in arguments {
            let (given_name, path) = split_name(argument);
            let number = if given_name.is_some() { number_in_place_of(path)? } else { None };
            let file_arrays = match number {
                Some(number) => vec![(number.to_string(), Ok(Stored::of_array(NdArray::from_ndarray(&arr0(number))?)))],
                None => files::open(path)?,
            };
            if let Some(name) = given_name {
                let held = count(file_arrays.len(), "array");
                ensure!(
                    file_arrays.len() == 1,
                    "`{name}=` needs a file with one array, and {} has {held}",
                    path.display()
                );
                if !source.name_for(name).1 {
                    crate::streams::warn(format!("the program does not use `{name}`"));
                }
            }
            for (stored_name, stored) in file_arrays {
                let (name, _) = source.name_for(given_name.unwrap_or(&stored_name));
                let origin = format!("`{stored_name}` in {}", path.display());
                add_offer(&mut offers, name, Offer { is_explicit: given_name.is_some(), origin, stored });
            }
        }

        let mut arrays = BTreeMap::new();
        for (name, offer) in offers {
            if offer.stored.is_ok() || source.name_for(&name).1 {
                arrays.insert(name, offer.stored?);
            }
        }
        Ok(Self(arrays))
    }

    /// The type of each array, for a program's graph.
    pub fn types(&self) -> impl Iterator<Item = (&str, Supplied<'_>)> {
        self.0.iter().map(|(name, stored)| (name.as_str(), Supplied::of_typical_type(&stored.array_type)))
    }

    pub fn array_type(&self, name: &str) -> Option<(DType, Vec<usize>)> {
        let ArrayType(dtype, shape) = &self.0.get(name)?.array_type;
        Some((*dtype, shape.clone()))
    }

    pub fn insert(&mut self, name: &str, array: NdArray) {
        self.0.insert(name.to_owned(), Stored::of_array(array));
    }

    /// Loads the array called `name`, if there is one.
    pub fn remove(&mut self, name: &str) -> Result<Option<NdArray>> {
        self.0.remove(name).map(Stored::load).transpose()
    }

    /// The elements of an array, which can still be taken afterwards.
    pub fn read(&mut self, name: &str) -> Result<Arc<HostArray>> {
        let array = self.remove(name)?.ok_or_else(|| self.missing(name))?;
        let elements = array.host()?;
        self.insert(name, array);
        Ok(elements)
    }

    /// Loads the array of each tensor, on the host.
    pub fn take<'a>(&mut self, tensors: &'a [Tensor]) -> Result<Vec<(&'a str, NdArray)>> {
        let mut arrays = Vec::new();
        for name in tensors.iter().map(Tensor::name) {
            arrays.push((name, self.remove(name)?.ok_or_else(|| self.missing(name))?));
        }
        Ok(arrays)
    }

    fn missing(&self, name: &str) -> Error {
        let error = Error::invalid(format!("no array was supplied for the input `{name}`"));
        let spelling = identifier(name);
        error
            .help(format!("add `-i {spelling}=FILE.npy`, or if it is a size `-i {spelling}=7`"))
            .suggest(name, self.0.keys().map(String::as_str))
    }
}

/// Adds an offer, unless an explicit offer overrides it. Two offers of the same kind for one name are a fault.
fn add_offer(offers: &mut BTreeMap<String, Offer>, name: String, mut offer: Offer) {
    if let Some(earlier) = offers.get(&name) {
        if earlier.is_explicit && !offer.is_explicit {
            return;
        }
        if earlier.is_explicit == offer.is_explicit {
            let message = format!("`{name}` is supplied twice: by {}, and by {}", earlier.origin, offer.origin);
            offer.stored = Err(Error::invalid(message));
        }
    }
    offers.insert(name, offer);
}

/// The number that was given in place of a file, if any.
fn number_in_place_of(path: &Path) -> Result<Option<i64>> {
    let text = path.to_string_lossy();
    if path.exists() || text.parse::<f64>().is_err() {
        return Ok(None);
    }
    let error = || Error::invalid(format!("`-i` takes a file or an i64, and {text} is neither"));
    text.parse().map(Some).map_err(|_| error().help("save the number as a .npy file, or write it in the program"))
}

/// Splits `NAME=path` into the name and the path, unless the whole argument is the path of a file.
fn split_name(argument: &OsStr) -> (Option<&str>, &Path) {
    let whole = Path::new(argument);
    if let Some((name, path)) = argument.split_once("=")
        && !whole.exists()
        && let Some(name) = name.to_str()
        && !name.contains(std::path::is_separator)
    {
        return (Some(name), Path::new(path));
    }
    (None, whole)
}
