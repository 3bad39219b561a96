//! Adds up the terms that a tensor's adjoint gets from the tensor's readers.
//!
//! Terms that cover slices side by side are concatenated, and not padded and summed. If `x[0..4]` gets `a`, `x[6..8]`
//! gets both `b` and `c`, and all of `x` gets `e`, then the adjoint of `x: [8]` is
//!
//! ```text
//! e + concatenate(a, zeros(2), b + c)
//! ```

use tenweft_abi::Result;

use super::formula::Formula;
use super::site::Site;
use super::stack::Stacks;
use crate::Tensor;
use crate::compute::pieces;
use crate::index::{Facts, Index, Int};
use crate::op::Op;

/// The most terms that one stage adds, so that a long sum can be cut into kernels.
const MAX_TERMS: usize = 16;
/// What a run-time size counts as when slices are sorted. A wrong order only makes more runs.
const ASSUMED_SIZE: Int = 1 << 20;

/// One of the terms whose sum is an adjoint, or that whole sum.
#[derive(Clone)]
pub(super) struct Term {
    pub tensor: Tensor,
    /// Where the term starts, if it covers only a slice of the adjoint.
    pub start: Option<SliceStart>,
    /// Whether some of the term's zeros may come from a side of a select that is not taken.
    pub is_guarded: bool,
}

/// The axis of a slice, and the index of the slice's first element along that axis.
#[derive(Clone)]
pub(super) struct SliceStart {
    pub axis: usize,
    pub index: Index,
}

impl Term {
    /// A term that has the whole shape of the adjoint.
    pub fn whole(tensor: Tensor) -> Self {
        Self { tensor, start: None, is_guarded: false }
    }
}

/// The terms that cover exactly `start..end` along an axis.
struct Segment {
    start: Index,
    end: Index,
    terms: Vec<Tensor>,
}

/// Segments along one axis, in order, that do not overlap.
struct Run {
    axis: usize,
    segments: Vec<Segment>,
}

impl Run {
    fn last_along(&mut self, axis: usize) -> Option<&mut Segment> {
        if self.axis == axis { self.segments.last_mut() } else { None }
    }
}

/// The adjoint of `tensor`, which is the sum of `terms`, or `None` if there are no terms.
pub(super) fn total(tensor: &Tensor, terms: Vec<Term>, stacks: &mut Stacks) -> Result<Option<Term>> {
    let site = Site::of(tensor);
    let is_guarded = terms.iter().any(|term| term.is_guarded);
    let mut whole_terms = Vec::new();
    let mut slices = Vec::new();
    for term in terms {
        match term.start {
            Some(start) => slices.push((start, term.tensor)),
            None => whole_terms.push(term.tensor),
        }
    }
    slices.sort_by_key(|(start, _)| (start.axis, start.index.with_sizes(|_| ASSUMED_SIZE).constant()));
    let mut runs = Vec::new();
    for (start, slice) in slices {
        add_to_runs(&mut runs, start, slice);
    }
    for run in runs {
        whole_terms.push(concatenate(&site, tensor, run)?);
    }
    let adjoint = sum(&site, stacks.merge(tensor, whole_terms)?);
    Ok(adjoint.map(|tensor| Term { tensor, start: None, is_guarded }))
}

/// Adds `slice` to a segment that covers the same elements, or else to the end of a run, or else to a new run.
fn add_to_runs(runs: &mut Vec<Run>, SliceStart { axis, index: start }: SliceStart, slice: Tensor) {
    let end = &start + slice.shape()[axis].index();
    for run in runs.iter_mut() {
        if let Some(last) = run.last_along(axis)
            && last.start == start
            && last.end == end
        {
            last.terms.push(slice);
            return;
        }
    }
    let segment = Segment { start, end, terms: vec![slice] };
    for run in runs.iter_mut() {
        if run.last_along(axis).is_some_and(|last| Facts::default().proves(&(&segment.start - &last.end))) {
            run.segments.push(segment);
            return;
        }
    }
    runs.push(Run { axis, segments: vec![segment] });
}

/// A term with the whole shape of `tensor`: the sum of each segment of `run`, with zeros in the gaps.
fn concatenate(site: &Site, tensor: &Tensor, Run { axis, mut segments }: Run) -> Result<Tensor> {
    let mut shape = tensor.extents();
    // An empty segment at the end of the axis closes the last gap.
    segments.push(Segment { start: shape[axis].clone(), end: shape[axis].clone(), terms: Vec::new() });
    let mut parts = Vec::new();
    let mut covered = Index::default();
    for Segment { start, end, terms } in segments {
        let gap = start - covered;
        if !gap.is(0) {
            shape[axis] = gap;
            parts.push(site.filled(&shape, tensor.dtype().arithmetic(), 0.0));
        }
        if let Some(part) = sum(site, terms) {
            parts.push(part);
        }
        covered = end;
    }
    pieces(site.name(), &parts, axis)
}

/// The sum of tensors of one shape, as a tree of stages, or `None` if there are no tensors.
fn sum(site: &Site, mut terms: Vec<Tensor>) -> Option<Tensor> {
    while terms.len() > 1 {
        terms = terms.chunks(MAX_TERMS).map(|chunk| sum_in_one_stage(site, chunk)).collect();
    }
    terms.pop()
}

fn sum_in_one_stage(site: &Site, terms: &[Tensor]) -> Tensor {
    let mut formula = Formula::default();
    let mut total = formula.element(&terms[0]);
    for term in &terms[1..] {
        let element = formula.element(term);
        total = formula.apply(Op::Add, [total, element]);
    }
    site.map(&terms[0].extents(), &formula.body(total))
}
