//! Before each collective the ranks meet, and compare notes on what they are about to do.
//!
//! A meeting is one small reduction of [`Ballot`]s. Only if that shows a difference are the notes themselves gathered.

use std::thread;

use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::CommunicatorCollectives;
use tenweft_abi::plan::Members;
use tenweft_abi::{Error, Result};

use super::ballot::Ballot;
use super::groups::with_group;
use super::thread_level;

/// The most that a rank tells the others of what it is doing, or of why it failed.
const NOTE_BYTES: usize = 1024;
/// What the note of a rank that has failed starts with.
const FAILED: &str = "failed: ";

struct Note {
    /// The writer's number in the world.
    rank: usize,
    text: String,
}

/// Waits for the other ranks. It fails unless all bring the same `note`, which may be an error.
pub(crate) fn meet(members: &Members, note: Result<&str, &Error>) -> Result<()> {
    thread_level::check_caller()?;
    if members.count() == 1 {
        return Ok(());
    }
    let note = match note {
        Ok(text) => text.to_owned(),
        Err(error) => format!("{FAILED}{error}"),
    };
    with_group(members, |group| {
        let maximum = vote(group, &Ballot::staying(&note));
        if let Some(rank) = maximum.leaver() {
            let next = note.lines().next().unwrap_or_default();
            return Err(Error::system(format!("rank {rank} has left the job, before {next}")));
        }
        if maximum.is_unanimous() { Ok(()) } else { Err(discord(&gather_notes(group, members, &note))) }
    })
}

/// The maximum of all ranks' ballots.
fn vote(group: &SimpleCommunicator, ballot: &Ballot) -> Ballot {
    let mut maximum = Ballot::default();
    mpi::request::scope(|scope| {
        let mut request =
            group.immediate_all_reduce_into(scope, ballot.words(), maximum.words_mut(), SystemOperation::max());
        // With more ranks than cores, MPI's way of waiting would keep the others from running.
        while let Err(unfinished) = request.test() {
            request = unfinished;
            thread::yield_now();
        }
    });
    maximum
}

fn gather_notes(group: &SimpleCommunicator, members: &Members, note: &str) -> Vec<Note> {
    let mut padded = note.as_bytes().to_vec();
    padded.resize(NOTE_BYTES, 0);
    let mut gathered = vec![0; NOTE_BYTES * members.count()];
    group.all_gather_into(&padded[..], &mut gathered[..]);
    let mut notes = Vec::new();
    for (&rank, bytes) in members.ranks.iter().zip(gathered.chunks(NOTE_BYTES)) {
        notes.push(Note { rank, text: String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned() });
    }
    notes
}

/// The error that names the first rank that failed, or else the first line in which two ranks differ.
fn discord(notes: &[Note]) -> Error {
    if let Some(Note { rank, text }) = notes.iter().find(|note| note.text.starts_with(FAILED)) {
        return Error::invalid(format!("rank {rank} {text}"));
    }
    let first = &notes[0];
    // Notes that were cut short may all look alike.
    let other = notes.iter().find(|note| note.text != first.text).unwrap_or(&notes[1]);
    let mut lines = first.text.lines().zip(other.text.lines());
    let (first_line, other_line) = lines.find(|(a, b)| a != b).unwrap_or((&first.text, &other.text));
    let message =
        format!("the ranks disagree: rank {} is at {first_line}, and rank {} at {other_line}", first.rank, other.rank);
    Error::invalid(message)
        .help("all ranks of a group must run the same collectives in the same order, on arrays of the same shape")
}
