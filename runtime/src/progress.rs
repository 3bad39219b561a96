//! Tells a program how far the compilers have come, so that it can show a progress bar.

use std::sync::OnceLock;

/// What the compilers have done. A unit is the source for one run of a compiler.
#[derive(Clone, Copy)]
pub enum Progress {
    /// So many more units are to be compiled.
    Queued(usize),
    /// One of those is done.
    Finished,
}

static OBSERVER: OnceLock<Box<dyn Fn(Progress) + Send + Sync>> = OnceLock::new();

/// Has `observer` called, on any thread, for the rest of the process. Only the first observer counts.
pub fn observe_compilers(observer: impl Fn(Progress) + Send + Sync + 'static) {
    let _ = OBSERVER.set(Box::new(observer));
}

pub(crate) fn report(progress: Progress) {
    if let Some(observer) = OBSERVER.get() {
        observer(progress);
    }
}
