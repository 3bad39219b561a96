//! The one error type of every crate.

use std::fmt;
use std::ops::Range;

/// A result whose error is tenweft's unless stated.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The program, schedule or data is wrong.
    Invalid,
    /// A device, or its compiler, is absent.
    Unavailable,
    /// The system refused: a file, memory, or a compiler that failed.
    System,
}

/// What went wrong, where, and how to fix it if that is evident.
#[derive(Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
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
    /// An error of the kind [`ErrorKind::Invalid`], for operators and layers of your own.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message.into())
    }

    /// Says how to fix it.
    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    /// Puts the name of the operation or file before the message.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Whose fault this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether a device or its compiler is absent, so that a test should skip it.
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

    /// Suggests the candidate nearest to a misspelled name, if one is near.
    pub fn suggest<'a>(self, name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Self {
        let (typed, length) = (name.to_lowercase(), name.chars().count());
        let distances = candidates.into_iter().map(|it| (strsim::damerau_levenshtein(&typed, &it.to_lowercase()), it));
        match distances.min() {
            Some((distance, nearest)) if distance <= length.div_ceil(3) && distance < length => {
                self.help(format!("did you mean `{nearest}`?"))
            }
            _ => self,
        }
    }

    /// Blames a range of a program's text, unless a narrower one is blamed already.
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

    /// Sets the printed position, unless a more exact one is set.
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

/// The same as `Display`, since `fn main() -> Result<()>` and `unwrap` print this one.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// `a, b, c`.
pub fn list<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// `1 input`, `2 inputs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
