//! Makes kernels that compute the same things store the same things, so that they are compiled once.
//!
//! The last step of a recurrence hands on less state than the others. One more store is cheaper than a second kernel.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tenweft_abi::Result;
use tenweft_te::ir::Kind;

use super::inline::{Fusion, identity};
use crate::Schedule;
use crate::schedule::{Placement, StageId};

pub(super) fn store_alike(schedule: &mut Schedule, fusion: &Fusion) -> Result<()> {
    // For each stage with loops, the arithmetic stages that it alone computes, last first.
    let mut contents: FxHashMap<StageId, Vec<StageId>> = FxHashMap::default();
    for id in schedule.ids().rev().filter(|&id| schedule[id].stage().form.bodies().iter().any(|body| body.cost() > 0)) {
        let uses = &fusion.uses[id.0];
        match schedule[id].placement {
            Placement::Inline if uses.len() == 1 => contents.entry(uses[0].host).or_default().push(id),
            Placement::Inline => {}
            _ => contents.entry(schedule.leader(id)).or_default().push(id),
        }
    }
    let key =
        |stages: &[StageId]| FxBuildHasher.hash_one(stages.iter().map(|&id| outline(schedule, id)).collect::<Vec<_>>());
    let mut entries: Vec<(StageId, StageId, (u64, usize))> = Vec::new();
    for (&host, stages) in &contents {
        let key = key(stages);
        entries.extend(stages.iter().enumerate().map(|(place, &id)| (id, host, (key, place))));
    }
    entries.sort_unstable();
    let followers = entries.iter().filter(|(id, ..)| matches!(schedule[*id].placement, Placement::Follows(_)));
    let stored: FxHashSet<(u64, usize)> = followers.map(|entry| entry.2).collect();
    for (id, host, _) in entries.into_iter().rev().filter(|entry| stored.contains(&entry.2)) {
        let (own, leader) = (schedule[id].tensor.clone(), schedule[host].tensor.clone());
        let fits =
            schedule[id].placement == Placement::Inline && fusion.uses[id.0][0].indices == identity(leader.stage());
        // A stage that lies between two members of a group cannot be stored apart, even for a moment.
        if fits && schedule.compute_root(&own).is_ok() && schedule.group([&leader, &own]).is_err() {
            schedule.compute_inline(&own)?;
        }
    }
    Ok(())
}

/// A stage's shape and operations, without what it reads.
fn outline(schedule: &Schedule, id: StageId) -> u64 {
    let stage = schedule[id].stage();
    let bodies = stage.form.bodies();
    let nodes = bodies.iter().flat_map(|body| &body.nodes);
    let operations: Vec<_> =
        nodes.map(|node| (node.dtype, if let Kind::Apply(op, _) = node.kind { Some(op) } else { None })).collect();
    FxBuildHasher.hash_one((stage.extents(), operations))
}
