//! Writes a sink's term out in full, over axes that all sinks along the same rows agree on.
//!
//! Those axes are a *frame*: the axes that the product moves with, in the product's order, then the width, and then the
//! reduced axes. The frame of a sink without a width has one of extent 1.

use super::region::{Region, is_plain};
use super::{Context, expected};
use crate::Tensor;
use crate::code::{Builder, Kind};
use crate::index::{Facts, Index, Int, Var};
use crate::stage::{Body, FACTORED_RANK_LIMIT, Form, Read};
use crate::stream::{inner_factors, longest};

/// The most nodes of a term. Each element of a tile gets a copy of them.
const MAX_NODES: usize = 320;

#[derive(Clone)]
pub(super) struct Term {
    pub sink: Tensor,
    /// The code, over the frame's axes.
    pub body: Body,
    /// The extent of each of the frame's axes.
    pub extents: Vec<Index>,
    /// The position of the width, which is the last axis that is not reduced.
    pub width: usize,
    /// The element of the sink, over the frame's axes.
    pub element: Vec<Index>,
    /// Each of the frame's axes that is not reduced, over the sink's axes.
    pub place: Vec<Index>,
    /// The reads in `body` of the products that the stream is to compute. The region's own product is first.
    pub products: Vec<Read>,
}

impl Term {
    /// `None` unless the sink reads one element of the region's product for each term, and has at most one width.
    pub fn of(context: &Context<'_>, region: &Region, sink: &Tensor) -> Option<Self> {
        let stage = sink.stage();
        let extents = stage.extents();
        let facts = Facts::of_axes(&extents);
        // Broadcasting reads an axis of one iteration at 0.
        let axes: Vec<Index> =
            (0..extents.len()).map(|axis| if extents[axis].is(1) { 0.into() } else { Index::axis(axis) }).collect();
        let body = context.masks.of(stage)?.at(&axes, &facts);
        let body = expand(context, body, &facts, &|read| region.maps.contains(&read.tensor))?;
        let product = only(body.reads().filter(|read| read.tensor == region.product))?.clone();

        let terms = longest(sink.rank()..extents.len(), &extents)?;
        let (mut moving, widths): (Vec<usize>, Vec<usize>) =
            (0..sink.rank()).filter(|&axis| !extents[axis].is(1)).partition(|&axis| product.moves_with(axis));
        if !product.moves_with(terms) || widths.len() > 1 || moving.len() >= FACTORED_RANK_LIMIT {
            return None;
        }
        let rows = row_axes(&product, &moving, terms)?;
        let is_as_large = |read: &Read| {
            read.moves_with(terms)
                && rows.iter().any(|&axis| read.moves_with(axis))
                && !widths.iter().any(|&axis| read.moves_with(axis))
        };
        let body = expand(context, body, &facts, &is_as_large)?;
        let is_other_product =
            |read: &&Read| **read != product && is_as_large(read) && context.can_be_inner(&read.tensor);
        let products: Vec<Read> =
            [&product].into_iter().chain(body.reads().filter(is_other_product)).cloned().collect();

        moving.sort_by_key(|&axis| product.indices.iter().position(|index| index.uses(Var(axis as u64))));
        let width = moving.len();
        let reduced = (sink.rank()..extents.len()).filter(|&axis| !extents[axis].is(1));
        let frame: Vec<Option<usize>> =
            moving.into_iter().map(Some).chain([widths.first().copied()]).chain(reduced.map(Some)).collect();
        Some(Self::in_frame(sink, &body, &products, &frame, width))
    }

    /// `frame` has the sink's axis for each of the frame's, if there is one.
    fn in_frame(sink: &Tensor, body: &Body, products: &[Read], frame: &[Option<usize>], width: usize) -> Self {
        let sink_extents = sink.stage().extents();
        let in_frame = |axis: usize| frame.iter().position(|&other| other == Some(axis)).map_or(0.into(), Index::axis);
        let axes: Vec<Index> = (0..sink_extents.len()).map(in_frame).collect();
        let facts = Facts::default();
        Self {
            sink: sink.clone(),
            body: body.at(&axes, &facts),
            extents: frame.iter().map(|axis| axis.map_or(1.into(), |axis| sink_extents[axis].clone())).collect(),
            width,
            element: axes[..sink.rank()].to_vec(),
            place: frame[..=width].iter().map(|axis| axis.map_or(0.into(), Index::axis)).collect(),
            products: products.iter().map(|read| read.map_indices(&|index| facts.simplify(&index.at(&axes)))).collect(),
        }
    }

    pub fn reduced_extents(&self) -> &[Index] {
        &self.extents[self.width + 1..]
    }

    /// The iterations that the longest reduced axis is expected to have.
    pub fn expected_count(&self) -> Int {
        self.reduced_extents().iter().map(expected).max().unwrap_or(0)
    }

    /// Whether one stream can walk the terms of both.
    pub fn shares_frame_with(&self, other: &Self) -> bool {
        let widths = [self, other].map(|term| &term.extents[term.width]);
        self.products[0] == other.products[0]
            && self.extents[..self.width] == other.extents[..other.width]
            && self.reduced_extents() == other.reduced_extents()
            && (widths[0] == widths[1] || widths[0].is(1) || widths[1].is(1))
    }
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let first = items.next()?;
    items.next().is_none().then_some(first)
}

/// Those of `axes` along which the `product` keeps the factor that moves with the `terms`.
fn row_axes(product: &Read, axes: &[usize], terms: usize) -> Option<Vec<usize>> {
    let stage = product.tensor.stage();
    let (_, factors) = inner_factors(stage)?;
    let element = [&product.indices[..], &[0.into()]].concat();
    let factors = factors.map(|factor| stage.form.bodies()[0].of_value(factor).at(&element, &Facts::default()));
    let right = only(factors.iter().filter(|factor| factor.uses_axis(terms)))?;
    Some(axes.iter().copied().filter(|&axis| !right.uses_axis(axis)).collect())
}

/// `body` with the code of each chosen map in place of its read, and so on in that code. `None` if that is too long.
pub(super) fn expand(
    context: &Context<'_>,
    mut body: Body,
    facts: &Facts,
    is_chosen: &dyn Fn(&Read) -> bool,
) -> Option<Body> {
    let is_expanded = |read: &Read| {
        let stage = read.tensor.stage();
        matches!(stage.form, Form::Map(_)) && is_plain(stage) && is_chosen(read)
    };
    while body.reads().any(is_expanded) {
        let mut builder = Builder::default();
        let results = builder.splice(&body, |builder, leaf| match &leaf.kind {
            Kind::Read(read) if is_expanded(read) => {
                let code = context.masks.of(read.tensor.stage()).expect("a plain map has a body");
                builder.splice_placed(code, &|index| facts.simplify(&index.at(&read.indices)), &read.checks)[0]
            }
            other => builder.push(leaf.dtype, other.clone()),
        });
        body = builder.finish(results);
        if body.nodes.len() > MAX_NODES {
            return None;
        }
    }
    Some(body)
}
