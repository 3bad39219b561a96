//! For each form of stage: what each point of its domain is seeded with.

use tenweft_abi::{DType, Result};

use super::Sweep;
use super::chain::Adjoint;
use super::formula::{Formula, Site};
use super::terms::Term;
use super::transpose::{point_number, transpose, update};
use super::tree::as_tree;
use crate::code::{Kind, Value};
use crate::index::{Index, Var};
use crate::op::Op::{self, *};
use crate::product::Product;
use crate::stage::{Body, Dependence, Form, Read};
use crate::{Tensor, collective};

/// A body, and the gradient with respect to its result at each point of a domain.
struct Seeded<'a> {
    domain: Vec<Index>,
    body: &'a Body,
    formula: Formula,
    seed: Adjoint,
    /// The result, as the stage has stored it.
    stored: Option<Value>,
}

impl<'a> Seeded<'a> {
    /// With each element of `adjoint` as the seed of the points that start with its indices.
    fn new(domain: Vec<Index>, body: &'a Body, adjoint: &Term) -> Self {
        let mut formula = Formula::default();
        let seed = Adjoint { value: formula.element(&adjoint.tensor), mask: None, is_guarded: adjoint.is_guarded };
        Self { domain, body, formula, seed, stored: None }
    }
}

impl Sweep {
    /// Passes on the adjoints of a stage's tensors to what it reads.
    pub fn stage(&mut self, tensor: &Tensor, adjoints: &[Option<Term>]) -> Result<()> {
        let (stage, site) = (tensor.stage(), Site::of(tensor));
        let equals = match &stage.form {
            _ if stage.surrogate.is_some() => stage.surrogate.iter().cloned().collect(),
            Form::Reduce { extents, body, combiner } if !matches!(combiner.op(), Some(Add | Mul | Max | Min)) => {
                as_tree(tensor, extents, stage.written.as_ref().unwrap_or(body), combiner)?
            }
            _ => Vec::new(),
        };
        if !equals.is_empty() {
            // The copy keeps the checks of the stage itself.
            let checked = stage.surrogate.as_ref().map_or(site, |_| Site::within(tensor, stage.inputs[0].stage()));
            for (equal, adjoint) in
                equals.iter().zip(adjoints).filter_map(|(equal, adjoint)| Some((equal, adjoint.as_ref()?)))
            {
                self.add(equal, Term { tensor: checked.copy(&adjoint.tensor), ..adjoint.clone() });
            }
            return Ok(());
        }
        if let (Some(adjoint), Form::Exchange { collective, party, sources }) = (&adjoints[0], &stage.form) {
            let tensor = collective::transposed(*collective, party, sources, &adjoint.tensor);
            self.add(&sources[0], Term { tensor, ..adjoint.clone() });
        }
        let (Some(adjoint), Some(plain)) = (&adjoints[0], stage.form.bodies().first().copied()) else { return Ok(()) };
        let mut seeded = Seeded::new(stage.extents(), stage.written.as_ref().unwrap_or(plain), adjoint);
        match &stage.form {
            Form::Input | Form::Param(_) | Form::Exchange { .. } => {}
            Form::Map(_) => {
                let is_exact = tensor.dtype() == tensor.dtype().arithmetic();
                seeded.stored = is_exact.then(|| seeded.formula.element(tensor));
                self.flow(tensor, seeded, |_| true);
            }
            Form::Reduce { combiner, .. } => {
                match combiner.op() {
                    Some(Add) => {}
                    Some(Mul) => {
                        seeded.seed.value =
                            times_the_others(&site, tensor, seeded.body, &mut seeded.formula, seeded.seed.value)
                    }
                    _ => seeded.seed = shared_by_ties(&site, tensor, plain, &mut seeded.formula, adjoint),
                }
                self.flow(tensor, seeded, |_| true);
            }
            Form::Pieces { axis, pieces } => {
                for (piece, part) in
                    pieces.iter().flat_map(|piece| piece.body.reads().map(move |read| (piece, &read.tensor)))
                {
                    let (mut formula, mut indices) = (Formula::default(), Index::axes(part.rank()));
                    indices[*axis] = &indices[*axis] + &piece.start;
                    let value = formula.read(&adjoint.tensor, indices, &[]);
                    self.add(
                        part,
                        Term {
                            tensor: Site::within(part, stage).map(&part.extents(), &formula.body(value)),
                            ..adjoint.clone()
                        },
                    );
                }
            }
            Form::Update { dependences, .. } => match dependences.iter().position(|&it| it == Dependence::Carried) {
                Some(axis) => self.scan(tensor, seeded.body, axis, adjoint),
                None => self.scatter(tensor, seeded.body, adjoint),
            },
        }
        Ok(())
    }

    /// Carries a seed to the reads that `is_wanted`, in a body of the stage of `tensor`.
    fn flow(
        &mut self,
        tensor: &Tensor,
        Seeded { domain, body, mut formula, seed, stored }: Seeded<'_>,
        is_wanted: impl Fn(&Read) -> bool,
    ) {
        // An element that an earlier `when` did not take may have an infinite slope. A product's inner loop cannot afford the test.
        let is_product = Product::with_body(tensor.stage(), body).is_some_and(|product| product.has_light_term());
        let is_zero = (seed.is_guarded && !is_product).then(|| formula.with(Eq, seed.value, 0.0));
        for flow in formula.chain(body, stored, seed, |read| is_wanted(read) && self.is_active(&read.tensor)) {
            let value = is_zero.filter(|_| flow.value != seed.value).map_or(flow.value, |is_zero| {
                let is_nan = formula.apply(Ne, [flow.value, flow.value]);
                let is_spurious = formula.apply(And, [is_zero, is_nan]);
                let is_real = formula.apply(Not, [is_spurious]);
                formula.or_number(is_real, flow.value, 0.0)
            });
            let (site, offset) =
                (Site::within(&flow.read.tensor, tensor.stage()), flow.offset.map(|it| formula.body(it)));
            let term = transpose(&site, &domain, &flow.read, offset, &formula.body(value));
            self.add(&flow.read.tensor, Term { is_guarded: flow.is_guarded, ..term });
        }
    }

    fn scatter(&mut self, tensor: &Tensor, body: &Body, adjoint: &Term) {
        let (stage, site) = (tensor.stage(), Site::of(tensor));
        let Form::Update { base, extents, target, .. } = &stage.form else { return };
        let mut formula = Formula::default();
        let offset = stage.control.as_ref().map(|control| formula.splice(control, Index::clone, &[])[0]);
        let at_target = |formula: &mut Formula, source: &Tensor| {
            let start = formula.read(source, target.clone(), &[]);
            offset.map_or(start, |offset| formula.0.lookup(start, offset))
        };
        let mut seed =
            Adjoint { value: at_target(&mut formula, &adjoint.tensor), mask: None, is_guarded: adjoint.is_guarded };
        let mut kept = site.copy(&adjoint.tensor);
        if body.reads().all(|read| read.tensor != *base) {
            // It overwrites. An element's gradient goes to the point that won it, or else to the old value.
            let (nobody, number) = (site.filled(&base.extents(), DType::I64, -1.0), point_number(extents));
            let winners = update(&site, nobody, extents.clone(), target.clone(), stage.control.clone(), number.clone());
            let pair = [at_target(&mut formula, &winners), formula.splice(&number, Index::clone, &[])[0]];
            seed.mask = Some(formula.apply(Eq, pair));
            let (winner, old) = (formula.element(&winners), formula.element(&adjoint.tensor));
            let is_kept = formula.with(Lt, winner, 0.0);
            let old = formula.or_number(is_kept, old, 0.0);
            kept = site.map(&base.extents(), &formula.body(old));
        }
        self.add(base, Term { tensor: kept, ..adjoint.clone() });
        self.flow(tensor, Seeded { domain: extents.clone(), body, formula, seed, stored: None }, |read| {
            read.tensor != *base
        });
    }

    /// For `y[i] = f(y[i - 1], x[i])`, the whole gradient `h[i] = g[i] + h[i + 1] * f'` is a scan the other way.
    fn scan(&mut self, tensor: &Tensor, body: &Body, axis: usize, adjoint: &Term) {
        let (site, shape, along) = (Site::of(tensor), tensor.extents(), Var(axis as u64));
        let Form::Update { base, target, .. } = &tensor.stage().form else { return };
        let Some(copied) = base.stage().written_body().and_then(|copy| copy.reads().next()) else { return };
        // `target` is the identity or a mirror, so it is its own inverse. `base` is a copy of the `x`.
        let finished = |read: &Read| {
            let source = if read.indices == *target { &copied.tensor } else { tensor };
            let place = |indices: &[Index]| indices.iter().map(|index| index.at(target)).collect();
            let tensor = if read.tensor == *base { source } else { &read.tensor }.clone();
            Kind::Read(Read { tensor, indices: place(&read.indices), checks: place(&read.checks) })
        };
        let body = body.map(|leaf| leaf.map_leaf(|index| index.at(target), finished));

        let mut formula = Formula::default();
        let g = formula.element(&adjoint.tensor);
        let one = Adjoint { value: formula.number(g, 1.0), mask: None, is_guarded: false };
        let mut whole = adjoint.clone();
        if let Some(flow) = formula.chain(&body, None, one, |read| read.tensor == *tensor).pop() {
            let (slopes, base) = (site.map(&shape, &formula.body(flow.value)), site.copy(&adjoint.tensor));
            let (mut own, has_next) = (Index::axes(shape.len()), [Index::from(along) - 1]);
            own[axis] = &shape[axis] - 1 - &target[axis];
            let next: Vec<Index> = own.iter().map(|index| index.with(along, Index::from(along) - 1)).collect();
            let factors = [&base, &slopes].map(|source| formula.read(source, next.clone(), &has_next));
            let carried = formula.apply(Mul, factors);
            let terms = [formula.read(&base, own.clone(), &[]), formula.or_zero(&has_next, carried)];
            let sum = formula.apply(Add, terms);
            let dependences =
                (0..shape.len()).map(|own| if own == axis { Dependence::Carried } else { Dependence::None }).collect();
            let form = Form::Update { base, extents: shape.clone(), dependences, target: own, body: formula.body(sum) };
            whole.tensor = site.stage(&shape, formula.dtype(sum), form, None);
        }
        self.flow(tensor, Seeded::new(shape, &body, &whole), |read| read.tensor != *tensor);
    }
}

/// The sum or the product of `value` over the reduction of `tensor`, read back at each of its points.
fn over_reduction(site: &Site, tensor: &Tensor, formula: &mut Formula, op: Op, value: Value) -> Value {
    let reduced = site.reduce(op, &tensor.extents(), &tensor.stage().extents()[tensor.rank()..], &formula.body(value));
    formula.element(&reduced)
}

/// The seed of a maximum's or a minimum's terms.
fn shared_by_ties(site: &Site, tensor: &Tensor, body: &Body, formula: &mut Formula, adjoint: &Term) -> Adjoint {
    let term = formula.splice(body, Index::clone, &[])[0];
    let result = formula.element(tensor);
    let either = [formula.apply(Eq, [term, result]), formula.apply(Ne, [term, term])];
    let mut is_chosen = formula.apply(Or, either);
    for is_element in outside_padding(tensor, formula, term) {
        is_chosen = formula.apply(And, [is_chosen, is_element]);
    }
    let one = formula.number(term, 1.0);
    let counted = formula.or_number(is_chosen, one, 0.0);
    let quotient = [formula.element(&adjoint.tensor), over_reduction(site, tensor, formula, Add, counted)];
    let share = formula.apply(Div, quotient);
    let value = formula.element(&site.map(&tensor.extents(), &formula.body(share)));
    Adjoint { value, mask: Some(is_chosen), is_guarded: adjoint.is_guarded }
}

/// The conditions on indices that make `term` something other than the identity of the reduction `tensor`.
///
/// Where one fails, the point is the padding of a window. It ties with elements that are infinite, but takes no share.
fn outside_padding(tensor: &Tensor, formula: &mut Formula, mut term: Value) -> Vec<Value> {
    let Form::Reduce { combiner, .. } = &tensor.stage().form else { return Vec::new() };
    let identity = formula.number(term, combiner.identity[0].to_f64());
    let mut conditions = Vec::new();
    while let Kind::Apply(Select, operands) = &formula.0.node(term).kind
        && let [condition, taken, other] = operands[..]
        && formula.body(condition).reads().next().is_none()
    {
        if other == identity {
            conditions.push(condition);
            term = taken;
        } else if taken == identity {
            conditions.push(formula.apply(Not, [condition]));
            term = other;
        } else {
            break;
        }
    }
    conditions
}

/// `g` times the product of all terms but a point's own, without a division by 0.
fn times_the_others(site: &Site, tensor: &Tensor, body: &Body, formula: &mut Formula, g: Value) -> Value {
    let term = formula.splice(body, Index::clone, &[])[0];
    let (is_zero, is_other, one) =
        (formula.with(Eq, term, 0.0), formula.with(Ne, term, 0.0), formula.number(term, 1.0));
    // The zeros are kept as values, so that a second derivative sees them.
    let [counted, zero] = [one, term].map(|value| formula.or_number(is_zero, value, 0.0));
    let factor = formula.or_number(is_other, term, 1.0);
    let [count, zeros, product] = [(Add, counted), (Add, zero), (Mul, factor)]
        .map(|(op, value)| over_reduction(site, tensor, formula, op, value));
    let [count, zeros] = [[count, counted], [zeros, zero]].map(|pair| formula.apply(Sub, pair));
    let [has_none, has_one] = [0.0, 1.0].map(|number| formula.with(Eq, count, number));
    let zeros = formula.or_number(has_one, zeros, 0.0);
    let factors = [formula.apply(Select, [has_none, one, zeros]), formula.apply(Div, [product, factor])];
    let others = formula.apply(Mul, factors);
    formula.apply(Mul, [g, others])
}
