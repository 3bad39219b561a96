//! The part of a launch that is dealt to one seat of the team.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};

use crate::threads::MAX_THREADS;

/// A share counts *units*, which are runs of tasks, in so many bits.
const UNIT_BITS: u32 = 24;
/// The most units that a launch may be cut into.
pub(super) const MAX_UNITS: usize = (1 << UNIT_BITS) - 1;
/// A claim takes what is left of a share, divided by this.
const CLAIMED_PART: usize = 4;

// The bits above the two counts of units hold the number of seats.
const _: () = assert!(MAX_THREADS < 1 << (u64::BITS - 2 * UNIT_BITS));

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

/// What a share's word holds.
struct Unclaimed {
    units: Range<usize>,
    seats: usize,
}

impl Unclaimed {
    fn pack(&self) -> u64 {
        (self.seats as u64) << (2 * UNIT_BITS) | (self.units.start as u64) << UNIT_BITS | self.units.end as u64
    }

    fn unpack(word: u64) -> Self {
        let start = (word >> UNIT_BITS) as usize & MAX_UNITS;
        let end = word as usize & MAX_UNITS;
        Self { units: start..end, seats: (word >> (2 * UNIT_BITS)) as usize }
    }

    /// Removes some units from one end, and gives them.
    fn take(&mut self, end: End) -> Range<usize> {
        let count = self.units.len().div_ceil(CLAIMED_PART);
        match end {
            End::Front => {
                self.units.start += count;
                self.units.start - count..self.units.start
            }
            End::Back => {
                self.units.end -= count;
                self.units.end..self.units.end + count
            }
        }
    }
}

impl Share {
    /// Offers `units` to the threads in the first `seats` seats.
    pub fn deal(&self, units: Range<usize>, seats: usize) {
        self.0.store(Unclaimed { units, seats }.pack(), Release);
    }

    pub fn is_empty(&self) -> bool {
        Unclaimed::unpack(self.0.load(Relaxed)).units.is_empty()
    }

    /// Takes some of what is left, for the thread in `seat`.
    pub fn claim(&self, seat: usize, end: End) -> Option<Range<usize>> {
        let mut word = self.0.load(Relaxed);
        loop {
            let mut left = Unclaimed::unpack(word);
            if left.units.is_empty() || seat >= left.seats {
                return None;
            }
            let claimed = left.take(end);
            match self.0.compare_exchange_weak(word, left.pack(), AcqRel, Relaxed) {
                Ok(_) => return Some(claimed),
                Err(newer) => word = newer,
            }
        }
    }
}
