//! Stands for `job/` without the feature `mpi`: the world is one rank.

use tenweft_abi::plan::Members;
use tenweft_abi::{Error, Result};

use super::transfer::Transfer;

/// This process alone.
pub fn world() -> Result<Members> {
    let launched = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"].into_iter().find_map(|name| std::env::var(name).ok());
    if launched.is_some_and(|ranks| ranks != "1") {
        tracing::warn!("each rank is a world of its own, since tenweft was built without the feature `mpi`");
    }
    Ok(Members { ranks: [0].into(), position: 0 })
}

/// The group of `ranks`, if this rank is among them.
pub fn subgroup(parent: &Members, ranks: &[usize]) -> Result<Option<Members>> {
    Ok(if ranks.is_empty() { None } else { Some(parent.clone()) })
}

pub(crate) fn meet(_: &Members, _: Result<&str, &Error>) -> Result<()> {
    Ok(())
}

pub(crate) fn move_bytes(_: &Transfer<'_>, _: &[u8], _: &mut [u8]) {
    unreachable!("without MPI every group has one rank")
}
