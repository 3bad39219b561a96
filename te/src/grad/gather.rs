//! Transposes a read that can be inverted: each element sums the values of the points that read it.
//!
//! The gradient of a convolution is a convolution again, and two rewrites let the rules tile it like any other product.
//! For `y[i] = sum over k of w[k] * x[i + k]`:
//!
//! ```text
//! d_x[j] = sum over k of w[k] * d_y[j - k], where 0 <= j - k < m        checks a read in the inner loop
//! d_x[j] = sum over k of w[k] * padded_d_y[j - k + 2]                   reads a copy with zeros around it
//! ```
//!
//! The conditions stay around the term as [padding guards](crate::guards), which a kernel may leave out. With a stride,
//! the sums are also computed [by phases](by_phases).

use super::formula::Formula;
use super::site::Site;
use super::solve::{Preimage, preimage};
use super::transpose::Transposition;
use crate::Tensor;
use crate::index::{Atom, Facts, Index, Int, Var};
use crate::op::Op;
use crate::stage::{Body, Read};

/// For each element, the sum of the transposition's value over the element's `preimage`.
pub(super) fn gather(transposition: &Transposition<'_>, preimage: Preimage) -> Tensor {
    if let Some(tensor) = by_phases(transposition, &preimage) {
        return tensor;
    }
    let term = summed_term(transposition, &preimage);
    transposition.site.reduce(Op::Add, &transposition.shape, &preimage.extents, &term)
}

/// The value at the preimage's point, or 0 where the preimage's conditions fail.
fn summed_term(transposition: &Transposition<'_>, preimage: &Preimage) -> Body {
    let Preimage { extents, point, conditions, facts } = preimage;
    let mut formula = Formula::default();
    let value = formula.splice(transposition.value, |index| facts.simplify(&index.at(point)), &[])[0];
    let mut body = formula.body(value);
    // Checks are conditions that the reads need, in order to be in bounds. Guards only make the term 0.
    let mut checks = conditions.clone();
    let mut guards = Vec::new();
    if !extents.is_empty()
        && let Some((product_guards, product)) = as_product(&body)
    {
        body = product.map_reads(&mut |read| padded(transposition.site, read, &mut checks, facts));
        guards = product_guards;
        guards.extend(conditions.iter().filter(|condition| !checks.contains(condition)).cloned());
    }
    let value = formula.splice(&body, Index::clone, &checks)[0];
    let value = formula.or_zero(&[checks, guards].concat(), value);
    formula.body(value)
}

/// The guards and the product that they guard, if `body` is a product whose reads need no guards to be in bounds.
fn as_product(body: &Body) -> Option<(Vec<Index>, Body)> {
    let (guards, product) = body.split_guards();
    let needs_guards = !guards.is_empty() && product.reads().any(|read| !read.checks.is_empty());
    if product.multiplies_two_elements() && !needs_guards { Some((guards, product)) } else { None }
}

/// Removes the `checks` that keep `read` in bounds, and gives a read of a copy that has zeros wherever they would fail.
fn padded(site: &Site, read: &Read, checks: &mut Vec<Index>, facts: &Facts) -> Read {
    if !read.checks.is_empty() {
        return read.clone();
    }
    let mut padded_shape = read.tensor.extents();
    let mut padded_indices = read.indices.clone();
    // These two are in terms of the axes of the padded copy.
    let mut source_indices = Index::axes(read.indices.len());
    let mut in_source = Vec::new();
    for (axis, index) in read.indices.iter().enumerate() {
        let size = read.tensor.shape()[axis].index();
        let limits = [index.clone(), size - 1 - index];
        if checks.iter().any(|check| limits.contains(check))
            && let Some(least) = facts.lower_bound(index)
            && let Some(most) = facts.upper_bound(index)
        {
            // The copy covers every value that the index takes, from `least` to `most`.
            checks.retain(|check| !limits.contains(check));
            let source_index = Index::axis(axis) + &least;
            in_source.extend([source_index.clone(), size - 1 - &source_index]);
            source_indices[axis] = source_index;
            padded_indices[axis] = index - &least;
            padded_shape[axis] = Facts::default().simplify(&(most - least + 1).greater(0));
        }
    }
    if in_source.is_empty() {
        return read.clone();
    }
    let mut formula = Formula::default();
    let value = formula.read(&read.tensor, source_indices, &in_source);
    let value = formula.or_zero(&in_source, value);
    let value = formula.builder.cast(value, read.tensor.dtype());
    Read::unchecked(site.map(&padded_shape, &formula.body(value)), padded_indices)
}

/// An axis of the tensor that is read, along which a window moves in steps of `stride`.
struct StridedAxis {
    axis: usize,
    stride: Int,
}

/// The gather for a product over a strided window, in which neighbouring elements meet different weights.
///
/// With a stride of 2, even elements meet only the even taps, and odd elements the odd taps. So the *phase* `j % 2`
/// becomes an axis of its own, and along the other axes the sum is a product like any other:
///
/// ```text
/// sums[phase, q] = sum over t of w[phase + 2 * t] * d_y[q - t]
/// d_x[j]         = sums[j % 2, j // 2]
/// ```
fn by_phases(transposition: &Transposition<'_>, plain_preimage: &Preimage) -> Option<Tensor> {
    let Transposition { site, domain, indices, shape, value } = transposition;
    let strided = strided_axes(indices, plain_preimage);
    if strided.is_empty() || plain_preimage.extents.is_empty() || as_product(value).is_none() {
        return None;
    }
    // Each strided axis is rounded up, so that all of its phases have the same length.
    let mut rounded_shape = shape.clone();
    for &StridedAxis { axis, stride } in &strided {
        rounded_shape[axis] = shape[axis].ceil_div(stride) * stride;
    }
    let preimage = preimage(domain, indices, &rounded_shape)?;
    let term = summed_term(transposition, &preimage);

    // The axes of the sums are the phases, and then the axes of `term`, with `j // stride` in place of each strided
    // `j`.
    let phase_count = strided.len();
    let mut sums_shape: Vec<Index> = strided.iter().map(|strided| strided.stride.into()).chain(shape.clone()).collect();
    let mut term_axes = Index::axes(sums_shape.len() + preimage.extents.len()).split_off(phase_count);
    let mut sums_index = [vec![Index::default(); phase_count], Index::axes(shape.len())].concat();
    for (phase, &StridedAxis { axis, stride }) in strided.iter().enumerate() {
        sums_shape[phase_count + axis] = shape[axis].ceil_div(stride);
        term_axes[axis] = &term_axes[axis] * stride + Index::axis(phase);
        sums_index[phase] = Index::axis(axis).floor_mod(stride);
        sums_index[phase_count + axis] = Index::axis(axis).floor_div(stride);
    }

    let facts = Facts::of_axes(&[&sums_shape[..], &preimage.extents].concat());
    let mut formula = Formula::default();
    let term = formula.splice(&term, |index| facts.simplify(&index.at(&term_axes)), &[])[0];
    let sums = site.reduce(Op::Add, &sums_shape, &preimage.extents, &formula.body(term));
    let element = formula.read(&sums, sums_index, &[]);
    Some(site.map(shape, &formula.body(element)))
}

/// The axes whose index is a window's, with several variables, and whose phase the preimage's point depends on.
fn strided_axes(indices: &[Index], preimage: &Preimage) -> Vec<StridedAxis> {
    let mut strided = Vec::new();
    for (axis, index) in indices.iter().enumerate() {
        let stride = preimage.point.iter().flat_map(Index::outer_atoms).find_map(|atom| match atom {
            Atom::Mod(dividend, divisor) if dividend.vars() == [Var(axis as u64)] => divisor.as_constant(),
            _ => None,
        });
        if let Some(stride) = stride
            && index.vars().len() > 1
        {
            strided.push(StridedAxis { axis, stride });
        }
    }
    strided
}
