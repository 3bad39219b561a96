//! Passes a stage's adjoint on to the tensors that the stage reads.
//!
//! Every form of stage evaluates a body at each point of a domain. The forms differ in the *seed*, which is the gradient with
//! respect to that body's result at one point:
//!
//! ```text
//! y[i] = f(x[i])              the seed at i is d_y[i]
//! y[i] = sum(k: f(x[i, k]))   the seed at i, k is d_y[i]
//! y[i] = max(k: f(x[i, k]))   the seed at i, k is a share of d_y[i] if that term is the maximum, and else 0
//! ```
//!
//! [`reduction`], [`update`] and [`reducing_scatter`] work out the harder seeds. [`Sweep::flow`] then carries a seed through the
//! body to its reads.
//!
//! Nodes and stages appear in generated source in the order in which they are made here.

mod reducing_scatter;
mod reduction;
mod update;

use tenweft_abi::Result;

use super::Sweep;
use super::chain::Adjoint;
use super::formula::Formula;
use super::site::Site;
use super::terms::Term;
use super::transpose::transpose;
use super::tree::as_tree;
use crate::code::Value;
use crate::index::Index;
use crate::op::Op;
use crate::product::Product;
use crate::recurrence::Stack;
use crate::stage::{Body, Dependence, Form, Piece};
use crate::{Reducer, Tensor, collective};

/// A body, and the gradient with respect to its result at each point of a domain.
struct Seeded<'a> {
    /// The extents of the body's axes.
    domain: Vec<Index>,
    body: &'a Body,
    /// The code that `seed` and `stored` are values of.
    formula: Formula,
    seed: Adjoint,
    /// The body's result, as the stage has stored it.
    stored: Option<Value>,
}

impl<'a> Seeded<'a> {
    /// With each element of `adjoint` as the seed of the points that start with that element's indices.
    fn new(domain: Vec<Index>, body: &'a Body, adjoint: &Term) -> Self {
        let mut formula = Formula::default();
        let seed = Adjoint { value: formula.element(&adjoint.tensor), mask: None, is_guarded: adjoint.is_guarded };
        Self { domain, body, formula, seed, stored: None }
    }
}

impl Sweep {
    /// Passes on the adjoints of a stage's tensors, of which `tensor` is the first, to what the stage reads.
    pub fn stage(&mut self, tensor: &Tensor, adjoints: &[Option<Term>]) -> Result<()> {
        let stand_ins = stand_ins(tensor)?;
        if !stand_ins.is_empty() {
            self.pass_to_stand_ins(tensor, &stand_ins, adjoints);
            return Ok(());
        }
        let Some(adjoint) = &adjoints[0] else { return Ok(()) };
        let stage = tensor.stage();
        match &stage.form {
            Form::Input | Form::Param(_) | Form::StepInput => {}
            Form::Last { owner, .. } | Form::Stack(Stack { owner, .. }) => self.pass_to_owner(owner, tensor, adjoint),
            Form::Recurrence(_) => self.pass_through_recurrence(tensor)?,
            Form::Exchange { collective, party, sources } => {
                let exchanged = collective::transposed(*collective, party, sources, &adjoint.tensor);
                self.add(&sources[0], Term { tensor: exchanged, ..adjoint.clone() });
            }
            Form::Map(plain) => {
                let mut seeded = Seeded::new(stage.extents(), stage.written.as_ref().unwrap_or(plain), adjoint);
                // A result that was rounded to a narrower dtype cannot stand for the value that the body computed.
                if tensor.dtype() == tensor.dtype().arithmetic() {
                    seeded.stored = Some(seeded.formula.element(tensor));
                }
                self.flow(tensor, seeded, None);
            }
            Form::Reduce { body: plain, combiner, .. } => {
                let mut seeded = Seeded::new(stage.extents(), stage.written.as_ref().unwrap_or(plain), adjoint);
                match combiner.op() {
                    Some(Op::Add) => {}
                    Some(Op::Mul) => reduction::seed_product(tensor, &mut seeded),
                    _ => reduction::seed_extremum(tensor, plain, adjoint, &mut seeded),
                }
                self.flow(tensor, seeded, None);
            }
            Form::Pieces { axis, pieces } => self.pass_to_pieces(tensor, *axis, pieces, adjoint),
            Form::Update { dependences, body: plain, .. } => {
                let body = stage.written.as_ref().unwrap_or(plain);
                match dependences.iter().position(|&dependence| dependence == Dependence::Carried) {
                    Some(axis) => self.scan(tensor, body, axis, adjoint),
                    None => match stage.form.scatter_reducer() {
                        None | Some(Reducer::Sum) => self.scatter(tensor, body, adjoint),
                        Some(_) => self.reducing_scatter(tensor, body, adjoint),
                    },
                }
            }
        }
        Ok(())
    }

    fn pass_to_stand_ins(&mut self, tensor: &Tensor, stand_ins: &[Tensor], adjoints: &[Option<Term>]) {
        // Each adjoint is copied, so that it keeps the checks of the stage itself. A stage with a surrogate is a copy of the stage
        // that has those checks.
        let stage = tensor.stage();
        let site =
            if stage.surrogate.is_some() { Site::within(tensor, stage.inputs[0].stage()) } else { Site::of(tensor) };
        for (stand_in, adjoint) in stand_ins.iter().zip(adjoints) {
            if let Some(adjoint) = adjoint {
                self.add(stand_in, Term { tensor: site.copy(&adjoint.tensor), ..adjoint.clone() });
            }
        }
    }

    /// Each part of a concatenation gets its slice of the adjoint.
    fn pass_to_pieces(&mut self, tensor: &Tensor, axis: usize, pieces: &[Piece], adjoint: &Term) {
        for piece in pieces {
            for read in piece.body.reads() {
                let part = &read.tensor;
                let mut indices = Index::axes(part.rank());
                indices[axis] = &indices[axis] + &piece.start;
                let mut formula = Formula::default();
                let element = formula.read(&adjoint.tensor, indices, &[]);
                let slice = Site::within(part, tensor.stage()).map(&part.extents(), &formula.body(element));
                self.add(part, Term { tensor: slice, ..adjoint.clone() });
            }
        }
    }

    /// Carries a seed to the reads of a body of the stage of `tensor`, except those of the tensor `skipped`.
    fn flow(&mut self, tensor: &Tensor, seeded: Seeded<'_>, skipped: Option<&Tensor>) {
        let Seeded { domain, body, mut formula, seed, stored } = seeded;
        // An element that a later `when` did not take has a seed of 0, and may have an infinite slope. The product of the two must
        // be 0 rather than NaN. A product's inner loop cannot afford that test.
        let mut is_seed_zero = None;
        if seed.is_guarded && !Product::with_body(tensor.stage(), body).is_some_and(|product| product.has_light_term())
        {
            is_seed_zero = Some(formula.with(Op::Eq, seed.value, 0.0));
        }

        let flows =
            formula.chain(body, stored, seed, |read| Some(&read.tensor) != skipped && self.is_active(&read.tensor));
        for flow in flows {
            let value = match is_seed_zero {
                Some(is_seed_zero) if flow.value != seed.value => {
                    zero_if_spurious_nan(&mut formula, flow.value, is_seed_zero)
                }
                _ => flow.value,
            };
            let site = Site::within(&flow.read.tensor, tensor.stage());
            let offset = flow.offset.map(|offset| formula.body(offset));
            let term = transpose(&site, &domain, &flow.read, offset, &formula.body(value));
            self.add(&flow.read.tensor, Term { is_guarded: flow.is_guarded, ..term });
        }
    }
}

/// Tensors that equal those of the stage of `tensor`, and are differentiated in their place. Most stages have none.
///
/// They are the stage's surrogate, or else a tree of element-wise stages for a reduction whose combiner has no rule of its own.
fn stand_ins(tensor: &Tensor) -> Result<Vec<Tensor>> {
    let stage = tensor.stage();
    if let Some(surrogate) = &stage.surrogate {
        return Ok(vec![surrogate.clone()]);
    }
    match &stage.form {
        Form::Reduce { extents, body, combiner }
            if !matches!(combiner.op(), Some(Op::Add | Op::Mul | Op::Max | Op::Min)) =>
        {
            as_tree(tensor, extents, stage.written.as_ref().unwrap_or(body), combiner)
        }
        _ => Ok(Vec::new()),
    }
}

/// `gradient`, or 0 where it is NaN although the seed is 0.
fn zero_if_spurious_nan(formula: &mut Formula, gradient: Value, is_seed_zero: Value) -> Value {
    let is_nan = formula.apply(Op::Ne, [gradient, gradient]);
    let is_spurious = formula.apply(Op::And, [is_seed_zero, is_nan]);
    let is_real = formula.apply(Op::Not, [is_spurious]);
    formula.or_number(is_real, gradient, 0.0)
}
