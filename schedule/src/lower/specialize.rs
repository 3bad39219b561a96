//! Specializes a kernel to what is known at each place in it.
//!
//! Conditions that are decided vanish, unrolled loops are written out, and loops over lanes become
//! vector blocks. Where a condition would fix a tile's size or remove a guard, the code gets one
//! version for each outcome, and a loop that only chooses between versions is cut in two.

use tenweft_abi::{Scalar, Target};
use tenweft_te::ir::{Facts, Index, Kind, Var};

use super::ir::{Access, Block, Buffer, For, Kernel, LoopKind, Stmt, Teamwork};
use super::{interleave, versions};

/// A loop is not unrolled into more values than this: the C compiler's time grows faster than the code.
const MAX_UNROLLED_SIZE: usize = 4096;

pub(super) fn kernel(kernel: Kernel, target: &Target) -> Kernel {
    let mut facts = Facts::default();
    kernel.grid.iter().for_each(|(var, extent)| facts.declare(*var, &0.into(), extent));
    kernel.threads.iter().flatten().for_each(|&(var, count)| facts.declare(var, &0.into(), &count.into()));
    let place = Place { buffers: &kernel.buffers, target, facts, unrolled: Vec::new(), chosen: Vec::new() };
    Kernel { body: place.body(&kernel.body), ..kernel.clone() }
}

#[derive(Clone)]
struct Place<'a> {
    buffers: &'a [Buffer],
    target: &'a Target,
    facts: Facts,
    /// The values of the unrolled loops around it.
    unrolled: Vec<(Var, usize)>,
    /// The conditions that the versions around it were made for.
    chosen: Vec<Index>,
}

impl Place<'_> {
    fn bound(&self, index: &Index) -> Index {
        index.substitute(|var| self.unrolled.iter().find(|(own, _)| *own == var).map(|&(_, value)| value.into()))
    }

    fn given(&self, condition: &Index) -> Self {
        Self { facts: self.facts.given(condition), ..self.clone() }
    }

    fn body(&self, body: &[Stmt]) -> Vec<Stmt> {
        body.iter().flat_map(|stmt| self.versioned(stmt)).collect()
    }

    fn versioned(&self, stmt: &Stmt) -> Vec<Stmt> {
        let condition = self.unrolled.is_empty().then(|| versions::choose(stmt, &self.facts, &self.chosen)).flatten();
        let Some(condition) = condition else { return self.stmt(stmt) };
        let version = |known: &Index| {
            let mut place = self.given(known);
            place.chosen.push(condition.clone());
            place.versioned(stmt)
        };
        branch(version(&condition), version(&condition.negated()), condition)
    }

    fn stmt(&self, stmt: &Stmt) -> Vec<Stmt> {
        match stmt {
            Stmt::For(own) => {
                let end = self.facts.resolve(&self.bound(&own.end));
                match own.kind {
                    _ if self.facts.proves(&-&end) => Vec::new(),
                    LoopKind::Lanes(count) => self.guarded(&end - 1, &|place| place.vector(own, &end, count)),
                    LoopKind::Unrolled(count) if versions::size(stmt) <= MAX_UNROLLED_SIZE => {
                        let iteration = |value: usize| {
                            let mut place = self.clone();
                            place.unrolled.push((own.var, value));
                            place.guarded(&end - 1 - value, &|place| place.body(&own.body))
                        };
                        let iterations = (0..count).flat_map(iteration).collect();
                        if self.target.is_gpu() { iterations } else { interleave::joined(iterations) }
                    }
                    _ => {
                        let inside = Self { facts: self.facts.within(own.var, &end), ..self.clone() };
                        self.cut(own.var, 0.into(), end, inside.body(&own.body))
                    }
                }
            }
            Stmt::If { condition, then, .. } => self.guarded(self.bound(condition), &|place| place.body(then)),
            Stmt::Allocate { buffers, body } => match self.body(body) {
                body if body.is_empty() => body,
                body => vec![Stmt::Allocate { buffers: buffers.clone(), body }],
            },
            Stmt::Define { .. } | Stmt::Sync(_) => vec![stmt.clone()],
            Stmt::Block(block @ Block { teamwork: Teamwork::Matrix(matrix), .. }) => {
                let facts = matrix
                    .axes()
                    .iter()
                    .fold(self.facts.clone(), |facts, axis| facts.within(axis.var, &axis.count.into()));
                vec![Stmt::Block(self.block(block, &facts, &[]))]
            }
            Stmt::Block(block) => vec![Stmt::Block(self.block(block, &self.facts, &[]))],
        }
    }

    /// `body`, where `condition` holds.
    fn guarded(&self, condition: Index, body: &dyn Fn(&Self) -> Vec<Stmt>) -> Vec<Stmt> {
        let condition = self.facts.simplify(&condition);
        match self.facts.decide(&condition) {
            Some(true) => body(self),
            Some(false) => Vec::new(),
            None => {
                let then = body(&self.given(&condition));
                let open = condition.conjuncts().into_iter().filter(|part| !self.facts.proves(part));
                branch(then, Vec::new(), open.reduce(|a, b| a.lesser(b)).unwrap_or(condition))
            }
        }
    }

    /// A loop, or two if all that it does is to choose by its own variable.
    fn cut(&self, var: Var, start: Index, end: Index, mut body: Vec<Stmt>) -> Vec<Stmt> {
        let (start, end) = (self.facts.resolve(&start), self.facts.resolve(&end));
        if body.is_empty() || self.facts.proves(&(&start - &end)) {
            return Vec::new();
        }
        if let [Stmt::If { condition, then, otherwise }] = &mut body[..]
            && let Some(stride) = condition.stride(var).and_then(|it| it.as_constant()).filter(|&stride| stride != 0)
        {
            let (rest, then, otherwise) = (condition.with(var, 0), std::mem::take(then), std::mem::take(otherwise));
            let (turn, early, late) = if stride > 0 {
                ((-rest).ceil_div(stride), otherwise, then)
            } else {
                (rest.floor_div(-stride) + 1, then, otherwise)
            };
            let mut loops = self.cut(var, start.clone(), end.lesser(&turn), early);
            loops.extend(self.cut(var, start.greater(turn), end, late));
            return loops;
        }
        vec![Stmt::For(For { var, start, end, kind: LoopKind::Serial, body })]
    }

    /// A loop over lanes as one block. Its end, and the conditions inside it, become masks.
    fn vector(&self, own: &For, end: &Index, count: usize) -> Vec<Stmt> {
        let (mut masks, mut body) = ((end - 1 - own.var).conjuncts(), &own.body[..]);
        while let [Stmt::If { condition, then, .. }] = body {
            masks.push(self.bound(condition));
            body = then;
        }
        let [Stmt::Block(block)] = body else { unreachable!("nothing is computed at a vectorized loop") };
        let all_lanes = Self { facts: self.facts.within(own.var, &count.into()), ..self.clone() };
        masks = masks.iter().map(|mask| all_lanes.facts.simplify(mask)).collect();
        masks.retain(|mask| !all_lanes.facts.proves(mask));
        let active = masks.iter().fold(all_lanes.facts.clone(), |facts, mask| facts.given(mask));
        let mut block = all_lanes.block(block, &active, &masks);
        // The first lane is active, so a load that is the same in every lane needs no mask for the end.
        if matches!(own.body[..], [Stmt::Block(_)]) {
            let unmasked = |load: &Access| {
                let mut load = load.clone();
                let is_uniform = !load.offset().uses(own.var)
                    && load.checks.iter().all(|it| masks.contains(it) || !it.uses(own.var));
                load.checks.retain(|check| !is_uniform || !masks.contains(check));
                Kind::Read(load)
            };
            block.code = block.code.map(|leaf| leaf.map_leaf(Index::clone, unmasked));
        }
        vec![Stmt::Block(Block { lanes: Some((own.var, count)), ..block })]
    }

    /// `active` holds where the `masks` do, which is all that matters for an access.
    fn block(&self, block: &Block, active: &Facts, masks: &[Index]) -> Block {
        let access = |access: &Access| {
            let mut checks = if self.buffers[access.buffer.0].padded { Vec::new() } else { masks.to_vec() };
            for check in access.checks.iter().flat_map(|check| active.simplify(&self.bound(check)).conjuncts()) {
                match active.decide(&check) {
                    Some(true) => {}
                    Some(false) => return None,
                    None => checks.push(check),
                }
            }
            Some(Access { buffer: access.buffer, indices: vec![active.simplify(&self.bound(access.offset()))], checks })
        };
        let code = block.code.map(|leaf| {
            let load = |load: &Access| access(load).map_or(Kind::Constant(Scalar::Int(0)), Kind::Read);
            match leaf.map_leaf(|index| self.facts.simplify(&self.bound(index)), load) {
                Kind::Holds(condition) => {
                    self.facts.decide(&condition).map_or(Kind::Holds(condition), |holds| Kind::Constant(holds.into()))
                }
                other => other,
            }
        });
        Block { code, stores: block.stores.iter().filter_map(access).collect(), ..*block }
    }
}

fn branch(then: Vec<Stmt>, otherwise: Vec<Stmt>, condition: Index) -> Vec<Stmt> {
    if then == otherwise { then } else { vec![Stmt::If { condition, then, otherwise }] }
}
