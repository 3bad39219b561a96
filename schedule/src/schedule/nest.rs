//! One stage's loops: how they derive from its axes, their order and their modes.
//!
//! A nest never forgets a loop. Splitting `i` adds `io`, `ii` and the relation `i = io * factor + ii`, and only takes `i`
//! out of the order of *live* loops. Following the relations forwards gives every loop's extent from the axes' extents,
//! and following them backwards gives the axes' values from the live loops' values.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::mem::discriminant;
use std::sync::atomic::{AtomicU64, Ordering};

use tenweft_te::ir::{Dependence, Index, Stage};

use super::Binding;

/// Up to this factor, the inner loop of a run-time extent has a constant limit, so that it can be unrolled, or be
/// a GPU's threads. Beyond it, buffers and fused loops should not be larger than the extent.
const MAX_TILE: usize = 4096;

/// A loop of one nest. The first ids are those of the stage's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LoopId(pub usize);

/// How a loop's iterations run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Serial,
    Unrolled,
    Vectorized,
    Parallel,
    Bound(Binding),
    Tensorized,
}

#[derive(Clone)]
pub(crate) struct LoopInfo {
    /// Unique in the process, so that a schedule can refuse a handle to a loop that only a clone of the schedule has.
    pub serial: u64,
    pub name: String,
    /// How far one iteration moves along its axis, or along the fused loop that it was split from.
    pub step: usize,
    pub reduces: bool,
    pub dependence: Dependence,
    pub mode: Mode,
}

/// How later loops were made from earlier ones.
#[derive(Clone, Copy, Hash)]
enum Relation {
    Split {
        parent: LoopId,
        outer: LoopId,
        inner: LoopId,
        factor: usize,
    },
    Fuse {
        outer: LoopId,
        inner: LoopId,
        fused: LoopId,
    },
    /// The loop that `rfactor` left runs over the one axis that is still reduced.
    Same {
        axis: LoopId,
        kept: LoopId,
    },
}

#[derive(Clone)]
pub(crate) struct Nest {
    /// The stage's axes, then the loop of one iteration around them, and then every loop that primitives have made.
    loops: Vec<LoopInfo>,
    relations: Vec<Relation>,
    /// The live loops, outermost first. The first is always the loop of one iteration.
    pub order: Vec<LoopId>,
}

impl std::ops::Index<LoopId> for Nest {
    type Output = LoopInfo;

    fn index(&self, id: LoopId) -> &LoopInfo {
        &self.loops[id.0]
    }
}

impl Nest {
    pub fn new(stage: &Stage) -> Self {
        let mut nest = Self { loops: Vec::new(), relations: Vec::new(), order: Vec::new() };
        for axis in 0..stage.extents().len() {
            let id = nest.add(stage.axis_name(axis), axis >= stage.spatial_rank(), stage.dependence(axis));
            nest.order.push(id);
        }
        let whole = nest.add("whole".to_owned(), false, Dependence::None);
        nest.order.insert(0, whole);
        nest
    }

    /// Adds a loop that is not yet live. A name that is taken gets underscores at its end.
    fn add(&mut self, mut name: String, reduces: bool, dependence: Dependence) -> LoopId {
        while self.loops.iter().any(|other| other.name == name) {
            name.push('_');
        }
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        self.loops.push(LoopInfo {
            serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed),
            name,
            step: 1,
            reduces,
            dependence,
            mode: Mode::Serial,
        });
        LoopId(self.loops.len() - 1)
    }

    pub fn has(&self, id: LoopId, serial: u64) -> bool {
        self.loops.get(id.0).is_some_and(|info| info.serial == serial)
    }

    /// The loop's place in the order, or `None` if it is no longer live.
    pub fn position(&self, id: LoopId) -> Option<usize> {
        self.order.iter().position(|&live| live == id)
    }

    /// A loop by name, live or not.
    pub fn named(&self, name: &str) -> Option<LoopId> {
        self.loops.iter().position(|info| info.name == name).map(LoopId)
    }

    /// The loops that are bound to a GPU's blocks or threads, outermost first.
    pub fn bindings(&self) -> impl Iterator<Item = (LoopId, Binding)> {
        self.order.iter().filter_map(|&id| match self[id].mode {
            Mode::Bound(binding) => Some((id, binding)),
            _ => None,
        })
    }

    /// The factor of the split that made `id` as its inner loop, if one did.
    pub fn factor_of(&self, id: LoopId) -> Option<usize> {
        self.relations.iter().find_map(|relation| match *relation {
            Relation::Split { inner, factor, .. } if inner == id => Some(factor),
            _ => None,
        })
    }

    /// The axis and the factor, if `id` is the outer loop of a split of one of the stage's first `rank` axes.
    pub fn split_axis_of(&self, id: LoopId, rank: usize) -> Option<(usize, usize)> {
        self.relations.iter().find_map(|relation| match *relation {
            Relation::Split { parent, outer, factor, .. } if outer == id && parent.0 < rank => Some((parent.0, factor)),
            _ => None,
        })
    }

    /// The stage's axes that the loop `id` moves along.
    pub fn axes_of(&self, id: LoopId) -> Vec<usize> {
        let mut sources = vec![id];
        for relation in self.relations.iter().rev() {
            let (made, from) = match *relation {
                Relation::Split { parent, outer, inner, .. } => ([outer, inner], [parent; 2]),
                Relation::Fuse { outer, inner, fused } => ([fused; 2], [outer, inner]),
                Relation::Same { axis, kept } => ([kept; 2], [axis; 2]),
            };
            if sources.iter().any(|source| made.contains(source)) {
                sources.retain(|source| !made.contains(source));
                sources.extend(from);
            }
        }
        Vec::from_iter(BTreeSet::from_iter(sources.iter().map(|source| source.0)))
    }

    /// The loops over a matrix instruction's rows, columns and depth.
    pub fn tensorized(&self) -> Option<[LoopId; 3]> {
        if self[self.innermost()].mode == Mode::Tensorized { self.order.last_chunk().copied() } else { None }
    }

    /// Drops the reduction's loops but `kept`, which then runs over the stage's axis number `rank`.
    pub fn keep_only_reduction(&mut self, kept: LoopId, rank: usize) {
        let loops = &self.loops;
        self.order.retain(|&id| id == kept || !loops[id.0].reduces);
        self.relations.retain(|relation| match relation {
            Relation::Split { inner, .. } | Relation::Fuse { inner, .. } => !loops[inner.0].reduces,
            Relation::Same { .. } => false,
        });
        self.relations.push(Relation::Same { axis: LoopId(rank), kept });
    }

    /// Hashes all that the loops of a kernel depend on.
    pub fn hash_without_names(&self, state: &mut impl Hasher) {
        (&self.relations, &self.order, self.loops.len()).hash(state);
        for LoopInfo { serial: _, name: _, step, reduces, dependence, mode } in &self.loops {
            (step, reduces, discriminant(dependence), discriminant(mode)).hash(state);
            if let Mode::Bound(binding) = mode {
                discriminant(binding).hash(state);
            }
        }
    }

    pub fn innermost(&self) -> LoopId {
        self.order[self.order.len() - 1]
    }

    /// Whether no primitive has changed the nest.
    pub fn is_plain(&self) -> bool {
        self.relations.is_empty()
            && self.order[1..].is_sorted_by_key(|id| id.0)
            && self.loops.iter().all(|info| info.mode == Mode::Serial)
    }

    pub fn set_mode(&mut self, id: LoopId, mode: Mode) {
        self.loops[id.0].mode = mode;
    }

    /// Puts live loops in this order, in the places that they hold.
    pub fn reorder(&mut self, ids: &[LoopId]) {
        let places = self.order.iter_mut().filter(|id| ids.contains(id));
        for (place, &id) in places.zip(ids) {
            *place = id;
        }
    }

    pub fn split(&mut self, parent: LoopId, factor: usize) -> (LoopId, LoopId) {
        let LoopInfo { name, step, reduces, dependence, .. } = self[parent].clone();
        let outer = self.add(format!("{name}o"), reduces, dependence);
        let inner = self.add(format!("{name}i"), reduces, dependence);
        self.loops[outer.0].step = step * factor;
        self.loops[inner.0].step = step;
        self.relations.push(Relation::Split { parent, outer, inner, factor });
        let position = self.position(parent).expect("only a live loop is split");
        self.order.splice(position..=position, [outer, inner]);
        (outer, inner)
    }

    /// Fuses the loop at `position` with the next.
    pub fn fuse(&mut self, position: usize) -> LoopId {
        let outer = self.order[position];
        let inner = self.order[position + 1];
        let name = format!("{}{}", self[outer].name, self[inner].name);
        let dependence = self[outer].dependence.max(self[inner].dependence);
        let fused = self.add(name, self[outer].reduces, dependence);
        self.relations.push(Relation::Fuse { outer, inner, fused });
        self.order.splice(position..=position + 1, [fused]);
        fused
    }

    /// The most iterations of every loop, given the extents of the axes.
    pub fn extents(&self, axes: &[Index]) -> Vec<Index> {
        let mut extents = axes.to_vec();
        extents.resize(self.loops.len(), 1.into());
        for relation in &self.relations {
            match *relation {
                Relation::Split { parent, outer, inner, factor } => {
                    let whole = extents[parent.0].clone();
                    extents[outer.0] = whole.ceil_div(factor);
                    extents[inner.0] = if whole.as_constant().is_some() || factor > MAX_TILE {
                        whole.lesser(factor)
                    } else {
                        factor.into()
                    };
                }
                Relation::Fuse { outer, inner, fused } => extents[fused.0] = &extents[outer.0] * &extents[inner.0],
                Relation::Same { axis, kept } => extents[kept.0] = extents[axis.0].clone(),
            }
        }
        extents
    }

    /// Fills in the `values` of all loops from the values of the live loops.
    ///
    /// Gives an index for each split that has a tail. An iteration is past that tail where the index is negative.
    pub fn derive_axes(&self, values: &mut [Index], extents: &[Index]) -> Vec<Index> {
        let mut conditions = Vec::new();
        for relation in self.relations.iter().rev() {
            match *relation {
                Relation::Split { parent, outer, inner, factor } => {
                    values[parent.0] = &values[outer.0] * factor + &values[inner.0];
                    if &extents[outer.0] * &extents[inner.0] != extents[parent.0] {
                        conditions.push(&extents[parent.0] - 1 - &values[parent.0]);
                    }
                }
                // The prover could not tell that a quotient by a run-time extent is 0.
                Relation::Fuse { outer, inner, fused }
                    if extents[outer.0].is(1) && extents[inner.0].as_constant().is_none() =>
                {
                    values[outer.0] = 0.into();
                    values[inner.0] = values[fused.0].clone();
                }
                Relation::Fuse { outer, inner, fused } => {
                    values[outer.0] = values[fused.0].floor_div(&extents[inner.0]);
                    values[inner.0] = values[fused.0].floor_mod(&extents[inner.0]);
                }
                Relation::Same { axis, kept } => values[axis.0] = values[kept.0].clone(),
            }
        }
        conditions
    }

    /// The values of all loops at which the axes have these values.
    pub fn coordinates(&self, axes: &[Index], extents: &[Index]) -> Vec<Index> {
        let mut values = axes.to_vec();
        values.resize(self.loops.len(), 0.into());
        for relation in &self.relations {
            match *relation {
                Relation::Split { parent, outer, inner, .. } if extents[outer.0].is(1) => {
                    values[inner.0] = values[parent.0].clone()
                }
                Relation::Split { parent, outer, inner, factor } => {
                    values[outer.0] = values[parent.0].floor_div(factor);
                    values[inner.0] = values[parent.0].floor_mod(factor);
                }
                Relation::Fuse { outer, inner, fused } => {
                    values[fused.0] = &values[outer.0] * &extents[inner.0] + &values[inner.0]
                }
                Relation::Same { axis, kept } => values[kept.0] = values[axis.0].clone(),
            }
        }
        values
    }
}
