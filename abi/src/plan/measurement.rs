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
        let mut starts = (0, 0);
        ends.map(move |measurement| {
            let (first_launch, first_slot) = starts;
            starts = measurement.map_or((self.launches.len(), self.slots.len()), |last| (last.launch + 1, last.slots));
            Segment { launches: first_launch..starts.0, slots: first_slot..starts.1, measurement }
        })
    }
}
