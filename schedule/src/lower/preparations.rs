//! Sorts the launches of the bind phase into independent parts, and names each by what it computes.
//!
//! The runtime frees a part's temporary arrays before it starts the next, and shares a part's results between modules.

use std::hash::{Hash, Hasher};

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::Target;
use tenweft_abi::plan::Preparation;

use super::ir::Kernel;
use super::launches::{Array, Launch, Work};

/// The launches in groups, each in its old order, of which none uses an array that another writes.
pub(super) fn independent_groups<'a>(launches: &[&'a Launch]) -> Vec<Vec<&'a Launch>> {
    // Each launch points at an earlier one of its group, or at itself if it is the first.
    let mut earlier: Vec<usize> = (0..launches.len()).collect();
    let mut writers: FxHashMap<&Array, usize> = FxHashMap::default();
    for (position, launch) in launches.iter().enumerate() {
        for operand in &launch.operands {
            if let Some(&writer) = writers.get(&operand.array) {
                let firsts = [first_of_group(&mut earlier, writer), first_of_group(&mut earlier, position)];
                earlier[firsts[0].max(firsts[1])] = firsts[0].min(firsts[1]);
            } else if operand.written {
                writers.insert(&operand.array, position);
            }
        }
    }
    let mut groups: IndexMap<usize, Vec<&Launch>> = IndexMap::new();
    for (position, launch) in launches.iter().enumerate() {
        groups.entry(first_of_group(&mut earlier, position)).or_default().push(launch);
    }
    groups.into_values().collect()
}

/// It shortens the path that it follows, so that a long chain takes about linear time.
fn first_of_group(earlier: &mut [usize], mut launch: usize) -> usize {
    while earlier[launch] != launch {
        earlier[launch] = earlier[earlier[launch]];
        launch = earlier[launch];
    }
    launch
}

/// The recipe covers the kernels and how their arrays connect, but no names, and not which params they are given.
pub(super) fn describe(
    group: &[&Launch],
    kernels: &[Kernel],
    read_by_calls: &FxHashSet<&Array>,
    target: &Target,
) -> Preparation {
    let mut recipe = Recipe(blake3::Hasher::new());
    target.to_string().hash(&mut recipe);
    let mut arrays = IndexSet::new();
    for launch in group {
        if let Work::Kernel(kernel) = launch.work {
            kernels[kernel].hash(&mut recipe);
        }
        for operand in &launch.operands {
            let (number, _) = arrays.insert_full(&operand.array);
            let is_result = operand.written && read_by_calls.contains(&operand.array);
            (number, &operand.byte_offset, operand.array.bytes(), is_result).hash(&mut recipe);
        }
    }
    Preparation { launches: group.len(), recipe: recipe.0.finalize().to_string() }
}

/// A hash that is long enough for equal ones to be trusted.
struct Recipe(blake3::Hasher);

impl Hasher for Recipe {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("all 256 bits are taken from the inner hasher")
    }
}
