//! C identifiers for users' names.

use rustc_hash::FxHashSet;

/// Letters, digits and underscores, starting with a letter.
pub(crate) fn sanitized(name: &str) -> String {
    let plain: String = name.chars().take(40).map(|it| if it.is_ascii_alphanumeric() { it } else { '_' }).collect();
    if plain.starts_with(|first: char| first.is_ascii_alphabetic()) { plain } else { format!("x{plain}") }
}

/// Hands out distinct identifiers. Each ends in `_` or `_N`, as no keyword, macro or support routine does.
#[derive(Default)]
pub(crate) struct Names(FxHashSet<String>);

impl Names {
    pub fn fresh(&mut self, name: &str) -> String {
        let stem = sanitized(name);
        let mut candidates = std::iter::once(format!("{stem}_")).chain((2..).map(|number| format!("{stem}_{number}")));
        candidates.find(|identifier| self.0.insert(identifier.clone())).unwrap_or(stem)
    }
}
