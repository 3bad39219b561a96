//! How the region of an attached stage lies in its buffer.

use tenweft_te::ir::{Body, Index, Var};

use super::draft::Draft;
use super::levels::lanes;
use super::region::Span;
use crate::Scope;
use crate::schedule::{Alignment, LoopId, Mode, Nest, Scheduled};

/// Row-major, except that a cache is in the order of its loops, and a global one has a copy for each iteration.
pub(super) struct Layout<'a> {
    pub shape: Vec<Index>,
    /// The variables that choose among the copies of a global cache.
    pub copies: Vec<Var>,
    /// The index of the copy, or of the slot of a cache that is filled ahead.
    copy: Vec<Index>,
    origin: Vec<Index>,
    /// The loops that give the order, and the extents of all loops.
    loops: Option<(&'a Nest, Vec<Index>)>,
    /// The extents of the dimensions inside a padded one. They lie in the last of `shape`.
    row: Option<Vec<Index>>,
}

impl<'a> Layout<'a> {
    /// `slots` has the loop along which it is filled ahead, and for how many iterations it has room.
    pub fn new(
        draft: &Draft<'_>,
        stage: &'a Scheduled,
        region: &[Span],
        body: &Body,
        slots: Option<(Var, usize)>,
    ) -> Self {
        let edges = region.iter().flat_map(|span| [&span.origin, &span.start, &span.end]);
        let mut copies: Vec<Var> = edges.flat_map(Index::vars).filter(|_| stage.scope == Some(Scope::Global)).collect();
        copies.sort();
        copies.dedup();
        let (copy, mut shape): (Vec<Index>, Vec<Index>) =
            (copies.iter().map(|&var| (var.into(), draft.limit(var).clone())))
                .chain(slots.map(|(var, count)| (Index::from(var).floor_mod(count), count.into())))
                .unzip();

        let mut own: Vec<Index> = region.iter().map(|span| span.limit.clone()).collect();
        let nest = stage.alignment.as_ref().map(|it| &it.nest).or(stage.scope.map(|_| &stage.nest));
        let loops = nest.map(|nest| (nest, nest.extents(&own)));
        if let Some((nest, extents)) = &loops {
            // Rows start on whole vectors.
            let padded = |extent: &Index, mode| {
                let lanes = lanes(draft.target, body, extent);
                if mode == Mode::Vectorized && !extent.is(1) { extent.ceil_div(lanes) * lanes } else { extent.clone() }
            };
            own = stored(nest).map(|id| padded(&extents[id.0], nest[id].mode)).collect();
        }
        let may_be_large = stage.scope.is_none_or(|scope| scope == Scope::Global);
        if may_be_large && own.iter().any(|limit| limit.as_constant().is_none()) {
            let axes = Index::axes(region.len());
            let coordinates = match &loops {
                Some((nest, extents)) => stored_coordinates(nest, &axes, extents),
                None => axes,
            };
            trim_to_tensor(&mut own, &coordinates, region, &stage.tensor.extents());
        }
        let row = stage.alignment.as_ref().map(|Alignment { nest, padded, factor, offset }| {
            let row = own.split_off(stored(nest).take_while(|id| id != padded).count() + 1);
            let size = row.iter().fold(Index::from(1), |size, extent| size * extent);
            own.push((Index::from(*offset) - &size).floor_mod(*factor) + size);
            row
        });
        shape.extend(own);
        Self { shape, copies, copy, origin: region.iter().map(|span| span.origin.clone()).collect(), loops, row }
    }

    /// The buffer's indices for an element of the tensor.
    pub fn locate(&self, element: &[Index]) -> Vec<Index> {
        let mut within: Vec<Index> = element.iter().zip(&self.origin).map(|(index, origin)| index - origin).collect();
        if let Some((nest, extents)) = &self.loops {
            within = stored_coordinates(nest, &within, extents);
        }
        if let Some(row) = &self.row {
            let inner = within.split_off(within.len() - row.len());
            within.push(Index::offset(&inner, row));
        }
        [&self.copy[..], &within].concat()
    }
}

fn stored(nest: &Nest) -> impl Iterator<Item = LoopId> {
    nest.order.iter().copied().filter(|&id| !nest[id].reduces)
}

/// The value of each loop that is a dimension of the buffer, at an `element` of the region.
fn stored_coordinates(nest: &Nest, element: &[Index], extents: &[Index]) -> Vec<Index> {
    let values = nest.coordinates(element, extents);
    stored(nest).map(|id| values[id.0].clone()).collect()
}

/// Makes no dimension of a buffer longer than the run-time size of the axis that it is a part of.
///
/// Blocks are chosen for a guess at such a size. If it turns out to be 1, most of a block's long rows would be wasted.
fn trim_to_tensor(dimensions: &mut [Index], coordinates: &[Index], region: &[Span], sizes: &[Index]) {
    for (dimension, coordinate) in dimensions.iter_mut().zip(coordinates) {
        let [Var(axis)] = coordinate.vars()[..] else { continue };
        let (span, size) = (&region[axis as usize], &sizes[axis as usize]);
        if span.origin == span.start && size.as_constant().is_none() && dimension.as_constant().is_some() {
            *dimension = dimension.lesser(size);
        }
    }
}
