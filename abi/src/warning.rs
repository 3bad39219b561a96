//! Warnings about programs that follow the rules, and probably do not mean what they say.

use std::io::{self, Write};

/// Sends a `tracing` event, or prints the message if the program has no subscriber, since an unseen warning is of no use.
pub fn warn(message: &str) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!("{message}");
    } else {
        // A warning that cannot be printed must not fail the program.
        let _ = writeln!(io::stderr(), "tenweft: warning: {message}");
    }
}
