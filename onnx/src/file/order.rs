//! Puts a graph's nodes in order. The standard asks exporters to, and tools that edit models often do not.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{Result, bail, ensure};

use super::Graph;

/// Sorts the nodes, keeping their order where it is right, and finds the graph's captures.
pub(super) fn sort_nodes(graph: &mut Graph) -> Result<()> {
    let given: FxHashSet<&String> =
        graph.inputs.iter().map(|input| &input.name).chain(graph.initializers.keys()).collect();
    let mut producers: FxHashMap<&String, usize> = FxHashMap::default();
    for (position, node) in graph.nodes.iter().enumerate() {
        for output in node.outputs.iter().filter(|name| !name.is_empty()) {
            let is_new = producers.insert(output, position).is_none() && !given.contains(output);
            ensure!(is_new, "the value `{output}` is defined twice");
        }
    }
    let needed = graph.nodes.iter().flat_map(|node| node.needed_values());
    let used = needed.chain(graph.outputs.iter().map(|output| &output.name));
    let captures = used.filter(|name| !given.contains(name) && !producers.contains_key(name)).cloned().collect();

    let mut sources: Vec<Vec<usize>> = Vec::new();
    for node in &graph.nodes {
        sources.push(node.needed_values().filter_map(|name| producers.get(name).copied()).collect());
    }
    let turns = turns(&sources);
    if let Some(position) = node_in_cycle(&sources, &turns) {
        bail!("the graph has a cycle, through the node `{}`", graph.nodes[position].name);
    }
    let mut nodes: Vec<_> = turns.into_iter().zip(std::mem::take(&mut graph.nodes)).collect();
    nodes.sort_by_key(|(turn, _)| *turn);
    graph.nodes = nodes.into_iter().map(|(_, node)| node).collect();
    graph.captures = captures;
    Ok(())
}

/// The place of each node in the order, or `None` for a node that is in a cycle or comes after one.
fn turns(sources: &[Vec<usize>]) -> Vec<Option<usize>> {
    let mut readers = vec![Vec::new(); sources.len()];
    for (reader, its_sources) in sources.iter().enumerate() {
        for &source in its_sources {
            readers[source].push(reader);
        }
    }
    let mut awaited: Vec<usize> = sources.iter().map(Vec::len).collect();
    let mut ready: BinaryHeap<_> = (0..sources.len()).filter(|&node| awaited[node] == 0).map(Reverse).collect();
    let mut turns = vec![None; sources.len()];
    for turn in 0.. {
        let Some(Reverse(node)) = ready.pop() else { break };
        turns[node] = Some(turn);
        for &reader in &readers[node] {
            awaited[reader] -= 1;
            if awaited[reader] == 0 {
                ready.push(Reverse(reader));
            }
        }
    }
    turns
}

/// Each node without a turn has a source without one, so going back from source to source ends in a cycle.
fn node_in_cycle(sources: &[Vec<usize>], turns: &[Option<usize>]) -> Option<usize> {
    let mut node = turns.iter().position(Option::is_none)?;
    let mut seen = FxHashSet::default();
    while seen.insert(node) {
        node = sources[node].iter().copied().find(|&source| turns[source].is_none())?;
    }
    Some(node)
}
