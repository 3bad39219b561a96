//! The gradients of scatters and scans, which change a private copy, the *base*, in place.

use tenweft_abi::DType;

use super::Seeded;
use crate::Tensor;
use crate::code::{Kind, Value};
use crate::grad::Sweep;
use crate::grad::chain::Adjoint;
use crate::grad::formula::Formula;
use crate::grad::site::Site;
use crate::grad::terms::Term;
use crate::grad::transpose::{point_number, update};
use crate::index::{Index, Var};
use crate::op::Op;
use crate::stage::{Body, Dependence, Form, Read};

impl Sweep {
    /// Each point of a scatter is seeded with the adjoint of the element that the point writes.
    ///
    /// A scatter that adds passes the whole adjoint on to its base. A scatter that overwrites gives each element's adjoint to the
    /// point that won the element, or else to the old value.
    pub(super) fn scatter(&mut self, tensor: &Tensor, body: &Body, adjoint: &Term) {
        let stage = tensor.stage();
        let Form::Update { base, extents, target, .. } = &stage.form else { return };
        let site = Site::of(tensor);
        let mut formula = Formula::default();
        let offset = stage.control.as_ref().map(|control| formula.splice(control, Index::clone, &[])[0]);
        let value = read_at_target(&mut formula, &adjoint.tensor, target, offset);
        let mut seed = Adjoint { value, mask: None, is_guarded: adjoint.is_guarded };

        let adds = body.reads().any(|read| read.tensor == *base);
        let adjoint_of_base = if adds {
            site.copy(&adjoint.tensor)
        } else {
            // The same scatter writes each point's number, which leaves the number of each element's winner, or else -1.
            let nobody = site.filled(&base.extents(), DType::I64, -1.0);
            let numbering = point_number(extents);
            let winners =
                update(&site, nobody, extents.clone(), target.clone(), stage.control.clone(), numbering.clone());
            let winner_of_target = read_at_target(&mut formula, &winners, target, offset);
            let number = formula.splice(&numbering, Index::clone, &[])[0];
            seed.mask = Some(formula.apply(Op::Eq, [winner_of_target, number]));

            let winner = formula.element(&winners);
            let gradient = formula.element(&adjoint.tensor);
            let is_kept = formula.with(Op::Lt, winner, 0.0);
            let gradient_if_kept = formula.or_number(is_kept, gradient, 0.0);
            site.map(&base.extents(), &formula.body(gradient_if_kept))
        };
        self.add(base, Term { tensor: adjoint_of_base, ..adjoint.clone() });
        self.flow(tensor, Seeded { domain: extents.clone(), body, formula, seed, stored: None }, Some(base));
    }

    /// For `y[i] = f(y[i - 1], x[i])` along `axis`, the seed is the whole gradient of `y[i]`, which includes what the later elements
    /// of `y` pass back.
    pub(super) fn scan(&mut self, tensor: &Tensor, body: &Body, axis: usize, adjoint: &Term) {
        let Form::Update { base, target, .. } = &tensor.stage().form else { return };
        // The base is a copy of the `x`.
        let Some(copied) = base.stage().written_body().and_then(|copy| copy.reads().next()) else { return };
        // The body is rewritten over the elements of `y` rather than the steps of the scan, and to read the finished `x` and `y`.
        // `target` is the identity or a mirror, so it is its own inverse.
        let place = |indices: &[Index]| indices.iter().map(|index| index.at(target)).collect();
        let finished_read = |read: &Read| {
            let source = if read.tensor != *base {
                &read.tensor
            } else if read.indices == *target {
                &copied.tensor
            } else {
                tensor
            };
            Kind::Read(Read { tensor: source.clone(), indices: place(&read.indices), checks: place(&read.checks) })
        };
        let finished_body = body.map(|leaf| leaf.map_leaf(|index| index.at(target), finished_read));

        let mut whole = adjoint.clone();
        if let Some(gradient) = scan_backward(tensor, &finished_body, &target[axis], axis, &adjoint.tensor) {
            whole.tensor = gradient;
        }
        self.flow(tensor, Seeded::new(tensor.extents(), &finished_body, &whole), Some(tensor));
    }
}

/// Adds the element of `source` that a scatter's point writes: the one that lies `offset` past `target`.
pub(super) fn read_at_target(formula: &mut Formula, source: &Tensor, target: &[Index], offset: Option<Value>) -> Value {
    let start = formula.read(source, target.to_vec(), &[]);
    match offset {
        Some(offset) => formula.builder.lookup(start, offset),
        None => start,
    }
}

/// The whole gradient of the scan `y`, which is a scan the other way. `None` if no element passes a gradient to the one before.
///
/// ```text
/// h[i] = adjoint[i] + h[i + 1] * slope[i + 1]         where slope[i] is the derivative of y[i] by y[i - 1]
/// ```
///
/// `body` gives each element of `y`, and `written` is the position along `axis` that each step of the forward scan writes.
fn scan_backward(y: &Tensor, body: &Body, written: &Index, axis: usize, adjoint: &Tensor) -> Option<Tensor> {
    let site = Site::of(y);
    let shape = y.extents();
    let mut formula = Formula::default();
    let gradient = formula.element(adjoint);
    let unit_seed = Adjoint { value: formula.number(gradient, 1.0), mask: None, is_guarded: false };
    let slope = formula.chain(body, None, unit_seed, |read| read.tensor == *y).pop()?;
    let slopes = site.map(&shape, &formula.body(slope.value));
    let base = site.copy(adjoint);

    let step = Var(axis as u64);
    let previous_step = Index::from(step) - 1;
    let mut current = Index::axes(shape.len());
    current[axis] = &shape[axis] - 1 - written;
    let previous: Vec<Index> = current.iter().map(|index| index.with(step, previous_step.clone())).collect();
    let has_previous = [previous_step];

    let previous_gradient = formula.read(&base, previous.clone(), &has_previous);
    let previous_slope = formula.read(&slopes, previous, &has_previous);
    let carried = formula.apply(Op::Mul, [previous_gradient, previous_slope]);
    let direct = formula.read(&base, current.clone(), &[]);
    let carried_or_zero = formula.or_zero(&has_previous, carried);
    let sum = formula.apply(Op::Add, [direct, carried_or_zero]);

    let mut dependences = vec![Dependence::None; shape.len()];
    dependences[axis] = Dependence::Carried;
    let form = Form::Update { base, extents: shape.clone(), dependences, target: current, body: formula.body(sum) };
    Some(site.stage(&shape, formula.dtype(sum), form, None))
}
