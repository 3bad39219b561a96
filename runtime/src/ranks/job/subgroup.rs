//! Makes a group of some ranks of another group.

use mpi::topology::Color;
use mpi::traits::{Communicator, CommunicatorCollectives};
use tenweft_abi::plan::Members;
use tenweft_abi::{Error, Result};

use super::ballot::hash;
use super::groups::{add_group, with_group};
use super::meeting::meet;
use super::thread_level;

/// The group of these `ranks` of `parent`, if this rank is among them. It is a collective of `parent`.
pub fn subgroup(parent: &Members, ranks: &[usize]) -> Result<Option<Members>> {
    thread_level::check_caller()?;
    let position = ranks.iter().position(|&rank| rank == parent.position);
    check_lists(parent, ranks, position.is_some())?;

    // Ranks with the same color form a group. A group's first rank is in no other list, so it serves as the color.
    let color = if position.is_some() { Color::with_value(ranks[0] as i32) } else { Color::undefined() };
    let communicator = with_group(parent, |group| group.split_by_color_with_key(color, position.unwrap_or(0) as i32));
    let Some(position) = position else { return Ok(None) };
    let members = Members { ranks: ranks.iter().map(|&rank| parent.ranks[rank]).collect(), position };
    if let Some(communicator) = communicator {
        add_group(&members, communicator);
    }
    Ok(Some(members))
}

/// Fails on all ranks of `parent` if two members of a new group gave different lists.
fn check_lists(parent: &Members, ranks: &[usize], is_member: bool) -> Result<()> {
    let list = hash(&format!("{ranks:?}"));
    let mut lists = vec![0; parent.count()];
    with_group(parent, |group| group.all_gather_into(&list, &mut lists[..]));
    if is_member && let Some(rank) = ranks.iter().find(|&&rank| lists[rank] != list) {
        let error = Error::invalid(format!("rank {rank} is in the list {ranks:?}, but gave another"));
        let _ = meet(parent, Err(&error));
        return Err(error);
    }
    meet(parent, Ok("subgroup"))
}
