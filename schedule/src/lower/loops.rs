//! Builds the loops of one instance.
//!
//! A destination is written plainly until a loop of the reduction is met. There it is set to the
//! identity, and from there on it is combined into. An accumulator is a fresh destination.

use tenweft_abi::DType;
use tenweft_te::ir::{Builder, Index, Kind, Op, Value, Var};

use super::conditions::Tested;
use super::draft::Draft;
use super::instance::Instance;
use super::ir::{Access, Block, For, LoopKind, Stmt, Sync, Teamwork};
use super::levels::Level;
use super::prefetch::Prefetch;

/// Where an iteration's results go.
#[derive(Clone)]
pub(super) struct Destination {
    pub accesses: Vec<Access>,
    /// It holds a partial result, which new values are combined with.
    pub started: bool,
    /// The number of accumulators around it.
    pub depth: usize,
    /// The loops of the reduction that have partial results of their own: the lanes, and the vectors if they are written out.
    pub partials: Vec<(Var, LoopKind)>,
}

impl Destination {
    pub fn fresh(accesses: Vec<Access>) -> Self {
        Self { accesses, started: false, depth: 0, partials: Vec::new() }
    }
}

impl<'a> Draft<'a> {
    /// The loops that compute `instance` into `accesses`.
    pub fn loops(&mut self, instance: &Instance<'a>, accesses: Vec<Access>) -> Vec<Stmt> {
        let destination = Destination::fresh(accesses);
        let body = self.within(&instance.grid, |draft| draft.descend(instance, 0, &destination));
        Stmt::guarded(instance.outer_conditions(), body)
    }

    pub fn descend(&mut self, instance: &Instance<'a>, position: usize, destination: &Destination) -> Vec<Stmt> {
        if let Some(&(_, scope)) = instance.accumulators.get(destination.depth).filter(|(start, _)| *start == position)
        {
            return match self.speculate(instance, position, scope, destination) {
                Some(body) => body,
                None => self.accumulate(instance, position, scope, destination),
            };
        }
        let repeats = |level: &Level| level.reduces && level.var.or(level.thread).is_some();
        // Fragments are cleared outside the instruction's own loops.
        let is_matrix = matches!(instance.teamwork, Teamwork::Matrix(_)) && destination.depth > 0;
        // A thread that is past a tail skips what is inside this level, and must still have a partial result.
        let may_skip = position + 1 == instance.converged && instance.reducing_threads().next().is_some();
        if !destination.started && (is_matrix || may_skip || instance.levels.get(position).is_some_and(repeats)) {
            let mut body = self.start(instance, position, destination);
            body.extend(self.descend(instance, position, &Destination { started: true, ..destination.clone() }));
            return body;
        }
        let body = self.level(instance, position, destination);
        let Some(control) = instance.control.as_ref().filter(|control| control.position == position) else {
            return body;
        };
        let from = self.buffer("from_data".to_owned(), DType::I64, Vec::new(), false);
        let computed = Block::new(control.code.clone(), vec![Access::new(from, Vec::new())], instance.owner);
        let body = [Stmt::Block(computed), Stmt::Define { var: control.var, from, is_usually_zero: false }]
            .into_iter()
            .chain(body)
            .collect();
        vec![Stmt::Allocate { buffers: vec![from], body }]
    }

    /// The loop at `position`, with all that is inside it.
    fn level(&mut self, instance: &Instance<'a>, position: usize, destination: &Destination) -> Vec<Stmt> {
        let Some(level) = instance.levels.get(position) else { return vec![self.update(instance, destination)] };
        let own = level.var.filter(|_| level.kind.is_some());
        let tested = if instance.is_unguarded && destination.depth > 0 { Tested::Reduction } else { Tested::All };
        let mut prefetch = Prefetch::new(self, instance, level);
        let body = self.within(own.as_slice(), |draft| {
            let mut body = draft.descend(instance, position + 1, destination);
            if position + 1 == instance.converged {
                body = Stmt::guarded(instance.postponed_conditions(tested), body);
            }
            let Some(at) = level.source else { return body };
            if instance.is_asynchronous() && !draft.schedule.attached_at(instance.stage, at).is_empty() {
                body.push(Stmt::Sync(Sync::AwaitProducts(prefetch.as_ref().map_or(0, |it| it.lag))));
            }
            draft.attach(instance.stage, at, body, &mut prefetch)
        });
        let mut nest = self.wrap(instance, position, body, tested);
        match (prefetch, nest.pop()) {
            (Some(prefetch), Some(Stmt::For(own))) => vec![prefetch.around(self, own)],
            (_, last) => nest.into_iter().chain(last).collect(),
        }
    }

    fn wrap(&self, instance: &Instance<'_>, position: usize, body: Vec<Stmt>, tested: Tested) -> Vec<Stmt> {
        let level = &instance.levels[position];
        let (Some(var), Some(kind)) = (level.var, level.kind) else { return body };
        let (end, guards) = instance.bounds(position, var, self.limit(var), tested);
        vec![Stmt::For(For { var, start: 0.into(), end, kind, body: Stmt::guarded(guards, body) })]
    }

    /// `body`, in the loops from `position` on that are not the reduction's.
    pub fn wrap_spatial(&self, instance: &Instance<'_>, position: usize, body: Vec<Stmt>) -> Vec<Stmt> {
        let spatial = (position..instance.levels.len()).filter(|&inner| !instance.levels[inner].reduces);
        let body = if position < instance.converged {
            Stmt::guarded(instance.postponed_conditions(Tested::Spatial), body)
        } else {
            body
        };
        spatial.rev().fold(body, |body, inner| self.wrap(instance, inner, body, Tested::Spatial))
    }

    pub fn wrap_fully(&self, (var, kind): (Var, LoopKind), body: Stmt) -> Stmt {
        Stmt::For(For { var, start: 0.into(), end: self.limit(var).clone(), kind, body: vec![body] })
    }

    fn start(&self, instance: &Instance<'_>, position: usize, destination: &Destination) -> Vec<Stmt> {
        let mut builder = Builder::default();
        let identity = instance.combiner.iter().flat_map(|combiner| &combiner.identity);
        let constant = |(access, &value)| builder.push(self.dtype(access), Kind::Constant(value));
        let values = destination.accesses.iter().zip(identity).map(constant).collect();
        let teamwork = if destination.depth > 0 { instance.teamwork } else { Teamwork::None };
        let block = Stmt::Block(Block { teamwork, ..block(instance, builder, values, &destination.accesses) });
        let all_partials =
            destination.partials.iter().rev().fold(block, |body, &partial| self.wrap_fully(partial, body));
        if destination.depth == 0 {
            return self.wrap_spatial(instance, position, vec![all_partials]);
        }
        // An accumulator has room for a full tile, so starting all of it needs no guards.
        vec![self.wrap_tile(instance, position, all_partials)]
    }

    /// `body`, in the loops from `position` on that are not the reduction's, without their tails cut off.
    pub fn wrap_tile(&self, instance: &Instance<'_>, position: usize, body: Stmt) -> Stmt {
        let spatial = instance.levels[position..].iter().filter(|level| !level.reduces);
        spatial.filter_map(|level| level.var.zip(level.kind)).rfold(body, |body, own| self.wrap_fully(own, body))
    }

    fn update(&self, instance: &Instance<'_>, destination: &Destination) -> Stmt {
        let mut builder = Builder::default();
        // A guarded product is still one multiply-add, whose result is dropped where a guard fails.
        let (guards, term) = if instance.sums_products && destination.started {
            instance.code.split_guards()
        } else {
            (Vec::new(), instance.code.clone())
        };
        let mut values = builder.splice(&term, |builder, node| builder.push(node.dtype, node.kind.clone()));
        if destination.started {
            let old = self.load(&mut builder, &destination.accesses);
            let product = &builder.node(values[0]).clone();
            values = match &product.kind {
                Kind::Apply(Op::Mul, factors) if instance.sums_products => {
                    vec![builder.apply(Op::Fma, product.dtype, &[factors[0], factors[1], old[0]])]
                }
                _ => combine(instance, &mut builder, &old, &values),
            };
            // An accumulator is stored without a mask, so lanes past the tail must keep what they have.
            let lane = destination.partials.last();
            let is_masked = |factor: &Value| match &term.nodes[factor.0].kind {
                Kind::Read(load) => instance
                    .lanes()
                    .is_some_and(|(lane, _)| load.indices.iter().any(|it| it.stride(lane).is_some_and(|it| it.is(1)))),
                _ => false,
            };
            // Masked loads give 0, and so does a product of them.
            let factors = term.nodes[term.results[0].0].operands();
            let lane =
                lane.filter(|_| !instance.sums_products || self.target.is_gpu() || !factors.iter().all(is_masked));
            let tails = instance.conditions.iter().filter(|it| lane.is_some_and(|&(lane, _)| it.uses(lane)));
            for condition in tails.chain(&guards) {
                let active = builder.push(DType::Bool, Kind::Holds(condition.clone()));
                for (value, &old) in values.iter_mut().zip(&old) {
                    *value = builder.apply(Op::Select, builder.node(old).dtype, &[active, *value, old]);
                }
            }
        }
        Stmt::Block(Block { teamwork: instance.teamwork, ..block(instance, builder, values, &destination.accesses) })
    }

    /// Writes the combination of `sources` to `destination`.
    pub fn merge(&self, instance: &Instance<'_>, sources: &[Vec<Access>], destination: &Destination) -> Stmt {
        let mut builder = Builder::default();
        let all = sources.iter().chain(destination.started.then_some(&destination.accesses));
        let mut tuples: Vec<Vec<Value>> = all.map(|accesses| self.load(&mut builder, accesses)).collect();
        while tuples.len() > 1 {
            let pair: Vec<_> = tuples.drain(..2).collect();
            tuples.push(combine(instance, &mut builder, &pair[0], &pair[1]));
        }
        Stmt::Block(block(instance, builder, tuples.remove(0), &destination.accesses))
    }

    pub fn dtype(&self, access: &Access) -> DType {
        self.buffers[access.buffer.0].dtype
    }

    pub fn load(&self, builder: &mut Builder<Access>, accesses: &[Access]) -> Vec<Value> {
        accesses.iter().map(|access| builder.push(self.dtype(access), Kind::Read(access.clone()))).collect()
    }
}

fn combine(instance: &Instance<'_>, builder: &mut Builder<Access>, first: &[Value], second: &[Value]) -> Vec<Value> {
    let Some(combiner) = instance.combiner else { unreachable!("only a reduction has values to combine") };
    let arguments = [first, second].concat();
    builder.splice(&combiner.code, |builder, node| match node.kind {
        Kind::Read(position) => arguments[position],
        _ => builder.push(node.dtype, node.kind.map_leaf(Index::clone, |_| unreachable!())),
    })
}

pub(super) fn block(instance: &Instance<'_>, builder: Builder<Access>, values: Vec<Value>, stores: &[Access]) -> Block {
    Block::new(builder.finish(values), stores.to_vec(), instance.owner)
}
