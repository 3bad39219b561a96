//! The pass `specialize`: rewrites each statement for what is known at its place.
//!
//! Conditions that are decided vanish, unrolled loops are written out, and loops over lanes become vector blocks. Where a
//! condition would make a tile full or remove a guard, the code gets a version for each outcome ([`versions`]). A loop that
//! only chooses between versions is then cut in two:
//!
//! ```text
//! for i in 0..3:                                          for i in 0..2:
//!   for lane in 0..min(8, 20 - 8 * i), as 8 lanes:          y[8 * i + lane] = ...  for lane in 8 lanes
//!     y[8 * i + lane] = ...                               for i in 2..3:
//!                                                           y[8 * i + lane if 8 * i + lane < 20] = ...  for lane in 8 lanes
//! ```

mod interleave;
mod tiles;
mod versions;

use tenweft_abi::{Result, Scalar, Target};
use tenweft_te::ir::{Facts, Index, Int, Kind, Var};

use crate::lower::ir::{Access, Axis, Block, Buffer, For, If, Kernel, LoopKind, Stmt};

/// A loop is not unrolled into more values than this, since the C compiler's time grows faster than the code.
const MAX_UNROLLED_SIZE: usize = 4096;

pub(crate) fn run(kernel: &mut Kernel, target: &Target) -> Result<()> {
    let context = Context {
        buffers: &kernel.buffers,
        target,
        facts: kernel.facts(),
        unrolled: Vec::new(),
        is_unrolled: false,
        chosen: Vec::new(),
    };
    kernel.body = context.body(&kernel.body);
    Ok(())
}

/// What is known at one place in the kernel.
#[derive(Clone)]
struct Context<'a> {
    buffers: &'a [Buffer],
    target: &'a Target,
    facts: Facts,
    /// The variable of each enclosing unrolled loop, and its value in this iteration.
    unrolled: Vec<(Var, usize)>,
    /// Whether an enclosing loop is written out, here or by a GPU's compiler.
    is_unrolled: bool,
    /// The conditions that the enclosing versions were made for.
    chosen: Vec<Index>,
}

impl Context<'_> {
    fn with_facts(&self, facts: Facts) -> Self {
        Self { facts, unrolled: self.unrolled.clone(), chosen: self.chosen.clone(), ..*self }
    }

    /// `index`, with the values of the enclosing unrolled loops in place of their variables.
    fn in_this_iteration(&self, index: &Index) -> Index {
        index.substitute(|var| {
            self.unrolled.iter().find(|(unrolled, _)| *unrolled == var).map(|&(_, value)| value.into())
        })
    }

    fn body(&self, body: &[Stmt]) -> Vec<Stmt> {
        body.iter().flat_map(|stmt| self.versioned(stmt)).collect()
    }

    /// Specializes `stmt`, once for each outcome of the conditions that are worth versions.
    fn versioned(&self, stmt: &Stmt) -> Vec<Stmt> {
        // Versions inside an unrolled loop would be made again for each iteration.
        if self.is_unrolled {
            return self.stmt(stmt);
        }
        let Some(condition) = versions::choose(stmt, &self.facts, &self.chosen) else { return self.stmt(stmt) };
        let version = |outcome: &Index| {
            let mut context = self.with_facts(self.facts.given(outcome));
            context.chosen.push(condition.clone());
            context.versioned(stmt)
        };
        let then = version(&condition);
        let otherwise = version(&condition.complement());
        branch(condition, then, otherwise)
    }

    fn stmt(&self, stmt: &Stmt) -> Vec<Stmt> {
        match stmt {
            Stmt::For(for_loop) => {
                let end = self.facts.resolve(&self.in_this_iteration(&for_loop.end));
                if self.facts.proves(&-&end) {
                    return Vec::new();
                }
                match for_loop.kind {
                    LoopKind::Lanes(count) => {
                        self.guarded(&end - 1, &|context| context.vectorize(for_loop, &end, count))
                    }
                    LoopKind::Tensorized(_) => self.tensorize(for_loop),
                    LoopKind::Registers(count) => self.over_registers(for_loop, &end, count),
                    LoopKind::Unrolled(count) if versions::size(stmt) <= MAX_UNROLLED_SIZE => {
                        self.unroll(for_loop, &end, count)
                    }
                    _ => {
                        let body = self.with_facts(self.facts.within(for_loop.var, &end)).body(&for_loop.body);
                        self.cut(for_loop.var, 0.into(), end, body)
                    }
                }
            }
            Stmt::If(If { condition, then, .. }) => {
                self.guarded(self.in_this_iteration(condition), &|context| context.body(then))
            }
            Stmt::Allocate(allocate) => {
                let body = self.body(&allocate.body);
                if body.is_empty() { body } else { vec![Stmt::allocate(allocate.buffers.clone(), body)] }
            }
            Stmt::Block(block) => vec![Stmt::Block(self.scalar_block(block))],
            Stmt::Call(call) => {
                let simplify = |index: &Index| self.facts.simplify(&self.in_this_iteration(index));
                vec![Stmt::Call(call.map(simplify, |access| access.map(simplify)))]
            }
            _ => vec![stmt.clone()],
        }
    }

    /// The statements that `body` makes, to be run where `condition` holds.
    fn guarded(&self, condition: Index, body: &dyn Fn(&Self) -> Vec<Stmt>) -> Vec<Stmt> {
        let condition = self.facts.simplify(&condition);
        match self.facts.decide(&condition) {
            Some(true) => body(self),
            Some(false) => Vec::new(),
            None => {
                let then = body(&self.with_facts(self.facts.given(&condition)));
                let undecided = condition.conjuncts().into_iter().filter(|part| !self.facts.proves(part));
                branch(undecided.reduce(|a, b| a.lesser(b)).unwrap_or(condition), then, Vec::new())
            }
        }
    }

    /// Writes out `count` iterations, each of which runs if it is before `end`.
    fn unroll(&self, for_loop: &For, end: &Index, count: usize) -> Vec<Stmt> {
        let mut iterations = Vec::new();
        for value in 0..count {
            let mut context = Self { is_unrolled: true, ..self.clone() };
            context.unrolled.push((for_loop.var, value));
            iterations.extend(context.guarded(end - 1 - value, &|context| context.body(&for_loop.body)));
        }
        if self.target.is_gpu() { iterations } else { interleave::join(iterations) }
    }

    /// Keeps the loop whole, and its body in one version, since each version would be written out for each iteration.
    fn over_registers(&self, for_loop: &For, end: &Index, count: usize) -> Vec<Stmt> {
        if count == 1 {
            return self.unroll(for_loop, end, count);
        }
        let inside = Self { is_unrolled: true, ..self.with_facts(self.facts.within(for_loop.var, end)) };
        let body = inside.body(&for_loop.body);
        if body.is_empty() { body } else { vec![Stmt::For(For::new(for_loop.var, end.clone(), for_loop.kind, body))] }
    }

    /// A serial loop, or several if all that `body` does is to choose by the loop's variable.
    fn cut(&self, var: Var, start: Index, end: Index, mut body: Vec<Stmt>) -> Vec<Stmt> {
        let start = self.facts.resolve(&start);
        let end = self.facts.resolve(&end);
        if body.is_empty() || self.facts.proves(&(&start - &end)) {
            return Vec::new();
        }
        if let [Stmt::If(If { condition, then, otherwise, .. })] = &mut body[..]
            && let Some(stride) = condition.stride(var).and_then(|stride| stride.as_constant())
            && stride != 0
        {
            let turn = turning_point(condition, var, stride);
            let (early, late) = if stride > 0 { (otherwise, then) } else { (then, otherwise) };
            let mut loops = self.cut(var, start.clone(), end.lesser(&turn), std::mem::take(early));
            loops.extend(self.cut(var, start.greater(turn), end, std::mem::take(late)));
            return loops;
        }
        vec![Stmt::For(For { start, ..For::new(var, end, LoopKind::Serial, body) })]
    }

    /// Makes a loop over lanes one block. The loop's end, and the conditions inside the loop, become masks.
    fn vectorize(&self, for_loop: &For, end: &Index, count: usize) -> Vec<Stmt> {
        let lane = for_loop.var;
        let mut masks = (end - 1 - lane).conjuncts();
        let mut body = &for_loop.body[..];
        while let [Stmt::If(guard)] = body {
            masks.push(self.in_this_iteration(&guard.condition));
            body = &guard.then;
        }
        let [Stmt::Block(block)] = body else { unreachable!("nothing is computed at a vectorized loop") };

        let all_lanes = self.with_facts(self.facts.within(lane, &count.into()));
        masks = masks.iter().map(|mask| all_lanes.facts.simplify(mask)).collect();
        masks.retain(|mask| !all_lanes.facts.proves(mask));
        let mut active = all_lanes.facts.clone();
        for mask in &masks {
            active.assume(mask);
        }
        let mut block = all_lanes.block(block, &active, &masks);

        // If only the end masks lanes then the first lane is active, so a load that is the same in every lane needs no mask.
        if matches!(for_loop.body[..], [Stmt::Block(_)]) {
            let unmask = |load: &Access| Kind::Read(unmasked_if_uniform(load, lane, &masks));
            block.code = block.code.map(|leaf| leaf.map_leaf(Index::clone, unmask));
        }
        vec![Stmt::Block(Block { lanes: Some(Axis { var: lane, count }), ..block })]
    }

    fn scalar_block(&self, block: &Block) -> Block {
        let Some(matrix) = block.teamwork.matrix() else { return self.block(block, &self.facts, &[]) };
        let mut facts = self.facts.clone();
        for axis in matrix.axes() {
            axis.declare(&mut facts);
        }
        self.block(block, &facts, &[])
    }

    /// Simplifies a block. `active` is what is known where the `masks` hold, which is all that matters for an access.
    fn block(&self, block: &Block, active: &Facts, masks: &[Index]) -> Block {
        let load = |load: &Access| self.access(load, active, masks).map_or(Kind::Constant(Scalar::Int(0)), Kind::Read);
        let code = block.code.map(|leaf| {
            let leaf = leaf.map_leaf(|index| self.facts.simplify(&self.in_this_iteration(index)), load);
            if let Kind::Holds(condition) = &leaf
                && let Some(holds) = self.facts.decide(condition)
            {
                return Kind::Constant(holds.into());
            }
            leaf
        });
        let stores = block.stores.iter().filter_map(|store| self.access(store, active, masks)).collect();
        Block { code, stores, ..*block }
    }

    /// Adds the `masks` to an access's checks, and drops the checks that hold. Returns `None` if a check is certain to fail.
    fn access(&self, access: &Access, active: &Facts, masks: &[Index]) -> Option<Access> {
        let mut checks = if self.buffers[access.buffer.0].padded { Vec::new() } else { masks.to_vec() };
        for check in &access.checks {
            for part in active.simplify(&self.in_this_iteration(check)).conjuncts() {
                match active.decide(&part) {
                    Some(true) => {}
                    Some(false) => return None,
                    None => checks.push(part),
                }
            }
        }
        let offset = active.simplify(&self.in_this_iteration(access.offset()));
        Some(Access { buffer: access.buffer, indices: vec![offset], checks })
    }
}

/// The first value of `var` at which `condition` has the other outcome. It changes by `stride` in each step.
fn turning_point(condition: &Index, var: Var, stride: Int) -> Index {
    let at_zero = condition.with(var, 0);
    if stride > 0 { (-at_zero).ceil_div(stride) } else { at_zero.floor_div(-stride) + 1 }
}

/// `load` without the `masks`, if nothing else in it depends on the `lane`.
fn unmasked_if_uniform(load: &Access, lane: Var, masks: &[Index]) -> Access {
    let mut unmasked = load.clone();
    unmasked.checks.retain(|check| !masks.contains(check));
    if unmasked.indices_and_checks().any(|index| index.uses(lane)) { load.clone() } else { unmasked }
}

fn branch(condition: Index, then: Vec<Stmt>, otherwise: Vec<Stmt>) -> Vec<Stmt> {
    if then == otherwise { then } else { vec![Stmt::branch(condition, then, otherwise)] }
}
