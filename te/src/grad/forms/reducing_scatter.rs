//! The gradients of scatters by maximum, minimum and product.
//!
//! Each element of such a scatter is a reduction of its *initial* value and of the *terms* that are written to it. So the
//! seeds are those of [`reduction`](super::reduction), with a further scatter wherever those have a further reduction.

use super::Seeded;
use super::reduction::{Factors, is_extreme};
use super::update::read_at_target;
use crate::Tensor;
use crate::code::{Kind, Value};
use crate::grad::Sweep;
use crate::grad::chain::Adjoint;
use crate::grad::formula::Formula;
use crate::grad::site::Site;
use crate::grad::terms::Term;
use crate::grad::transpose::update;
use crate::index::Index;
use crate::op::Op;
use crate::stage::{Body, Form};

impl Sweep {
    /// `body` is the scatter's body as it was written: one operation on the element and a term.
    pub(super) fn reducing_scatter(&mut self, tensor: &Tensor, body: &Body, adjoint: &Term) {
        let stage = tensor.stage();
        let Form::Update { base, extents, target, body: plain, .. } = &stage.form else { return };
        let (Some((op, term_body)), Some((_, plain_term))) = (operation_and_term(body), operation_and_term(plain))
        else {
            return;
        };
        // The scatter has changed its base, so the initial values are computed again.
        let Form::Map(initial_body) = &base.stage().form else { return };
        let mut formula = Formula::default();
        let offset = stage.control.as_ref().map(|control| formula.splice(control, Index::clone, &[])[0]);
        let initial_body = base.stage().written.as_ref().unwrap_or(initial_body);
        let initial = formula.splice(initial_body, Index::clone, &[])[0];
        // Ties are found with the terms that the stage really computed, so that equal terms compare equal.
        let term = formula.splice(if op == Op::Mul { &term_body } else { &plain_term }, Index::clone, &[])[0];

        let mut scatter = Scatter { tensor, site: Site::of(tensor), extents, target, offset, formula };
        let (initial_gradient, seed) = match op {
            Op::Mul => scatter.seed_product(initial, term, adjoint),
            _ => scatter.seed_extremum(initial, term, adjoint),
        };
        self.add(base, Term { tensor: scatter.map(initial_gradient), ..adjoint.clone() });
        let seeded = Seeded { domain: extents.clone(), body: &term_body, formula: scatter.formula, seed, stored: None };
        self.flow(tensor, seeded, None);
    }
}

/// The last operation of a reducing scatter's body, and the code of that operation's second operand.
fn operation_and_term(body: &Body) -> Option<(Op, Body)> {
    let Kind::Apply(op, operands) = &body.nodes[body.results[0].0].kind else { return None };
    let term = Body { nodes: body.nodes.clone(), results: vec![*operands.get(1)?] };
    Some((*op, term.part(0..1)))
}

/// A scatter whose gradient is being written. Some values of `formula` are over its elements, and some over its points.
struct Scatter<'a> {
    tensor: &'a Tensor,
    site: Site,
    extents: &'a [Index],
    target: &'a [Index],
    offset: Option<Value>,
    formula: Formula,
}

impl Scatter<'_> {
    /// The gradient of the initial value, and the seed of a term. Those that equal the result share its adjoint evenly.
    fn seed_extremum(&mut self, initial: Value, term: Value, adjoint: &Term) -> (Value, Adjoint) {
        let result = self.formula.element(self.tensor);
        let result_of_term = self.at_target(self.tensor);
        let is_initial_chosen = is_extreme(&mut self.formula, initial, result);
        let is_term_chosen = is_extreme(&mut self.formula, term, result_of_term);
        let one = self.formula.number(term, 1.0);
        let initial_count = self.formula.or_number(is_initial_chosen, one, 0.0);
        let term_count = self.formula.or_number(is_term_chosen, one, 0.0);
        let ties = self.combined(Op::Add, initial_count, term_count);

        let quotient = [self.formula.element(&adjoint.tensor), self.formula.element(&ties)];
        let share = self.formula.apply(Op::Div, quotient);
        let shares = self.map(share);
        let share = self.formula.element(&shares);
        let seed =
            Adjoint { value: self.at_target(&shares), mask: Some(is_term_chosen), is_guarded: adjoint.is_guarded };
        (self.formula.or_number(is_initial_chosen, share, 0.0), seed)
    }

    /// The gradient of the initial value, and the seed of a term. Each is the adjoint times all the other factors.
    fn seed_product(&mut self, initial: Value, term: Value, adjoint: &Term) -> (Value, Adjoint) {
        let of_initial = Factors::of(&mut self.formula, initial);
        let of_term = Factors::of(&mut self.formula, term);
        let zero_counts = self.combined(Op::Add, of_initial.zero_count, of_term.zero_count);
        let zero_sums = self.combined(Op::Add, of_initial.zero_sum, of_term.zero_sum);
        let nonzero_products = self.combined(Op::Mul, of_initial.nonzero_product, of_term.nonzero_product);

        let mut gradient_of = |factor: &Factors, read: fn(&mut Self, &Tensor) -> Value| {
            let of_all = Factors {
                zero_count: read(self, &zero_counts),
                zero_sum: read(self, &zero_sums),
                nonzero_product: read(self, &nonzero_products),
            };
            let factors = [read(self, &adjoint.tensor), of_all.product_without(&mut self.formula, factor)];
            self.formula.apply(Op::Mul, factors)
        };
        let initial_gradient = gradient_of(&of_initial, |scatter, source| scatter.formula.element(source));
        let value = gradient_of(&of_term, Self::at_target);
        (initial_gradient, Adjoint { value, mask: None, is_guarded: adjoint.is_guarded })
    }

    /// A scatter to the same places, which starts from `initial` and combines each `term` with `op`.
    fn combined(&mut self, op: Op, initial: Value, term: Value) -> Tensor {
        let base = self.map(initial);
        let element = self.at_target(&base);
        let value = self.formula.apply(op, [element, term]);
        let control = self.tensor.stage().control.clone();
        update(&self.site, base, self.extents.to_vec(), self.target.to_vec(), control, self.formula.body(value))
    }

    /// A stage of the scatter's shape whose elements are `value`.
    fn map(&self, value: Value) -> Tensor {
        self.site.map(&self.tensor.extents(), &self.formula.body(value))
    }

    fn at_target(&mut self, source: &Tensor) -> Value {
        read_at_target(&mut self.formula, source, self.target, self.offset)
    }
}
