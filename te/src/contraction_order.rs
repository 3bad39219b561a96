//! Chooses the order in which a product of many factors is summed, two factors at a time.
//!
//! ```text
//! y[i] = sum over j, k of a[i, j] * b[j, k] * v[k]      (a · b) · v takes n³ steps, and a · (b · v) takes 2n²
//! ```
//!
//! The best order of a few factors is found by trying all subsets. Of more factors, pairs are first joined greedily,
//! so the time is at most cubic in their number.

use std::collections::BTreeSet;

use crate::index::{Index, Int};

/// What a run-time size is taken to be, as in the default rules.
pub const ASSUMED_SIZE: Int = 1024;
/// Trying all subsets takes `3^n` steps for `n` factors.
const MAX_EXHAUSTIVE_FACTORS: usize = 7;
/// Storing an element and loading it again takes about as long as this many multiply-adds of a product.
const STORE_COST: f64 = 8.0;
/// A step that needs only params runs once, in `bind`. Its cost is spread over this many calls.
const ASSUMED_CALLS: f64 = 1024.0;

/// Some axes of a product, as positions in [`Network::extents`].
pub type Labels = BTreeSet<usize>;

/// A factor, or the result of a step.
#[derive(Clone)]
pub struct Node {
    /// The axes that it moves with.
    pub labels: Labels,
    /// Whether its values are the same in every call.
    pub is_fixed: bool,
}

/// A product of factors, summed over every label that the result does not have.
pub struct Network {
    /// The extent of each label.
    pub extents: Vec<Index>,
    /// The factors.
    pub factors: Vec<Node>,
    /// The labels of the result.
    pub output: Labels,
}

/// Multiplies one or two nodes, and sums over their labels that `result` does not have.
#[derive(Clone)]
pub struct Step {
    /// Positions among the network's factors, which are followed by the results of the steps.
    pub operands: Vec<usize>,
    /// What the step makes.
    pub result: Node,
}

/// The cost of a step that has `points` and stores `elements`, in multiply-adds for each call.
pub(crate) fn step_cost(points: f64, elements: f64, is_fixed: bool) -> f64 {
    let cost = points + STORE_COST * elements;
    if is_fixed { cost / ASSUMED_CALLS } else { cost }
}

/// The product of `extents`, where each run-time size is `assumed_size`. An extent counts as at least 1.
pub(crate) fn volume<'a>(extents: impl IntoIterator<Item = &'a Index>, assumed_size: Int) -> f64 {
    extents.into_iter().map(|extent| extent.with_sizes(|_| assumed_size).constant().max(1) as f64).product()
}

/// The product of `extents`, with a hint or a guess for each run-time size.
pub(crate) fn expected_volume(extents: &[Index]) -> f64 {
    extents.iter().map(|extent| extent.expected(ASSUMED_SIZE).max(0) as f64).product()
}

impl Network {
    /// The steps of a cheap order. The last step gives the whole product.
    pub fn order(&self) -> Vec<Step> {
        // Taking the cheapest step suits chains, and shrinking the nodes most suits meshes.
        let by_cost = Search::new(self).run(Greed::LeastCost);
        if self.factors.len() <= MAX_EXHAUSTIVE_FACTORS {
            return by_cost;
        }
        let by_size = Search::new(self).run(Greed::LeastGrowth);
        if self.cost(&by_size, ASSUMED_SIZE) < self.cost(&by_cost, ASSUMED_SIZE) { by_size } else { by_cost }
    }

    /// The cost of `steps`, where each run-time size is `assumed_size`.
    pub(crate) fn cost(&self, steps: &[Step], assumed_size: Int) -> f64 {
        let nodes: Vec<&Node> = self.factors.iter().chain(steps.iter().map(|step| &step.result)).collect();
        let volume_of = |labels: &Labels| volume(labels.iter().map(|&label| &self.extents[label]), assumed_size);
        let mut total = 0.0;
        for Step { operands, result } in steps {
            let labels = operands.iter().flat_map(|&operand| &nodes[operand].labels).copied().collect();
            total += step_cost(volume_of(&labels), volume_of(&result.labels), result.is_fixed);
        }
        total
    }
}

/// Which pair a greedy search joins next.
#[derive(Clone, Copy)]
enum Greed {
    LeastCost,
    LeastGrowth,
}

/// An order that is being chosen.
struct Search {
    sizes: Vec<f64>,
    /// The factors, and then the results of the steps so far.
    nodes: Vec<Node>,
    /// The positions of the nodes that no step has taken yet.
    pending: Vec<usize>,
    /// For each label, how many pending nodes have it, plus 1 if the output has it.
    holders: Vec<usize>,
    steps: Vec<Step>,
}

/// The best way to join one subset of the pending nodes.
#[derive(Clone)]
struct Joined {
    node: Node,
    cost: f64,
    /// The subset that is the last step's first operand, or 0 for a single node.
    first_part: usize,
}

impl Search {
    fn new(network: &Network) -> Self {
        let mut holders = vec![0; network.extents.len()];
        for &label in network.factors.iter().flat_map(|factor| &factor.labels).chain(&network.output) {
            holders[label] += 1;
        }
        Self {
            sizes: network.extents.iter().map(|extent| volume([extent], ASSUMED_SIZE)).collect(),
            nodes: network.factors.clone(),
            pending: (0..network.factors.len()).collect(),
            holders,
            steps: Vec::new(),
        }
    }

    fn run(mut self, greed: Greed) -> Vec<Step> {
        // An axis that only one factor has is summed before that factor meets another.
        for factor in self.pending.clone() {
            if self.pending.len() == 1 || self.nodes[factor].labels.iter().any(|&label| self.holders[label] == 1) {
                self.join(vec![factor]);
            }
        }
        while self.pending.len() > MAX_EXHAUSTIVE_FACTORS {
            self.join(self.greedy_pair(greed).to_vec());
        }
        let members = self.pending.clone();
        let best = self.best_of_each_subset(&members);
        self.join_subset(&members, &best, best.len() - 1);
        self.steps
    }

    fn volume<'a>(&self, labels: impl IntoIterator<Item = &'a usize>) -> f64 {
        labels.into_iter().map(|&label| self.sizes[label]).product()
    }

    /// What joining some pending nodes gives: the labels that another node, or the output, still needs.
    fn result_of(&self, operands: &[usize]) -> Node {
        let nodes = || operands.iter().map(|&operand| &self.nodes[operand]);
        let is_needed =
            |label: &usize| nodes().filter(|node| node.labels.contains(label)).count() < self.holders[*label];
        Node {
            labels: nodes().flat_map(|node| &node.labels).copied().filter(is_needed).collect(),
            is_fixed: nodes().all(|node| node.is_fixed),
        }
    }

    fn cost_of_pair(&self, first: &Node, second: &Node, result: &Node) -> f64 {
        step_cost(self.volume(first.labels.union(&second.labels)), self.volume(&result.labels), result.is_fixed)
    }

    /// Adds the step that joins some pending nodes, and gives the position of its result.
    fn join(&mut self, operands: Vec<usize>) -> usize {
        let result = self.result_of(&operands);
        for &label in operands.iter().flat_map(|&operand| &self.nodes[operand].labels) {
            self.holders[label] -= 1;
        }
        for &label in &result.labels {
            self.holders[label] += 1;
        }
        let position = self.nodes.len();
        self.pending.retain(|node| !operands.contains(node));
        self.pending.push(position);
        self.nodes.push(result.clone());
        self.steps.push(Step { operands, result });
        position
    }

    /// The best pair of pending nodes that share a label. If no two do, it is the two smallest nodes.
    fn greedy_pair(&self, greed: Greed) -> [usize; 2] {
        let mut by_size = self.pending.clone();
        by_size.sort_by(|&a, &b| self.volume(&self.nodes[a].labels).total_cmp(&self.volume(&self.nodes[b].labels)));
        let mut best_pair = [by_size[0], by_size[1]];
        let mut best_score = f64::INFINITY;
        for (place, &a) in by_size.iter().enumerate() {
            for &b in &by_size[place + 1..] {
                let [first, second] = [&self.nodes[a], &self.nodes[b]];
                if first.labels.is_disjoint(&second.labels) {
                    continue;
                }
                let result = self.result_of(&[a, b]);
                let score = match greed {
                    Greed::LeastCost => self.cost_of_pair(first, second, &result),
                    Greed::LeastGrowth => {
                        self.volume(&result.labels) - self.volume(&first.labels) - self.volume(&second.labels)
                    }
                };
                if score < best_score {
                    best_pair = [a, b];
                    best_score = score;
                }
            }
        }
        best_pair
    }

    /// The best way to join each subset of `members`. Bit `n` of a subset's position stands for `members[n]`.
    fn best_of_each_subset(&self, members: &[usize]) -> Vec<Joined> {
        let mut best: Vec<Joined> = Vec::new();
        for subset in 0_usize..1 << members.len() {
            let included: Vec<usize> =
                (0..members.len()).filter(|bit| subset >> bit & 1 == 1).map(|bit| members[bit]).collect();
            let mut joined = Joined { node: self.result_of(&included), cost: 0.0, first_part: 0 };
            for first_part in (1..subset).filter(|&part| part & subset == part && part < subset - part) {
                let [first, second] = [&best[first_part], &best[subset - first_part]];
                let cost = first.cost + second.cost + self.cost_of_pair(&first.node, &second.node, &joined.node);
                if joined.first_part == 0 || cost < joined.cost {
                    joined.cost = cost;
                    joined.first_part = first_part;
                }
            }
            best.push(joined);
        }
        best
    }

    /// Adds the steps that join a `subset` of `members`, and gives the position of their result.
    fn join_subset(&mut self, members: &[usize], best: &[Joined], subset: usize) -> usize {
        let first_part = best[subset].first_part;
        if first_part == 0 {
            return members[subset.ilog2() as usize];
        }
        let first = self.join_subset(members, best, first_part);
        let second = self.join_subset(members, best, subset - first_part);
        self.join(vec![first, second])
    }
}
