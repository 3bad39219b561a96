//! Builds the loops of one instance, from the outermost level inwards.
//!
//! A destination is written plainly until a loop of the reduction is met. There it is set to the identity, and from there on
//! it is combined into:
//!
//! ```text
//! c[i, j] = sum over k of a[i, k] * b[k, j]       for i:
//! reorder(i, k, j)                                  for j: c[i, j] = 0
//!                                                   for k:
//!                                                     for j: c[i, j] = fma(a[i, k], b[k, j], c[i, j])
//! ```

use tenweft_abi::{DType, Result};

use super::blocks::{Blocks, Destination};
use super::gpu::Prefetch;
use super::instance::{Control, Instance};
use super::nest::{LoopNest, Tested};
use super::{Draft, Site, accumulate, attach, relevance, speculate};
use crate::lower::ir::{Access, Block, LoopKind, Stmt, Sync};

/// A place in an instance's nest: just outside the level at `position`.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    pub instance: &'a Instance<'a>,
    pub position: usize,
    pub site: &'a Site,
}

impl<'a> Cursor<'a> {
    pub fn nest(self) -> &'a LoopNest {
        &self.instance.nest
    }
}

/// The loops that compute `instance` into `stores`.
pub(super) fn build(
    draft: &mut Draft<'_>,
    site: &Site,
    instance: &Instance<'_>,
    stores: Vec<Access>,
) -> Result<Vec<Stmt>> {
    let site = site.inside(&instance.nest.grid, &draft.vars);
    let body = descend(draft, Cursor { instance, position: 0, site: &site }, &Destination::fresh(stores))?;
    Ok(Stmt::guarded(instance.nest.outer_conditions(), body))
}

/// All that runs from `cursor` inwards.
pub(super) fn descend(draft: &mut Draft<'_>, cursor: Cursor<'_>, destination: &Destination) -> Result<Vec<Stmt>> {
    let instance = cursor.instance;
    if let Some(accumulator) = instance.accumulators.get(destination.depth)
        && accumulator.position == cursor.position
    {
        return if speculate::applies(cursor, destination) {
            speculate::build(draft, cursor, accumulator.scope, destination)
        } else {
            accumulate::build(draft, cursor, accumulator.scope, destination)
        };
    }

    if must_start(cursor, destination) {
        let mut body = start(draft, cursor, destination);
        body.extend(descend(draft, cursor, &Destination { started: true, ..destination.clone() })?);
        return Ok(body);
    }

    let body = build_level(draft, cursor, destination)?;
    Ok(match &instance.control {
        Some(control) if control.position == cursor.position => vec![define_control(draft, instance, control, body)],
        _ => body,
    })
}

/// Whether `destination` has to be set to the identity here.
fn must_start(cursor: Cursor<'_>, destination: &Destination) -> bool {
    if destination.started {
        return false;
    }
    let nest = cursor.nest();
    let level = nest.levels.get(cursor.position);
    let repeats = level.is_some_and(|level| level.reduces && (level.var.is_some() || level.thread.is_some()));
    // Fragments are cleared outside the instruction's own loops.
    let is_fragment = cursor.instance.teamwork.matrix().is_some() && destination.is_accumulator();
    // A thread that is past a tail skips what is inside this level, and must still have a partial result.
    let may_skip = cursor.position + 1 == nest.converged && nest.has_reducing_threads();
    let is_tensorized = level.is_some_and(|level| matches!(level.kind, Some(LoopKind::Tensorized(_))));
    repeats || is_fragment || is_tensorized || may_skip
}

/// Sets all elements of `destination` that the loops from `cursor` on compute to the identity.
fn start(draft: &Draft<'_>, cursor: Cursor<'_>, destination: &Destination) -> Vec<Stmt> {
    let mut body = Blocks::new(draft, cursor.instance).identity(destination);
    for partial in destination.partials.iter().rev() {
        body = partial.around(body);
    }
    if destination.is_accumulator() {
        // An accumulator has room for a full tile, so starting all of it needs no guards.
        vec![cursor.nest().wrap_tile(cursor.position, body)]
    } else {
        cursor.nest().wrap_spatial(cursor.position, vec![body])
    }
}

/// The level at `cursor`, with all that is inside it. After the last level comes the block that computes an element.
fn build_level(draft: &mut Draft<'_>, cursor: Cursor<'_>, destination: &Destination) -> Result<Vec<Stmt>> {
    let Cursor { instance, position, site } = cursor;
    let nest = cursor.nest();
    let Some(level) = nest.levels.get(position) else {
        return Ok(vec![Blocks::new(draft, instance).update(destination)]);
    };
    let tested = if instance.is_unguarded && destination.is_accumulator() { Tested::Reduction } else { Tested::All };
    let mut prefetch = Prefetch::new(draft, instance, level);

    let inside = site.inside(level.loop_var().as_slice(), &draft.vars);
    let mut body = descend(draft, Cursor { instance, position: position + 1, site: &inside }, destination)?;
    if position + 1 == nest.converged {
        body = Stmt::guarded(nest.postponed_conditions(tested), body);
    }
    if let Some(at) = level.source {
        if instance.is_asynchronous() && !draft.schedule.attached_at(instance.stage, at).is_empty() {
            // The products must be done with the caches before the next iteration fills them.
            body.push(Stmt::Sync(Sync::AwaitProducts(prefetch.as_ref().map_or(0, |prefetch| prefetch.lag))));
        }
        body = attach::producers(draft, &inside, instance.stage, at, body, prefetch.as_mut())?;
    }

    let mut wrapped = nest.wrap(position, body, tested);
    relevance::shorten(&mut wrapped, nest, position, &instance.relevance);
    if let Some(prefetch) = prefetch {
        let Some(Stmt::For(for_loop)) = wrapped.pop() else { unreachable!("only a real loop prefetches") };
        wrapped.push(prefetch.around(for_loop, &mut draft.vars));
    }
    Ok(wrapped)
}

/// Computes the control's value, and runs `body` with its variable defined.
fn define_control(draft: &mut Draft<'_>, instance: &Instance<'_>, control: &Control, body: Vec<Stmt>) -> Stmt {
    let from = draft.buffers.add("from_data", DType::I64, Vec::new());
    let compute = Block::new(control.code.clone(), vec![Access::new(from, Vec::new())], instance.owner);
    let mut scope = vec![Stmt::Block(compute), Stmt::Define { var: control.var, from, is_usually_zero: false }];
    scope.extend(body);
    Stmt::allocate(vec![from], scope)
}
