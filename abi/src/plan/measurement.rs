//! Sizes that come from data, which a call learns only when some of its launches have run.
//!
//! ```text
//! launch 0: count the positive elements      segment 0
//! launch 1: n = the count                    segment 0, after which the host reads `n`
//! launch 2: gather `n` elements              segment 1, whose memory is found only now
//! ```

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Phase;

/// A launch that writes a run-time size, as an `i64`. It is in no loop.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Measurement {
    /// The position of the launch.
    pub launch: usize,
    /// The position, among the launch's arguments, of the argument that points at the size.
    pub argument: usize,
    /// The size's index in [`Signature::sizes`](super::Signature::sizes).
    pub size: usize,
    /// How many of the phase's slots the launches up to this one use. The bytes of those do not depend on the size.
    pub slots: usize,
}

/// Launches that need no size that one of them measures.
pub struct Segment {
    /// The positions of the launches.
    pub launches: Range<usize>,
    /// The slots that no earlier segment uses.
    pub slots: Range<usize>,
    /// What the last launch measures, unless this is the last segment.
    pub measurement: Option<Measurement>,
}

impl Phase {
    /// The segments, in order. A phase without measurements is one segment.
    pub fn segments(&self) -> impl Iterator<Item = Segment> {
        let ends = self.measurements.iter().copied().map(Some).chain([None]);
        let starts = [None].into_iter().chain(self.measurements.iter().copied().map(Some));
        starts.zip(ends).map(|(previous, measurement)| {
            let first_launch = previous.map_or(0, |previous| previous.launch + 1);
            let first_slot = previous.map_or(0, |previous| previous.slots);
            let end_of_launches = measurement.map_or(self.launches.len(), |last| last.launch + 1);
            let end_of_slots = measurement.map_or(self.slots.len(), |last| last.slots);
            Segment { launches: first_launch..end_of_launches, slots: first_slot..end_of_slots, measurement }
        })
    }
}
