//! Combines the partial results of the threads that share a reduction, into the first of them.

use tenweft_te::ir::{Builder, Index, Var};

use super::draft::Draft;
use super::instance::Instance;
use super::ir::{Access, Block, For, LoopKind, Stmt, Teamwork};
use super::loops::{Destination, block};

/// One thread collects up to twice this many results. More take another round, which costs a barrier.
const FAN_IN: usize = 16;

impl Draft<'_> {
    /// `own` is each thread's accumulator, which starts at `position`. All of the block's threads must run the result.
    pub fn combine_threads(
        &mut self,
        instance: &Instance<'_>,
        position: usize,
        own: &[Access],
        thread: Var,
    ) -> Vec<Stmt> {
        let width = self.limit(thread).constant() as usize;
        // Only neighbours along x are in one warp.
        let is_along_warps = self.threads[0] == Some(thread) && width.is_power_of_two();
        let mut done = if is_along_warps { width.min(self.target.limits().warp) } else { 1 };
        let total = Destination { started: true, ..Destination::fresh(own.to_vec()) };
        let mut body = Vec::new();
        if done > 1 {
            body.push(self.shuffle(instance, position, &total, done));
        }
        while done < width {
            let has_more_rounds = width > 2 * FAN_IN * done && width.is_multiple_of(FAN_IN * done);
            let span = if has_more_rounds { FAN_IN * done } else { width };
            body.push(self.gather(instance, position, &total, thread, [done, span]));
            done = span;
        }
        body
    }

    /// Leaves the combination of each `count` neighbours in the first.
    fn shuffle(&mut self, instance: &Instance<'_>, position: usize, total: &Destination, count: usize) -> Stmt {
        let other = self.scratch_like(total, "other", &[]);
        let round = |distance: usize| {
            let mut builder = Builder::default();
            let values = self.load(&mut builder, &total.accesses);
            let exchange = Block { teamwork: Teamwork::Shuffle(distance), ..block(instance, builder, values, &other) };
            [Stmt::Block(exchange), self.merge(instance, std::slice::from_ref(&other), total)]
        };
        let rounds = (0..count.ilog2()).flat_map(|power| round(1 << power)).collect();
        let rounds = Stmt::Allocate { buffers: other.iter().map(|access| access.buffer).collect(), body: rounds };
        let spatial = instance.levels[position..].iter().filter(|level| !level.reduces);
        // A vector is exchanged one lane at a time.
        let scalar = |kind| if let LoopKind::Lanes(count) = kind { LoopKind::Unrolled(count) } else { kind };
        let loops = spatial.filter_map(|level| level.var.zip(level.kind.map(scalar)));
        loops.rfold(rounds, |body, own| self.wrap_fully(own, body))
    }

    /// Hands the result of every `step`th thread to the first of each `span`, through shared memory.
    fn gather(
        &mut self,
        instance: &Instance<'_>,
        position: usize,
        total: &Destination,
        thread: Var,
        [step, span]: [usize; 2],
    ) -> Stmt {
        let groups = self.limit(thread).floor_div(step);
        let group = self.var("group", groups.clone());
        let elements = total.accesses[0].indices.iter().filter_map(Index::as_var);
        let threads = self.threads.into_iter().rev().flatten().map(|own| if own == thread { group } else { own });
        let slots = self.scratch_like(total, "threads", &elements.chain(threads).collect::<Vec<_>>());
        for slot in &slots {
            (self.buffers[slot.buffer.0].is_shared, self.buffers[slot.buffer.0].padded) = (true, false);
        }
        let at = |value: Index| -> Vec<Access> {
            let moved = |slot: &Access| slot.indices.iter().map(|index| index.with(group, &value)).collect();
            slots.iter().map(|slot| Access::new(slot.buffer, moved(slot))).collect()
        };
        let thread = Index::from(thread);
        let publish = self.merge(
            instance,
            std::slice::from_ref(&total.accesses),
            &Destination::fresh(at(thread.floor_div(step))),
        );
        let is_last_round = groups.is((span / step) as i128);
        let first = if is_last_round { 0.into() } else { thread.floor_div(step) };
        let collect =
            self.wrap_tile(instance, position, self.merge(instance, &[at(first + Index::from(group) + 1)], total));
        let collect = Stmt::For(For {
            var: group,
            start: 0.into(),
            end: (span / step - 1).into(),
            kind: LoopKind::Serial,
            body: vec![collect],
        });
        let body = [
            Stmt::guarded([-thread.floor_mod(step)], vec![self.wrap_tile(instance, position, publish)]),
            vec![Stmt::BARRIER],
            Stmt::guarded([if is_last_round { -thread } else { -thread.floor_mod(span) }], vec![collect]),
            vec![Stmt::BARRIER],
        ];
        Stmt::Allocate { buffers: slots.iter().map(|slot| slot.buffer).collect(), body: body.concat() }
    }
}
