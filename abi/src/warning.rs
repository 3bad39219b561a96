//! Warnings that a user should see even if their program collects no logs.

use std::io::{self, Write};

use tracing::dispatcher;
use tracing::subscriber::NoSubscriber;

/// Sends a `tracing` event, or prints the message if this thread has no subscriber, since an unseen warning is of no use.
pub fn warn(message: &str) {
    if dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
        // A warning that cannot be printed must not fail the program.
        let _ = writeln!(io::stderr(), "tenweft: warning: {message}");
    } else {
        tracing::warn!("{message}");
    }
}
