//! The text of a program or a trace, and errors that point into that text.
//!
//! ```text
//!  --> model.te:2:5
//!   |
//! 2 | y = rleu(x)
//!   |     ^^^^
//! ```

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use crate::{Error, Result, bail, ensure};

const MAX_BYTES: usize = 16 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';
/// The characters shown on each side of an error. A generated program may be one line of megabytes.
const EXCERPT_CHARS: usize = 60;

/// A text whose lines all end in `\n`, and the name that errors give the text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Source {
    name: String,
    text: String,
}

impl Source {
    /// Takes a text of up to 16 MiB. Its byte-order mark is dropped, and its line ends are made plain.
    pub fn new(name: &str, text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_BYTES, "{name}: the text may not be longer than 16 MiB");
        let text = text.trim_start_matches(BYTE_ORDER_MARK).replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { name: name.to_owned(), text })
    }

    /// Reads a file in UTF-8 or UTF-16.
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|error| Error::system(format!("cannot read {name}: {error}")))?;
        ensure!(bytes.len() <= MAX_BYTES, "{name}: the text may not be longer than 16 MiB");
        let text = Self::decode(&bytes);
        if text.contains('\0') {
            bail!("{name} is not a text file");
        }
        Self::new(&name, &text)
    }

    /// The text of UTF-8 or UTF-16 bytes, without a byte-order mark.
    pub fn decode(bytes: &[u8]) -> String {
        // UTF-16 starts with a byte-order mark, or else has a zero byte in its first character.
        let text = match bytes {
            [0xff, 0xfe, ..] | [1..=255, 0, ..] => decode_utf16(bytes, u16::from_le_bytes),
            [0xfe, 0xff, ..] | [0, 1..=255, ..] => decode_utf16(bytes, u16::from_be_bytes),
            // Bytes of another encoding do no harm in a comment. Anywhere else the lexer points at them.
            _ => String::from_utf8_lossy(bytes).into_owned(),
        };
        text.trim_start_matches(BYTE_ORDER_MARK).to_owned()
    }

    /// The text, into which the spans of errors count bytes.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Appends a line to the text.
    pub fn push_line(&mut self, line: &str) {
        self.text.extend([line, "\n"]);
    }

    /// The error, with its place in the text: the line that the error blames, and carets under the blamed part.
    pub fn locate(&self, error: Error) -> Error {
        let place = self.place(error.span());
        error.with_place(place)
    }

    /// The position of `span` and an excerpt with carets, or without a span only the name of the text.
    pub fn place(&self, span: Option<Range<usize>>) -> String {
        let Some(span) = span else { return self.name.clone() };
        let (text_before, text_after) = self.text.split_at(span.start);
        let line_before = text_before.rsplit('\n').next().unwrap_or_default();
        let line_after = text_after.split('\n').next().unwrap_or_default();
        let line_number = 1 + text_before.matches('\n').count();
        let column = 1 + line_before.chars().count();

        let blamed_chars = line_after[..span.len().min(line_after.len())].chars().count().clamp(1, EXCERPT_CHARS);
        let lead = last_chars(line_before, EXCERPT_CHARS);
        let rest = first_chars(line_after, blamed_chars + EXCERPT_CHARS);
        let excerpt = format!("{lead}{rest}").replace(char::is_control, " ");
        let carets = " ".repeat(lead.chars().count()) + &"^".repeat(blamed_chars);
        let gutter = " ".repeat(line_number.to_string().len());
        let position = format!("{}:{line_number}:{column}", self.name);
        format!("{position}\n{gutter} |\n{line_number} | {excerpt}\n{gutter} | {carets}")
    }
}

fn decode_utf16(bytes: &[u8], to_unit: fn([u8; 2]) -> u16) -> String {
    let (pairs, _) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(to_unit).collect();
    String::from_utf16_lossy(&units)
}

/// The first `limit` characters of `text`, followed by `...` if there are more.
fn first_chars(text: &str, limit: usize) -> String {
    let start: String = text.chars().take(limit).collect();
    if start.len() < text.len() { format!("{start}...") } else { start }
}

/// The last `limit` characters of `text`, after `...` if there are more.
fn last_chars(text: &str, limit: usize) -> String {
    let skipped = text.chars().count().saturating_sub(limit);
    let end: String = text.chars().skip(skipped).collect();
    if skipped > 0 { format!("...{end}") } else { end }
}
