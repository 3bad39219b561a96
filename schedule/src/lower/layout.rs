//! How the region of an attached stage lies in its buffer.

use tenweft_te::ir::{Body, Index, Var};

use super::draft::Draft;
use super::levels::lane_count;
use super::region::Span;
use crate::Scope;
use crate::schedule::{Mode, Nest, Scheduled};

/// Row-major, except that a cache is in the order of its loops, and a global one has a copy for each iteration.
pub(super) struct Layout<'a> {
    pub shape: Vec<Index>,
    /// The variables that choose among the copies of a global cache.
    pub copies: Vec<Var>,
    origin: Vec<Index>,
    /// A cache's loops, and their extents.
    loops: Option<(&'a Nest, Vec<Index>)>,
}

impl<'a> Layout<'a> {
    pub fn new(draft: &Draft<'_>, stage: &'a Scheduled, region: &[Span], body: &Body) -> Self {
        let edges = region.iter().flat_map(|span| [&span.origin, &span.start, &span.end]);
        let mut copies: Vec<Var> = edges.flat_map(Index::vars).filter(|_| stage.scope == Some(Scope::Global)).collect();
        copies.sort();
        copies.dedup();
        let mut own: Vec<Index> = region.iter().map(|span| span.limit.clone()).collect();
        let loops = stage.scope.map(|_| (&stage.nest, stage.nest.extents(&own)));
        if let Some((nest, extents)) = &loops {
            let lanes = lane_count(body, draft.target.vector_bytes());
            // Rows start on whole vectors.
            let padded = |extent: &Index, mode| {
                if mode == Mode::Vectorized && !extent.is(1) { extent.ceil_div(lanes) * lanes } else { extent.clone() }
            };
            own = nest.order.iter().map(|&id| padded(&extents[id.0], nest[id].mode)).collect();
        }
        let shape = copies.iter().map(|&var| draft.limit(var).clone()).chain(own).collect();
        Self { shape, copies, origin: region.iter().map(|span| span.origin.clone()).collect(), loops }
    }

    /// The buffer's indices for an element of the tensor.
    pub fn locate(&self, element: &[Index]) -> Vec<Index> {
        let relative: Vec<Index> = element.iter().zip(&self.origin).map(|(index, origin)| index - origin).collect();
        let within =
            self.loops.as_ref().map_or(relative.clone(), |(nest, extents)| nest.coordinates(&relative, extents));
        self.copies.iter().map(|&var| var.into()).chain(within).collect()
    }
}
