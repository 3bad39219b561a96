//! Floats as small integers and scales: `x` is about `(integers - zero_point) * scales`.
//!
//! The scales have the rank of the integers. Along each axis, one scale serves a run of them.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::axes::{IntoAxis, position};
use tenweft_te::{self as te, Expr, IndexVar, Size, Tensor, compute_dyn};

use crate::shapes::{as_exprs, is_one};

/// Rounds `x` to `i8` that need only so many `bits`, from 2 to 8. Gives those integers, and their scales in the dtype of `x`.
///
/// Each `block` of elements along `axis` has a scale, which makes its largest magnitude the largest integer. Without a `block`,
/// the whole axis has one scale, so the rows of a weight are quantized by channel.
pub fn quantize(
    x: impl AsRef<Tensor>,
    bits: usize,
    block: Option<usize>,
    axis: impl IntoAxis,
) -> Result<(Tensor, Tensor)> {
    let x = x.as_ref();
    ensure!(x.dtype().is_float(), "quantize: {x} must hold floats");
    ensure!((2..=8).contains(&bits), "quantize: `bits` must be from 2 to 8, not {bits}");
    ensure!(block != Some(0), "quantize: `block` cannot be 0");
    let axis = position("quantize", x, axis)?;
    let length = &x.shape()[axis];
    let run = block.map_or(length.clone(), Size::from);
    let mut shape = x.shape().to_vec();
    shape[axis] = match block {
        Some(block) => {
            length.divided_evenly(&run, || format!("quantize: axis {axis} of {x} must be whole blocks of {block}"))?
        }
        None => 1.into(),
    };

    let most = (1 << (bits - 1)) - 1;
    let scales = compute_dyn("scales", shape, |index| {
        let magnitude = |[k]: [IndexVar; 1]| {
            let mut element = as_exprs(index);
            element[axis] = index[axis] * &run + k;
            x.at(element).abs()
        };
        te::max(&run, magnitude).max(0) / most
    })?;
    let integers = compute_dyn("quantized", x.shape(), |index| {
        let mut own_block = as_exprs(index);
        own_block[axis] = block.map_or(0.into(), |block| index[axis].floor_div(block));
        // The cast makes 0 of the NaN that a block of zeros gives.
        (x.at(index) / scales.at(own_block)).round().cast(DType::I8).min(most).max(-most)
    })?;
    Ok((integers, scales))
}

/// `(integers - zero_point) * scales`, in the dtype of the scales.
///
/// `scales` and `zero_point` each have rank 0, or the rank of `integers` with sizes that divide its sizes. So for a weight of
/// `[N, K]`, scales of `[N, 1]` go by channel, and scales of `[N, K / 32]` by block.
pub fn dequantize(
    integers: impl AsRef<Tensor>,
    scales: impl AsRef<Tensor>,
    zero_point: Option<&Tensor>,
) -> Result<Tensor> {
    let (integers, scales) = (integers.as_ref(), scales.as_ref());
    ensure!(integers.dtype().is_integer(), "dequantize: {integers} must hold integers");
    ensure!(scales.dtype().is_float(), "dequantize: the scales {scales} must hold floats");
    let mut shape = integers.shape().to_vec();
    let scales = Spread::new(scales, integers, &mut shape)?;
    let zero_point = zero_point.map(|zero_point| Spread::new(zero_point, integers, &mut shape)).transpose()?;
    let dtype = scales.tensor.dtype();
    compute_dyn("dequantized", shape, |index| {
        let mut steps = integers.at(index).cast(dtype.arithmetic());
        if let Some(zero_point) = &zero_point {
            steps = steps - zero_point.at(index).cast(dtype.arithmetic());
        }
        (steps * scales.at(index)).cast(dtype)
    })
}

/// A tensor of which each element serves a block of a larger tensor.
struct Spread<'a> {
    tensor: &'a Tensor,
    /// The block's size along each axis, or `None` where it is the whole axis.
    runs: Vec<Option<Size>>,
}

impl<'a> Spread<'a> {
    /// Adds the checks that the blocks are whole to `shape`, which is that of `integers`.
    fn new(tensor: &'a Tensor, integers: &Tensor, shape: &mut [Size]) -> Result<Self> {
        let mismatch = || {
            format!("dequantize: {tensor} must have rank 0, or the rank of {integers} and sizes that divide its sizes")
        };
        ensure!(tensor.rank() == 0 || tensor.rank() == integers.rank(), "{}", mismatch());
        let mut runs = Vec::new();
        for (size, count) in shape.iter_mut().zip(tensor.shape()) {
            let run = match count {
                _ if is_one(count) => None,
                _ if count == size => Some(1.into()),
                _ => Some(size.divided_evenly(count, mismatch)?),
            };
            if let Some(run) = &run {
                *size = size.checked_with(run);
            }
            runs.push(run);
        }
        Ok(Self { tensor, runs })
    }

    fn at(&self, index: &[IndexVar]) -> Expr {
        let block =
            |(position, run): (&IndexVar, &Option<Size>)| run.as_ref().map_or(0.into(), |run| position.floor_div(run));
        self.tensor.at(Vec::from_iter(index.iter().zip(&self.runs).map(block)))
    }
}
