//! The ranks that `mpiexec` started. Every call of MPI is in this folder.

mod ballot;
mod groups;
mod meeting;
mod moves;
mod subgroup;
mod thread_level;

pub use groups::world;
pub(crate) use meeting::meet;
pub(crate) use moves::{broadcast, move_bytes};
pub use subgroup::subgroup;
