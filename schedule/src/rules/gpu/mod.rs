//! The rules for GPUs. A block computes a box of its kernel's root, and all its threads work on each member in turn.
//!
//! A kernel is either products with their epilogue, or reductions of rows with what follows them.

mod long_axis;
mod operand;
mod product;
mod rows;
mod threads;
mod tiling;
mod transpose;

use rustc_hash::FxHashSet;
use tenweft_abi::{Result, Target};
use tenweft_te::ir::{Form, Index};

use super::Level;
use super::choices::Picker;
use super::cluster::{self, Policy};
use super::inline::{Fusion, Use};
use crate::Schedule;
use crate::estimate::{elements, real_axes};
use crate::schedule::StageId;
pub(super) use long_axis::split_long_reductions;
use product::Product;

type Cluster = cluster::Cluster<Product>;
type Member = cluster::Member<Product>;

/// Each instance of a member has a buffer in shared memory.
const MAX_INSTANCES: usize = 10;

pub(super) fn apply(
    schedule: &mut Schedule,
    fusion: &Fusion,
    picker: &Picker<'_>,
    target: &Target,
    level: Level,
) -> Result<()> {
    for cluster in cluster::choose(schedule, fusion, &Chooser { schedule, fusion, target }, picker, level) {
        if cluster.members.iter().any(|member| member.product.is_some()) {
            product::apply(schedule, &cluster, instances(fusion, &cluster.members[1..]), picker, target)?;
        } else if cluster.members.len() > 1 || !transpose::apply(schedule, cluster.members[0].id, target)? {
            rows::apply(schedule, &cluster, target)?;
        }
    }
    Ok(())
}

/// How many instances `members` have: one for each slice that is read.
fn instances<'a>(fusion: &Fusion, members: impl IntoIterator<Item = &'a Member>) -> usize {
    let offsets = |own: &Use| own.indices.iter().map(Index::constant).collect::<Vec<_>>();
    members.into_iter().map(|member| fusion.uses[member.id.0].iter().map(offsets).collect::<FxHashSet<_>>().len()).sum()
}

struct Chooser<'a> {
    schedule: &'a Schedule,
    fusion: &'a Fusion,
    target: &'a Target,
}

impl Policy for Chooser<'_> {
    type Product = Product;
    const MAX_HALO: usize = 0;

    fn product(&self, id: StageId) -> Option<Product> {
        Product::of(self.schedule, id, self.target)
    }

    fn admits(&self, cluster: &Cluster, member: &Member, shared: &[usize]) -> bool {
        let (root, own) = (&self.schedule[cluster.members[0].id], &self.schedule[member.id]);
        // Then a block needs a box of it that is no larger than that of the root.
        let is_followed = |member: &Member| {
            real_axes(self.schedule[member.id].stage()).into_iter().all(|axis| member.root_axis(axis, shared).is_some())
        };
        let has_room = instances(self.fusion, cluster.members[1..].iter().chain([member])) <= MAX_INSTANCES;
        let suits = match &member.product {
            Some(_) => {
                let is_epilogue = self.fusion.uses[member.id.0].iter().all(|it| it.host == cluster.members[0].id);
                let has_same_sides = |other: &Member| other.sides(shared) == member.sides(shared);
                matches!(root.stage().form, Form::Map(_))
                    && is_epilogue
                    && cluster.is_whole(self.schedule)
                    && shared == cluster.shared
                    && cluster.members[1..].iter().all(has_same_sides)
            }
            None => {
                let is_statistic = match own.stage().form {
                    Form::Map(_) => elements(&own.tensor) < cluster::heft(self.schedule, member.id),
                    ref other => matches!(other, Form::Reduce { .. }),
                };
                is_statistic
                    && cluster.members.iter().all(|other| other.product.is_none())
                    && cluster.can_spare_axes(self.schedule, member.id, shared)
            }
        };
        cluster.members[1..].iter().chain([member]).all(is_followed) && has_room && suits
    }
}
