//! Accumulators: buffers in which an instance's results gather, and the write-back from them.

use tenweft_te::ir::{Index, Var};

use super::draft::Draft;
use super::instance::Instance;
use super::ir::{Access, LoopKind, Stmt, Teamwork};
use super::loops::Destination;
use crate::Scope;

impl<'a> Draft<'a> {
    /// The loops from `position` on, into a new accumulator, and then its write-back to `outer`.
    pub fn accumulate(
        &mut self,
        instance: &Instance<'a>,
        position: usize,
        scope: Scope,
        outer: &Destination,
    ) -> Vec<Stmt> {
        let tile = self.new_tile(instance, position, scope, outer);
        let mut body = self.descend(instance, position, &tile);
        body.extend(self.write_back(instance, position, &tile, outer));
        vec![Stmt::Allocate { buffers: tile.accesses.iter().map(|access| access.buffer).collect(), body }]
    }

    /// An accumulator with room for what the loops from `position` on compute.
    pub fn new_tile(
        &mut self,
        instance: &Instance<'a>,
        position: usize,
        scope: Scope,
        outer: &Destination,
    ) -> Destination {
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
        if let Teamwork::Matrix(matrix) = instance.teamwork {
            dimensions.extend([matrix.rows.var, matrix.columns.var]);
        }
        let accesses = self.scratch_like(outer, "tile", &dimensions);
        let is_shared = scope == Scope::Shared && self.target.is_gpu();
        accesses.iter().for_each(|access| self.buffers[access.buffer.0].is_shared = is_shared);
        Destination { accesses, started: false, depth: outer.depth + 1, partials }
    }

    /// Stores a finished `tile` in `outer`, or combines it with the partial result that is there.
    pub fn write_back(
        &mut self,
        instance: &Instance<'a>,
        position: usize,
        tile: &Destination,
        outer: &Destination,
    ) -> Vec<Stmt> {
        if matches!(instance.teamwork, Teamwork::Matrix(_)) {
            return Vec::from_iter(self.store_fragments(instance, position, &tile.accesses[0], outer));
        }
        let mut body = Vec::new();
        let mut leaders = Vec::new();
        if outer.depth == 0 {
            for thread in instance.reducing_threads() {
                body.extend(self.combine_threads(instance, position, &tile.accesses, thread));
                leaders.push(-Index::from(thread));
            }
        }
        let store = if tile.partials.is_empty() {
            self.merge(instance, std::slice::from_ref(&tile.accesses), outer)
        } else {
            self.fold_lanes(instance, tile, outer)
        };
        body.extend(Stmt::guarded(leaders, self.wrap_spatial(instance, position, vec![store])));
        body
    }

    /// A new buffer for each of a destination's, indexed by `dimensions`.
    pub fn scratch_like(&mut self, destination: &Destination, suffix: &str, dimensions: &[Var]) -> Vec<Access> {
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
        let fresh = Destination::fresh;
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
}
