//! The ranks of a job: their groups, how they agree, and how they move bytes between their hosts' memories.
//!
//! With the feature `mpi` this goes through MPI. Without the feature the world is one rank.

#[cfg_attr(not(feature = "mpi"), path = "alone.rs")]
mod job;
mod transfer;

#[cfg(feature = "mpi")]
pub(crate) use job::broadcast;
pub(crate) use job::meet;
pub use job::{subgroup, world};
use tenweft_abi::Result;
use tenweft_abi::plan::{Collective, Members};
pub(crate) use transfer::{Operand, Transfer};

/// `outcome` if all ranks have come this far in doing `what`, and have succeeded. Otherwise an error on all ranks.
pub fn agree<T>(members: &Members, what: &str, outcome: Result<T>) -> Result<T> {
    match outcome {
        Ok(value) => {
            meet(members, Ok(what))?;
            Ok(value)
        }
        Err(error) => {
            // This rank's error says more than the meeting's, which repeats it.
            let _ = meet(members, Err(&error));
            Err(error)
        }
    }
}

/// Runs a transfer on which the ranks have agreed, on these bytes in place of those at its addresses.
pub(crate) fn run_on_host(transfer: &Transfer<'_>, source: &[u8], result: &mut [u8]) {
    let received_bytes = transfer.received.iter().sum::<usize>() * transfer.dtype.bytes();
    if transfer.collective == Collective::AllSwap {
        result[received_bytes..].fill(0);
    }
    if transfer.members.count() == 1 {
        result[..received_bytes].copy_from_slice(&source[..received_bytes]);
    } else {
        job::move_bytes(transfer, source, result);
    }
}
