//! Small steps on shapes and indices that operators of several kinds share.

use tenweft_abi::{Result, ensure};
use tenweft_te::{Expr, IndexVar, Size, Tensor, compute_dyn, same_size};

/// The product of the sizes of `shape`.
pub fn element_count(shape: &[Size]) -> Size {
    shape.iter().fold(1.into(), |count, size| count * size)
}

/// Whether `size` is the number 1, which a run-time size never is.
pub(crate) fn is_one(size: &Size) -> bool {
    size.index().is(1)
}

/// The variables of an index as expressions, so that some of them can be replaced.
pub fn as_exprs(index: &[IndexVar]) -> Vec<Expr> {
    index.iter().map(Expr::from).collect()
}

/// A tensor like `x`, except that `axis` has `size`, and that its index `i` along that axis reads `x` at `source(i)`.
pub(crate) fn remap_axis(
    name: &str,
    x: &Tensor,
    axis: usize,
    size: Size,
    source: impl FnOnce(IndexVar) -> Expr,
) -> Result<Tensor> {
    let mut shape = x.shape().to_vec();
    shape[axis] = size;
    compute_dyn(name, shape, |index| {
        let mut source_index = as_exprs(index);
        source_index[axis] = source(index[axis]);
        x.at(source_index)
    })
}

/// `length`, with the check that `vector` is a vector of that length.
pub(crate) fn checked_length(length: &Size, vector: &Tensor, mismatch: impl Fn() -> String) -> Result<Size> {
    ensure!(vector.rank() == 1, "{}", mismatch());
    same_size(length, &vector.shape()[0], mismatch)
}

/// The shape of `x`, with the checks that each of `vectors` has one element for each index along `axis`.
pub(crate) fn shape_with_channels(operator: &str, x: &Tensor, axis: usize, vectors: &[&Tensor]) -> Result<Vec<Size>> {
    let mut shape = x.shape().to_vec();
    for vector in vectors {
        let mismatch = || format!("{operator}: {vector} must have one element for each index along axis {axis} of {x}");
        shape[axis] = checked_length(&shape[axis], vector, mismatch)?;
    }
    Ok(shape)
}
