//! Sorts the launches of `bind` into independent parts, and names each part by what it computes.
//!
//! Packing two weights is two parts. The runtime frees a part's temporary arrays before it starts the next part, and shares a
//! part's results between modules.

use std::hash::Hash;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::Target;
use tenweft_abi::plan::Preparation;
use tenweft_te::ir::Description;

use crate::lower::collect::{Array, Launch, Work};
use crate::lower::ir::Kernel;

/// The launches in groups, such that no group uses an array that another writes. Each group keeps the given order.
pub(super) fn independent_groups<'a>(launches: &[&'a Launch]) -> Vec<Vec<&'a Launch>> {
    let mut sets = DisjointSets { earlier: (0..launches.len()).collect() };
    let mut writers: FxHashMap<&Array, usize> = FxHashMap::default();
    for (position, launch) in launches.iter().enumerate() {
        for operand in &launch.operands {
            if let Some(&writer) = writers.get(&operand.array) {
                sets.unite(writer, position);
            } else if operand.written {
                writers.insert(&operand.array, position);
            }
        }
    }
    let mut groups: IndexMap<usize, Vec<&Launch>> = IndexMap::new();
    for (position, launch) in launches.iter().enumerate() {
        groups.entry(sets.first_member(position)).or_default().push(launch);
    }
    groups.into_values().collect()
}

/// Union-find over the positions of launches.
struct DisjointSets {
    /// Each position points at an earlier member of its set, or at itself if it is the first.
    earlier: Vec<usize>,
}

impl DisjointSets {
    /// This shortens the path that it follows, so that a long chain takes about linear time.
    fn first_member(&mut self, mut position: usize) -> usize {
        while self.earlier[position] != position {
            self.earlier[position] = self.earlier[self.earlier[position]];
            position = self.earlier[position];
        }
        position
    }

    fn unite(&mut self, a: usize, b: usize) {
        let a = self.first_member(a);
        let b = self.first_member(b);
        self.earlier[a.max(b)] = a.min(b);
    }
}

/// The recipe covers the group's kernels and how their arrays connect, but no names, and not which params they are given.
pub(super) fn describe(
    group: &[&Launch],
    kernels: &[Kernel],
    used_by_calls: &FxHashSet<&Array>,
    target: &Target,
) -> Preparation {
    let mut recipe = Description::default();
    target.to_string().hash(&mut recipe);
    let mut arrays = IndexSet::new();
    for launch in group {
        if let Work::Kernel(kernel) = launch.work {
            kernels[kernel].hash(&mut recipe);
        }
        for operand in &launch.operands {
            let (number, _) = arrays.insert_full(&operand.array);
            let is_result = operand.written && used_by_calls.contains(&operand.array);
            (number, &operand.byte_offset, operand.array.bytes(), is_result).hash(&mut recipe);
        }
    }
    Preparation { launches: group.len(), recipe: blake3::hash(recipe.bytes()).to_string() }
}
