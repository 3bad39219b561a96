//! Warnings that a user should see even if their program collects no logs.

use std::io::{self, Write};

use tracing::dispatcher;
use tracing::subscriber::NoSubscriber;

/// Sends a warning as a `tracing` event.
///
/// If this thread has no subscriber, the warning is printed instead, since a warning that nobody sees is of no use.
pub fn warn(message: &str) {
    if dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
        // A warning that cannot be printed must not fail the program.
        let _ = writeln!(io::stderr(), "tenweft: warning: {message}");
    } else {
        tracing::warn!("{message}");
    }
}
