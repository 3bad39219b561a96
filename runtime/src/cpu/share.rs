//! The part of a launch that is dealt to one seat of the team.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};

const UNIT_BITS: u32 = 24;
/// The most units that a launch may be cut into.
pub(super) const MAX_UNITS: usize = (1 << UNIT_BITS) - 1;
/// The most seats that a launch may use.
pub(super) const MAX_SEATS: usize = (1 << (u64::BITS - 2 * UNIT_BITS)) - 1;

/// The units that nobody has claimed, and the number of seats that their launch uses.
///
/// Both are in one word, so that a worker that is late from a wider launch is refused in the same step in which it
/// would have claimed.
#[derive(Default)]
pub(super) struct Share(AtomicU64);

/// Where a thread takes units from.
#[derive(Clone, Copy)]
pub(super) enum End {
    /// For the thread that the share was dealt to.
    Front,
    /// For the others.
    Back,
}

fn pack(units: Range<usize>, seats: usize) -> u64 {
    (seats as u64) << (2 * UNIT_BITS) | (units.start as u64) << UNIT_BITS | units.end as u64
}

fn unpack(word: u64) -> (Range<usize>, usize) {
    let start = (word >> UNIT_BITS) as usize & MAX_UNITS;
    let end = word as usize & MAX_UNITS;
    (start..end, (word >> (2 * UNIT_BITS)) as usize)
}

impl Share {
    /// Offers `units` to the threads in the first `seats` seats.
    pub fn deal(&self, units: Range<usize>, seats: usize) {
        self.0.store(pack(units, seats), Release);
    }

    pub fn is_empty(&self) -> bool {
        let (units, _) = unpack(self.0.load(Relaxed));
        units.is_empty()
    }

    /// Takes a quarter of what is left, for the thread in `seat`.
    pub fn claim(&self, seat: usize, end: End) -> Option<Range<usize>> {
        let mut word = self.0.load(Relaxed);
        loop {
            let (units, seats) = unpack(word);
            if units.is_empty() || seat >= seats {
                return None;
            }
            let count = units.len().div_ceil(4);
            let (claimed, left) = match end {
                End::Front => (units.start..units.start + count, units.start + count..units.end),
                End::Back => (units.end - count..units.end, units.start..units.end - count),
            };
            match self.0.compare_exchange_weak(word, pack(left, seats), AcqRel, Relaxed) {
                Ok(_) => return Some(claimed),
                Err(newer) => word = newer,
            }
        }
    }
}
