//! Reads the bytes of a tensor as another dtype.

use tenweft_abi::{DType, Result, bail};
use tenweft_te::{Expr, IndexVar, Size, Tensor, compute_dyn};

/// The bytes of `x` as elements of `dtype`, as PyTorch's `Tensor.view(dtype)` gives them. The result has no gradient.
///
/// If the dtypes differ in width, the last axis grows or shrinks to keep its bytes. An element's lowest byte comes first.
pub fn bitcast(x: impl AsRef<Tensor>, dtype: DType) -> Result<Tensor> {
    let x = x.as_ref();
    let old_bytes = x.dtype().bytes();
    let new_bytes = dtype.bytes();
    if old_bytes == new_bytes {
        return compute_dyn("bitcast", x.shape(), |index| x.at(index).bitcast(dtype));
    }
    let Some((length, outer_shape)) = x.shape().split_last() else {
        bail!("bitcast: {x} has no last axis to resize for {dtype}, which has another width")
    };
    let shape_with = |length: Size| [outer_shape, &[length]].concat();
    let last = outer_shape.len();
    let bits_at = |index: &[IndexVar], position: Expr| {
        let index: Vec<Expr> = index[..last].iter().map(Expr::from).chain([position]).collect();
        x.at(index).bitcast(x.dtype().unsigned())
    };

    if old_bytes > new_bytes {
        let part_count = old_bytes / new_bytes;
        return compute_dyn("bitcast", shape_with(length * part_count), |index| {
            let whole = bits_at(index, index[last].floor_div(part_count));
            let shift = (index[last] % part_count * (8 * new_bytes)).cast(whole.dtype());
            (whole >> shift).cast(dtype.unsigned()).bitcast(dtype)
        });
    }
    let part_count = new_bytes / old_bytes;
    let new_length = length.divided_evenly(&part_count.into(), || {
        format!("bitcast: the last axis of {x} must be a multiple of {part_count} to make elements of {dtype}")
    })?;
    compute_dyn("bitcast", shape_with(new_length), |index| {
        let part = |number: usize| bits_at(index, index[last] * part_count + number).cast(dtype.unsigned());
        let mut whole = part(0);
        for number in 1..part_count {
            whole = whole | part(number) << (8 * old_bytes * number);
        }
        whole.bitcast(dtype)
    })
}
