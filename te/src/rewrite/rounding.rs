//! Rounds the factors of products to fewer digits, so that tensor cores can multiply them.
//!
//! ```text
//! y[i, j] += a[i, k] * b[k, j]        a_bf16[i, k] = cast(a[i, k], bf16)
//!                                     b_bf16[k, j] = cast(b[k, j], bf16)
//!                                     y[i, j] += cast(a_bf16[i, k], f32) * cast(b_bf16[k, j], f32)
//! ```

use rustc_hash::FxHashMap;
use tenweft_abi::{DType, Result};

use super::code::code;
use super::{Dataflow, Replacements};
use crate::Tensor;
use crate::code::{Builder, Kind, Value};
use crate::contraction_order::ASSUMED_SIZE;
use crate::index::{Index, Int};
use crate::op::Op;
use crate::product::Product;
use crate::stage::{Body, Form, Read, Stage};
use crate::stream::Digits;

/// A product with fewer rows, columns or terms does not fill one instruction.
const MIN_EXTENT: Int = 16;

/// Rounds both factors of each matrix product in `f32` to the digits of `dtype`, which for `f32` are those of TF32.
pub(super) fn round_products(graph: &Dataflow, dtype: DType) -> Result<Replacements> {
    let mut rounder = Rounder::default();
    let mut replacements = Replacements::default();
    for tensor in graph.stages.iter().filter(|tensor| would_gain(tensor.stage())) {
        let term = rounder.product(tensor.stage().form.bodies()[0], dtype);
        replacements.insert(tensor.clone(), tensor.stage().remade(|_| term.clone(), Tensor::clone).into());
    }
    Ok(replacements)
}

/// Whether the stage is a matrix product that tensor cores cannot take as it is.
fn would_gain(stage: &Stage) -> bool {
    let Some(product) = Product::of(stage) else { return false };
    if stage.dtypes != [DType::F32] || product.factors().is_none() || !product.is_dense() || product.has_lookups() {
        return false;
    }
    let is_long = |axis: usize| product.extents()[axis].expected(ASSUMED_SIZE) >= MIN_EXTENT;
    let axes = product.axes(&is_long);
    let [left, right] = factor_digits(stage.form.bodies()[0]);
    let is_ready = left == right && left != Digits::All;
    !is_ready && !axes.rows.is_empty() && !axes.columns.is_empty() && axes.depth.into_iter().any(is_long)
}

/// The digits of the factors of `term`, which is a multiplication.
pub(super) fn factor_digits(term: &Body) -> [Digits; 2] {
    let factors = term.nodes[term.results[0].0].operands();
    [factors[0], factors[1]].map(|factor| Digits::of(term, factor).0)
}

/// Makes the stages that hold rounded operands, each only once.
#[derive(Default)]
pub(super) struct Rounder {
    copies: FxHashMap<(Tensor, DType), Tensor>,
}

impl Rounder {
    /// `term`, which is a multiplication, with both factors rounded to the digits of `dtype`.
    pub fn product(&mut self, term: &Body, dtype: DType) -> Body {
        let factors = term.nodes[term.results[0].0].operands();
        code(|builder| {
            let rounded = [factors[0], factors[1]].map(|factor| self.factor(builder, term, factor, dtype));
            builder.binary(Op::Mul, rounded[0], rounded[1])
        })
    }

    /// A factor that is one element is read from a stage of `dtype`, which a kernel can copy as it is.
    fn factor(&mut self, builder: &mut Builder<Read>, term: &Body, factor: Value, dtype: DType) -> Value {
        let (_, stored) = Digits::of(term, factor);
        let stored = match &term.nodes[stored.0].kind {
            Kind::Read(read) => builder.push_read(Read { tensor: self.copy(&read.tensor, dtype), ..read.clone() }),
            _ => {
                let value = builder.splice_placed(&term.of_value(stored), &Index::clone, &[])[0];
                builder.cast(value, dtype)
            }
        };
        if dtype == DType::F32 { builder.apply(Op::Tf32, dtype, &[stored]) } else { builder.cast(stored, DType::F32) }
    }

    fn copy(&mut self, tensor: &Tensor, dtype: DType) -> Tensor {
        if tensor.dtype() == dtype {
            return tensor.clone();
        }
        let make = || {
            let body = code(|builder| {
                let element = builder.element(tensor, Index::axes(tensor.rank()));
                builder.cast(element, dtype)
            });
            Stage::new(&format!("{}_{dtype}", tensor.name()), tensor.shape(), vec![dtype], Form::Map(body)).into()
        };
        self.copies.entry((tensor.clone(), dtype)).or_insert_with(make).clone()
    }
}
