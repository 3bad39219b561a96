//! The sizes of dimensions: numbers, or expressions of run-time sizes.
//!
//! A size also carries the conditions under which it makes sense. To add tensors of lengths `m` and `n`, an operator
//! gives its result the length `same_size(m, n)`, which is `m` with the [`Requirement`] `min(m - n, n - m) >= 0`. Each
//! stage keeps the requirements of its shape, and the runtime checks them all before a call.

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};
use std::sync::Arc;

use tenweft_abi::{Error, Result};

use crate::index::{Atom, Facts, Index, Int, NamedSize};

/// Each size up to this one wants a register tile of its own.
const MAX_EXACT_HINT: Int = 8;
/// The rules choose nothing else for a larger size, and their steps could overflow.
const MAX_HINT: usize = 1 << 24;

/// The size of a dimension: a number, a run-time size from [`var`], or arithmetic on those. On sizes, `/` rounds down.
#[derive(Clone)]
pub struct Size {
    index: Index,
    /// The conditions that are passed on to each stage that is defined with this size.
    pub(crate) requirements: Arc<[Requirement]>,
}

/// A condition on run-time sizes, which is checked before each call.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Requirement {
    /// The condition holds where this index is at least 0.
    pub slack: Index,
    /// What a call that breaks the condition fails with.
    pub message: String,
}

/// A size that is known only when a module is called. Sizes with the same name are the same size.
pub fn var(name: &str) -> Size {
    Index::size(name).into()
}

/// Like [`var`], for a size that is expected to be about `hint`. A module serves every size, and is fastest near that one.
pub fn var_with_hint(name: &str, hint: usize) -> Size {
    // An empty array takes no time, so it says nothing of the calls that do.
    let hint = (hint > 0).then(|| rounded_hint(hint.min(MAX_HINT) as Int));
    Index::from(Atom::Size(NamedSize { name: name.into(), hint })).into()
}

/// A large hint becomes the nearest power of two, so that similar hints share one build in the cache.
fn rounded_hint(hint: Int) -> Int {
    if hint <= MAX_EXACT_HINT { hint } else { 1 << (hint + hint / 3).ilog2() }
}

/// The size that `a` and `b` both are, or an error with `message` if they differ.
///
/// If the answer depends on run-time sizes, each call checks it for any tensor that is defined with the result.
pub fn same_size(a: &Size, b: &Size, message: impl FnOnce() -> String) -> Result<Size> {
    let known = if b.as_usize().is_some() { b } else { a };
    let slack = a.join(b, |a, b| (a - b).lesser(b - a));
    known.checked_with(&slack).requiring(&slack, message)
}

impl Size {
    /// The size as a number, or `None` if it depends on a run-time size or is negative.
    pub fn as_usize(&self) -> Option<usize> {
        usize::try_from(self.index.as_constant()?).ok()
    }

    /// The size that `combine` makes of both indices, with the requirements of both sizes.
    fn join(&self, other: &Size, combine: impl FnOnce(&Index, &Index) -> Index) -> Size {
        let new = other.requirements.iter().filter(|requirement| !self.requirements.contains(requirement));
        Size {
            index: combine(&self.index, &other.index),
            requirements: self.requirements.iter().chain(new).cloned().collect(),
        }
    }
}

// For tenweft's own crates.
#[doc(hidden)]
impl Size {
    pub fn index(&self) -> &Index {
        &self.index
    }

    /// The name of the size, if it is one run-time size and nothing else.
    pub fn name(&self) -> Option<&Arc<str>> {
        if let Atom::Size(size) = self.index.as_atom()? { Some(&size.name) } else { None }
    }

    /// This size, on the condition that `slack` is not negative: an error now, or a check before each call.
    pub fn requiring(&self, slack: &Size, message: impl FnOnce() -> String) -> Result<Size> {
        match Facts::default().decide(&slack.index) {
            Some(true) => Ok(self.clone()),
            Some(false) => Err(Error::invalid(message())),
            None => {
                let requirement = Requirement { slack: slack.index.clone(), message: message() };
                Ok(self.checked_with(&Size { index: 0.into(), requirements: [requirement].into() }))
            }
        }
    }

    /// This size, with the requirements that `other` carries as well.
    pub fn checked_with(&self, other: &Size) -> Size {
        self.join(other, |index, _| index.clone())
    }

    pub fn at_least(&self, least: impl Into<Size>) -> Size {
        self.join(&least.into(), |index, least| Facts::default().simplify(&index.greater(least)))
    }

    pub fn at_most(&self, most: impl Into<Size>) -> Size {
        self.join(&most.into(), |index, most| Facts::default().simplify(&index.lesser(most)))
    }

    /// The quotient of a division that must leave no remainder.
    pub fn divided_evenly(&self, divisor: &Size, message: impl FnOnce() -> String) -> Result<Size> {
        let quotient = self.join(divisor, |a, b| a.exact_div(b).unwrap_or_else(|| a.floor_div(b)));
        quotient.requiring(&(&quotient * divisor - self), message)
    }
}

macro_rules! conversions {
    ($($type:ty),+) => {$(
        impl From<$type> for Size {
            fn from(value: $type) -> Self {
                Index::from(value).into()
            }
        }
    )+};
}

conversions!(usize, i32, i64);

#[doc(hidden)]
impl From<&Index> for Size {
    fn from(index: &Index) -> Self {
        index.clone().into()
    }
}

#[doc(hidden)]
impl From<Index> for Size {
    fn from(index: Index) -> Self {
        Self { index, requirements: Arc::default() }
    }
}

impl From<&Size> for Size {
    fn from(size: &Size) -> Self {
        size.clone()
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $combine:expr;)+) => {$(
        impl<T: Into<Size>> $trait<T> for &Size {
            type Output = Size;
            fn $method(self, other: T) -> Size { self.join(&other.into(), $combine) }
        }

        impl<T: Into<Size>> $trait<T> for Size {
            type Output = Size;
            fn $method(self, other: T) -> Size { (&self).$method(other) }
        }
    )+};
}

arithmetic! {
    Add add |a, b| a + b;
    Sub sub |a, b| a - b;
    Mul mul |a, b| a * b;
    Div div |a, b| a.floor_div(b);
}

/// Two sizes are equal if they are the same expression, whatever checks they carry.
impl PartialEq for Size {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index
    }
}

impl Eq for Size {}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.index.fmt(f)
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
