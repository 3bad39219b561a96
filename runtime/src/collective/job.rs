//! The ranks that `mpiexec` started: their groups, how they agree, and how they part.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread;
use std::time::Duration;

use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::environment::{Threading, Universe};
use mpi::request::{Request, Scope, StaticScope};
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use tenweft_abi::plan::{Collective, Members, Reduce};
use tenweft_abi::{DType, Error, Result, ensure};

use super::thread_level;
use super::transfer::Ready;

/// The most that a rank tells the others of what it is doing, or of why it failed.
const NOTE_BYTES: usize = 1024;
const FAILED: &str = "failed: ";

/// Every call of MPI is made while this is held.
static JOB: Mutex<Option<Job>> = Mutex::new(None);

struct Job {
    world: Members,
    /// By their ranks in the world. Before `_universe`, so that they are freed first.
    groups: BTreeMap<Arc<[usize]>, SimpleCommunicator>,
    /// Ends MPI when it is dropped. `None` if the program started MPI itself, and so will end it.
    _universe: Option<Universe>,
}

// SAFETY: one thread calls MPI at a time, and `thread_level` refuses those that MPI does not allow.
unsafe impl Send for Job {}

fn job() -> MutexGuard<'static, Option<Job>> {
    JOB.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_group<T>(members: &Members, work: impl FnOnce(&SimpleCommunicator) -> T) -> T {
    work(job().as_ref().and_then(|job| job.groups.get(&members.ranks)).expect("a group lasts as long as the process"))
}

/// All ranks. The first call starts MPI, and is a collective.
pub fn world() -> Result<Members> {
    unsafe extern "C" {
        safe fn atexit(callback: extern "C" fn()) -> std::ffi::c_int;
    }
    let mut job = job();
    if let Some(job) = &*job {
        return Ok(job.world.clone());
    }
    ensure!(!mpi::environment::is_finalized(), "MPI has been finalized");
    let universe = mpi::initialize_with_threading(Threading::Serialized).map(|(universe, _)| universe);
    thread_level::check_caller()?;
    thread_level::warn_if_low();
    // Its own copy, so that the program's messages cannot mix with these.
    let all = SimpleCommunicator::world().duplicate();
    let world = Members { ranks: (0..all.size() as usize).collect(), position: all.rank() as usize };
    if universe.is_some() {
        atexit(leave);
    }
    *job = Some(Job { groups: [(world.ranks.clone(), all)].into(), world: world.clone(), _universe: universe });
    Ok(world)
}

/// The group of these `ranks` of `parent`, if this one is among them. It is a collective of `parent`.
pub fn subgroup(parent: &Members, ranks: &[usize]) -> Result<Option<Members>> {
    thread_level::check_caller()?;
    let own = ranks.iter().position(|&rank| rank == parent.position);
    let (list, mut lists) = (fingerprint(&format!("{ranks:?}")), vec![0; parent.count()]);
    with_group(parent, |parent| parent.all_gather_into(&list, &mut lists[..]));
    let verdict = match ranks.iter().find(|&&rank| lists[rank] != list) {
        Some(rank) if own.is_some() => {
            Err(Error::invalid(format!("rank {rank} is in the list {ranks:?}, but gave another")))
        }
        _ => Ok(()),
    };
    super::agree(parent, "subgroup", verdict)?;
    let color = own.map_or(Color::undefined(), |_| Color::with_value(ranks[0] as i32));
    let made = with_group(parent, |parent| parent.split_by_color_with_key(color, own.unwrap_or(0) as i32));
    let members =
        own.map(|own| Members { ranks: ranks.iter().map(|&rank| parent.ranks[rank]).collect(), position: own });
    if let (Some(job), Some((members, made))) = (&mut *job(), members.as_ref().zip(made)) {
        job.groups.entry(members.ranks.clone()).or_insert(made);
    }
    Ok(members)
}

fn fingerprint(text: &str) -> i64 {
    i64::from_le_bytes(*blake3::hash(text.as_bytes()).as_bytes().first_chunk().unwrap_or(&[0; 8]))
}

/// What each rank brings to a meeting. All get the maximum of each word: of a fingerprint, of its complement, of 1 more than
/// the rank if it is leaving, and of 1 if it is not.
type Ballot = [i64; 4];

fn finish<'a, S: Scope<'a>>(mut request: Request<'a, [i64], S>) {
    // With more ranks than cores, MPI's own wait would keep the others from running.
    while let Err(pending) = request.test() {
        request = pending;
        thread::yield_now();
    }
}

/// Waits for the other ranks. It fails unless all bring the same `note`, which may be an error.
pub(super) fn agree(members: &Members, note: Result<&str, &Error>) -> Result<()> {
    thread_level::check_caller()?;
    if members.count() == 1 {
        return Ok(());
    }
    let note = note.map_or_else(|error| format!("{FAILED}{error}"), String::from);
    with_group(members, |group| {
        let mark = fingerprint(&note);
        let (own, mut most): (Ballot, Ballot) = ([mark, !mark, 0, 1], [0; 4]);
        mpi::request::scope(|scope| {
            finish(group.immediate_all_reduce_into(scope, &own[..], &mut most[..], SystemOperation::max()))
        });
        if most[2] > 0 {
            let next = note.lines().next().unwrap_or_default();
            return Err(Error::system(format!("rank {} has left the job, before {next}", most[2] - 1)));
        }
        if most[0] == !most[1] {
            return Ok(());
        }
        let (mut own, mut all) = (note.into_bytes(), vec![0; NOTE_BYTES * members.count()]);
        own.resize(NOTE_BYTES, 0);
        group.all_gather_into(&own[..], &mut all[..]);
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
        Err(discord(&members.ranks.iter().copied().zip(all.chunks(NOTE_BYTES).map(text)).collect::<Vec<_>>()))
    })
}

/// `notes` has each rank's.
fn discord(notes: &[(usize, String)]) -> Error {
    if let Some((rank, note)) = notes.iter().find(|(_, note)| note.starts_with(FAILED)) {
        return Error::invalid(format!("rank {rank} {note}"));
    }
    let (first, other) = (&notes[0], notes.iter().find(|it| it.1 != notes[0].1).unwrap_or(&notes[1]));
    let mut lines = first.1.lines().zip(other.1.lines());
    let (own, theirs) = lines.find(|(own, theirs)| own != theirs).unwrap_or((&first.1, &other.1));
    Error::invalid(format!("the ranks disagree: rank {} is at {own}, and rank {} at {theirs}", first.0, other.0))
        .help("all ranks of a group must run the same collectives in the same order, on arrays of the same shape")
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
    let own: &'static Ballot = Box::leak(Box::new([0, 0, job.world.position as i64 + 1, 0]));
    let attend = |group: &SimpleCommunicator| {
        group.immediate_all_reduce_into(
            StaticScope,
            &own[..],
            &mut Box::leak(Box::new([0_i64; 4]))[..],
            SystemOperation::max(),
        )
    };
    let mut pending: Vec<_> =
        job.groups.values().filter(|group| group.size() > 1).map(|group| (group, attend(group))).collect();
    while !pending.is_empty() {
        let poll = |(group, request): (_, Request<'static, [i64]>)| match request.test_with_data() {
            Ok((_, most)) => (most[3] > 0).then(|| (group, attend(group))),
            Err(request) => Some((group, request)),
        };
        pending = pending.into_iter().filter_map(poll).collect();
        thread::sleep(Duration::from_micros(200));
    }
}

/// Gives all ranks the first one's bytes.
pub(super) fn broadcast(members: &Members, bytes: &mut [u8]) {
    with_group(members, |group| group.process_at_rank(0).broadcast_into(bytes));
}

/// Runs a collective on which the ranks have agreed.
pub(super) fn transfer(ready: &Ready<'_>, source: &[u8], result: &mut [u8]) {
    let run = match ready.transfer.dtype {
        // Those under 4 bytes are only moved.
        DType::Bool | DType::U8 | DType::I8 => typed::<u8>,
        DType::I16 | DType::F16 | DType::BF16 => typed::<i16>,
        DType::I32 => typed::<i32>,
        DType::F32 => typed::<f32>,
        DType::F64 => typed::<f64>,
        _ => typed::<i64>,
    };
    if !source.is_empty() || ready.transfer.collective == Collective::AllSwap {
        with_group(ready.transfer.members, |group| run(ready, group, source, result));
    }
}

fn typed<T: Equivalence + bytemuck::Pod>(
    ready: &Ready<'_>,
    group: &SimpleCommunicator,
    source: &[u8],
    result: &mut [u8],
) {
    let source: &[T] = if source.is_empty() { &[] } else { bytemuck::cast_slice(source) };
    let result: &mut [T] = if result.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(result) };
    let operation = |reduce| match reduce {
        Reduce::Sum => SystemOperation::sum(),
        Reduce::Product => SystemOperation::product(),
        Reduce::Max => SystemOperation::max(),
        _ => SystemOperation::min(),
    };
    let own = ready.transfer.members.position;
    match ready.transfer.collective {
        Collective::AllReduce(reduce) => group.all_reduce_into(source, result, operation(reduce)),
        Collective::ReduceScatter(reduce) => group.reduce_scatter_block_into(source, result, operation(reduce)),
        Collective::AllGather => group.all_gather_into(source, result),
        Collective::AllToAll => group.all_to_all_into(source, result),
        Collective::Broadcast(root) => {
            result.copy_from_slice(source);
            group.process_at_rank(root as i32).broadcast_into(result);
        }
        Collective::SumTo(root) if root == own => {
            group.this_process().reduce_into_root(source, result, SystemOperation::sum())
        }
        Collective::SumTo(root) => {
            result.fill(T::zeroed());
            group.process_at_rank(root as i32).reduce_into(source, SystemOperation::sum());
        }
        Collective::AllSwap => {
            let [sent, received] =
                ready.counts.each_ref().map(|counts| Vec::from_iter(counts.iter().map(|&it| it as i32)));
            let starts = |counts: &[i32]| {
                Vec::from_iter(counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))))
            };
            let mut result = PartitionMut::new(result, &received[..], starts(&received));
            group.all_to_all_varcount_into(&Partition::new(source, &sent[..], starts(&sent)), &mut result);
        }
    }
}
