//! The text of a program or a trace, and errors that point into it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, Result, bail, ensure};

const MAX_BYTES: usize = 16 << 20;
/// The characters shown on each side of an error. A generated program may be one line of megabytes.
const EXCERPT_CHARS: usize = 60;

/// Text with plain line ends, and the name that errors give it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Source {
    name: String,
    text: String,
}

impl Source {
    /// Drops a byte-order mark.
    pub fn new(name: &str, text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_BYTES, "{name}: the text may not be longer than 16 MiB");
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { name: name.to_owned(), text })
    }

    /// Reads UTF-8 or UTF-16.
    pub fn read(path: &Path) -> Result<Self> {
        let (name, mut bytes) = (path.display().to_string(), Vec::new());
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
        let wide = |unit: fn([u8; 2]) -> u16| {
            String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
        };
        // Bytes of another encoding do no harm in a comment. Anywhere else the lexer points at them.
        let text = match bytes {
            [0xff, 0xfe, ..] | [1..=255, 0, ..] => wide(u16::from_le_bytes),
            [0xfe, 0xff, ..] | [0, 1..=255, ..] => wide(u16::from_be_bytes),
            _ => String::from_utf8_lossy(bytes).into_owned(),
        };
        text.trim_start_matches('\u{feff}').to_owned()
    }

    /// What spans refer to.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Appends a line.
    pub fn push_line(&mut self, line: &str) {
        self.text.extend([line, "\n"]);
    }

    /// The error, with the line that it blames and carets under the place.
    pub fn locate(&self, error: Error) -> Error {
        let Some(span) = error.span() else { return error.with_place(&self.name) };
        let (before, after) = self.text.split_at(span.start);
        let before: Vec<char> = before.rsplit('\n').next().unwrap_or_default().chars().collect();
        let after = after.split('\n').next().unwrap_or_default();
        let line = 1 + self.text[..span.start].matches('\n').count();

        let skipped = before.len().saturating_sub(EXCERPT_CHARS);
        let lead: String =
            if skipped > 0 { "..." } else { "" }.chars().chain(before[skipped..].iter().copied()).collect();
        let blamed = after[..span.len().min(after.len())].chars().count().clamp(1, EXCERPT_CHARS);
        let mut rest: String = after.chars().take(blamed + EXCERPT_CHARS).collect();
        rest.push_str(if rest.len() < after.len() { "..." } else { "" });
        let excerpt = format!("{lead}{rest}").replace(char::is_control, " ");
        let (gutter, carets) =
            (" ".repeat(line.to_string().len()), " ".repeat(lead.chars().count()) + &"^".repeat(blamed));
        error.with_place(format!(
            "{}:{line}:{}\n{gutter} |\n{line} | {excerpt}\n{gutter} | {carets}",
            self.name,
            before.len() + 1
        ))
    }
}
