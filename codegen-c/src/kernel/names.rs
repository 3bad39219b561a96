//! Makes identifiers of users' names, so that generated source keeps those names and none of them is read as code.

use rustc_hash::FxHashSet;

/// An identifier keeps this many characters of a name.
const MAX_CHARS: usize = 40;

/// The name in letters, digits and underscores, starting with a letter.
pub(super) fn sanitized(name: &str) -> String {
    let plain = |character: char| if character.is_ascii_alphanumeric() { character } else { '_' };
    let stem: String = name.chars().take(MAX_CHARS).map(plain).collect();
    if stem.starts_with(|first: char| first.is_ascii_alphabetic()) { stem } else { format!("x{stem}") }
}

/// Hands out distinct identifiers. Each ends in `_` or `_N`, as no keyword, macro or support routine does.
#[derive(Default)]
pub(super) struct Names {
    taken: FxHashSet<String>,
}

impl Names {
    pub fn fresh(&mut self, name: &str) -> String {
        let stem = sanitized(name);
        let mut identifier = format!("{stem}_");
        let mut number = 1;
        while !self.taken.insert(identifier.clone()) {
            number += 1;
            identifier = format!("{stem}_{number}");
        }
        identifier
    }
}
