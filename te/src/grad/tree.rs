//! A reduction with a combiner of the user's, written as a tree of element-wise stages, which can be differentiated.

use tenweft_abi::{DType, Result};

use super::formula::{Formula, Site};
use crate::code::Kind;
use crate::index::{Index, Var};
use crate::op::Op;
use crate::stage::{Body, Combiner};
use crate::{Size, Tensor};

/// The levels of a tree whose extent is not known. Each call checks that they are enough.
const LEVELS: u32 = 32;

/// Tensors that are equal to those of the reduction `tensor` over `extents`, wherever it has any terms.
pub(super) fn as_tree(tensor: &Tensor, extents: &[Index], body: &Body, combiner: &Combiner) -> Result<Vec<Tensor>> {
    let (mut site, shape, rank) = (Site::of(tensor), tensor.extents(), tensor.rank());
    let mut length = extents.iter().fold(Index::from(1), |length, extent| length * extent);
    let levels = length.as_constant().map_or(LEVELS, |length| (length.max(1) as u64).next_power_of_two().ilog2());
    site.require(&Size::from(&(-&length + (1_i128 << levels))), || {
        format!("{tensor} has too many terms to differentiate")
    })?;
    let (own, elements) = (Index::from(Var(rank as u64)), Index::axes(rank));
    let maps = |length: &[Index], formula: Formula, values: Vec<_>| -> Vec<Tensor> {
        values.into_iter().map(|value| site.map(&[&shape[..], length].concat(), &formula.body(value))).collect()
    };

    let (mut point, mut rest) = (elements.clone(), own.clone());
    for extent in extents.iter().rev() {
        point.insert(rank, rest.floor_mod(extent));
        rest = rest.floor_div(extent);
    }
    let mut formula = Formula::default();
    let values = formula.splice(body, |index| index.at(&point), &[]);
    let mut level = maps(std::slice::from_ref(&length), formula, values);
    for _ in 0..levels {
        let (mut formula, has_second) = (Formula::default(), &length - &own * 2 - 2);
        let mut read = |offset: usize, checks: &[Index]| -> Vec<_> {
            level.iter().map(|it| formula.read(it, [&elements[..], &[&own * 2 + offset]].concat(), checks)).collect()
        };
        let pair = [read(0, &[]), read(1, std::slice::from_ref(&has_second))].concat();
        let combined = formula.0.splice(&combiner.code, |builder, node| match node.kind {
            Kind::Read(position) => pair[position],
            _ => builder.push(node.dtype, node.kind.map_leaf(Index::clone, |_| unreachable!())),
        });
        let has_second = formula.0.push(DType::Bool, Kind::Holds(has_second));
        let values = combined
            .into_iter()
            .zip(pair)
            .map(|(both, first)| formula.apply(Op::Select, [has_second, both, first]))
            .collect();
        length = length.ceil_div(2);
        level = maps(std::slice::from_ref(&length), formula, values);
    }
    let (mut formula, has_terms) = (Formula::default(), [length - 1]);
    let root = |it: &Tensor| {
        let value = formula.read(it, [&elements[..], &[0.into()]].concat(), &has_terms);
        formula.or_zero(&has_terms, value)
    };
    let values = level.iter().map(root).collect();
    Ok(maps(&[], formula, values))
}
