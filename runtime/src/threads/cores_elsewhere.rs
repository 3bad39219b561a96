//! Stands for `cores.rs` on other systems than Linux, where OpenMP does not narrow a thread's cores.

pub(crate) fn on_all_cores<T>(work: impl FnOnce() -> T) -> T {
    work()
}
