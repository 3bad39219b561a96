//! Reverse-mode differentiation. It goes from stage to stage, and makes ordinary stages.
//!
//! A tensor's *adjoint* is the gradient with respect to it. For each stage, [`forms`] says what each point of its domain
//! is seeded with, [`chain`] carries that to the reads in its body, [`transpose`] gathers those values by the element
//! that was read, and [`terms`] adds up what a tensor gets from all of its readers.

mod chain;
mod forms;
mod formula;
mod solve;
mod stack;
mod terms;
mod transpose;
mod tree;

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use tenweft_abi::{Result, ensure, warn};

use crate::Tensor;
use crate::graph::Graph;
use formula::Site;
use stack::Stacks;
use terms::Term;

/// The gradient of the sum of `y` with respect to each of `xs`, in its shape and dtype.
///
/// An `x` may be any tensor of floats: an input, a param or a computed one. Every path from it counts. It gets zeros if `y`
/// does not depend on it. The results are ordinary tensors, which can be scheduled, and differentiated again.
pub fn grad(y: impl AsRef<Tensor>, xs: impl IntoIterator<Item: AsRef<Tensor>>) -> Result<Vec<Tensor>> {
    let xs: Vec<Tensor> = xs.into_iter().map(|x| x.as_ref().clone()).collect();
    let zeros = |x: &Tensor| Site::of(x).filled(&x.extents(), x.dtype(), 0.0);
    Ok(xs.iter().zip(grad_if_any(y.as_ref(), &xs)?).map(|(x, found)| found.unwrap_or_else(|| zeros(x))).collect())
}

/// [`grad`], with `None` for each `x` that no gradient reaches.
pub fn grad_if_any(y: &Tensor, xs: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
    for x in xs {
        ensure!(x.dtype().is_float(), "grad: {x} does not hold floats, so it has no gradient");
    }
    let mut sweep = Sweep::default();
    for (position, x) in xs.iter().enumerate() {
        sweep.wanted.entry(x.clone()).or_default().push(position);
    }
    sweep.add(y, Term::whole(Site::of(y).filled(&y.extents(), y.dtype().arithmetic(), 1.0)));

    let mut found: Vec<Option<Term>> = vec![None; xs.len()];
    let mut stacks = Stacks::default();
    // A stage's id is greater than those of all that it reads, so its readers are done before it.
    while let Some((_, arrivals)) = sweep.pending.pop_last() {
        let tensor = arrivals[0].read_as.original();
        let mut adjoints = Vec::new();
        for sibling in tensor.siblings() {
            let terms = terms_of(&sibling, &arrivals);
            let count = terms.len();
            let adjoint = terms::total(&sibling, terms, &mut stacks)?;
            for &position in sweep.wanted.get(&sibling).into_iter().flatten() {
                // An alias has only some of the terms.
                let terms = terms_of(&xs[position], &arrivals);
                found[position] =
                    if terms.len() == count { adjoint.clone() } else { terms::total(&sibling, terms, &mut stacks)? };
            }
            adjoints.push(adjoint);
        }
        if tensor.stage().inputs.iter().any(|input| sweep.is_active(input)) {
            sweep.stage(&tensor, &adjoints).map_err(|error| error.context(format!("grad of `{}`", tensor.name())))?;
        }
    }

    let unreached: Vec<&Tensor> = xs.iter().zip(&found).filter(|(_, term)| term.is_none()).map(|(x, _)| x).collect();
    warn_of_namesakes(y, &unreached);
    xs.iter().zip(found).map(|(x, adjoint)| adjoint.map(|adjoint| adjoint.tensor.cast(x.dtype())).transpose()).collect()
}

/// The terms that belong to the adjoint of `tensor`.
fn terms_of(tensor: &Tensor, arrivals: &[Arrival]) -> Vec<Term> {
    let is_for_tensor = |arrival: &&Arrival| arrival.read_as == *tensor && arrival.read_as.passes_through(tensor);
    arrivals.iter().filter(is_for_tensor).map(|arrival| arrival.term.clone()).collect()
}

/// A tensor that was made a second time looks like the first, and its gradient of zeros would pass for a real one.
fn warn_of_namesakes(y: &Tensor, unreached: &[&Tensor]) {
    if unreached.is_empty() {
        return;
    }
    let stages = Graph::stages_of(std::slice::from_ref(y));
    let ids: FxHashSet<u64> = stages.iter().map(|tensor| tensor.stage().id).collect();
    let names: FxHashSet<&str> = stages.iter().map(Tensor::name).collect();
    for x in unreached {
        if !ids.contains(&x.stage().id) && names.contains(x.name()) {
            warn(&format!(
                "grad: `{}` does not depend on {x}, so that gradient is zeros, but it does depend on another tensor \
                 called `{}`. Tensors are not matched by name: pass the one that `{0}` was made from",
                y.name(),
                x.name()
            ));
        }
    }
}

/// A term of an adjoint, and the tensor or alias that its reader read.
struct Arrival {
    read_as: Tensor,
    term: Term,
}

#[derive(Default)]
struct Sweep {
    /// The tensors whose gradients are asked for, with the positions at which they or their aliases are listed.
    wanted: FxHashMap<Tensor, Vec<usize>>,
    /// By the id of a stage: whether a gradient can flow from it to one of the wanted tensors.
    leads_on: FxHashMap<u64, bool>,
    /// By the id of a stage: the terms so far of its tensors' adjoints.
    pending: BTreeMap<u64, Vec<Arrival>>,
}

impl Sweep {
    /// Whether its adjoint is needed.
    fn is_active(&mut self, tensor: &Tensor) -> bool {
        let mut stack = vec![tensor];
        while let Some(&top) = stack.last() {
            let (stage, before) = (top.stage(), stack.len());
            let inputs = || stage.inputs.iter().filter(|input| input.dtype().is_float());
            if !self.leads_on.contains_key(&stage.id) {
                stack.extend(inputs().filter(|input| !self.leads_on.contains_key(&input.stage().id)));
                if stack.len() > before {
                    continue;
                }
                let leads_on =
                    inputs().any(|input| self.wanted.contains_key(input) || self.leads_on[&input.stage().id]);
                self.leads_on.insert(stage.id, leads_on);
            }
            stack.pop();
        }
        tensor.dtype().is_float() && (self.wanted.contains_key(tensor) || self.leads_on[&tensor.stage().id])
    }

    fn add(&mut self, tensor: &Tensor, term: Term) {
        if self.is_active(tensor) {
            self.pending.entry(tensor.stage().id).or_default().push(Arrival { read_as: tensor.clone(), term });
        }
    }
}
