//! The default schedules. They look only at a graph's structure, and use only the public primitives.
//!
//! Three steps: [`inline`] chooses what is stored, [`cluster`] which stored stages share a kernel,
//! and [`tile`] each kernel's loops.

mod cluster;
mod contraction;
mod estimate;
mod inline;
mod reduction;
mod tile;
mod twins;

use tenweft_abi::{Error, Result, Target};
use tenweft_te::Tensor;

use crate::Schedule;

/// How much a rule does. Each level includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Injective,
    Reduce,
    Gemm,
    Auto,
}

fn apply(outputs: impl IntoIterator<Item: AsRef<Tensor>>, target: &Target, level: Level) -> Result<Schedule> {
    if target.is_gpu() {
        return Err(Error::unavailable(format!("there are no default schedules for {target} yet"))
            .help("write one, with `bind`"));
    }
    let mut schedule = Schedule::new(outputs)?;
    let fusion = inline::choose(&mut schedule)?;
    twins::store_alike(&mut schedule, &fusion)?;
    for cluster in cluster::choose(&schedule, &fusion, target, level) {
        tile::apply(&mut schedule, &cluster, &fusion, target)?;
    }
    Ok(schedule)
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
pub fn auto(outputs: impl IntoIterator<Item: AsRef<Tensor>>, target: &Target) -> Result<Schedule> {
    apply(outputs, target, Level::Auto)
}
