//! Runs plans on the CPU: C through the system's compiler, on a team of threads.

mod compiler;
mod launch;
mod library;
mod team;

pub use compiler::Compiler;
pub(crate) use launch::Functions;
pub use library::is_in_c_library;
pub use team::thread_count;
