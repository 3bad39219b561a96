//! Starts and ends MPI, and keeps the communicator of each group.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, TryLockError};
use std::thread;
use std::time::Duration;

use mpi::collective::SystemOperation;
use mpi::environment::{Threading, Universe};
use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use tenweft_abi::plan::Members;
use tenweft_abi::{Result, ensure};

use super::ballot::Ballot;
use super::thread_level;
use crate::os::lock;

/// How long a rank that is leaving sleeps between two looks at its groups.
const LEAVING_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Every call of MPI is made while this is held.
static JOB: Mutex<Option<Job>> = Mutex::new(None);

struct Job {
    world: Members,
    /// The communicators, by their ranks in the world. They come before `_universe`, so that they are freed first.
    groups: BTreeMap<Arc<[usize]>, SimpleCommunicator>,
    /// Ends MPI when it is dropped. `None` if the program started MPI itself, and so will end it.
    _universe: Option<Universe>,
}

// SAFETY: one thread calls MPI at a time, and `thread_level` refuses those that MPI does not allow.
unsafe impl Send for Job {}

/// All ranks. The first call starts MPI, and is a collective.
pub fn world() -> Result<Members> {
    let mut job = lock(&JOB);
    if let Some(job) = &*job {
        return Ok(job.world.clone());
    }
    ensure!(!mpi::environment::is_finalized(), "MPI has been finalized");
    let universe = mpi::initialize_with_threading(Threading::Serialized).map(|(universe, _)| universe);
    thread_level::check_caller()?;
    thread_level::warn_if_low();
    // The communicator is a copy, so that the program's messages cannot mix with these.
    let all = SimpleCommunicator::world().duplicate();
    let world = Members { ranks: (0..all.size() as usize).collect(), position: all.rank() as usize };
    if universe.is_some() {
        // SAFETY: the handler is a plain function.
        unsafe { libc::atexit(leave) };
    }
    *job = Some(Job { groups: [(world.ranks.clone(), all)].into(), world: world.clone(), _universe: universe });
    Ok(world)
}

/// Runs `work` with the group's communicator, while no other thread calls MPI.
pub(super) fn with_group<T>(members: &Members, work: impl FnOnce(&SimpleCommunicator) -> T) -> T {
    let job = lock(&JOB);
    work(job.as_ref().and_then(|job| job.groups.get(&members.ranks)).expect("a group lasts as long as the process"))
}

/// Keeps a new group's communicator, unless the same ranks have one already.
pub(super) fn add_group(members: &Members, communicator: SimpleCommunicator) {
    if let Some(job) = &mut *lock(&JOB) {
        job.groups.entry(members.ranks.clone()).or_insert(communicator);
    }
}

/// Tells each group, at each of its meetings, that this rank is gone, until the others are going too. Then ends MPI.
extern "C" fn leave() {
    let mut held = match JOB.try_lock() {
        Ok(held) => held,
        Err(TryLockError::Poisoned(held)) => held.into_inner(),
        // Another thread is in a collective. `mpiexec` ends a job in which a rank exits without ending MPI.
        Err(TryLockError::WouldBlock) => return,
    };
    let Some(job) = held.take() else { return };
    let ballot: &'static Ballot = Box::leak(Box::new(Ballot::leaving(job.world.position)));
    let mut meetings = Vec::new();
    for group in job.groups.values() {
        if group.size() > 1 {
            meetings.push((group, attend(group, ballot)));
        }
    }
    while !meetings.is_empty() {
        for (group, meeting) in std::mem::take(&mut meetings) {
            match meeting.test_with_data() {
                Err(unfinished) => meetings.push((group, unfinished)),
                Ok((_, maximum)) if Ballot::from_words(maximum).is_anyone_staying() => {
                    meetings.push((group, attend(group, ballot)));
                }
                Ok(_) => {}
            }
        }
        thread::sleep(LEAVING_POLL_INTERVAL);
    }
}

/// Hands in a ballot at the group's next meeting, without waiting for the other ranks.
fn attend(group: &SimpleCommunicator, ballot: &'static Ballot) -> Request<'static, [i64]> {
    let maximum: &'static mut Ballot = Box::leak(Box::default());
    group.immediate_all_reduce_into(StaticScope, ballot.words(), maximum.words_mut(), SystemOperation::max())
}
