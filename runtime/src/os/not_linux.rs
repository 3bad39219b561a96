//! How other systems do without what only Linux offers. `linux/` says what each name is for.

use std::path::Path;

use sysinfo::{CpuRefreshKind, RefreshKind, System};

/// OpenMP does not narrow the cores that a new thread inherits.
pub(crate) fn on_all_cores<T>(work: impl FnOnce() -> T) -> T {
    work()
}

pub(crate) fn is_noexec(_path: &Path) -> bool {
    false
}

pub(crate) fn release_freed_memory() {}

/// The processor's name. Stored tuning records are found by this text, so it must not change.
pub fn processor_model() -> String {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    system.cpus().first().map(|core| core.brand().trim().to_owned()).unwrap_or_default()
}

/// No file can be leased, so arrays are copied out of their files.
pub(crate) mod lease {
    use std::fs::File;
    use std::io;

    use crate::os::mapping::Mapping;

    pub(crate) fn take(_file: &File) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn yield_to_writer(_mapping: &Mapping) -> bool {
        true
    }
}
