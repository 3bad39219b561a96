//! Runs collectives: directly between GPUs where their backend can, and else through the hosts' memories.
//!
//! Before each collective the ranks compare what they are about to do. So a rank that differs, has failed or has left
//! makes the collective fail on all of them.

mod request;

use std::sync::Arc;

pub(crate) use request::Request;
use tenweft_abi::plan::{Collective, Members};
use tenweft_abi::{Error, HostArray, Result};

use crate::ranks::meet;
pub use crate::ranks::{agree, subgroup, world};

/// The collectives that a call is to run, so that their other ranks are told if the call fails before them.
pub struct Agenda<'a> {
    /// The group of each collective that has not begun. The next collective's comes last.
    ahead: Vec<&'a Members>,
    /// The ranks of each group that knows of the failure already.
    told: Vec<Arc<[usize]>>,
}

impl<'a> Agenda<'a> {
    /// The agenda of work that has no collectives.
    pub(crate) fn empty() -> Self {
        Self { ahead: Vec::new(), told: Vec::new() }
    }

    /// Runs `call`, which must run one collective for each of `groups`, in order, unless it fails.
    pub fn follow<T>(
        groups: impl DoubleEndedIterator<Item = &'a Members>,
        call: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut agenda = Self { ahead: groups.rev().collect(), told: Vec::new() };
        let outcome = call(&mut agenda);
        if let Err(error) = &outcome {
            agenda.tell_of_failure(error);
        }
        outcome
    }

    /// Attends the next meeting of each group that is still waiting for this rank.
    fn tell_of_failure(&mut self, error: &Error) {
        while let Some(members) = self.ahead.pop() {
            if !self.told.contains(&members.ranks) {
                let _ = meet(members, Err(error));
                self.told.push(members.ranks.clone());
            }
        }
    }

    /// Runs the next collective.
    ///
    /// # Safety
    /// The operands must be at their location, with their shapes, and nothing else may use the result.
    pub(crate) unsafe fn run(&mut self, request: &Request<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let transfer = unsafe { request.check() }?;
        self.ahead.pop();
        if let Err(error) = meet(transfer.members, Ok(&request.to_string())) {
            self.told.push(transfer.members.ranks.clone());
            return Err(error);
        }
        // SAFETY: as above, and all ranks are about to do the same.
        unsafe { request.run(&transfer) }
    }

    /// Runs the next collective on arrays of the host, which must have the sizes that the collective needs.
    ///
    /// `sources` has the source, and for `AllSwap` the counts of the rows that are sent and of those that are received.
    pub fn run_on_host(
        &mut self,
        collective: Collective,
        (members, purpose): (&Members, &str),
        sources: &[&HostArray],
        result: &mut HostArray,
    ) -> Result<()> {
        let request = Request::of_host_arrays(collective, members, purpose, sources, result);
        // SAFETY: the arrays are borrowed, and the result exclusively.
        unsafe { self.run(&request) }
    }
}
