//! The traits that a backend implements, and through which the rest of the runtime reaches it.
//!
//! | trait | job | lives as long as |
//! |---|---|---|
//! | [`Gpu`] | memory, copies and waiting. The host needs no such object | the process |
//! | [`Loader`] | names a compiler, and loads its output | a `Device` |
//! | [`Kernels`] | holds one plan's loaded kernels | a module |
//! | [`Launcher`] | runs the batches of launches that the walker gives it | a walker, which serves one call at a time |

mod gpu;
mod launch;
mod location;

#[cfg(feature = "mpi")]
pub(crate) use gpu::Interconnect;
pub use gpu::{DlpackDevice, Gpu};
pub(crate) use gpu::{LESS_MEMORY, Memory, Opened, no_such_device};
pub(crate) use launch::{Batch, Code, Kernels, Launcher, Loader, Repetition, SizedLaunch};
pub use location::Location;
