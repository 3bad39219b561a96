//! Moves work that no state needs to after the recurrence, where all steps share one large product.
//!
//! ```text
//! for t: h = f(h); ys[t] = h @ w         for t: h = f(h); hs[t] = h
//!                                        ys = hs @ w
//! ```
//!
//! A sum over all steps, such as the gradient of a weight, moves in the same way. A sum that is not worth keeping its
//! operands for becomes a state.

use indexmap::IndexSet;
use rustc_hash::FxHashSet;
use tenweft_abi::Result;

use super::batch::{Batcher, can_batch, can_sum};
use super::open::{Open, has_reuse, is_product_with_weight, stages_behind};
use crate::code::Kind;
use crate::index::Index;
use crate::stage::Form;
use crate::{Expr, Tensor, compute_dyn};

/// The outputs and the sums that were wanted of a recurrence, and how each is to be had.
pub(super) struct Departures {
    outputs: Vec<Tensor>,
    sums: Vec<Sum>,
}

enum Sum {
    /// One reduction after the recurrence sums this term.
    Afterwards(Tensor),
    /// The state at this position holds the sum.
    State(usize),
}

impl Departures {
    /// Leaves `open` without terms, and with just those outputs from which the wanted results can be computed.
    pub fn take_from(open: &mut Open) -> Result<Self> {
        let mut stacking = Stacking { open, moved: moved_stages(open), stacked: IndexSet::new() };
        for output in &open.outputs {
            let needed = stacking.stacks_behind(std::slice::from_ref(output));
            stacking.stacked.extend(needed);
        }
        let terms: Vec<Tensor> = open.terms.iter().map(behind_copies).collect();
        for term in terms.iter().filter(|term| can_sum(open.id, term.stage())) {
            let needed = stacking.stacks_behind(&Vec::from_iter(term.stage().sources().cloned()));
            if has_reuse(term.stage(), needed.iter()) {
                stacking.stacked.extend(needed);
            }
        }
        // The gradient of a bias has no reuse, but its operand is stacked for the gradient of the weight anyway.
        let can_move = |term: &Tensor| {
            can_sum(open.id, term.stage())
                && stacking.stacks_behind(&Vec::from_iter(term.stage().sources().cloned())).is_subset(&stacking.stacked)
        };
        let moves: Vec<bool> = terms.iter().map(can_move).collect();

        let stacked = Vec::from_iter(stacking.stacked);
        let outputs = std::mem::replace(&mut open.outputs, stacked);
        open.terms.clear();
        let mut sums = Vec::new();
        for (term, moves) in terms.into_iter().zip(moves) {
            sums.push(if moves { Sum::Afterwards(term) } else { Sum::State(add_running_sum(open, &term)?) });
        }
        Ok(Self { outputs, sums })
    }

    /// The wanted outputs and sums, from the last `states` and the `stacks` of the outputs that `open` was left with.
    pub fn compute(self, open: &Open, states: &[Tensor], stacks: &[Tensor]) -> (Vec<Tensor>, Vec<Tensor>) {
        let mut batcher = Batcher::new(open);
        batcher.stacks.extend(open.outputs.iter().cloned().zip(stacks.iter().cloned()));
        let outputs = self.outputs.iter().map(|output| batcher.stacked(output)).collect();
        let total = |sum: Sum| match sum {
            Sum::Afterwards(term) => batcher.summed(&term),
            Sum::State(position) => states[position].clone(),
        };
        (outputs, self.sums.into_iter().map(total).collect())
    }
}

struct Stacking<'a> {
    open: &'a Open,
    /// The ids of the stages that are computed afterwards, wherever something that comes afterwards reads them.
    moved: FxHashSet<u64>,
    stacked: IndexSet<Tensor>,
}

impl Stacking<'_> {
    /// The tensors that must be stacked to compute `roots` afterwards.
    fn stacks_behind(&self, roots: &[Tensor]) -> IndexSet<Tensor> {
        let is_moved = |tensor: &Tensor| self.moved.contains(&tensor.stage().id);
        let moved = stages_behind(roots, &is_moved);
        let read = moved.iter().flat_map(|tensor| tensor.stage().sources()).chain(roots);
        read.filter(|tensor| self.open.id.contains(tensor) && !is_moved(tensor)).map(Tensor::original).collect()
    }
}

/// See [`Stacking::moved`].
fn moved_stages(open: &Open) -> FxHashSet<u64> {
    let stages = open.stages();
    let nexts: Vec<Tensor> = open.states.iter().map(|state| state.next.clone()).collect();
    let for_states = stages_behind(&nexts, &|tensor| open.id.contains(tensor));
    let for_states: FxHashSet<u64> = for_states.iter().map(|tensor| tensor.stage().id).collect();

    // These are the products that leave, and what is made from them. After an early stop their operands would lack rows.
    let mut leaving: FxHashSet<u64> = FxHashSet::default();
    let mut moved = open.free_of_states(&stages);
    for tensor in stages.iter().filter(|tensor| can_batch(open.id, tensor.stage())) {
        let stage = tensor.stage();
        let follows = stage.inputs.iter().any(|input| leaving.contains(&input.stage().id));
        let may_leave = open.running.is_none() && !for_states.contains(&stage.id);
        if may_leave && (follows || is_product_with_weight(open.id, tensor)) {
            leaving.insert(stage.id);
        }
        if leaving.contains(&stage.id) || copied(tensor).is_some() {
            moved.insert(stage.id);
        }
    }
    moved
}

/// The tensor that `tensor` is a plain copy of.
fn copied(tensor: &Tensor) -> Option<&Tensor> {
    let Form::Map(body) = &tensor.stage().form else { return None };
    let [node] = &body.nodes[..] else { return None };
    let Kind::Read(read) = &node.kind else { return None };
    let is_plain = read.tensor.shape() == tensor.shape() && read.indices == Index::axes(tensor.rank());
    if is_plain && tensor.stage().surrogate.is_none() { Some(&read.tensor) } else { None }
}

fn behind_copies(mut tensor: &Tensor) -> Tensor {
    while let Some(source) = copied(tensor) {
        tensor = source;
    }
    tensor.clone()
}

/// Adds a state that sums `term`, and gives its position.
fn add_running_sum(open: &mut Open, term: &Tensor) -> Result<usize> {
    let zeros = compute_dyn(term.name(), term.shape(), |_| Expr::from(0).cast(term.dtype()))?;
    let position = open.add_state(&zeros);
    let state = &mut open.states[position];
    state.next = compute_dyn(term.name(), term.shape(), |index| state.current.at(index) + term.at(index))?;
    Ok(position)
}
