//! Operators whose indices come from data, as in `y[i] = x[indices[i]]`.
//!
//! A negative index counts from the end, and an index that is out of range fails the call, except in `one_hot`.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::axes::{IntoAxes, IntoAxis, position, positions};
use tenweft_te::ir::Checks;
use tenweft_te::{self as te, Expr, Size, Tensor, compute, compute_dyn, same_size};

use crate::creation::full;
use crate::layout::reshape;
use crate::reduction::cumsum;
use crate::shapes::{as_exprs, element_count};

/// The slices of `x` at `indices` along one axis. In the result, the axes of `indices` take the place of that axis.
///
/// With `..` as the axis, `x` is flattened first. A negative index counts from the end, and a bad index fails the call.
pub fn take(x: impl AsRef<Tensor>, indices: impl AsRef<Tensor>, axis: impl IntoAxes) -> Result<Tensor> {
    let x = x.as_ref();
    let indices = indices.as_ref();
    let axes = positions("take", x, axis)?;
    let &[axis] = &axes[..] else {
        ensure!(axes.len() == x.rank(), "take takes one axis, or all");
        let flat = reshape(x, element_count(x.shape()))?.named(x.name());
        return take(flat, indices, 0);
    };
    let shape = [&x.shape()[..axis], indices.shape(), &x.shape()[axis + 1..]].concat();
    compute_dyn("take", shape, |index| {
        let (before, rest) = index.split_at(axis);
        let (into_indices, after) = rest.split_at(indices.rank());
        x.at([as_exprs(before), vec![indices.at(into_indices)], as_exprs(after)].concat())
    })
}

/// Reads `x` along `axis` at the position that each element of `indices` gives, as `torch.gather` does.
///
/// The result has the shape of `indices`. For matrices and axis 1, `y[i, j]` is `x[i, indices[i, j]]`.
pub fn gather(x: impl AsRef<Tensor>, axis: impl IntoAxis, indices: impl AsRef<Tensor>) -> Result<Tensor> {
    let x = x.as_ref();
    let indices = indices.as_ref();
    let axis = position("gather", x, axis)?;
    ensure!(x.rank() == indices.rank(), "gather: {x} and the indices {indices} must have the same rank");
    let too_large = || format!("gather: the indices {indices} may be larger than {x} only along axis {axis}");
    let mut shape = indices.shape().to_vec();
    for other_axis in (0..x.rank()).filter(|&other_axis| other_axis != axis) {
        let room = &x.shape()[other_axis] - &shape[other_axis];
        // If there are no indices, nothing is read, so a lack of room does no harm.
        let slack = room.at_least(element_count(indices.shape()) * -1);
        shape[other_axis] = shape[other_axis].requiring(&slack, too_large)?;
    }
    compute_dyn("gather", shape, |index| {
        let mut source = as_exprs(index);
        source[axis] = indices.at(index);
        x.at(source)
    })
}

/// For each element of `indices`, an `f32` row of length `depth` that has a 1 at that index and zeros elsewhere.
///
/// An index outside `0..depth` gives a row of zeros.
pub fn one_hot(indices: impl AsRef<Tensor>, depth: impl Into<Size>) -> Result<Tensor> {
    let indices = indices.as_ref();
    let rank = indices.rank();
    let shape = [indices.shape(), &[depth.into()]].concat();
    compute_dyn("one_hot", shape, |index| {
        let class = indices.at(&index[..rank]);
        let class = if class.dtype() == DType::U64 { class.saturated_to_i64() } else { class };
        class.equal(index[rank]).cast(DType::F32)
    })
}

/// The product of a sparse matrix in CSR form and the matrix `dense`.
///
/// Row `i` of the sparse matrix has `values[k]` in the column `columns[k]`, for `k` from `row_starts[i]` up to
/// `row_starts[i + 1]`.
pub fn sparse_matmul(
    values: impl AsRef<Tensor>,
    columns: impl AsRef<Tensor>,
    row_starts: impl AsRef<Tensor>,
    dense: impl AsRef<Tensor>,
) -> Result<Tensor> {
    SparseProduct::new(values.as_ref(), columns.as_ref(), row_starts.as_ref(), dense.as_ref())
        .and_then(|product| product.define())
        .map_err(|error| error.context("sparse_matmul"))
}

/// The operands of [`sparse_matmul`], and their checked sizes.
struct SparseProduct<'a> {
    values: &'a Tensor,
    columns: &'a Tensor,
    row_starts: &'a Tensor,
    dense: &'a Tensor,
    /// The number of stored entries of the sparse matrix.
    entry_count: Size,
    row_count: Size,
    width: Size,
}

impl<'a> SparseProduct<'a> {
    fn new(values: &'a Tensor, columns: &'a Tensor, row_starts: &'a Tensor, dense: &'a Tensor) -> Result<Self> {
        let [value_count] = values.dims()?;
        let [column_count] = columns.dims()?;
        let [start_count] = row_starts.dims()?;
        let [_, width] = dense.dims()?;
        let mismatch = || format!("{values} and {columns} must have the same length");
        let entry_count = same_size(&value_count, &column_count, mismatch)?;
        let row_count = start_count - 1;
        let row_count = row_count.requiring(&row_count, || format!("{row_starts} must have at least one element"))?;
        Ok(Self { values, columns, row_starts, dense, entry_count, row_count, width })
    }

    /// What the entry `k` adds to the column `j` of its row of the result.
    fn term(&self, k: Expr, j: Expr) -> Expr {
        self.values.at(&k) * self.dense.at((self.columns.at(k), j))
    }

    /// The same, without the checks that [`Self::check_columns`] and the bounds of a row have made already.
    fn unchecked_term(&self, k: Expr, j: Expr) -> Expr {
        let column = self.columns.at_checked_elsewhere(&k).saturated_to_i64();
        let position = (&column + &self.dense.shape()[0]).when(column.less(0), column);
        self.values.at_checked_elsewhere(k) * self.dense.at_checked_elsewhere((position, j))
    }

    /// Checks the columns of all rows in one sweep, which is several times faster than row by row.
    fn check_columns(&self) -> Result<Checks> {
        let dtype = self.columns.dtype();
        ensure!(!dtype.is_float() && dtype != DType::Bool, "{} must hold integers", self.columns);
        let positions = compute("columns", &self.entry_count, |[k]| {
            let is_in_a_row = k.greater_equal(self.row_starts.at(0)) & k.less(self.row_starts.at(&self.row_count));
            self.columns.at(k).as_position(self.dense, &self.dense.shape()[0]).when(is_in_a_row, 0)
        })?;
        let mut checks = Checks::default();
        checks.require_indices_of(&positions);
        Ok(checks)
    }

    fn define(&self) -> Result<Tensor> {
        let checks = self.check_columns()?;
        let sums = compute("sparse_matmul", (&self.row_count, &self.width), |[i, j]| {
            let start = self.row_starts.at(i);
            let end = self.row_starts.at(i + 1);
            te::sum_between(start, end, &self.entry_count, |k| self.unchecked_term(k, j.into()))
        })?;
        let product = checks.guard("sparse_matmul", &sums);
        if !product.dtype().is_float() {
            return Ok(product);
        }
        product.differentiated_as(self.by_entries(&product)?)
    }

    /// The same values as `product`, as a scatter of each entry's terms.
    ///
    /// The gradient of this form takes time for the entries, and not for each pair of a row and an entry.
    fn by_entries(&self, product: &Tensor) -> Result<Tensor> {
        let Self { row_starts, entry_count, row_count, width, .. } = self;
        // Counting the rows that start at or before an entry gives that entry's row, plus 1.
        let no_marks = full(entry_count + 1, 0, DType::I64)?;
        let marks = te::scatter_add("marks", no_marks, row_starts.shape(), |[i]| (row_starts.at(i), 1))?;
        let rows_begun = cumsum(marks, 0)?;
        // An extra row takes the entries that belong to no row.
        let zeros = full((row_count + 1, width), 0, product.dtype())?;
        let sums = te::scatter_add("entries", zeros, (entry_count, width), |[k, j]| {
            let is_in_a_row = rows_begun.at(k).greater(0) & rows_begun.at(k).less_equal(row_count);
            let term = self.term(k.into(), j.into()).when(&is_in_a_row, 0);
            let row = (rows_begun.at(k) - 1).when(is_in_a_row, row_count);
            ((row, j), term)
        })?;
        compute("entries", product.shape(), |[i, j]| sums.at((i, j)))
    }
}
