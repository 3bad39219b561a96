//! The seeds of the terms of a maximum, a minimum or a product. The seed of a sum's terms is just the adjoint.

use super::Seeded;
use crate::Tensor;
use crate::code::{Kind, Value};
use crate::grad::chain::Adjoint;
use crate::grad::formula::Formula;
use crate::grad::site::Site;
use crate::grad::terms::Term;
use crate::index::Index;
use crate::op::Op;
use crate::stage::{Body, Form};

/// Seeds a maximum or a minimum: the terms that equal the result, or are NaN, share its adjoint evenly.
///
/// `plain` is the body that the stage really computed, so that equal terms compare equal.
pub(super) fn seed_extremum(tensor: &Tensor, plain: &Body, adjoint: &Term, seeded: &mut Seeded<'_>) {
    let site = Site::of(tensor);
    let formula = &mut seeded.formula;
    let term = formula.splice(plain, Index::clone, &[])[0];
    let result = formula.element(tensor);
    let mut is_chosen = is_extreme(formula, term, result);
    for is_element in outside_padding(tensor, formula, term) {
        is_chosen = formula.apply(Op::And, [is_chosen, is_element]);
    }

    let one = formula.number(term, 1.0);
    let one_if_chosen = formula.or_number(is_chosen, one, 0.0);
    let gradient = formula.element(&adjoint.tensor);
    let ties = over_reduction(&site, tensor, formula, Op::Add, one_if_chosen);
    let share = formula.apply(Op::Div, [gradient, ties]);
    // The share is a stage of its own, so that it is divided once for each result rather than for each term.
    let shares = site.map(&tensor.extents(), &formula.body(share));
    seeded.seed = Adjoint { value: formula.element(&shares), mask: Some(is_chosen), is_guarded: adjoint.is_guarded };
}

/// The conditions on indices that make `term` something other than the identity of the reduction `tensor`.
///
/// Where a condition fails, the point is the padding of a window. Padding ties with elements that are infinite, but takes no share.
fn outside_padding(tensor: &Tensor, formula: &mut Formula, mut term: Value) -> Vec<Value> {
    let Form::Reduce { combiner, .. } = &tensor.stage().form else { return Vec::new() };
    let identity = formula.number(term, combiner.identity[0].to_f64());
    let mut conditions = Vec::new();
    while let Kind::Apply(Op::Select, operands) = &formula.builder.node(term).kind
        && let [condition, if_true, if_false] = operands[..]
        && formula.body(condition).reads().next().is_none()
    {
        if if_false == identity {
            conditions.push(condition);
            term = if_true;
        } else if if_true == identity {
            conditions.push(formula.apply(Op::Not, [condition]));
            term = if_false;
        } else {
            break;
        }
    }
    conditions
}

/// Seeds a product of terms: each term's seed is multiplied by all the other terms.
pub(super) fn seed_product(tensor: &Tensor, seeded: &mut Seeded<'_>) {
    let site = Site::of(tensor);
    let formula = &mut seeded.formula;
    let term = formula.splice(seeded.body, Index::clone, &[])[0];
    let of_term = Factors::of(formula, term);
    let of_all = Factors {
        zero_count: over_reduction(&site, tensor, formula, Op::Add, of_term.zero_count),
        zero_sum: over_reduction(&site, tensor, formula, Op::Add, of_term.zero_sum),
        nonzero_product: over_reduction(&site, tensor, formula, Op::Mul, of_term.nonzero_product),
    };
    let other_terms = of_all.product_without(formula, &of_term);
    seeded.seed.value = formula.apply(Op::Mul, [seeded.seed.value, other_terms]);
}

/// Some factors of a product, split into those that are 0 and those that are not, so that any one of them can be taken
/// out without a division by 0.
pub(super) struct Factors {
    pub zero_count: Value,
    /// The zeros are kept as values, so that a second derivative sees them.
    pub zero_sum: Value,
    pub nonzero_product: Value,
}

impl Factors {
    /// The one factor `term`.
    pub fn of(formula: &mut Formula, term: Value) -> Self {
        let is_zero = formula.with(Op::Eq, term, 0.0);
        let is_nonzero = formula.with(Op::Ne, term, 0.0);
        let one = formula.number(term, 1.0);
        Self {
            zero_count: formula.or_number(is_zero, one, 0.0),
            zero_sum: formula.or_number(is_zero, term, 0.0),
            nonzero_product: formula.or_number(is_nonzero, term, 1.0),
        }
    }

    /// The product of these factors, apart from the one that is `left_out`.
    pub fn product_without(&self, formula: &mut Formula, left_out: &Self) -> Value {
        let one = formula.number(self.zero_sum, 1.0);
        let other_zero_count = formula.apply(Op::Sub, [self.zero_count, left_out.zero_count]);
        let other_zero_sum = formula.apply(Op::Sub, [self.zero_sum, left_out.zero_sum]);
        let has_no_other_zero = formula.with(Op::Eq, other_zero_count, 0.0);
        let has_one_other_zero = formula.with(Op::Eq, other_zero_count, 1.0);
        let only_other_zero = formula.or_number(has_one_other_zero, other_zero_sum, 0.0);
        let other_zeros = formula.apply(Op::Select, [has_no_other_zero, one, only_other_zero]);
        let other_nonzeros = formula.apply(Op::Div, [self.nonzero_product, left_out.nonzero_product]);
        formula.apply(Op::Mul, [other_zeros, other_nonzeros])
    }
}

/// Whether `term` takes a share of the adjoint of `result`, which is a maximum or a minimum of terms.
pub(super) fn is_extreme(formula: &mut Formula, term: Value, result: Value) -> Value {
    let is_result = formula.apply(Op::Eq, [term, result]);
    let is_nan = formula.apply(Op::Ne, [term, term]);
    formula.apply(Op::Or, [is_result, is_nan])
}

/// The sum or the product of `value` over the reduced axes of `tensor`, read back at each of that reduction's points.
fn over_reduction(site: &Site, tensor: &Tensor, formula: &mut Formula, op: Op, value: Value) -> Value {
    let reduced_extents = &tensor.stage().extents()[tensor.rank()..];
    let reduced = site.reduce(op, &tensor.extents(), reduced_extents, &formula.body(value));
    formula.element(&reduced)
}
