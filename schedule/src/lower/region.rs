//! Region inference: which boxes of a producer one iteration of a loop reads.

use indexmap::IndexMap;
use tenweft_te::ir::{Facts, Index};

use super::draft::Draft;

/// Past this many separate boxes, one box around them all makes less code.
const MAX_BOXES: usize = 16;

/// The part of one axis that an instance computes.
#[derive(Clone)]
pub(super) struct Span {
    /// The index that is first in the buffer. It may lie before the tensor's start.
    pub origin: Index,
    pub start: Index,
    pub end: Index,
    /// The buffer's size along the axis: at least `end - origin`, and made of sizes alone.
    pub limit: Index,
}

impl Span {
    /// A part that is the same in every iteration.
    pub fn fixed(start: Index, end: Index) -> Self {
        Self { origin: start.clone(), limit: Facts::default().simplify(&(&end - &start).greater(0)), start, end }
    }
}

/// The first and last index along each axis, and the reads that lie within.
pub(super) struct Footprint {
    edges: Vec<(Index, Index)>,
    pub reads: Vec<Vec<Index>>,
    /// The edges bound unguarded reads outside the tensor too.
    is_tight: bool,
}

impl Footprint {
    /// Whether the boxes are certain to overlap, and keep their distance from one iteration to the next.
    fn meets(&self, other: &Self) -> bool {
        self.edges.iter().zip(&other.edges).all(|((first, last), (other_first, other_last))| {
            let reaches = |last: &Index, first| Facts::default().proves(&(last - first));
            let same = first == other_first && last == other_last;
            same || (first - other_first).as_constant().is_some()
                && reaches(last, other_first)
                && reaches(other_last, first)
        })
    }

    fn absorb(mut self, other: Self) -> Self {
        for ((first, last), (other_first, other_last)) in self.edges.iter_mut().zip(other.edges) {
            (*first, *last) = (first.lesser(other_first), last.greater(other_last));
        }
        self.reads.extend(other.reads);
        self.is_tight &= other.is_tight;
        self
    }

    /// All of it, whether inside the tensor or not, if its size is constant.
    pub fn whole(&self) -> Option<Vec<Span>> {
        let span = |(first, last): &(Index, Index)| {
            let width = (last - first + 1).as_constant().filter(|&width| width >= 0 && self.is_tight)?;
            Some(Span { origin: first.clone(), start: first.clone(), end: last + 1, limit: width.into() })
        };
        self.edges.iter().map(span).collect()
    }
}

/// Whose reads a buffer serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Readers {
    OneThread,
    AllThreads,
    /// All threads, which run on past any tail.
    Unguarded,
}

impl Draft<'_> {
    /// The disjoint boxes that hold `reads`, as the loops inside the current place run. Each has its owner, if it has only one.
    pub fn footprints(
        &self,
        reads: IndexMap<Vec<Index>, Option<usize>>,
        shape: &[Index],
        readers: Readers,
    ) -> Vec<Footprint> {
        let mut boxes: Vec<Footprint> = Vec::new();
        for (read, owner) in reads {
            let edges = read
                .iter()
                .zip(shape)
                .map(|(index, size)| self.edges(index, readers, owner).unwrap_or_else(|| (0.into(), size - 1)));
            let is_tight =
                read.iter().all(|index| readers != Readers::Unguarded || self.edges(index, readers, owner).is_some());
            let mut grown = Footprint { edges: edges.collect(), reads: vec![read], is_tight };
            while let Some(met) = boxes.iter().position(|other| other.meets(&grown) || boxes.len() >= MAX_BOXES) {
                grown = boxes.remove(met).absorb(grown);
            }
            boxes.push(grown);
        }
        boxes
    }

    fn edges(&self, index: &Index, readers: Readers, owner: Option<usize>) -> Option<(Index, Index)> {
        let (mut inner, mut all) = (Facts::default(), self.facts.clone());
        for var in index.vars().into_iter().filter(|&var| {
            !self.facts.declares(var) && (readers != Readers::OneThread || !self.threads.contains(&Some(var)))
        }) {
            [&mut inner, &mut all].into_iter().for_each(|facts| facts.declare(var, &0.into(), self.limit(var)));
        }
        let is_inner =
            |tail: &&Index| !tail.vars().is_empty() && tail.vars().into_iter().all(|var| inner.declares(var));
        let tails = self
            .tails
            .iter()
            .filter(|tail| readers != Readers::Unguarded && tail.1.is_none_or(|own| Some(own) == owner));
        let tails: Vec<&Index> = tails.map(|(tail, _)| tail).filter(is_inner).collect();
        tails.into_iter().for_each(|tail| inner.assume(tail));
        // A tile of a fused loop may be known to stay within one row.
        let index = all.simplify(index);
        Some((inner.lower_bound(&index)?, inner.upper_bound(&index)?))
    }

    /// The footprint, cut to the tensor. `known` holds wherever the region is computed.
    pub fn region(&self, footprint: &Footprint, shape: &[Index], known: &Facts) -> Vec<Span> {
        let span = |((first, last), size): (&(Index, Index), &Index)| {
            let (start, end) = (known.simplify(&first.greater(0)), known.simplify(&(last + 1).lesser(size)));
            if start.vars().is_empty() && end.vars().is_empty() {
                // A producer's region follows from its reader's, so along a chain the clamps would multiply.
                if (&end - &start).has_many_minima() || start.has_many_minima() {
                    return Span::fixed(0.into(), size.clone());
                }
                return Span::fixed(start, end);
            }
            let width = last - first + 1;
            let limit = if width.vars().is_empty() {
                Some(width.greater(0))
            } else {
                known.maximum(&width).map(|most| most.max(0).into())
            };
            match limit.map(|limit| Facts::default().simplify(&limit)) {
                Some(limit)
                    if !known.proves(&(&limit - size)) || self.target.is_gpu() && size.as_constant().is_none() =>
                {
                    Span { origin: first.clone(), start, end, limit }
                }
                _ => Span { origin: 0.into(), start, end, limit: size.clone() },
            }
        };
        // A GPU's buffers need constant sizes.
        let constant = |span: Span| match Facts::default().maximum(&span.limit).filter(|_| self.target.is_gpu()) {
            Some(most) => Span { limit: most.max(0).into(), ..span },
            None => span,
        };
        footprint.edges.iter().zip(shape).map(span).map(constant).collect()
    }
}
