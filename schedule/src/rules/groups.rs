//! Lets a stored element-wise stage share the loops of another, so that its values or its inputs go through memory less often.
//!
//! ```text
//! for i: c[i] = f(x[i])           for i: c[i] = f(x[i])
//! for i: h[i] = g(c[i])                  h[i] = g(c[i])
//! ```
//!
//! [`Schedule::group`] refuses other forms, other shapes and cycles, so these rules simply try it.

use tenweft_te::ir::Form;

use super::fusion::{Fusion, MAX_BODY_COST, Use, arithmetic_cost, identity_indices};
use crate::Schedule;
use crate::estimate::{elements, points};
use crate::schedule::StageId;

/// Each stage of a group is a stream of stores, and a processor follows only so many.
const MAX_SIBLINGS: usize = 6;

/// Puts the stage `id`, whose readers are all placed, into a group if that pays. Gives the group's leader.
pub(super) fn join(schedule: &mut Schedule, fusion: &Fusion, id: StageId) -> Option<StageId> {
    if let Some(reader) = direct_reader(schedule, fusion, id)
        && try_group(schedule, reader, id)
    {
        return Some(reader);
    }
    let sibling = sibling(schedule, fusion, id)?;
    if try_group(schedule, sibling, id) { Some(sibling) } else { None }
}

fn try_group(schedule: &mut Schedule, leader: StageId, follower: StageId) -> bool {
    let tensors = [schedule[leader].tensor.clone(), schedule[follower].tensor.clone()];
    schedule.group(tensors).is_ok()
}

/// The stage's first reader, if that reads the stage element for element and has room for it.
fn direct_reader(schedule: &Schedule, fusion: &Fusion, id: StageId) -> Option<StageId> {
    let uses = fusion.uses(id);
    let reader = uses.iter().map(|read| read.host).min()?;
    let same_element = identity_indices(schedule[reader].tensor.stage());
    let is_direct = uses.iter().all(|read| read.host != reader || read.indices == same_element);

    // A group has a kernel of its own, and a row's statistic belongs in the kernel of the row.
    let size = elements(&schedule[id].tensor);
    let is_broadcast = |read: &Use| {
        let host = &schedule[read.host];
        matches!(host.stage().form, Form::Map(_)) && elements(&host.tensor) > size
    };
    let is_statistic = !schedule[id].is_output && uses.iter().any(is_broadcast);

    if is_direct && !is_statistic && can_take(schedule, fusion, reader, id) { Some(reader) } else { None }
}

/// A host that reads one of the stage's large inputs too. Together they read that input once.
fn sibling(schedule: &Schedule, fusion: &Fusion, id: StageId) -> Option<StageId> {
    if !stays_whole(schedule, fusion, id) {
        return None;
    }
    let tensor = &schedule[id].tensor;
    for input in tensor.stage().inputs.iter().filter(|input| elements(input) >= elements(tensor)) {
        for read in fusion.uses(schedule.id_of(input)).iter().rev().take(MAX_SIBLINGS) {
            let host = &schedule[read.host];
            if host.followers.len() < MAX_SIBLINGS
                && host.tensor.shape() == tensor.shape()
                && matches!(host.stage().form, Form::Map(_))
                && can_take(schedule, fusion, read.host, id)
                && stays_whole(schedule, fusion, read.host)
            {
                return Some(read.host);
            }
        }
    }
    None
}

/// Whether `host` can compute the stage too, and keep half of its room for what is inlined later.
fn can_take(schedule: &Schedule, fusion: &Fusion, host: StageId, id: StageId) -> bool {
    fusion.cost(host) + arithmetic_cost(schedule[id].tensor.stage()) <= MAX_BODY_COST / 2
        && fusion.run_at_same_time(schedule, host, id)
}

/// Whether no kernel could take the stage in: all of it is stored anyway, or a product and several other stages read it.
fn stays_whole(schedule: &Schedule, fusion: &Fusion, id: StageId) -> bool {
    let scheduled = &schedule[id];
    if scheduled.is_output || !scheduled.followers.is_empty() {
        return true;
    }
    let size = elements(&scheduled.tensor);
    scheduled.consumers.len() > 2 && fusion.uses(id).iter().any(|read| points(schedule[read.host].stage()) > size)
}
