//! Writes to stdout and stderr, either of which may be full or closed. `println!` and `eprintln!` would then panic.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use tenweft::{Error, Result};

/// Prints a command's result.
pub fn print(text: &str) -> Result<()> {
    finish_printing(io::stdout().write_all(text.as_bytes()))
}

/// Flushes stdout after something was `written` there. A closed pipe is no fault: a reader such as `head` has seen
/// enough.
pub fn finish_printing(written: io::Result<()>) -> Result<()> {
    match written.and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Error::system(format!("cannot print: {error}"))),
        _ => Ok(()),
    }
}

pub fn warn(message: impl Display) {
    report("warning", message);
}

/// Writes a line to stderr. A failure is ignored, since there is nowhere left to report it.
pub fn report(label: &str, message: impl Display) {
    let _ = writeln!(io::stderr(), "{label}: {message}");
}
