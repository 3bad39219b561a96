//! Adds up what a tensor's adjoint gets from its readers. Slices that lie side by side are concatenated, and not padded and summed.

use tenweft_abi::Result;

use super::formula::{Formula, Site};
use super::stack::Stacks;
use crate::Tensor;
use crate::compute::pieces;
use crate::index::{Facts, Index};
use crate::op::Op;

/// The most terms in one stage, so that a long sum can be cut into kernels.
const MAX_TERMS: usize = 16;

/// The start and the end of a slice, and its terms.
type Part = (Index, Index, Vec<Tensor>);

/// A part of an adjoint, or all of one.
#[derive(Clone)]
pub(super) struct Term {
    pub tensor: Tensor,
    /// An axis, and where along it the part starts. `None` if it has the whole shape.
    pub start: Option<(usize, Index)>,
    /// Some of its zeros may be those of a side of a `when` that is not taken.
    pub is_guarded: bool,
}

impl Term {
    pub fn whole(tensor: Tensor) -> Self {
        Self { tensor, start: None, is_guarded: false }
    }
}

/// The adjoint of `tensor`, or `None` if there are no terms.
pub(super) fn total(tensor: &Tensor, terms: Vec<Term>, stacks: &mut Stacks) -> Result<Option<Term>> {
    let (site, shape) = (Site::of(tensor), tensor.extents());
    let is_guarded = terms.iter().any(|term| term.is_guarded);
    let (mut whole, mut slices) = (Vec::new(), Vec::new());
    for Term { tensor, start, .. } in terms {
        match start {
            Some((axis, start)) => slices.push((axis, start, tensor)),
            None => whole.push(tensor),
        }
    }
    slices.sort_by_key(|(axis, start, _)| (*axis, start.with_sizes(|_| 1 << 20).constant()));

    // Each run is parts along one axis that do not overlap.
    let mut runs: Vec<(usize, Vec<Part>)> = Vec::new();
    for (axis, start, part) in slices {
        let end = &start + part.shape()[axis].index();
        let mut lasts = runs.iter_mut().filter(|run| run.0 == axis).filter_map(|run| run.1.last_mut());
        if let Some(same) = lasts.find(|last| last.0 == start && last.1 == end) {
            same.2.push(part);
            continue;
        }
        let is_before = |last: &Part| Facts::default().proves(&(&start - &last.1));
        match runs.iter_mut().find(|run| run.0 == axis && run.1.last().is_some_and(is_before)) {
            Some(run) => run.1.push((start, end, vec![part])),
            None => runs.push((axis, vec![(start, end, vec![part])])),
        }
    }
    for (axis, run) in runs {
        let (mut parts, mut reached) = (Vec::new(), Index::default());
        for (start, end, terms) in run.into_iter().chain([(shape[axis].clone(), shape[axis].clone(), Vec::new())]) {
            let mut gap = shape.clone();
            gap[axis] = start - std::mem::replace(&mut reached, end);
            parts.extend((!gap[axis].is(0)).then(|| site.filled(&gap, tensor.dtype().arithmetic(), 0.0)));
            parts.extend(sum(&site, terms));
        }
        whole.push(pieces(&format!("d_{}", tensor.name()), &parts, axis)?);
    }
    Ok(sum(&site, stacks.merge(tensor, whole)?).map(|tensor| Term { is_guarded, ..Term::whole(tensor) }))
}

fn sum(site: &Site, mut terms: Vec<Tensor>) -> Option<Tensor> {
    while terms.len() > 1 {
        let chunk = |terms: &[Tensor]| {
            let mut formula = Formula::default();
            let first = formula.element(&terms[0]);
            let total = terms[1..].iter().fold(first, |total, term| {
                let term = formula.element(term);
                formula.apply(Op::Add, [total, term])
            });
            site.map(&terms[0].extents(), &formula.body(total))
        };
        terms = terms.chunks(MAX_TERMS).map(chunk).collect();
    }
    terms.pop()
}
