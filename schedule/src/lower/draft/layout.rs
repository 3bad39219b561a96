//! How the region of an attached stage lies in its buffer.
//!
//! A stage that is computed at a loop is row-major. A cache has a dimension for each of its loops, in their order, which is how a
//! schedule packs an operand:
//!
//! ```text
//! b[k, j], with split(j, 16) and reorder(jo, k, ji)        buffer[j / 16, k, j % 16]
//! ```
//!
//! Further dimensions come before those: a global cache has a copy for each iteration of the loops that its region depends on,
//! and a cache that is filled ahead has a ring of slots.

use tenweft_te::ir::{Body, Index, Var};

use super::Draft;
use super::gpu::Prefetch;
use super::levels::lanes_of_loop;
use super::region::Span;
use crate::Scope;
use crate::schedule::{Alignment, LoopId, Mode, Nest, Scheduled};

pub(super) struct Layout<'a> {
    pub shape: Vec<Index>,
    /// The variables that choose among the copies of a global cache.
    pub copies: Vec<Var>,
    /// The indices that choose the copy or the slot.
    leading: Vec<Index>,
    /// The element of the tensor that is first in the buffer.
    origin: Vec<Index>,
    order: Option<LoopOrder<'a>>,
    /// With `storage_align`, the extents of the dimensions inside the padded one. Together they are the last of `shape`.
    padded_row: Option<Vec<Index>>,
}

/// The loops whose order is that of a buffer's dimensions.
struct LoopOrder<'a> {
    nest: &'a Nest,
    /// The extent of each loop, by its id.
    extents: Vec<Index>,
}

impl<'a> Layout<'a> {
    /// `prefetch` is set if the stage is filled ahead.
    pub fn new(
        draft: &Draft<'_>,
        stage: &'a Scheduled,
        region: &[Span],
        body: &Body,
        prefetch: Option<&Prefetch>,
    ) -> Self {
        let copies = if stage.scope == Some(Scope::Global) { vars_of(region) } else { Vec::new() };
        let mut leading: Vec<Index> = copies.iter().map(|&var| var.into()).collect();
        let mut shape: Vec<Index> = copies.iter().map(|&var| draft.vars.limit(var).clone()).collect();
        if let Some(prefetch) = prefetch {
            leading.push(Index::from(prefetch.var).floor_mod(prefetch.slots));
            shape.push(prefetch.slots.into());
        }

        let limits: Vec<Index> = region.iter().map(|span| span.limit.clone()).collect();
        let ordering_nest = match &stage.alignment {
            Some(alignment) => Some(&alignment.nest),
            None => stage.scope.is_some().then_some(&stage.nest),
        };
        let order = ordering_nest.map(|nest| LoopOrder { nest, extents: nest.extents(&limits) });
        let mut dimensions = order.as_ref().map_or(limits, |order| order.dimensions(draft, body));

        let may_be_large = stage.scope.is_none_or(|scope| scope == Scope::Global);
        if may_be_large && dimensions.iter().any(|dimension| dimension.as_constant().is_none()) {
            let mut coordinates = Index::axes(region.len());
            if let Some(order) = &order {
                coordinates = order.coordinates(&coordinates);
            }
            trim_to_tensor(&mut dimensions, &coordinates, region, &stage.tensor.extents());
        }
        let padded_row = stage.alignment.as_ref().map(|alignment| pad_row(&mut dimensions, alignment));
        shape.extend(dimensions);

        let origin = region.iter().map(|span| span.origin.clone()).collect();
        Self { shape, copies, leading, origin, order, padded_row }
    }

    /// The buffer's indices for an element of the tensor.
    pub fn locate(&self, element: &[Index]) -> Vec<Index> {
        let mut indices: Vec<Index> = element.iter().zip(&self.origin).map(|(index, origin)| index - origin).collect();
        if let Some(order) = &self.order {
            indices = order.coordinates(&indices);
        }
        if let Some(row) = &self.padded_row {
            let within_row = indices.split_off(indices.len() - row.len());
            indices.push(Index::offset(&within_row, row));
        }
        [&self.leading[..], &indices].concat()
    }
}

impl LoopOrder<'_> {
    /// The size of each dimension. Rows start on whole vectors.
    fn dimensions(&self, draft: &Draft<'_>, body: &Body) -> Vec<Index> {
        let mut dimensions = Vec::new();
        for id in stored_loops(self.nest) {
            let mut extent = self.extents[id.0].clone();
            if self.nest[id].mode == Mode::Vectorized && !extent.is(1) {
                let lanes = lanes_of_loop(draft.target, body, self.nest, id, &extent);
                extent = extent.ceil_div(lanes) * lanes;
            }
            dimensions.push(extent);
        }
        dimensions
    }

    /// The index along each dimension, for an `element` of the region.
    fn coordinates(&self, element: &[Index]) -> Vec<Index> {
        let values = self.nest.coordinates(element, &self.extents);
        stored_loops(self.nest).map(|id| values[id.0].clone()).collect()
    }
}

/// The loops that are dimensions of a buffer.
fn stored_loops(nest: &Nest) -> impl Iterator<Item = LoopId> {
    nest.order.iter().copied().filter(|&id| !nest[id].reduces)
}

/// The distinct variables that a region depends on.
fn vars_of(region: &[Span]) -> Vec<Var> {
    let edges = region.iter().flat_map(|span| [&span.origin, &span.start, &span.end]);
    let mut vars: Vec<Var> = edges.flat_map(Index::vars).collect();
    vars.sort();
    vars.dedup();
    vars
}

/// Replaces the dimensions inside the aligned loop by one padded dimension, and returns their extents.
fn pad_row(dimensions: &mut Vec<Index>, alignment: &Alignment) -> Vec<Index> {
    let outside = stored_loops(&alignment.nest).take_while(|&id| id != alignment.padded).count();
    let row = dimensions.split_off(outside + 1);
    let size: Index = row.iter().product();
    let padding = (Index::from(alignment.offset) - &size).floor_mod(alignment.factor);
    dimensions.push(padding + size);
    row
}

/// Makes no dimension of a buffer longer than the run-time size of the axis that the dimension is a part of.
///
/// Blocks are chosen for a guess at such a size. If the size turns out to be 1, most of a block's long rows would be wasted.
fn trim_to_tensor(dimensions: &mut [Index], coordinates: &[Index], region: &[Span], sizes: &[Index]) {
    for (dimension, coordinate) in dimensions.iter_mut().zip(coordinates) {
        let [Var(axis)] = coordinate.vars()[..] else { continue };
        let span = &region[axis as usize];
        let size = &sizes[axis as usize];
        if span.origin == span.start && size.as_constant().is_none() && dimension.as_constant().is_some() {
            *dimension = dimension.lesser(size);
        }
    }
}
