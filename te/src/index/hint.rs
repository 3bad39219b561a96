//! Hints: the values that run-time sizes are expected to have.
//!
//! A hint only steers choices of speed. It is no part of a size's identity, so no proof and no check can rely on it.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Atom, Index, Int};

/// A run-time size that a call reads off its arrays. Two such sizes compare by their names alone.
#[derive(Clone)]
pub struct NamedSize {
    /// The name that the user gave.
    pub name: Arc<str>,
    /// The value that the size is expected to have.
    pub hint: Option<Int>,
}

impl Atom {
    fn hint(&self) -> Option<Int> {
        match self {
            Self::Size(size) => size.hint,
            Self::Derived(size) => size.hint,
            _ => None,
        }
    }
}

impl Index {
    /// The value with each run-time size at its hint, or at `guess` if it has none. The index must have no variables.
    pub fn expected(&self, guess: Int) -> Int {
        let expected = |atom: &Atom| atom.size_name().map(|_| atom.hint().unwrap_or(guess).into());
        self.as_constant().unwrap_or_else(|| self.map_leaves(&expected).constant())
    }

    /// Whether some run-time size of the index has no hint.
    pub fn is_guessed(&self) -> bool {
        self.any_atom(&mut |atom| atom.size_name().is_some() && atom.hint().is_none())
    }

    /// The hint of the index, if all of its run-time sizes have one.
    pub fn hint(&self) -> Option<Int> {
        if self.is_guessed() { None } else { Some(self.expected(0)) }
    }
}

impl PartialEq for NamedSize {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for NamedSize {}

impl PartialOrd for NamedSize {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for NamedSize {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name.cmp(&other.name)
    }
}

impl Hash for NamedSize {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
