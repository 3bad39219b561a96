//! Transposes a read: sums the values that flow to the read by the element that it reads.
//!
//! If the read can be [inverted](super::solve), each element [gathers](super::gather) its own sum. If it cannot, as
//! with an index from data, the values are scattered:
//!
//! ```text
//! the read x[2 * i]       gives    d_x[j] = value(j // 2) if j is even, else 0
//! the read x[index[i]]    gives    d_x = zeros;  for each i:  d_x[index[i]] += value(i)
//! ```
//!
//! A read of a plain slice, such as `x[i + 8]` for `i < 4`, gives a term that covers only that slice.

use tenweft_abi::DType;

use super::formula::Formula;
use super::gather::gather;
use super::site::Site;
use super::solve::preimage;
use super::terms::{SliceStart, Term};
use crate::Tensor;
use crate::code::{Builder, Kind};
use crate::index::{Facts, Index, Var};
use crate::op::Op;
use crate::stage::{Body, Dependence, Form, Read};

/// A read that is being transposed.
pub(super) struct Transposition<'a> {
    pub site: &'a Site,
    /// The extents of the reader's axes.
    pub domain: &'a [Index],
    /// The element that is read at each point of the domain.
    pub indices: Vec<Index>,
    /// The shape of the tensor that is read, or of the slice of it.
    pub shape: Vec<Index>,
    /// What that element gets at each point of the domain.
    pub value: &'a Body,
}

/// What the tensor of `read` gets, if at each point of `domain` the element that is read gets `value`.
///
/// `offset` is the offset of a lookup. Where a guarded read is out of bounds, `value` must be 0.
pub(super) fn transpose(site: &Site, domain: &[Index], read: &Read, offset: Option<Body>, value: &Body) -> Term {
    let mut transposition =
        Transposition { site, domain, indices: read.indices.clone(), shape: read.tensor.extents(), value };
    if offset.is_some() {
        return Term::whole(scatter(&transposition, offset));
    }
    let mut start = None;
    if let Some(slice) = (0..read.indices.len()).find_map(|axis| slice_along(domain, read, axis)) {
        transposition.indices[slice.axis] = &read.indices[slice.axis] - slice.first;
        transposition.shape[slice.axis] = slice.length;
        start = Some(SliceStart { axis: slice.axis, index: slice.clamped_first });
    }
    let tensor = match preimage(domain, &transposition.indices, &transposition.shape) {
        Some(preimage) => gather(&transposition, preimage),
        None => scatter(&transposition, None),
    };
    Term { tensor, start, is_guarded: false }
}

/// A run of consecutive elements along an axis.
struct Slice {
    axis: usize,
    /// The index of the first element. If the slice is empty, this may lie past the end of the axis.
    first: Index,
    /// The lesser of `first` and the size of the axis.
    clamped_first: Index,
    length: Index,
}

/// The part of `axis` that `read` covers over `domain`, if that part is a plain slice and not the whole axis.
fn slice_along(domain: &[Index], read: &Read, axis: usize) -> Option<Slice> {
    let index = &read.indices[axis];
    let size = read.tensor.shape()[axis].index();
    let (first, length) = match index.vars()[..] {
        [] => (index.clone(), 1.into()),
        [var] if index.stride(var)?.is(1) => (index.with(var, 0), domain[var.0 as usize].clone()),
        _ => return None,
    };
    if length == *size {
        return None;
    }
    let facts = Facts::default();
    let clamped_first = facts.simplify(&first.lesser(size));
    let is_inside = facts.proves(&first) && facts.proves(&(size - &clamped_first - &length));
    is_inside.then_some(Slice { axis, first, clamped_first, length })
}

/// Starts from zeros, and at each point of the domain adds the value to the element that was read.
fn scatter(transposition: &Transposition<'_>, offset: Option<Body>) -> Tensor {
    let Transposition { site, domain, indices, shape, value } = transposition;
    let base = site.filled(shape, value.dtype(), 0.0);
    let facts = Facts::of_axes(domain);
    // A guarded read that is out of bounds adds its 0 to the nearest element.
    let clamped = |(index, size): (&Index, &Index)| facts.simplify(&index.lesser(size - 1).greater(0));
    let target: Vec<Index> = indices.iter().zip(shape).map(clamped).collect();
    // An empty tensor has no nearest element. A further axis, of extent 0 in that case and else 1, skips all points.
    let has_elements = facts.simplify(&shape.iter().fold(Index::from(1), |least, size| least.lesser(size)));
    let mut extents = domain.to_vec();
    extents.push(Facts::default().simplify(&has_elements.greater(0)));

    // The element that is read must be the element that is written, even where the offset's own guards fail.
    let offset = offset.map(|offset| offset.checked_everywhere());

    let mut formula = Formula::default();
    let mut old = formula.read(&base, target.clone(), &[]);
    if let Some(offset) = &offset {
        let offset = formula.splice(offset, Index::clone, &[])[0];
        old = formula.builder.lookup(old, offset);
    }
    let addend = formula.splice(value, Index::clone, &[])[0];
    let sum = formula.apply(Op::Add, [old, addend]);
    update(site, base, extents, target, offset, formula.body(sum))
}

/// A stage that, at each point of `extents`, writes `body` to the element of `base` that lies `offset` past `target`.
pub(super) fn update(
    site: &Site,
    base: Tensor,
    extents: Vec<Index>,
    target: Vec<Index>,
    offset: Option<Body>,
    body: Body,
) -> Tensor {
    let mut dependences = Vec::new();
    for (axis, extent) in extents.iter().enumerate() {
        let var = Var(axis as u64);
        let runs_at_most_once = Facts::default().proves(&(-extent + 1));
        let offset_uses_var = offset.as_ref().is_some_and(|offset| offset.indices().any(|index| index.uses(var)));
        dependences.push(if runs_at_most_once {
            Dependence::None
        } else {
            Dependence::of_scatter(&target, var, offset_uses_var)
        });
    }
    let shape = base.extents();
    let dtype = base.dtype();
    site.stage(&shape, dtype, Form::Update { base, extents, dependences, target, body }, offset)
}

/// The code of each point's row-major position in `domain`, as an `i64`.
pub(super) fn point_number(domain: &[Index]) -> Body {
    let mut builder = Builder::default();
    let number = builder.push(DType::I64, Kind::Index(Index::offset(&Index::axes(domain.len()), domain)));
    builder.finish(vec![number])
}
