//! Operators that join several tensors into one.
//!
//! The result is one stage of [pieces](te::pieces), each of which reads one part, so no element needs a select.

use tenweft_abi::{DType, Result, bail, ensure};
use tenweft_te::axes::{IntoAxis, position, position_among};
use tenweft_te::ir::owned;
use tenweft_te::{self as te, Tensor, same_size};

use crate::layout::with_new_axis;

/// Joins `parts` along an axis that they already have. Their other sizes must be equal, and their dtypes are promoted.
pub fn concatenate(parts: impl IntoIterator<Item: AsRef<Tensor>>, axis: impl IntoAxis) -> Result<Tensor> {
    let parts = owned(parts);
    let Some(first) = parts.first() else { bail!("concatenate needs at least one tensor") };
    let axis = position("concatenate", first, axis)?;
    let dtype = parts.iter().map(Tensor::dtype).try_fold(DType::Bool, DType::try_promote);
    let dtype = dtype.map_err(|error| error.context("concatenate"))?;
    let promoted: Vec<Tensor> = parts.iter().map(|part| part.cast(dtype)).collect::<Result<_>>()?;
    te::pieces("concatenate", &promoted, axis)
}

/// Joins `parts`, which must have one shape, along a new axis. The new axis has the position `axis` in the result.
pub fn stack(parts: impl IntoIterator<Item: AsRef<Tensor>>, axis: impl IntoAxis) -> Result<Tensor> {
    let parts = owned(parts);
    let Some(first) = parts.first() else { bail!("stack needs at least one tensor") };
    let axis = position_among("stack", first, axis, first.rank() + 1)?;
    let mut shape = first.shape().to_vec();
    for part in &parts {
        let mismatch = || format!("stack: {first} and {part} must have the same shape");
        ensure!(part.rank() == first.rank(), "{}", mismatch());
        for (size, size_in_part) in shape.iter_mut().zip(part.shape()) {
            *size = same_size(size, size_in_part, mismatch)?;
        }
    }
    let mut layers = Vec::new();
    for part in &parts {
        layers.push(with_new_axis(part.name(), part, &shape, axis).map_err(|error| error.context("stack"))?);
    }
    concatenate(layers, axis)
}
