//! The passes that fit products of narrow numbers to a CPU. A CUDA GPU takes [`decoded`], and bytes from [`integers`].
//!
//! A CPU multiplies narrow numbers in *words* of 32 bits, by one of the [`Dot`]s. These passes give a product operands that are
//! tensors of words, and a term that is made of dots. The rules then tile it like any other product.
//!
//! | product | becomes | in |
//! |---|---|---|
//! | of `bf16`, or of integers | one dot of two words | [`words`], [`integers`] |
//! | with quantized weights | the weight's own formula, on a packed copy of what it reads | [`decoded`] |
//! | the same, under [`Precision::Int8`](tenweft_abi::Precision) | dots of bytes, scaled after each block | [`activations`] |
//! | any other, of narrow numbers | a product of wide copies | [`widen`] |
//!
//! No pass knows a weight format. [`format`] finds the integers and the scales in a weight's formula, from their [`ranges`] and
//! from how they move along the depth. [`panels`] then stores them in one layout, whichever layout they came in.

pub(super) mod activations;
mod affine;
mod casts;
pub(super) mod decoded;
mod format;
pub(super) mod integers;
mod operand;
mod panels;
mod quads;
mod ranges;
mod stages;
mod tables;
pub(super) mod widen;
pub(super) mod words;

use rustc_hash::FxHashSet;
use tenweft_abi::{Dot, Target};

use super::{Dataflow, Replacements};
use crate::Tensor;
use operand::Pair;
pub use panels::PANEL_WIDTH;
use ranges::Ranges;
use stages::Stages;

/// The best that a CPU has for products of integers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IntegerDots {
    /// [`Dot::I16`] and [`Dot::U8I8Halves`], as AVX2 has.
    Halves,
    /// [`Dot::U8I8`] and [`Dot::I16`], as VNNI has.
    MixedBytes,
    /// [`Dot::I8I8`], as NEON has.
    SignedBytes,
}

impl IntegerDots {
    /// Whether these are the best that `target` has.
    pub fn suit(self, target: &Target) -> bool {
        let best_first = [(Self::MixedBytes, Dot::U8I8), (Self::SignedBytes, Dot::I8I8), (Self::Halves, Dot::I16)];
        best_first.into_iter().find(|&(_, dot)| target.has_vector_dot(dot)).is_some_and(|(best, _)| best == self)
    }
}

/// What a pass knows of the graph, and what it has made so far.
struct Workshop<'a> {
    weights: FxHashSet<&'a Tensor>,
    ranges: Ranges,
    periods: format::Periods,
    stages: Stages,
}

/// Replaces each product for which `rewrite` gives a new tensor.
fn replace_products(
    graph: &Dataflow,
    rewrite: impl Fn(&mut Workshop<'_>, &Pair<'_>) -> Option<Tensor>,
) -> Replacements {
    let mut workshop = Workshop {
        weights: graph.weights(),
        ranges: Ranges::of(graph),
        periods: format::Periods::default(),
        stages: Stages::default(),
    };
    let mut replacements = Replacements::default();
    for tensor in &graph.stages {
        if let Some(pair) = Pair::of(tensor, &workshop.weights)
            && let Some(replacement) = rewrite(&mut workshop, &pair)
        {
            replacements.insert(tensor.clone(), replacement);
        }
    }
    replacements
}
