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
use tenweft_abi::{Result, ensure};

use crate::Tensor;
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
    let mut sweep = Sweep { wanted: xs.iter().cloned().collect(), ..Sweep::default() };
    sweep.add(y, Term::whole(Site::of(y).filled(&y.extents(), y.dtype().arithmetic(), 1.0)));
    // A stage's id is greater than those of all that it reads, so its readers are done before it.
    let (mut found, mut stacks) = (FxHashMap::default(), Stacks::default());
    while let Some((_, (tensor, terms))) = sweep.pending.pop_last() {
        let total = |(tensor, terms): (Tensor, Vec<Term>)| terms::total(&tensor, terms, &mut stacks);
        let adjoints = tensor.siblings().into_iter().zip(terms).map(total).collect::<Result<Vec<_>>>()?;
        let known = tensor.siblings().into_iter().zip(&adjoints).filter(|(tensor, _)| sweep.wanted.contains(tensor));
        found.extend(known.filter_map(|(tensor, adjoint)| Some((tensor, adjoint.as_ref()?.tensor.clone()))));
        if tensor.stage().inputs.iter().any(|input| sweep.is_active(input)) {
            sweep.stage(&tensor, &adjoints).map_err(|error| error.context(format!("grad of `{}`", tensor.name())))?;
        }
    }
    xs.iter().map(|x| found.get(x).map(|adjoint| adjoint.cast(x.dtype())).transpose()).collect()
}

#[derive(Default)]
struct Sweep {
    wanted: FxHashSet<Tensor>,
    /// By the id of a stage: whether a gradient can flow from it to one of the wanted tensors.
    leads_on: FxHashMap<u64, bool>,
    /// By the id of a stage: one of its tensors, and the terms so far of each one's adjoint.
    pending: BTreeMap<u64, (Tensor, Vec<Vec<Term>>)>,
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
                let leads_on = inputs().any(|input| self.wanted.contains(input) || self.leads_on[&input.stage().id]);
                self.leads_on.insert(stage.id, leads_on);
            }
            stack.pop();
        }
        tensor.dtype().is_float() && (self.wanted.contains(tensor) || self.leads_on[&tensor.stage().id])
    }

    fn add(&mut self, tensor: &Tensor, term: Term) {
        if self.is_active(tensor) {
            let new = || (tensor.clone(), vec![Vec::new(); tensor.stage().dtypes.len()]);
            self.pending.entry(tensor.stage().id).or_insert_with(new).1[tensor.output()].push(term);
        }
    }
}
