//! Operators that write into a copy of a tensor, at indices from data.

use tenweft_te::ir::{Axis, define_scatter};

use super::indexing::{tuple_at, tuple_length};
use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    one("Scatter", "axis", scatter_elements),
    one("ScatterElements", "axis reduction", scatter_elements),
    one("ScatterND", "reduction", scatter_tuples),
    one("TensorScatter", "axis mode", update_cache),
];

/// How the values that meet in one element are combined with that element.
#[derive(Clone, Copy)]
enum Combination {
    Replace,
    Reduce(Reducer),
    Mean,
}

/// The element of a tensor that each element of the updates goes to.
type Target<'a> = &'a dyn Fn(&[IndexVar]) -> Vec<Expr>;

/// `base`, with each of `updates` written to its `target`, or combined with what is there.
pub(super) fn scatter(base: &Tensor, updates: &Tensor, target: Target<'_>, reducer: Option<Reducer>) -> Result<Tensor> {
    let (axes, index) = Axis::unnamed(updates.shape());
    define_scatter("scatter", base, &axes, &target(&index), &updates.at(&index), reducer)
}

fn scatter_as_told(node: &Node<'_>, base: &Tensor, updates: &Tensor, target: Target<'_>) -> Result<Tensor> {
    let combinations = [
        ("none", Combination::Replace),
        ("add", Combination::Reduce(Reducer::Sum)),
        ("mul", Combination::Reduce(Reducer::Prod)),
        ("max", Combination::Reduce(Reducer::Max)),
        ("min", Combination::Reduce(Reducer::Min)),
        ("mean", Combination::Mean),
    ];
    match node.choice("reduction", &combinations)? {
        Combination::Replace => scatter(base, updates, target, None),
        Combination::Reduce(reducer) => scatter(base, updates, target, Some(reducer)),
        Combination::Mean => {
            let wide = if base.dtype().is_float() { base.dtype().arithmetic() } else { base.dtype().widest_integer() };
            let ones = |like: &Tensor| topi::full(like.shape(), 1, wide);
            let sums = scatter(&base.cast(wide)?, updates, target, Some(Reducer::Sum))?;
            let counts = scatter(&ones(base)?, &ones(updates)?, target, Some(Reducer::Sum))?;
            zip([&sums, &counts], |[sum, count]| (sum / count).cast(base.dtype()))
        }
    }
}

/// `updates`, which must have `shape`.
fn with_shape(updates: &Tensor, shape: &[Size]) -> Result<Tensor> {
    let mismatch = || format!("the updates {updates} must have the shape {shape:?}");
    ensure!(updates.rank() == shape.len(), "{}", mismatch());
    let checked: Vec<Size> =
        shape.iter().zip(updates.shape()).map(|(a, b)| same_size(a, b, mismatch)).collect::<Result<_>>()?;
    compute_dyn("updates", checked, |index| updates.at(index))
}

fn scatter_elements(node: &Node<'_>) -> Result<Tensor> {
    let base = node.input(0)?;
    let indices = node.input(1)?;
    let axis = position("scatter", &indices, node.axis(0)?)?;
    let updates = with_shape(&node.input(2)?, indices.shape())?;
    scatter_as_told(node, &base, &updates, &|index| with_element(index, axis, indices.at(index)))
}

fn scatter_tuples(node: &Node<'_>) -> Result<Tensor> {
    let base = node.input(0)?;
    let indices = node.input(1)?;
    let length = tuple_length(&indices, base.rank())?;
    let places = &indices.shape()[..indices.rank() - 1];
    let updates = with_shape(&node.input(2)?, &[places, &base.shape()[length..]].concat())?;
    scatter_as_told(node, &base, &updates, &|index| {
        let (place, within_slice) = index.split_at(places.len());
        [tuple_at(&indices, place, length), as_exprs(within_slice)].concat()
    })
}

fn update_cache(node: &Node<'_>) -> Result<Tensor> {
    let cache = node.input(0)?;
    let update = node.input(1)?;
    let starts = node.optional_input(2)?;
    let axis = position("scatter", &cache, node.axis(-2)?)?;
    ensure!(update.rank() == cache.rank(), "{update} and {cache} must have one rank");
    let wraps = node.choice("mode", &[("linear", false), ("circular", true)])?;
    let target = |index: &[IndexVar]| {
        let place = starts.as_ref().map_or(0.into(), |starts| starts.at(index[0])) + index[axis];
        with_element(index, axis, if wraps { place % &cache.shape()[axis] } else { place })
    };
    scatter(&cache, &update, &target, None)
}
