//! Sums the values that flow to a read by the element that it reads: as a gather if the read can be inverted, and else as a scatter.

use tenweft_abi::DType;

use super::formula::{Formula, Site, dtype_of};
use super::solve::{Preimage, preimage};
use super::terms::Term;
use crate::Tensor;
use crate::code::{Builder, Kind};
use crate::index::{Atom, Facts, Index, Var};
use crate::op::Op;
use crate::stage::{Body, Dependence, Form, Read};

/// What the tensor of `read` gets, if at each point of `domain` the element that is read gets `value`.
///
/// `offset` is a lookup's. Where a guarded read is out of bounds, `value` must be 0.
pub(super) fn transpose(site: &Site, domain: &[Index], read: &Read, offset: Option<Body>, value: &Body) -> Term {
    let (mut indices, mut shape) = (read.indices.clone(), read.tensor.extents());
    let slice =
        (0..shape.len()).filter(|_| offset.is_none()).find_map(|axis| slice(domain, read, axis).map(|it| (axis, it)));
    if let Some((axis, Slice { start, length, .. })) = &slice {
        (indices[*axis], shape[*axis]) = (&indices[*axis] - start, length.clone());
    }
    let tensor = match preimage(domain, &indices, &shape).filter(|_| offset.is_none()) {
        Some(preimage) => by_phases(site, domain, (&indices, &shape), &preimage, value).unwrap_or_else(|| {
            let (extents, body) = gather(site, preimage, value);
            site.reduce(Op::Add, &shape, &extents, &body)
        }),
        None => scatter(site, domain, (&indices, &shape), offset, value),
    };
    Term { tensor, start: slice.map(|(axis, part)| (axis, part.place)), is_guarded: false }
}

/// A part of an axis.
struct Slice {
    /// The index of its first element. If it has none, this may lie past the end of the axis.
    start: Index,
    /// The start, or else the end of the axis.
    place: Index,
    length: Index,
}

/// The part of `axis` that is read, if that is a plain slice and not all of it.
fn slice(domain: &[Index], read: &Read, axis: usize) -> Option<Slice> {
    let (index, size) = (&read.indices[axis], read.tensor.shape()[axis].index());
    let (start, length) = match index.vars()[..] {
        [] => (index.clone(), 1.into()),
        [var] if index.stride(var)?.is(1) => (index.with(var, 0), domain[var.0 as usize].clone()),
        _ => return None,
    };
    let facts = Facts::default();
    let place = facts.simplify(&start.lesser(size));
    let is_inside = facts.proves(&start) && facts.proves(&(size - &place - &length));
    (length != *size && is_inside).then_some(Slice { start, place, length })
}

/// The extents to sum over, and the term.
fn gather(
    site: &Site,
    Preimage { extents, point, mut conditions, facts }: Preimage,
    value: &Body,
) -> (Vec<Index>, Body) {
    let mut formula = Formula::default();
    let placed = formula.splice(value, |index| facts.simplify(&index.at(&point)), &[])[0];
    let mut body = formula.body(placed);
    // A product of padded operands checks no read in its inner loop, and is tiled like any other.
    let mut guards = Vec::new();
    if let Some((old_guards, product)) = as_product(&body).filter(|_| !extents.is_empty()) {
        let unpadded = conditions.clone();
        body = product
            .map(|leaf| leaf.map_leaf(Index::clone, |read| Kind::Read(padded(site, read, &mut conditions, &facts))));
        guards.extend(old_guards);
        guards.extend(unpadded.into_iter().filter(|condition| !conditions.contains(condition)));
    }
    let value = formula.splice(&body, Index::clone, &conditions)[0];
    let value = formula.or_zero(&[conditions, guards].concat(), value);
    (extents, formula.body(value))
}

/// The guards and the rest, if `body` is a product whose reads need no guards to be in bounds.
fn as_product(body: &Body) -> Option<(Vec<Index>, Body)> {
    let (guards, product) = body.split_guards();
    let needs_guards = !guards.is_empty() && product.reads().any(|read| !read.checks.is_empty());
    (product.is_product() && !needs_guards).then_some((guards, product))
}

/// The gather for a strided window of a product, in which neighbouring elements meet different weights.
///
/// It is computed with each `i % stride` as an axis of its own, so that along the rest it is a product like any other.
fn by_phases(
    site: &Site,
    domain: &[Index],
    (indices, shape): (&[Index], &[Index]),
    found: &Preimage,
    value: &Body,
) -> Option<Tensor> {
    let stride = |axis: usize| {
        let mut atoms = found.point.iter().flat_map(Index::terms).flat_map(|term| &term.atoms);
        let by = atoms.find_map(|atom| match atom {
            Atom::Mod(own, by) if own.vars()[..] == [Var(axis as u64)] => by.as_constant(),
            _ => None,
        });
        Some((axis, by.filter(|_| indices[axis].vars().len() > 1)?))
    };
    let strides: Vec<_> = (0..shape.len()).filter_map(stride).collect();
    if strides.is_empty() || found.extents.is_empty() || as_product(value).is_none() {
        return None;
    }
    let (mut phased, mut rounded, mut view) = (shape.to_vec(), shape.to_vec(), Index::axes(shape.len()));
    strides.iter().for_each(|&(axis, by)| rounded[axis] = shape[axis].ceil_div(by) * by);
    let (extents, body) = gather(site, preimage(domain, indices, &rounded)?, value);
    let mut places = Index::axes(strides.len() + shape.len() + extents.len());
    let phases: Vec<Index> = places.drain(..strides.len()).collect();
    for (&(axis, by), phase) in strides.iter().zip(phases) {
        (places[axis], phased[axis]) = (&places[axis] * by + phase, shape[axis].ceil_div(by));
        view[axis] = view[axis].floor_div(by);
    }
    phased.splice(..0, strides.iter().map(|&(_, by)| by.into()));
    view.splice(..0, strides.iter().map(|&(axis, by)| Index::from(Var(axis as u64)).floor_mod(by)));

    let axes = (0..).zip(phased.iter().chain(&extents));
    let facts = axes.fold(Facts::default(), |facts, (var, extent)| facts.within(Var(var), extent));
    let mut formula = Formula::default();
    let term = formula.splice(&body, |index| facts.simplify(&index.at(&places)), &[])[0];
    let sums = site.reduce(Op::Add, &phased, &extents, &formula.body(term));
    let element = formula.read(&sums, view, &[]);
    Some(site.map(shape, &formula.body(element)))
}

/// Takes out those of `conditions` that keep `read` in bounds, by reading a copy with zeros around it.
fn padded(site: &Site, read: &Read, conditions: &mut Vec<Index>, facts: &Facts) -> Read {
    let (mut shape, mut inner, mut outer) =
        (read.tensor.extents(), Index::axes(read.indices.len()), read.indices.clone());
    let mut inside = Vec::new();
    for (axis, index) in read.indices.iter().enumerate().filter(|_| read.checks.is_empty()) {
        let ends = [index.clone(), &shape[axis] - 1 - index];
        let (Some(least), Some(most)) = (facts.lower_bound(index), facts.upper_bound(index)) else { continue };
        if conditions.extract_if(.., |condition| ends.contains(condition)).count() > 0 {
            (inner[axis], outer[axis]) = (&inner[axis] + &least, index - &least);
            inside.extend([inner[axis].clone(), &shape[axis] - 1 - &inner[axis]]);
            shape[axis] = Facts::default().simplify(&(most - least + 1).greater(0));
        }
    }
    if inside.is_empty() {
        return read.clone();
    }
    let mut formula = Formula::default();
    let value = formula.read(&read.tensor, inner, &inside);
    let value = formula.or_zero(&inside, value);
    let value = formula.0.cast(value, read.tensor.dtype());
    Read { tensor: site.map(&shape, &formula.body(value)), indices: outer, checks: Vec::new() }
}

fn scatter(
    site: &Site,
    domain: &[Index],
    (indices, shape): (&[Index], &[Index]),
    offset: Option<Body>,
    value: &Body,
) -> Tensor {
    let base = site.filled(shape, dtype_of(value), 0.0);
    let facts = (0..).zip(domain).fold(Facts::default(), |facts, (var, extent)| facts.within(Var(var), extent));
    // A guarded read adds its 0 to the nearest element, and to none if there is none.
    let target: Vec<Index> =
        indices.iter().zip(shape).map(|(index, size)| facts.simplify(&index.lesser(size - 1).greater(0))).collect();
    let has_elements = facts.simplify(&shape.iter().fold(Index::from(1), |least, size| least.lesser(size)));
    let extents = [domain, &[Facts::default().simplify(&has_elements.greater(0))]].concat();

    // The element that is read must be the one that is written, even where the offset's own guards fail.
    let offset = offset.map(|offset| offset.checked_everywhere());

    let mut formula = Formula::default();
    let old = formula.read(&base, target.clone(), &[]);
    let old = offset.iter().fold(old, |start, offset| {
        let offset = formula.splice(offset, Index::clone, &[])[0];
        formula.0.lookup(start, offset)
    });
    let terms = [old, formula.splice(value, Index::clone, &[])[0]];
    let sum = formula.apply(Op::Add, terms);
    update(site, base, extents, target, offset, formula.body(sum))
}

/// A scatter into `base`.
pub(super) fn update(
    site: &Site,
    base: Tensor,
    extents: Vec<Index>,
    target: Vec<Index>,
    offset: Option<Body>,
    body: Body,
) -> Tensor {
    let moves_offset = |var| {
        offset.iter().any(|code| {
            code.reads()
                .flat_map(|read| read.indices.iter().chain(&read.checks))
                .chain(code.index_values())
                .any(|it| it.uses(var))
        })
    };
    let dependence = |(var, extent): (Var, &Index)| {
        if Facts::default().proves(&(-extent + 1)) {
            Dependence::None
        } else {
            Dependence::of_scatter(&target, var, moves_offset(var))
        }
    };
    let dependences = (0..).map(Var).zip(&extents).map(dependence).collect();
    let (shape, dtype) = (base.extents(), base.dtype());
    site.stage(&shape, dtype, Form::Update { base, extents, dependences, target, body }, offset)
}

/// The number of each point of `domain`, as a value.
pub(super) fn point_number(domain: &[Index]) -> Body {
    let mut builder = Builder::default();
    let number = builder.push(DType::I64, Kind::Index(Index::offset(&Index::axes(domain.len()), domain)));
    builder.finish(vec![number])
}
