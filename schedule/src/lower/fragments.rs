//! Tensorized instances, whose accumulators are fragments: matrices that the threads along x hold between them.

use tenweft_abi::{Error, Result, bail, ensure};
use tenweft_te::ir::{Builder, Factor, Index, Var};

use super::draft::Draft;
use super::instance::Instance;
use super::ir::{Access, Axis, Block, LoopKind, MatrixLoops, Stmt, Sync, Teamwork};
use super::levels::count;
use super::loops::{Destination, block};
use crate::Scope;

impl Instance<'_> {
    /// Whether its matrix products go on after their instruction, until they are waited for.
    pub fn is_asynchronous(&self) -> bool {
        matches!(self.teamwork, Teamwork::Matrix(matrix) if matrix.instruction.is_asynchronous)
    }
}

impl Draft<'_> {
    /// Makes the instance's last three loops one instruction, or records why they cannot be.
    pub fn take_matrix(&mut self, instance: &mut Instance<'_>) {
        match self.matrix_axes(instance) {
            Ok(axes) => {
                instance.teamwork = Teamwork::Matrix(axes);
                // The write-back may have barriers.
                instance.converged = instance.converged.max(instance.accumulators[0].0 + 1);
            }
            Err(error) => {
                self.refusal = Some(error.context(format!("tensorize: `{}`", self.schedule[instance.stage].name)))
            }
        }
    }

    fn matrix_axes(&self, instance: &Instance<'_>) -> Result<MatrixLoops> {
        let levels = &instance.levels[instance.levels.len() - 3..];
        let axes: Vec<Axis> =
            levels.iter().filter_map(|it| Some(Axis { var: it.var?, count: count(self.limit(it.var?))? })).collect();
        let mut candidates = Vec::new();
        if let [rows, columns, depth] = axes[..] {
            for instruction in self.target.matrix_instructions() {
                if instruction.has_shape(rows.count, columns.count, depth.count) {
                    candidates.push(MatrixLoops { instruction, rows, columns, depth });
                }
            }
        }
        let factors = Factor::cast_pair(&instance.code, instance.code.results[0]);
        let matching = candidates
            .iter()
            .find(|it| factors.is_some_and(|[(_, left), (_, right)]| it.instruction.multiplies(left, right)));
        let Some(&axes) = matching.or(candidates.first()) else {
            let extents: Vec<Index> =
                levels.iter().map(|it| it.var.map_or(1.into(), |var| self.limit(var).clone())).collect();
            let error = Error::invalid(format!("{} has no instruction for loops of {extents:?}", self.target));
            return Err(error.help("use [16, 16, 16], or on sm_90 [64, N, 16] with N a multiple of 8 up to 256"));
        };
        let team = axes.instruction.team;
        ensure!(self.width(0) == team, "it needs {team} threads along x, and the block has {}", self.width(0));
        let ([(start, Scope::Local)], true) = (&instance.accumulators[..], instance.is_unguarded) else {
            bail!("it needs one local `cache_write`, and shared caches of both operands at its own loops")
        };
        ensure!(
            instance.levels[..*start].iter().all(|level| !level.reduces || level.var.is_none()),
            "its `cache_write` must be outside all loops of the reduction"
        );
        let mut tails = instance.conditions.iter().filter(|condition| condition.uses(axes.depth.var));
        ensure!(
            tails.all(|condition| instance.harmless.contains(condition)),
            "its depth has a tail that does not end where both operands do"
        );
        Ok(axes)
    }

    /// Writes the accumulator `own`, which starts at `position`, to `outer`.
    ///
    /// A fragment can only be stored whole. Unless `outer` is a shared buffer with room for that, it goes through one.
    pub fn store_fragments(
        &mut self,
        instance: &Instance<'_>,
        position: usize,
        own: &Access,
        outer: &Destination,
    ) -> Vec<Stmt> {
        let Teamwork::Matrix(matrix) = instance.teamwork else { unreachable!() };
        let Axis { var: row, count: rows } = matrix.rows;
        let Axis { var: column, count: columns } = matrix.columns;
        self.buffers[own.buffer.0].holders = matrix.instruction.team;
        let store = |draft: &Self, to: &[Access]| {
            let mut builder = Builder::default();
            let values = draft.load(&mut builder, std::slice::from_ref(own));
            Stmt::Block(Block { teamwork: instance.teamwork, ..block(instance, builder, values, to) })
        };
        let mut body = Vec::from_iter(instance.is_asynchronous().then_some(Stmt::Sync(Sync::AwaitProducts(0))));
        if instance.fits_buffer && self.buffers[outer.accesses[0].buffer.0].is_shared {
            body.extend(self.wrap_spatial(instance, position, vec![store(self, &outer.accesses)]));
            return body;
        }

        let teams = self.threads[1..].iter().rev().flatten().copied();
        let dimensions: Vec<Var> = teams.chain(own.indices.iter().filter_map(Index::as_var)).collect();
        let staged = self.scratch_like(outer, "staged", &dimensions);
        self.buffers[staged[0].buffer.0].is_shared = true;
        let round = self.var("round", (rows * columns / self.width(0)).into());
        let element = Index::from(round) * self.width(0) + self.threads[0].map_or_else(Index::default, Index::from);
        let tails = instance.conditions.iter().filter(|it| it.uses(row) || it.uses(column)).cloned();
        let copy = Stmt::guarded(tails, vec![self.merge(instance, std::slice::from_ref(&staged), outer)]);
        let place = |var| {
            (var == row).then(|| element.floor_div(columns)).or((var == column).then(|| element.floor_mod(columns)))
        };
        let copy = Stmt::substituted(&copy, &place).remove(0);
        let mut through = vec![self.wrap_tile(instance, position, store(self, &staged)), Stmt::BARRIER];
        through.extend(self.wrap_spatial(instance, position, vec![self.wrap_fully((round, LoopKind::Serial), copy)]));
        through.push(Stmt::BARRIER);
        body.push(Stmt::Allocate { buffers: vec![staged[0].buffer], body: through });
        body
    }
}
