//! Which threads may call MPI. A library may grant less than was asked for, and a program that starts MPI may ask for less.

use mpi::environment::{Threading, is_finalized, threading_support};
use tenweft_abi::{Error, Result};

const ADVICE: &str = "run collectives on the thread that started MPI, or start it with MPI_THREAD_SERIALIZED or more";

/// The name of MPI's level, if it allows calls from one thread only. MPI must have started.
fn low_level() -> Option<&'static str> {
    // Asking would end the process. A group of one rank may still agree with itself then, which calls nothing.
    if is_finalized() {
        return None;
    }
    match threading_support() {
        Threading::Single => Some("MPI_THREAD_SINGLE"),
        Threading::Funneled => Some("MPI_THREAD_FUNNELED"),
        Threading::Serialized | Threading::Multiple => None,
    }
}

/// A low level is no error by itself, since a program may keep its collectives to one thread.
pub(super) fn warn_if_low() {
    if let Some(level) = low_level() {
        tenweft_abi::warn(&format!("MPI's thread level is only {level}: {ADVICE}"));
    }
}

/// An error if the calling thread may not call MPI. The standard lets any thread ask that.
pub(super) fn check_caller() -> Result<()> {
    let Some(level) = low_level() else { return Ok(()) };
    let mut is_main = 0;
    // SAFETY: MPI has started, and the function writes one `int`.
    unsafe { mpi::ffi::MPI_Is_thread_main(&raw mut is_main) };
    if is_main == 0 {
        let message = format!("MPI's thread level is {level}, which allows no calls from this thread");
        return Err(Error::system(message).help(ADVICE));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::ranks::{agree, subgroup, world};

    /// MPI starts once in a process, so this is the crate's only test of it.
    #[test]
    fn a_low_level_refuses_other_threads_than_the_one_that_started_mpi() {
        let (universe, level) = mpi::initialize_with_threading(Threading::Funneled).unwrap();
        assert_eq!(level, Threading::Funneled);
        let assert_is_refused = |call: &(dyn Fn() -> Result<()> + Sync)| {
            let message = thread::scope(|scope| scope.spawn(call).join()).unwrap().unwrap_err().to_string();
            assert!(message.contains("MPI_THREAD_FUNNELED"), "{message}");
        };
        assert_is_refused(&|| world().map(drop));
        let all = world().unwrap();
        assert!(subgroup(&all, &[0]).unwrap().is_some());
        assert_is_refused(&|| subgroup(&all, &[0]).map(drop));
        assert_is_refused(&|| agree(&all, "a collective", Ok(())));
        drop(universe);
    }
}
