//! Tensorized instances. Their last three levels are one matrix instruction, and their accumulator is made of *fragments*:
//! matrices that the threads along x hold between them.

use tenweft_abi::{Error, Result, Target, bail, ensure};
use tenweft_te::ir::{Factor, Index, Var};

use super::Threads;
use crate::Scope;
use crate::lower::draft::Draft;
use crate::lower::draft::blocks::{Blocks, Destination};
use crate::lower::draft::instance::{Accumulator, Instance};
use crate::lower::draft::levels::{FullLoop, Level, as_count, value_of};
use crate::lower::draft::loops::Cursor;
use crate::lower::draft::symbols::buffers_of;
use crate::lower::ir::{Access, Axis, LoopKind, MatrixLoops, Stmt, Sync, Teamwork};

/// Makes the instance's last three levels one instruction, or says why they cannot be.
pub(super) fn tensorize(instance: &mut Instance<'_>, threads: Threads, target: &Target) -> Result<()> {
    let nest = &instance.nest;
    let levels = &nest.levels[nest.levels.len() - 3..];
    let Some(matrix) = choose_instruction(instance, levels, target) else {
        let extents: Vec<&Index> = levels.iter().map(|level| &level.limit).collect();
        let error = Error::invalid(format!("{target} has no instruction for loops of {extents:?}"));
        return Err(error.help(
            "use [16, 16, 16], for bytes [16, 16, 32], or on sm_90 [64, N, 16] with N a multiple of 8 up to 256",
        ));
    };

    let team = matrix.instruction.team;
    ensure!(threads.width(0) == team, "it needs {team} threads along x, and the block has {}", threads.width(0));
    let position = match instance.accumulators[..] {
        [Accumulator { position, scope: Scope::Local }] if instance.is_unguarded => position,
        _ => bail!("it needs one local `cache_write`, and shared caches of both operands at its own loops"),
    };
    ensure!(
        nest.levels[..position].iter().all(|level| !level.reduces || level.var.is_none()),
        "its `cache_write` must be outside all loops of the reduction"
    );
    let mut depth_tails = nest.conditions.iter().filter(|condition| condition.uses(matrix.depth.var));
    ensure!(
        depth_tails.all(|condition| nest.harmless.contains(condition)),
        "its depth has a tail that does not end where both operands do"
    );

    instance.teamwork = Teamwork::Matrix(matrix);
    instance.nest.matrix_vars = matrix.axes().map(|axis| axis.var).into();
    // The write-back may have barriers.
    instance.nest.converged = instance.nest.converged.max(position + 1);
    Ok(())
}

/// The target's instruction with the shape of the three `levels`.
///
/// An instruction for the operands' dtypes is preferred. Any other is refused by the pass `check-matrices`, so that the faults
/// which cause wrong operands, such as a missing cache, are reported first.
fn choose_instruction(instance: &Instance<'_>, levels: &[Level], target: &Target) -> Option<MatrixLoops> {
    let axis = |level: &Level| Some(Axis { var: level.var?, count: as_count(&level.limit)? });
    let rows = axis(&levels[0])?;
    let columns = axis(&levels[1])?;
    let depth = axis(&levels[2])?;
    let mut factors = Factor::cast_pair(&instance.code, instance.code.results[0]);
    if let Some(factors) = &mut factors {
        factors.sort_by_key(|(load, _)| load.indices.iter().any(|index| index.uses(columns.var)));
    }
    let mut same_shape = None;
    for instruction in target.matrix_instructions() {
        if instruction.has_shape(rows.count, columns.count, depth.count) {
            let matrix = MatrixLoops { instruction, rows, columns, depth, holds_left: false };
            if factors.is_some_and(|[(_, left), (_, right)]| instruction.multiplies(left, right)) {
                return Some(matrix);
            }
            same_shape.get_or_insert(matrix);
        }
    }
    same_shape
}

/// Writes the accumulator `tile`, which starts at `cursor`, to `outer`.
///
/// A fragment can only be stored whole. Unless `outer` is a shared buffer with room for that, the tile goes through one.
pub(in crate::lower::draft) fn store(
    draft: &mut Draft<'_>,
    cursor: Cursor<'_>,
    matrix: MatrixLoops,
    tile: &[Access],
    outer: &Destination,
) -> Vec<Stmt> {
    let instance = cursor.instance;
    draft.buffers[tile[0].buffer].holders = matrix.instruction.team;
    let mut body = Vec::new();
    if instance.is_asynchronous() {
        body.push(Stmt::Sync(Sync::AwaitProducts(0)));
    }
    if instance.fits_buffer && draft.buffers[outer.accesses[0].buffer].is_shared {
        let store = Blocks::new(draft, instance).copy(tile, &outer.accesses, instance.teamwork);
        body.extend(instance.nest.wrap_spatial(cursor.position, vec![store]));
    } else {
        body.push(store_through_shared(draft, cursor, matrix, tile, outer));
    }
    body
}

/// Stores whole fragments in a new shared buffer, from which the team's threads copy the elements before the tails.
fn store_through_shared(
    draft: &mut Draft<'_>,
    cursor: Cursor<'_>,
    matrix: MatrixLoops,
    tile: &[Access],
    outer: &Destination,
) -> Stmt {
    let Cursor { instance, position, site } = cursor;
    let MatrixLoops { rows, columns, .. } = matrix;
    let team = matrix.instruction.team;

    // Each team has a part of the buffer to itself. Teams lie along z and y.
    let mut dimensions: Vec<Var> = [site.threads.var(2), site.threads.var(1)].into_iter().flatten().collect();
    dimensions.extend(tile[0].indices.iter().filter_map(Index::as_var));
    let staged = draft.buffers.add_like(&outer.accesses, "staged", &dimensions, &draft.vars);
    draft.buffers[staged[0].buffer].is_shared = true;

    // In each round, each thread of a team copies one element of a fragment.
    let limit = Index::from(rows.count * columns.count / team);
    let rounds = FullLoop { var: draft.vars.add("round", limit.clone()), limit, kind: LoopKind::Serial };
    let element = Index::from(rounds.var) * team + value_of(site.threads.var(0));
    let coordinate = |var: Var| match var {
        _ if var == rows.var => Some(element.floor_div(columns.count)),
        _ if var == columns.var => Some(element.floor_mod(columns.count)),
        _ => None,
    };
    let blocks = Blocks::new(draft, instance);
    let tails =
        instance.nest.conditions.iter().filter(|condition| condition.uses(rows.var) || condition.uses(columns.var));
    let copy = Stmt::guarded(tails.cloned(), vec![blocks.merge(&[&staged], outer)]);
    let copy = Stmt::substituted(&copy, &coordinate).remove(0);

    let mut body =
        vec![instance.nest.wrap_tile(position, blocks.copy(tile, &staged, instance.teamwork)), Stmt::BARRIER];
    body.extend(instance.nest.wrap_spatial(position, vec![rounds.around(copy)]));
    body.push(Stmt::BARRIER);
    Stmt::allocate(buffers_of(&staged), body)
}
