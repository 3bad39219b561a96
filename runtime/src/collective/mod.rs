//! Runs collectives: over NCCL between CUDA's GPUs, and else over MPI, through the host's memory.
//!
//! Before each one the ranks compare what they are about to do. So a rank that differs, has failed or has left makes
//! it fail on all of them.

#[cfg_attr(not(feature = "mpi"), path = "alone.rs")]
mod job;
#[cfg(feature = "mpi")]
mod nccl;
#[cfg(feature = "mpi")]
mod thread_level;
mod transfer;

use std::sync::Arc;

pub use job::{subgroup, world};
use tenweft_abi::plan::{Collective, Members};
use tenweft_abi::{Error, HostArray, Result};
pub(crate) use transfer::{Operand, Transfer};

use crate::Location;

/// The collectives that a call is to run, so that their other ranks are told if it fails before them.
pub struct Agenda<'a> {
    /// Last first.
    ahead: Vec<&'a Members>,
    /// The group that knows of the failure already.
    told: Option<Arc<[usize]>>,
}

impl<'a> Agenda<'a> {
    /// Runs `call`, which must run one collective for each of `groups`, in order, unless it fails.
    pub fn follow<T>(
        groups: impl DoubleEndedIterator<Item = &'a Members>,
        call: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut agenda = Self { ahead: groups.rev().collect(), told: None };
        call(&mut agenda).inspect_err(|error| {
            let mut told = Vec::from_iter(agenda.told);
            for members in agenda.ahead.into_iter().rev() {
                if !told.contains(&members.ranks) {
                    let _ = job::agree(members, Err(error));
                    told.push(members.ranks.clone());
                }
            }
        })
    }

    /// Runs the next collective.
    ///
    /// # Safety
    /// The operands must be at their location, with their shapes, and nothing else may use the result.
    pub(crate) unsafe fn run(&mut self, transfer: &Transfer<'_>) -> Result<()> {
        let members = transfer.members;
        // SAFETY: the caller's promise.
        let ready = unsafe { transfer.prepare() }?;
        self.ahead.pop();
        job::agree(members, Ok(&transfer.to_string())).inspect_err(|_| self.told = Some(members.ranks.clone()))?;
        // SAFETY: as above, and all ranks are about to do the same.
        unsafe { ready.run() }
    }

    /// The same for arrays on the host, which must have the sizes that the collective needs.
    pub fn run_on_host(
        &mut self,
        collective: Collective,
        (members, purpose): (&Members, &str),
        sources: &[&HostArray],
        result: &mut HostArray,
    ) -> Result<()> {
        let source = |array: &&HostArray| Operand {
            address: array.bytes().as_ptr().expose_provenance(),
            shape: array.shape().to_vec(),
        };
        let (sources, dtype) = (sources.iter().map(source).collect(), result.dtype());
        let result =
            Operand { address: result.bytes_mut().as_mut_ptr().expose_provenance(), shape: result.shape().to_vec() };
        // SAFETY: the arrays are borrowed, and the result exclusively.
        unsafe {
            self.run(&Transfer {
                collective,
                members,
                purpose: purpose.to_owned(),
                dtype,
                location: Location::Host,
                sources,
                result,
            })
        }
    }
}

/// `outcome` if all ranks have come this far in doing `what`, and have succeeded. Otherwise an error on all.
pub fn agree<T>(members: &Members, what: &str, outcome: Result<T, Error>) -> Result<T> {
    let verdict = job::agree(members, outcome.as_ref().map(|_| what));
    outcome.and_then(|value| verdict.map(|()| value))
}
