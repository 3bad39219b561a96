//! Finds the lanes of a load that always lie at the same distances from each other.
//!
//! ```text
//! x[4 * i + lane // 2]        starts at 4 * i, with the places 0, 0, 1, 1, 2, 2, 3, 3
//! ```

use tenweft_schedule::ir::{Access, Axis};
use tenweft_te::ir::Index;

pub(super) struct Pattern {
    /// The least offset that a lane reads.
    pub start: Index,
    /// How far past the start each lane reads, or `None` for a lane that fails its checks.
    pub places: Vec<Option<usize>>,
    /// Unless these conditions hold, no lane reads anything.
    pub uniform: Vec<Index>,
}

impl Pattern {
    pub fn of(load: &Access, lanes: Axis) -> Option<Self> {
        let (varying, uniform): (Vec<Index>, Vec<Index>) =
            load.checks.iter().cloned().partition(|check| check.uses(lanes.var));
        let in_first_lane = load.offset().with(lanes.var, 0);
        let mut distances = Vec::new();
        for lane in 0..lanes.count {
            let mut is_active = true;
            for check in &varying {
                is_active &= check.with(lanes.var, lane).as_constant()? >= 0;
            }
            let distance = (load.offset().with(lanes.var, lane) - &in_first_lane).as_constant()?;
            distances.push(is_active.then_some(distance));
        }
        let least = *distances.iter().flatten().min()?;
        let places = distances.iter().map(|distance| distance.map(|distance| (distance - least) as usize)).collect();
        Some(Self { start: in_first_lane + least, places, uniform })
    }
}
