//! Matches the names of stored arrays to a program's params.

use std::collections::HashMap;

use super::signature::Signature;
use crate::{Error, Result, bail};

/// How a program spells a stored name: `fc1.weight` is `fc1_weight`, and `0.weight` is `_0_weight`.
pub fn identifier(stored: &str) -> String {
    let mut spelling = String::new();
    if stored.starts_with(char::is_numeric) {
        spelling.push('_');
    }
    for character in stored.chars() {
        spelling.push(if character.is_alphanumeric() { character } else { '_' });
    }
    spelling
}

impl Signature {
    /// The arrays for the params, in order, picked by name from `given`. Other arrays are ignored.
    pub fn pick_params<'a, A>(&self, given: &[(&str, &'a A)]) -> Result<Vec<&'a A>> {
        let names: Vec<&str> = given.iter().map(|&(name, _)| name).collect();
        let stored = StoredNames::new(&names);
        let mut arrays = Vec::new();
        for param in &self.params {
            let (_, array) = given[stored.find(&param.name)?];
            arrays.push(array);
        }
        Ok(arrays)
    }
}

struct StoredNames<'a> {
    names: &'a [&'a str],
    /// The positions of the names that have each [`identifier`].
    by_spelling: HashMap<String, Vec<usize>>,
}

impl<'a> StoredNames<'a> {
    fn new(names: &'a [&'a str]) -> Self {
        let mut by_spelling: HashMap<String, Vec<usize>> = HashMap::new();
        for (position, name) in names.iter().enumerate() {
            by_spelling.entry(identifier(name)).or_default().push(position);
        }
        Self { names, by_spelling }
    }

    /// The position of the last name that equals `param`, or else of the only name that is spelled like it.
    fn find(&self, param: &str) -> Result<usize> {
        let spelling = identifier(param);
        let alike = self.by_spelling.get(&spelling).map_or(&[][..], Vec::as_slice);
        if let Some(&position) = alike.iter().rfind(|&&position| self.names[position] == param) {
            return Ok(position);
        }
        // A param whose name has punctuation takes only the array of that very name.
        let is_plain = spelling.ends_with(param);
        match *alike {
            [position] if is_plain => Ok(position),
            [first, second, ..] if is_plain => {
                bail!("param `{param}` could be `{}` or `{}`", self.names[first], self.names[second])
            }
            _ => {
                let error = Error::invalid(format!("no array was given for param `{param}`"));
                Err(error.suggest(param, self.names.iter().copied()))
            }
        }
    }
}
