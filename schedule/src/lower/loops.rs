//! Builds the loops of one instance, with its accumulators.
//!
//! A destination is written plainly until a loop of the reduction is met. There it is set to the
//! identity, and from there on it is combined into. An accumulator is a fresh destination.

use tenweft_abi::DType;
use tenweft_te::ir::{Builder, Index, Kind, Op, Value, Var};

use super::draft::Draft;
use super::instance::Instance;
use super::ir::{Access, Block, For, LoopKind, Stmt};
use crate::Scope;

/// Where an iteration's results go.
#[derive(Clone)]
struct Destination {
    accesses: Vec<Access>,
    /// It holds a partial result, which new values are combined with.
    started: bool,
    /// The number of accumulators around it.
    depth: usize,
    /// The loops of the reduction that have partial results of their own: the lanes, and the vectors if they are written out.
    partials: Vec<(Var, LoopKind)>,
}

impl<'a> Draft<'a> {
    /// The loops that compute `instance` into `accesses`.
    pub fn loops(&mut self, instance: &Instance<'a>, accesses: Vec<Access>) -> Vec<Stmt> {
        let destination = Destination { accesses, started: false, depth: 0, partials: Vec::new() };
        let body = self.within(&instance.grid, |draft| draft.descend(instance, 0, &destination));
        Stmt::guarded(instance.outer_conditions(), body)
    }

    fn descend(&mut self, instance: &Instance<'a>, position: usize, destination: &Destination) -> Vec<Stmt> {
        if let Some(&(_, scope)) = instance.accumulators.get(destination.depth).filter(|(start, _)| *start == position)
        {
            return self.accumulate(instance, position, scope, destination);
        }
        if !destination.started && instance.levels.get(position).is_some_and(|it| it.reduces && it.var.is_some()) {
            let mut body = self.start(instance, position, destination);
            body.extend(self.descend(instance, position, &Destination { started: true, ..destination.clone() }));
            return body;
        }
        let body = self.level(instance, position, destination);
        let Some(control) = instance.control.as_ref().filter(|control| control.position == position) else {
            return body;
        };
        let from = self.buffer("from_data".to_owned(), DType::I64, Vec::new(), false);
        let computed = Block {
            code: control.code.clone(),
            stores: vec![Access::new(from, Vec::new())],
            lanes: None,
            owner: instance.owner,
        };
        let body = [Stmt::Block(computed), Stmt::Define { var: control.var, from }].into_iter().chain(body).collect();
        vec![Stmt::Allocate { buffers: vec![from], body }]
    }

    /// The loop at `position`, with all that is inside it.
    fn level(&mut self, instance: &Instance<'a>, position: usize, destination: &Destination) -> Vec<Stmt> {
        let Some(level) = instance.levels.get(position) else { return vec![self.update(instance, destination)] };
        let own = level.var.filter(|_| level.kind.is_some());
        let body = self.within(own.as_slice(), |draft| {
            let mut body = draft.descend(instance, position + 1, destination);
            if position + 1 == instance.converged {
                body = Stmt::guarded(instance.postponed_conditions(), body);
            }
            level.source.into_iter().fold(body, |body, at| draft.attach(instance.stage, at, body))
        });
        self.wrap(instance, position, body)
    }

    fn wrap(&self, instance: &Instance<'_>, position: usize, body: Vec<Stmt>) -> Vec<Stmt> {
        let level = &instance.levels[position];
        let (Some(var), Some(kind)) = (level.var, level.kind) else { return body };
        let (end, guards) = instance.bounds(position, var, self.limit(var));
        vec![Stmt::For(For { var, start: 0.into(), end, kind, body: Stmt::guarded(guards, body) })]
    }

    /// `body`, in the loops from `position` on that are not the reduction's.
    fn wrap_spatial(&self, instance: &Instance<'_>, position: usize, body: Vec<Stmt>) -> Vec<Stmt> {
        let spatial = (position..instance.levels.len()).filter(|&inner| !instance.levels[inner].reduces);
        let body =
            if position < instance.converged { Stmt::guarded(instance.postponed_conditions(), body) } else { body };
        spatial.rev().fold(body, |body, inner| self.wrap(instance, inner, body))
    }

    fn wrap_fully(&self, (var, kind): (Var, LoopKind), body: Stmt) -> Stmt {
        Stmt::For(For { var, start: 0.into(), end: self.limit(var).clone(), kind, body: vec![body] })
    }

    fn start(&self, instance: &Instance<'_>, position: usize, destination: &Destination) -> Vec<Stmt> {
        let mut builder = Builder::default();
        let identity = instance.combiner.iter().flat_map(|combiner| &combiner.identity);
        let constant = |(access, &value)| builder.push(self.dtype(access), Kind::Constant(value));
        let values = destination.accesses.iter().zip(identity).map(constant).collect();
        let block = block(instance, builder, values, &destination.accesses);
        let all_partials =
            destination.partials.iter().rev().fold(block, |body, &partial| self.wrap_fully(partial, body));
        if destination.depth == 0 {
            return self.wrap_spatial(instance, position, vec![all_partials]);
        }
        // An accumulator has room for a full tile, so starting all of it needs no guards.
        let spatial = instance.levels[position..].iter().filter(|level| !level.reduces);
        vec![
            spatial
                .filter_map(|level| level.var.zip(level.kind))
                .rfold(all_partials, |body, own| self.wrap_fully(own, body)),
        ]
    }

    fn update(&self, instance: &Instance<'_>, destination: &Destination) -> Stmt {
        let mut builder = Builder::default();
        let mut values = builder.splice(&instance.code, |builder, node| builder.push(node.dtype, node.kind.clone()));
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
            for condition in instance.conditions.iter().filter(|it| lane.is_some_and(|&(lane, _)| it.uses(lane))) {
                let active = builder.push(DType::Bool, Kind::Holds(condition.clone()));
                for (value, &old) in values.iter_mut().zip(&old) {
                    *value = builder.apply(Op::Select, builder.node(old).dtype, &[active, *value, old]);
                }
            }
        }
        block(instance, builder, values, &destination.accesses)
    }

    fn accumulate(&mut self, instance: &Instance<'a>, position: usize, scope: Scope, outer: &Destination) -> Vec<Stmt> {
        let is_innermost = outer.depth + 1 == instance.accumulators.len();
        let vector_start = (is_innermost && instance.reduces_lanes()).then(|| instance.levels.len() - 2);
        // In shared memory, each thread has a part of its own.
        let mut dimensions: Vec<Var> =
            self.threads.into_iter().rev().flatten().filter(|_| scope == Scope::Shared).collect();
        let mut partials = Vec::new();
        for (inner, level) in instance.levels.iter().enumerate().skip(position) {
            let (Some(var), Some(kind)) = (level.var, level.kind) else { continue };
            let is_partial = vector_start.is_some_and(|start| inner >= start) && kind != LoopKind::Serial;
            dimensions.extend((is_partial || !level.reduces).then_some(var));
            partials.extend(is_partial.then_some((var, kind)));
        }
        let accesses = self.scratch_like(outer, "tile", &dimensions);
        let is_shared = scope == Scope::Shared && self.target.is_gpu();
        accesses.iter().for_each(|access| self.buffers[access.buffer.0].is_shared = is_shared);
        let inner = Destination { accesses, started: false, depth: outer.depth + 1, partials };
        let mut body = self.descend(instance, position, &inner);
        let write_back = if inner.partials.is_empty() {
            self.merge(instance, std::slice::from_ref(&inner.accesses), outer)
        } else {
            self.fold_lanes(instance, &inner, outer)
        };
        body.extend(self.wrap_spatial(instance, position, vec![write_back]));
        vec![Stmt::Allocate { buffers: inner.accesses.iter().map(|access| access.buffer).collect(), body }]
    }

    /// A new buffer for each of a destination's, indexed by `dimensions`.
    fn scratch_like(&mut self, destination: &Destination, suffix: &str, dimensions: &[Var]) -> Vec<Access> {
        let shape: Vec<Index> = dimensions.iter().map(|&var| self.limit(var).greater(1)).collect();
        let like = |access: &Access| {
            let original = &self.buffers[access.buffer.0];
            let name = format!("{}_{suffix}", original.name.0.trim_end_matches("_tile"));
            let buffer = self.buffer(name, original.dtype, shape.clone(), true);
            Access::new(buffer, dimensions.iter().map(|&var| var.into()).collect())
        };
        destination.accesses.iter().map(like).collect()
    }

    /// Combines the partial results of all vectors, and then halves of the vector until one is left.
    fn fold_lanes(&mut self, instance: &Instance<'_>, partial: &Destination, outer: &Destination) -> Stmt {
        let at = |accesses: &[Access], var: Var, value: Index| -> Vec<Access> {
            let moved = |access: &Access| {
                Access::new(access.buffer, access.indices.iter().map(|it| it.with(var, &value)).collect())
            };
            accesses.iter().map(moved).collect()
        };
        let fresh = |accesses| Destination { accesses, started: false, depth: 0, partials: Vec::new() };
        let Some((lane, mut width)) = instance.lanes() else {
            unreachable!("only a vectorized loop has partial results")
        };
        let halves = self.scratch_like(partial, "lanes", &[lane]);
        let vectors = match partial.partials[0] {
            (var, LoopKind::Unrolled(count)) => {
                (0..count).map(|vector| at(&partial.accesses, var, vector.into())).collect()
            }
            _ => vec![partial.accesses.clone()],
        };
        let mut body = vec![
            self.wrap_fully((lane, LoopKind::Lanes(width)), self.merge(instance, &vectors, &fresh(halves.clone()))),
        ];
        while width > 2 {
            width /= 2;
            let var = self.var("lane", width.into());
            let pair = [at(&halves, lane, var.into()), at(&halves, lane, Index::from(var) + width)];
            body.push(
                self.wrap_fully((var, LoopKind::Lanes(width)), self.merge(instance, &pair, &fresh(pair[0].clone()))),
            );
        }
        body.push(self.merge(instance, &[at(&halves, lane, 0.into()), at(&halves, lane, 1.into())], outer));
        Stmt::Allocate { buffers: halves.iter().map(|access| access.buffer).collect(), body }
    }

    /// Writes the combination of `sources` to `destination`.
    fn merge(&self, instance: &Instance<'_>, sources: &[Vec<Access>], destination: &Destination) -> Stmt {
        let mut builder = Builder::default();
        let all = sources.iter().chain(destination.started.then_some(&destination.accesses));
        let mut tuples: Vec<Vec<Value>> = all.map(|accesses| self.load(&mut builder, accesses)).collect();
        while tuples.len() > 1 {
            let pair: Vec<_> = tuples.drain(..2).collect();
            tuples.push(combine(instance, &mut builder, &pair[0], &pair[1]));
        }
        block(instance, builder, tuples.remove(0), &destination.accesses)
    }

    fn dtype(&self, access: &Access) -> DType {
        self.buffers[access.buffer.0].dtype
    }

    fn load(&self, builder: &mut Builder<Access>, accesses: &[Access]) -> Vec<Value> {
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

fn block(instance: &Instance<'_>, builder: Builder<Access>, values: Vec<Value>, stores: &[Access]) -> Stmt {
    Stmt::Block(Block { code: builder.finish(values), stores: stores.to_vec(), lanes: None, owner: instance.owner })
}
