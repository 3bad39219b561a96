//! What the tests of several rules start from.

use rustc_hash::FxHashSet;
use tenweft_abi::{DType, Result, Target};
use tenweft_te::{compute, param, placeholder, sum};

use super::fusion::Fusion;
use super::inline;
use crate::Schedule;

/// A chain of dense layers with these widths and a batch of 64, with its inlining decided.
pub(super) fn layers(widths: &[usize], target: &Target) -> Result<(Schedule, Fusion)> {
    let mut x = placeholder("x", [64, widths[0]], DType::F32)?;
    for pair in widths.windows(2) {
        let weight = param("weight", pair, DType::F32)?;
        let y = compute("y", [64, pair[1]], |[i, j]| sum(pair[0], |[k]| x.at((i, k)) * weight.at((k, j))))?;
        x = compute("x", [64, pair[1]], |[i, j]| y.at((i, j)).tanh())?;
    }
    let mut schedule = Schedule::new([x])?;
    let fusion = inline::choose(&mut schedule, target, &FxHashSet::default())?;
    Ok((schedule, fusion))
}
