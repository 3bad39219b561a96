//! Region inference: which boxes of a producer one iteration of a loop reads.
//!
//! ```text
//! for io:                                   The reads of `square`, as `ii` runs, make the footprint
//!   for ii in 0..8:                         `8 * io ..= 8 * io + 9`. Cut to a tensor of n elements, that is the
//!     ... square[8 * io + ii]               span `8 * io .. min(8 * io + 10, n)`, in a buffer of 10.
//!     ... square[8 * io + ii + 2]
//! ```

use indexmap::IndexMap;
use tenweft_abi::Target;
use tenweft_te::ir::{Facts, Index};

use super::Site;
use super::symbols::Variables;

/// Past this many separate boxes, one box around them all makes less code.
const MAX_BOXES: usize = 16;
/// The atoms that the length of a span may have beyond those of its axis's size. A clamp by another size has three.
const MAX_EXTRA_WEIGHT: usize = 4;

/// The part of one axis that an instance computes. A *region* has a span for each axis.
#[derive(Clone)]
pub(super) struct Span {
    /// The index that is first in the buffer. It may lie before the tensor's start.
    pub origin: Index,
    pub start: Index,
    pub end: Index,
    /// The buffer's size along the axis. It is at least `end - origin`, and uses no variables.
    pub limit: Index,
}

impl Span {
    pub fn whole(size: Index) -> Self {
        Self::unmoving(0.into(), size)
    }

    /// A span that is the same in every iteration.
    fn unmoving(start: Index, end: Index) -> Self {
        Self { origin: start.clone(), limit: Facts::default().simplify(&(&end - &start).greater(0)), start, end }
    }

    /// The part of this span within `start..end`, on an axis of this `size`.
    pub fn cut_to(&self, start: &Index, end: &Index, size: &Index, facts: &Facts) -> Self {
        let mut start = start.clone();
        let mut end = end.clone();
        // No proof sees into a derived size, so a piece of the whole axis is not compared with the axis's ends.
        if !self.start.is(0) || self.end != *size {
            start = facts.simplify(&self.start.greater(start));
            end = facts.simplify(&self.end.lesser(end));
        }
        if is_unmoving(&start, &end) { Self::unmoving(start, end) } else { Self { start, end, ..self.clone() } }
    }
}

fn is_unmoving(start: &Index, end: &Index) -> bool {
    start.vars().is_empty() && end.vars().is_empty()
}

/// A condition that cuts off the tail of a split. Every iteration of its loops meets it, whatever their region is.
pub(super) struct Tail {
    pub condition: Index,
    /// All instances have the same threads, so a condition that uses a thread holds only for the instance with this number.
    pub owner: Option<usize>,
}

/// Whose reads a buffer serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Audience {
    OneThread,
    AllThreads,
    /// All threads, which run on past any tail.
    Unguarded,
}

/// The indices of each distinct read of a producer, and the number of the instance that makes the read, if only one does.
pub(super) type Reads = IndexMap<Vec<Index>, Option<usize>>;

/// The least and the greatest value of an index.
struct Bounds {
    first: Index,
    last: Index,
}

/// A box of a producer, and the reads that lie within it.
pub(super) struct Footprint {
    sides: Vec<Bounds>,
    pub reads: Vec<Vec<Index>>,
    /// The box bounds unguarded reads outside the tensor too.
    is_tight: bool,
}

/// Finds the footprints of reads at one site.
pub(super) struct Inference<'a> {
    pub site: &'a Site,
    pub vars: &'a Variables,
    pub tails: &'a [Tail],
    pub audience: Audience,
}

impl Inference<'_> {
    /// The separate boxes that hold the `reads` of a tensor of this `shape`, as the loops inside the site run.
    pub fn footprints(&self, reads: Reads, shape: &[Index]) -> Vec<Footprint> {
        let mut boxes: Vec<Footprint> = Vec::new();
        for (read, owner) in reads {
            let mut grown = self.footprint(read, owner, shape);
            while let Some(met) = boxes.iter().position(|other| boxes.len() >= MAX_BOXES || other.meets(&grown)) {
                grown = boxes.remove(met).absorb(grown);
            }
            boxes.push(grown);
        }
        boxes
    }

    fn footprint(&self, read: Vec<Index>, owner: Option<usize>, shape: &[Index]) -> Footprint {
        let mut sides = Vec::new();
        let mut is_tight = true;
        for (index, size) in read.iter().zip(shape) {
            let bounds = self.bounds(index, owner);
            if bounds.is_none() && self.audience == Audience::Unguarded {
                is_tight = false;
            }
            sides.push(bounds.unwrap_or_else(|| Bounds { first: 0.into(), last: size - 1 }));
        }
        Footprint { sides, reads: vec![read], is_tight }
    }

    /// The bounds of `index` as the loops inside the site run, and the threads too if they share the buffer.
    fn bounds(&self, index: &Index, owner: Option<usize>) -> Option<Bounds> {
        let mut inner = Facts::default();
        let mut inner_and_outer = self.site.facts.clone();
        for var in index.vars() {
            let is_own_thread = self.audience == Audience::OneThread && self.site.threads.contains(var);
            if !self.site.facts.declares(var) && !is_own_thread {
                inner.declare(var, &0.into(), self.vars.limit(var));
                inner_and_outer.declare(var, &0.into(), self.vars.limit(var));
            }
        }
        if self.audience != Audience::Unguarded {
            for tail in self.tails {
                let vars = tail.condition.vars();
                let is_inner = !vars.is_empty() && vars.into_iter().all(|var| inner.declares(var));
                if is_inner && (tail.owner.is_none() || tail.owner == owner) {
                    inner.assume(&tail.condition);
                }
            }
        }
        // A tile of a fused loop may be known to stay within one row.
        let index = inner_and_outer.simplify(index);
        Some(Bounds { first: inner.lower_bound(&index)?, last: inner.upper_bound(&index)? })
    }
}

impl Footprint {
    /// Whether the boxes are certain to overlap, and keep their distance from one iteration to the next.
    fn meets(&self, other: &Self) -> bool {
        self.sides.iter().zip(&other.sides).all(|(side, other_side)| side.meets(other_side))
    }

    fn absorb(mut self, other: Self) -> Self {
        for (side, other_side) in self.sides.iter_mut().zip(other.sides) {
            side.first = side.first.lesser(other_side.first);
            side.last = side.last.greater(other_side.last);
        }
        self.reads.extend(other.reads);
        self.is_tight &= other.is_tight;
        self
    }

    /// The whole box, whether inside the tensor or not, if its size is constant.
    pub fn uncut_region(&self) -> Option<Vec<Span>> {
        let mut region = Vec::new();
        for Bounds { first, last } in &self.sides {
            let width = (last - first + 1).as_constant()?;
            if width < 0 || !self.is_tight {
                return None;
            }
            region.push(Span { origin: first.clone(), start: first.clone(), end: last + 1, limit: width.into() });
        }
        Some(region)
    }

    /// The box, cut to a tensor of this `shape`. `known` holds wherever the region is computed.
    pub fn region(&self, shape: &[Index], known: &Facts, target: &Target) -> Vec<Span> {
        let mut region = Vec::new();
        for (side, size) in self.sides.iter().zip(shape) {
            let mut span = side.span(size, known, target);
            // A GPU's buffers need constant sizes.
            if target.is_gpu()
                && let Some(most) = Facts::default().constant_upper_bound(&span.limit)
            {
                span.limit = most.max(0).into();
            }
            region.push(span);
        }
        region
    }
}

impl Bounds {
    fn meets(&self, other: &Self) -> bool {
        // Two readers of a whole row of a run-time length may write its end in two ways.
        if self.first == other.first && (&self.last - &other.last).vars().is_empty() {
            return true;
        }
        let facts = Facts::default();
        (&self.first - &other.first).as_constant().is_some()
            && facts.proves(&(&self.last - &other.first))
            && facts.proves(&(&other.last - &self.first))
    }

    /// The part of an axis of this `size` that lies within the bounds.
    fn span(&self, size: &Index, known: &Facts, target: &Target) -> Span {
        let start = known.simplify(&self.first.greater(0));
        let end = known.simplify(&(&self.last + 1).lesser(size));
        if is_unmoving(&start, &end) {
            // A producer's region follows from its reader's, so along a chain the clamps would multiply.
            // A length that is written otherwise than the axis's own would also give each loop a second kind of tail.
            let length = &end - &start;
            let is_unwieldy = length.has_many_minima()
                || start.has_many_minima()
                || length.weight() > size.weight() + MAX_EXTRA_WEIGHT;
            return if is_unwieldy { Span::whole(size.clone()) } else { Span::unmoving(start, end) };
        }
        // A window as large as the axis saves nothing, except that on a GPU it may have a constant size where the axis has none.
        let needs_window = target.is_gpu() && size.as_constant().is_none();
        match self.greatest_width(known) {
            Some(limit) if needs_window || !known.proves(&(&limit - size)) => {
                Span { origin: self.first.clone(), start, end, limit }
            }
            _ => Span { origin: 0.into(), start, end, limit: size.clone() },
        }
    }

    /// A limit on the number of indices within the bounds, which uses no variables.
    fn greatest_width(&self, known: &Facts) -> Option<Index> {
        let width = &self.last - &self.first + 1;
        let limit =
            if width.vars().is_empty() { width.greater(0) } else { known.constant_upper_bound(&width)?.max(0).into() };
        Some(Facts::default().simplify(&limit))
    }
}
