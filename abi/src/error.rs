//! The one error type of every crate, and helpers that word its messages.
//!
//! An error prints as its message, then the place that it blames, and then any advice:
//!
//! ```text
//! `x` is read out of bounds: the index reaches 8, and its shape is [8]
//!  --> src/main.rs:12:40
//!   = help: use a smaller extent, or guard the read with `.when`
//! ```

use std::fmt;
use std::ops::Range;

/// A result whose error type is tenweft's [`Error`], unless another type is stated.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The program, schedule or data is wrong.
    Invalid,
    /// A device, or its compiler, is absent.
    Unavailable,
    /// The system refused a request, as when a file cannot be read, memory runs out, or a compiler fails.
    System,
}

/// An error, which says what went wrong and where, and how to fix the problem if that is evident.
#[derive(Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// The bytes of a program's text that are to blame. [`Source::locate`](crate::Source::locate) turns them into a
    /// place.
    span: Option<Range<usize>>,
    place: Option<String>,
    help: Option<String>,
}

/// Returns an [`ErrorKind::Invalid`] error with a formatted message.
#[macro_export]
macro_rules! bail {
    ($($message:tt)+) => { return Err($crate::Error::invalid(format!($($message)+))) };
}

/// Calls [`bail!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => { if !$condition { $crate::bail!($($message)+) } };
}

impl Error {
    /// Makes an error of the kind [`ErrorKind::Invalid`], for operators and layers of your own.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message.into())
    }

    /// Adds advice on how to fix the problem, in place of any earlier advice.
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Puts `context`, such as the name of an operation or a file, before the message.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// The kind of the error, which says whose fault the error is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the error is that a device or its compiler is absent, so that a test should skip that device.
    pub fn is_unavailable(&self) -> bool {
        self.0.kind == ErrorKind::Unavailable
    }
}

// For tenweft's own crates.
#[doc(hidden)]
impl Error {
    fn new(kind: ErrorKind, message: String) -> Self {
        Self(Box::new(Details { kind, message, span: None, place: None, help: None }))
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message.into())
    }

    pub fn system(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::System, message.into())
    }

    /// Suggests the candidate nearest to a misspelled name, if that takes edits to at most a third of the name.
    pub fn suggest<'a>(self, name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Self {
        let typed = name.to_lowercase();
        let length = name.chars().count();
        let distance_to = |candidate: &str| strsim::damerau_levenshtein(&typed, &candidate.to_lowercase());
        let distances = candidates.into_iter().map(|candidate| (distance_to(candidate), candidate));
        match distances.min() {
            Some((distance, nearest)) if distance <= length.div_ceil(3) && distance < length => {
                self.help(format!("did you mean `{nearest}`?"))
            }
            _ => self,
        }
    }

    /// Blames a range of a program's text, unless a range is blamed already. The first range is the narrowest.
    pub fn with_span(mut self, span: Range<usize>) -> Self {
        self.0.span.get_or_insert(span);
        self
    }

    pub fn span(&self) -> Option<Range<usize>> {
        self.0.span.clone()
    }

    /// Sets the printed position: `file:line:column`, and any excerpt below it.
    pub fn with_place(mut self, place: impl fmt::Display) -> Self {
        self.0.place = Some(place.to_string());
        self
    }

    /// Sets the printed position, unless a position is set already. The first position is the most exact.
    pub fn or_place(self, place: impl fmt::Display) -> Self {
        if self.0.place.is_some() { self } else { self.with_place(place) }
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(place) = &self.place {
            write!(f, "\n --> {place}")?;
        }
        if let Some(help) = &self.help {
            write!(f, "\n  = help: {help}")?;
        }
        Ok(())
    }
}

/// This is the same as `Display`, since `fn main() -> Result<()>` and `unwrap` print an error with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Joins values with commas, as in `a, b, c`.
pub fn list<T: fmt::Display>(values: impl IntoIterator<Item = T>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(", ")
}

/// A number with a noun in the singular or the plural, as in `1 input` and `2 inputs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
