//! Stands for `job.rs` without the feature `mpi`: the world is one rank.

use tenweft_abi::plan::Members;
use tenweft_abi::{Error, Result};

/// This process alone.
pub fn world() -> Result<Members> {
    let launched = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"].into_iter().find_map(|name| std::env::var(name).ok());
    if launched.is_some_and(|ranks| ranks != "1") {
        tracing::warn!("each rank is a world of its own, since tenweft was built without the feature `mpi`");
    }
    Ok(Members { ranks: [0].into(), position: 0 })
}

/// The group of `ranks`, if this one is among them.
pub fn subgroup(parent: &Members, ranks: &[usize]) -> Result<Option<Members>> {
    Ok((!ranks.is_empty()).then(|| parent.clone()))
}

pub(super) fn agree(_: &Members, _: Result<&str, &Error>) -> Result<()> {
    Ok(())
}
