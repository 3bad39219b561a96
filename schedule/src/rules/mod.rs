//! The default schedules. They look only at a graph's structure, and use only the public primitives.
//!
//! They start from the [rewritten](tenweft_te::rewrite) graph, and take three steps:
//!
//! 1. [`inline`] chooses which stages are stored.
//! 2. [`cluster`] chooses which stored stages share a kernel.
//! 3. [`cpu`] or [`gpu`] chooses each kernel's loops.

mod choices;
mod cluster;
mod cpu;
mod expansions;
mod fusion;
mod gpu;
mod groups;
mod inline;
mod steps;
#[cfg(test)]
mod testing;
mod twins;

use rustc_hash::FxHashSet;
use tenweft_abi::{Result, Target};
use tenweft_te::Tensor;
use tenweft_te::ir::owned;

use crate::schedule::StageId;
use crate::{RewrittenGraph, Schedule};
use choices::Picker;
pub use choices::{Choices, Decision, Decisions, Parameter};
use expansions::Expansions;

/// How much a rule does. Each level includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Injective,
    Reduce,
    Gemm,
    Auto,
}

fn apply(outputs: impl IntoIterator<Item: AsRef<Tensor>>, target: &Target, level: Level) -> Result<Schedule> {
    let outputs = owned(outputs);
    let (schedule, _) = apply_with(&RewrittenGraph::new(&outputs, target)?, target, level, None)?;
    Ok(schedule)
}

fn apply_with(
    graph: &RewrittenGraph,
    target: &Target,
    level: Level,
    choices: Option<&Choices>,
) -> Result<(Schedule, Decisions)> {
    let mut start = graph.plain_schedule()?;
    if target.is_gpu() {
        gpu::split_long_reductions(&mut start, target, level)?;
        gpu::attach_streams(&mut start)?;
    } else {
        expansions::reduce_by_rows(&mut start)?;
        cpu::split_long_reductions(&mut start)?;
    }
    let mut recomputed = FxHashSet::default();
    let expansions = Expansions::of(&start);
    if expansions.has_costly_ones() {
        // Recomputing may change the order of a sum, so neither the thread count nor the tuner has a say in it.
        let (trial, _) = fuse_and_tile(start.clone(), &target.clone().with_threads(1), level, None, &recomputed)?;
        recomputed = expansions.stored_by(&trial);
    }
    fuse_and_tile(start, target, level, choices, &recomputed)
}

/// The stages in `recomputed` are inlined even where that repeats their work.
fn fuse_and_tile(
    mut schedule: Schedule,
    target: &Target,
    level: Level,
    choices: Option<&Choices>,
    recomputed: &FxHashSet<StageId>,
) -> Result<(Schedule, Decisions)> {
    let fusion = inline::choose(&mut schedule, target, recomputed)?;
    twins::store_alike(&mut schedule, &fusion)?;
    let tile = if target.is_gpu() { gpu::apply } else { cpu::apply };
    let picker = choices.map_or_else(Picker::default, |choices| Picker::new(&schedule, &fusion, choices));
    tile(&mut schedule, &fusion, &picker, target, level)?;
    Ok((schedule, picker.into_decisions()))
}

/// Fuses element-wise stages, and vectorizes and parallelizes each kernel. Each reduction is a kernel of its own.
///
/// Like every rule, it accepts every graph.
pub fn injective(outputs: impl IntoIterator<Item: AsRef<Tensor>>, target: &Target) -> Result<Schedule> {
    apply(outputs, target, Level::Injective)
}

/// [`injective`], and fuses reductions with the stages around them, a block of rows at a time, as softmax needs.
pub fn reduce(outputs: impl IntoIterator<Item: AsRef<Tensor>>, target: &Target) -> Result<Schedule> {
    apply(outputs, target, Level::Reduce)
}

/// [`reduce`], and gives register tiles and packed operands to every reduction that is shaped like a matrix product.
pub fn gemm(outputs: impl IntoIterator<Item: AsRef<Tensor>>, target: &Target) -> Result<Schedule> {
    apply(outputs, target, Level::Gemm)
}

/// [`gemm`], and fuses a product with the stages that feed it where that saves memory traffic, as attention needs.
///
/// On a GPU it is [`gemm`], since a rewrite does that for every rule there.
pub fn auto(outputs: impl IntoIterator<Item: AsRef<Tensor>>, target: &Target) -> Result<Schedule> {
    apply(outputs, target, Level::Auto)
}

/// [`auto`] with some of its parameters set. Also gives those that it came to.
pub fn auto_with(outputs: &[Tensor], target: &Target, choices: &Choices) -> Result<(Schedule, Decisions)> {
    apply_with(&RewrittenGraph::new(outputs, target)?, target, Level::Auto, Some(choices))
}

/// [`auto`] with some of its parameters set, for a graph that is rewritten already.
pub fn auto_from(graph: &RewrittenGraph, target: &Target, choices: &Choices) -> Result<Schedule> {
    // Noting the decisions takes time, and is needed only to look choices up.
    let choices = if choices.is_empty() { None } else { Some(choices) };
    let (schedule, _) = apply_with(graph, target, Level::Auto, choices)?;
    Ok(schedule)
}
