//! Operators whose indices come from data. A negative index counts from the end, and one out of range fails the call,
//! except in `one_hot`.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::axes::{IntoAxes, IntoAxis, position, positions};
use tenweft_te::{self as te, Expr, Size, Tensor, compute, compute_dyn, same_size};

use crate::creation::full;
use crate::layout::{element_count, reshape};
use crate::reduction::cumsum;

/// The slices of `x` at `indices` along one axis, whose place the axes of `indices` take. With `..`, `x` is flattened first.
pub fn take(x: impl AsRef<Tensor>, indices: impl AsRef<Tensor>, axis: impl IntoAxes) -> Result<Tensor> {
    let (x, indices) = (x.as_ref(), indices.as_ref());
    let axes = positions("take", x, axis)?;
    let &[axis] = &axes[..] else {
        ensure!(axes.len() == x.rank(), "take takes one axis, or all");
        return take(reshape(x, element_count(x.shape()))?.named(x.name()), indices, 0);
    };
    compute_dyn("take", [&x.shape()[..axis], indices.shape(), &x.shape()[axis + 1..]].concat(), |index| {
        let (own, mut at) = (axis..axis + indices.rank(), index.iter().map(Expr::from).collect::<Vec<_>>());
        at.splice(own.clone(), [indices.at(&index[own])]);
        x.at(at)
    })
}

/// A tensor of the shape of `indices`, each element of which says where along `axis` to read `x`, as `torch.gather` does.
pub fn gather(x: impl AsRef<Tensor>, axis: impl IntoAxis, indices: impl AsRef<Tensor>) -> Result<Tensor> {
    let (x, indices) = (x.as_ref(), indices.as_ref());
    let axis = position("gather", x, axis)?;
    ensure!(x.rank() == indices.rank(), "gather: {x} and the indices {indices} must have the same rank");
    let too_large = || format!("gather: the indices {indices} may be larger than {x} only along axis {axis}");
    let mut shape = indices.shape().to_vec();
    for other in (0..x.rank()).filter(|&other| other != axis) {
        // Without any indices, nothing is read.
        let slack = (&x.shape()[other] - &shape[other]).at_least(element_count(indices.shape()) * -1);
        shape[other] = shape[other].requiring(&slack, too_large)?;
    }
    compute_dyn("gather", shape, |index| {
        let mut at: Vec<Expr> = index.iter().map(Expr::from).collect();
        at[axis] = indices.at(index);
        x.at(at)
    })
}

/// `f32` rows of length `depth`, with a 1 at each index. An index outside `0..depth` gives a row of zeros.
pub fn one_hot(indices: impl AsRef<Tensor>, depth: impl Into<Size>) -> Result<Tensor> {
    let indices = indices.as_ref();
    compute_dyn("one_hot", [indices.shape(), &[depth.into()]].concat(), |index| {
        indices.at(&index[..indices.rank()]).equal(index[indices.rank()]).cast(DType::F32)
    })
}

/// A sparse matrix in CSR form times `dense`. Row `i` has `values` at `columns`, from `row_starts[i]` up to `row_starts[i + 1]`.
pub fn sparse_matmul(
    values: impl AsRef<Tensor>,
    columns: impl AsRef<Tensor>,
    row_starts: impl AsRef<Tensor>,
    dense: impl AsRef<Tensor>,
) -> Result<Tensor> {
    let (values, columns, row_starts, dense) = (values.as_ref(), columns.as_ref(), row_starts.as_ref(), dense.as_ref());
    let product = || {
        let ([count], [column_count], [starts], [_, width]) =
            (values.dims()?, columns.dims()?, row_starts.dims()?, dense.dims()?);
        let count = same_size(&count, &column_count, || format!("{values} and {columns} must have the same length"))?;
        let rows =
            (&starts - 1).requiring(&(&starts - 1), || format!("{row_starts} must have at least one element"))?;
        let product = compute("sparse_matmul", (&rows, &width), |[i, j]| {
            te::sum_between(row_starts.at(i), row_starts.at(i + 1), &count, |k| {
                values.at(&k) * dense.at((columns.at(k), j))
            })
        })?;
        if !product.dtype().is_float() {
            return Ok(product);
        }
        // Entry by entry, its gradient takes time for the entries, and not for each pair of a row and an entry.
        let marks = te::scatter_add("marks", &full(&count + 1, 0, DType::I64)?, &starts, |[i]| (row_starts.at(i), 1))?;
        let (rows_begun, zeros) = (cumsum(marks, 0)?, full((&rows + 1, &width), 0, product.dtype())?);
        let entries = te::scatter_add("entries", &zeros, (&count, &width), |[k, j]| {
            let is_used = rows_begun.at(k).greater(0) & rows_begun.at(k).less_equal(&rows);
            let term = (values.at(k) * dense.at((columns.at(k), j))).when(&is_used, 0);
            (((rows_begun.at(k) - 1).when(is_used, &rows), j), term)
        })?;
        // The extra row takes the entries that no row has.
        product.differentiated_as(compute("entries", product.shape(), |[i, j]| entries.at((i, j)))?)
    };
    product().map_err(|error| error.context("sparse_matmul"))
}
