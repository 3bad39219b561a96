//! Reverse-mode differentiation. It goes from stage to stage, and makes ordinary stages.
//!
//! A tensor's *adjoint* is the gradient with respect to that tensor, and is named `d_` and the tensor's name. For the
//! stage `y[i] = sum over k of w[k] * x[i + k]`, whose adjoint `d_y` is known, there are four steps:
//!
//! | module | step | here |
//! |---|---|---|
//! | [`forms`] | seeds each point of the stage's domain | the point `(i, k)` gets `d_y[i]` |
//! | [`chain`] | carries the seed to each read in the body | the read of `x` gets `d_y[i] * w[k]` |
//! | [`transpose`] | sums those values by the element that was read | `sum over k of d_y[j - k] * w[k]` for `x[j]` |
//! | [`terms`] | adds up what a tensor gets from all of its readers | `d_x` |
//!
//! Users' traces rely on the names of the new stages, and on the order in which they are made.

mod chain;
mod derivative;
mod forms;
mod formula;
mod gather;
mod recurrence;
mod site;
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
use crate::stage::Form;
use crate::tensor::owned;
use recurrence::ResultAdjoint;
use site::Site;
use stack::Stacks;
use terms::Term;

/// The gradient of the sum of `y` with respect to each tensor of `xs`, in that tensor's shape and dtype.
///
/// A tensor of `xs` must hold floats, and may be an input, a param or a computed tensor. Every path from it to `y`
/// counts, and its gradient is zeros if `y` does not depend on it. The results are ordinary tensors, which can be
/// scheduled, and differentiated again.
pub fn grad(y: impl AsRef<Tensor>, xs: impl IntoIterator<Item: AsRef<Tensor>>) -> Result<Vec<Tensor>> {
    let xs = owned(xs);
    let gradients = grad_if_any(y.as_ref(), &xs)?;
    let zeros = |x: &Tensor| Site::of(x).filled(&x.extents(), x.dtype(), 0.0);
    Ok(xs.iter().zip(gradients).map(|(x, gradient)| gradient.unwrap_or_else(|| zeros(x))).collect())
}

/// Like [`grad`], with `None` for each tensor of `xs` that no gradient reaches.
pub fn grad_if_any(y: &Tensor, xs: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
    let xs: &[Tensor] = &owned(xs.iter().map(Tensor::unguarded));
    let mut sweep = Sweep::default();
    for (position, x) in xs.iter().enumerate() {
        ensure!(x.dtype().is_float(), "grad: {x} does not hold floats, so it has no gradient");
        sweep.wanted.entry(x.clone()).or_default().push(position);
    }
    sweep.add(y, Term::whole(Site::of(y).filled(&y.extents(), y.dtype().arithmetic(), 1.0)));
    let adjoints = sweep.run(xs)?;

    let mut gradients = Vec::new();
    let mut unreached = Vec::new();
    for (x, adjoint) in xs.iter().zip(adjoints) {
        match adjoint {
            Some(adjoint) => gradients.push(Some(adjoint.tensor.cast(x.dtype())?)),
            None => {
                gradients.push(None);
                unreached.push(x);
            }
        }
    }
    check_are_outside_loops(y, &unreached)?;
    warn_of_namesakes(y, &unreached);
    Ok(gradients)
}

/// Refuses a tensor of a step of a loop that `y` is computed from. Such a tensor has no one value, and so no gradient.
fn check_are_outside_loops(y: &Tensor, unreached: &[&Tensor]) -> Result<()> {
    for x in unreached.iter().filter(|x| x.stage().within.is_some()) {
        for tensor in Graph::stages_of(std::slice::from_ref(y)) {
            if let Form::Recurrence(recurrence) = &tensor.stage().form {
                let is_in_step = x.stage().within == Some(recurrence.id);
                ensure!(!is_in_step, "grad: {x} belongs to the step of the loop `{}`", tensor.name());
            }
        }
    }
    Ok(())
}

/// Warns of each unreached tensor that has the name of a tensor which `y` does depend on.
///
/// A tensor that was made a second time looks like the first, and its gradient of zeros would pass for a real gradient.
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

/// A term of an adjoint, which has arrived from a reader.
struct Arrival {
    /// The tensor, or the alias of it, that the reader read.
    read_as: Tensor,
    term: Term,
}

/// The terms that belong to the adjoint of `tensor`, which may be an alias.
fn terms_of(tensor: &Tensor, arrivals: &[Arrival]) -> Vec<Term> {
    let belongs = |arrival: &&Arrival| arrival.read_as == *tensor && arrival.read_as.passes_through(tensor);
    arrivals.iter().filter(belongs).map(|arrival| arrival.term.clone()).collect()
}

/// One pass over the stages, from the last to the first.
#[derive(Default)]
struct Sweep {
    /// The tensors whose gradients are asked for, with the positions at which they or their aliases are listed.
    wanted: FxHashMap<Tensor, Vec<usize>>,
    /// By the id of a stage: whether a gradient can flow from that stage on to a wanted tensor.
    leads_to_wanted: FxHashMap<u64, bool>,
    /// By the id of a stage: the terms so far of the adjoints of that stage's tensors.
    pending: BTreeMap<u64, Vec<Arrival>>,
    /// By the id of a recurrence's stage: the adjoints so far of the recurrence's results.
    result_adjoints: FxHashMap<u64, Vec<ResultAdjoint>>,
}

impl Sweep {
    /// Passes all pending terms back through the graph, and gives the adjoint of each of the wanted tensors `xs`.
    fn run(&mut self, xs: &[Tensor]) -> Result<Vec<Option<Term>>> {
        let mut found: Vec<Option<Term>> = vec![None; xs.len()];
        let mut stacks = Stacks::default();
        // A stage's id is greater than the ids of all stages that it reads, so a stage's readers are done before it.
        while let Some((_, arrivals)) = self.pending.pop_last() {
            let tensor = arrivals[0].read_as.original();
            let mut adjoints = Vec::new();
            for sibling in tensor.siblings() {
                let terms = terms_of(&sibling, &arrivals);
                let term_count = terms.len();
                let adjoint = terms::total(&sibling, terms, &mut stacks)?;
                for &position in self.wanted.get(&sibling).into_iter().flatten() {
                    // The adjoint of an alias may have only some of the terms.
                    let terms = terms_of(&xs[position], &arrivals);
                    let has_all_terms = terms.len() == term_count;
                    found[position] =
                        if has_all_terms { adjoint.clone() } else { terms::total(&sibling, terms, &mut stacks)? };
                }
                adjoints.push(adjoint);
            }
            self.pass_on(&tensor, &adjoints)?;
        }
        Ok(found)
    }

    /// Passes the `adjoints` of the stage of `tensor` on, if any tensor that the stage reads needs them.
    fn pass_on(&mut self, tensor: &Tensor, adjoints: &[Option<Term>]) -> Result<()> {
        if tensor.stage().inputs.iter().any(|input| self.is_active(input)) {
            self.stage(tensor, adjoints).map_err(|error| error.context(format!("grad of `{}`", tensor.name())))?;
        }
        Ok(())
    }

    /// Adds a term to the adjoint of `tensor`, if that adjoint is needed.
    fn add(&mut self, tensor: &Tensor, term: Term) {
        if self.is_active(tensor) {
            self.pending.entry(tensor.stage().id).or_default().push(Arrival { read_as: tensor.clone(), term });
        }
    }

    /// Whether the adjoint of `tensor` is needed: the tensor holds floats, and is wanted or leads to a wanted tensor.
    fn is_active(&mut self, tensor: &Tensor) -> bool {
        tensor.dtype().is_float() && (self.wanted.contains_key(tensor) || self.reads_wanted(tensor))
    }

    /// Whether `tensor` is computed from a wanted tensor, along a path of floats.
    fn reads_wanted(&mut self, tensor: &Tensor) -> bool {
        // A stage stays on the stack until the answers for its inputs are known.
        let mut stack = vec![tensor.stage()];
        while let Some(&stage) = stack.last() {
            if self.leads_to_wanted.contains_key(&stage.id) {
                stack.pop();
                continue;
            }
            let mut leads_to_wanted = false;
            let depth = stack.len();
            for input in stage.inputs.iter().filter(|input| input.dtype().is_float()) {
                match self.leads_to_wanted.get(&input.stage().id) {
                    Some(&input_leads) => leads_to_wanted |= input_leads || self.wanted.contains_key(input),
                    None => stack.push(input.stage()),
                }
            }
            if stack.len() == depth {
                self.leads_to_wanted.insert(stage.id, leads_to_wanted);
            }
        }
        self.leads_to_wanted[&tensor.stage().id]
    }
}
