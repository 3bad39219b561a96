//! Makes kernels that compute the same things store the same things, so that they are compiled once.
//!
//! The last step of a recurrence hands on less state than the others. One more store is cheaper than a second kernel.
//!
//! ```text
//! for i: c1[i] = f(c0[i]); h1[i] = g(c1[i])       for i: c1[i] = f(c0[i]); h1[i] = g(c1[i])
//! for i: h2[i] = g(f(c1[i]))                      for i: c2[i] = f(c1[i]); h2[i] = g(c2[i])
//! ```
//!
//! Hosts are compared by a hash of their outlines. A false match costs a needless store, and changes no result.

use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHashSet, FxHasher};
use tenweft_abi::Result;
use tenweft_te::ir::Kind;

use super::fusion::{Fusion, arithmetic_cost, identity_indices};
use crate::Schedule;
use crate::schedule::{Placement, StageId};

/// A stage's place in its host. Stages with the same role in different hosts are *twins*.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Role {
    /// The hash of the outlines of all stages that the host computes.
    host_outline: u64,
    /// The stage's position among those stages.
    position: usize,
}

/// A stage with arithmetic that exactly one host computes.
struct Part {
    id: StageId,
    host: StageId,
    role: Role,
}

/// Stores each inlined stage whose twin is stored.
pub(super) fn store_alike(schedule: &mut Schedule, fusion: &Fusion) -> Result<()> {
    let parts = parts(schedule, fusion);
    let followers = parts.iter().filter(|part| matches!(schedule[part.id].placement, Placement::Follows(_)));
    let stored_roles: FxHashSet<Role> = followers.map(|part| part.role).collect();
    for part in parts.iter().rev() {
        if !stored_roles.contains(&part.role) || schedule[part.id].placement != Placement::Inline {
            continue;
        }
        let tensor = schedule[part.id].tensor.clone();
        let leader = schedule[part.host].tensor.clone();
        if fusion.uses(part.id)[0].indices != identity_indices(leader.stage()) {
            continue;
        }
        // A stage that lies between two members of a group cannot be stored apart, even for a moment.
        if schedule.compute_root(&tensor).is_ok() && schedule.group([&leader, &tensor]).is_err() {
            schedule.compute_inline(&tensor)?;
        }
    }
    Ok(())
}

/// All parts, in the order of their stages.
fn parts(schedule: &Schedule, fusion: &Fusion) -> Vec<Part> {
    let mut stages_by_host: FxHashMap<StageId, Vec<StageId>> = FxHashMap::default();
    for id in schedule.ids().rev().filter(|&id| arithmetic_cost(schedule[id].stage()) > 0) {
        let uses = fusion.uses(id);
        let host = match schedule[id].placement {
            Placement::Inline if uses.len() == 1 => uses[0].host,
            Placement::Inline => continue,
            _ => schedule.leader(id),
        };
        stages_by_host.entry(host).or_default().push(id);
    }

    let mut parts = Vec::new();
    for (host, stages) in stages_by_host {
        let host_outline = outline(schedule, &stages);
        for (position, id) in stages.into_iter().enumerate() {
            parts.push(Part { id, host, role: Role { host_outline, position } });
        }
    }
    parts.sort_unstable_by_key(|part| part.id);
    parts
}

/// A hash of the stages' shapes and operations, without what they read.
fn outline(schedule: &Schedule, stages: &[StageId]) -> u64 {
    let mut hasher = FxHasher::default();
    for &id in stages {
        let stage = schedule[id].stage();
        stage.extents().hash(&mut hasher);
        for node in stage.form.bodies().into_iter().flat_map(|body| &body.nodes) {
            let op = if let Kind::Apply(op, _) = node.kind { Some(op) } else { None };
            (node.dtype, op).hash(&mut hasher);
        }
    }
    hasher.finish()
}
