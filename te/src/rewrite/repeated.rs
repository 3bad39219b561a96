//! Gives a large product a copy of a tensor that it reads as both of its operands.
//!
//! ```text
//! y[i, j] += a[k, i] * a[k, j]          copy[k, j] = a[k, j]
//!                                       y[i, j] += a[k, i] * copy[k, j]
//! ```
//!
//! A schedule packs a tensor for all reads of one stage at once, and the two operands want different layouts.

use tenweft_abi::Result;

use super::{Dataflow, Replacements, replace_stage};
use crate::Tensor;
use crate::contraction_order::{ASSUMED_SIZE, volume};
use crate::product::Product;
use crate::stage::{Body, Read};

/// A smaller operand stays in a cache however it lies.
const MIN_ELEMENTS: f64 = 65_536.0;
/// The copy costs little beside a product that uses each element this often.
const MIN_USES: f64 = 128.0;

pub(super) fn find_replacements(graph: &Dataflow) -> Result<Replacements> {
    let mut replacements = Replacements::default();
    for tensor in &graph.stages {
        let Some(second) = repeated_operand(tensor) else { continue };
        let copy = second.tensor.copy(&format!("{}_copy", second.tensor.name()))?;
        let mut new_read =
            |read: &Read| if read == second { Read { tensor: copy.clone(), ..read.clone() } } else { read.clone() };
        let new_body: Body = tensor.stage().form.bodies()[0].map_reads(&mut new_read);
        replace_stage(&mut replacements, tensor, &tensor.stage().remade(|_| new_body.clone(), Tensor::clone).into());
    }
    Ok(replacements)
}

/// The second operand, if the tensor is a large product of two reads of one tensor.
fn repeated_operand(tensor: &Tensor) -> Option<&Read> {
    let product = Product::of(tensor.stage()).filter(|product| product.is_dense() && !product.has_lookups())?;
    let &[first, second] = product.operands() else { return None };
    let elements = volume(&second.tensor.extents(), ASSUMED_SIZE);
    let is_large = elements >= MIN_ELEMENTS && volume(product.extents(), ASSUMED_SIZE) >= MIN_USES * elements;
    (first.tensor == second.tensor && is_large).then_some(second)
}
