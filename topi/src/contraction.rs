//! Matrix products: `y[..., i, j] = sum over k of a[..., i, k] * b[..., k, j]`.
//!
//! The summed axis `k` is called the *depth*.

use tenweft_abi::{DType, Result, bail};
use tenweft_te::{self as te, Expr, IndexVar, Size, Tensor, broadcast_index, broadcast_shapes, compute_dyn, same_size};

use crate::product_dtype::ProductDtype;
use crate::shapes::checked_length;

/// The options of [`matmul_with`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MatmulOptions {
    transpose_a: bool,
    transpose_b: bool,
    out_dtype: Option<DType>,
}

impl MatmulOptions {
    /// The default options, with neither operand transposed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether the last two axes of `a` are swapped before the product.
    pub fn transpose_a(self, transpose_a: bool) -> Self {
        Self { transpose_a, ..self }
    }

    /// Sets whether the last two axes of `b` are swapped before the product.
    pub fn transpose_b(self, transpose_b: bool) -> Self {
        Self { transpose_b, ..self }
    }

    /// Sets the dtype of the result, in which the products are also summed. So 8-bit operands can sum in `i32`.
    ///
    /// Floats are summed in `f32` or wider, and are not narrowed before they are multiplied.
    pub fn out_dtype(self, out_dtype: impl Into<Option<DType>>) -> Self {
        Self { out_dtype: out_dtype.into(), ..self }
    }
}

/// The options of [`dense_with`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LinearOptions {
    bias: Option<Tensor>,
    out_dtype: Option<DType>,
}

impl LinearOptions {
    /// The default options: no bias, and the dtype that the operands promote to.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a vector with one element for each row of the weight, which is added to the result.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// Sets the dtype of the result, as [`MatmulOptions::out_dtype`] does.
    pub fn out_dtype(self, out_dtype: impl Into<Option<DType>>) -> Self {
        Self { out_dtype: out_dtype.into(), ..self }
    }
}

/// One side of a matrix product: a vector, or a batch of matrices.
struct Factor<'a> {
    tensor: &'a Tensor,
    batch: &'a [Size],
    /// The size of the axis that stays in the result: the rows of `a`, or the columns of `b`. A vector has no such
    /// axis.
    kept: Option<&'a Size>,
    depth: &'a Size,
    depth_is_last: bool,
}

impl<'a> Factor<'a> {
    fn new(tensor: &'a Tensor, depth_is_last: bool) -> Result<Self> {
        let (batch, kept, depth) = match tensor.shape() {
            [] => bail!("matmul: {tensor} has rank 0; use `*`"),
            [depth] => (&[][..], None, depth),
            [batch @ .., kept, depth] if depth_is_last => (batch, Some(kept), depth),
            [batch @ .., depth, kept] => (batch, Some(kept), depth),
        };
        Ok(Self { tensor, batch, kept, depth, depth_is_last })
    }

    /// The element for the result's `batch` index. `kept` is the row or the column, and is empty for a vector.
    fn at(&self, batch: &[IndexVar], kept: &[IndexVar], k: IndexVar) -> Expr {
        let in_matrix = if self.depth_is_last { [kept, &[k]].concat() } else { [&[k], kept].concat() };
        let mut index = broadcast_index(self.batch, batch);
        index.extend(in_matrix.iter().map(Expr::from));
        self.tensor.at(index)
    }
}

/// The matrix product of `a` and `b`, as NumPy's `matmul`.
///
/// The axes before the last two broadcast. A vector stands for one row as `a`, and for one column as `b`.
pub fn matmul(a: impl AsRef<Tensor>, b: impl AsRef<Tensor>) -> Result<Tensor> {
    matmul_with(a, b, MatmulOptions::new())
}

/// Like [`matmul`], with options that transpose either operand, and that choose the result's dtype.
pub fn matmul_with(a: impl AsRef<Tensor>, b: impl AsRef<Tensor>, options: MatmulOptions) -> Result<Tensor> {
    let a = Factor::new(a.as_ref(), !options.transpose_a)?;
    let b = Factor::new(b.as_ref(), options.transpose_b)?;
    let mismatch = |problem: &str| format!("matmul: {} and {} {problem}", a.tensor, b.tensor);
    let depth = same_size(a.depth, b.depth, || mismatch(&format!("have depths {} and {}", a.depth, b.depth)))?;
    let batch_shape = broadcast_shapes(&[a.batch, b.batch], || mismatch("have leading axes that do not broadcast"))?;
    let shape: Vec<&Size> = batch_shape.iter().chain(a.kept).chain(b.kept).collect();
    let dtype = ProductDtype::new("matmul", &[a.tensor, b.tensor], options.out_dtype)?;
    compute_dyn("matmul", shape, |index| {
        let (batch, in_matrix) = index.split_at(batch_shape.len());
        let (row, column) = in_matrix.split_at(if a.kept.is_some() { 1 } else { 0 });
        dtype.finish(te::sum(depth, |[k]| dtype.widen(a.at(batch, row, k)) * dtype.widen(b.at(batch, column, k))))
    })
}

/// A fully connected layer, `x · weightᵀ + bias`, for `x: [..., in]`, `weight: [out, in]` and `bias: [out]`.
pub fn dense(x: impl AsRef<Tensor>, weight: impl AsRef<Tensor>, bias: Option<&Tensor>) -> Result<Tensor> {
    dense_with(x, weight, LinearOptions::new().bias(bias))
}

/// Like [`dense`], with options for the bias and the result's dtype.
pub fn dense_with(x: impl AsRef<Tensor>, weight: impl AsRef<Tensor>, options: LinearOptions) -> Result<Tensor> {
    let x = x.as_ref();
    let weight = weight.as_ref();
    let bias = options.bias.as_ref();
    let operands: Vec<&Tensor> = [x, weight].into_iter().chain(bias).collect();
    let dtype = ProductDtype::new("dense", &operands, options.out_dtype)?;
    let [mut features, weight_depth] = weight.dims().map_err(|error| error.context("dense"))?;
    let Some((depth, batch_shape)) = x.shape().split_last() else { bail!("dense: {x} has rank 0") };
    let mismatch = || format!("dense: {x} and the weight {weight} must end in the same size");
    let depth = same_size(depth, &weight_depth, mismatch)?;
    if let Some(bias) = bias {
        let mismatch = || format!("dense: the bias {bias} must have one element for each row of {weight}");
        features = checked_length(&features, bias, mismatch)?;
    }
    compute_dyn("dense", [batch_shape, &[features]].concat(), |index| {
        let batch = &index[..batch_shape.len()];
        let feature = index[batch_shape.len()];
        let product =
            te::sum(depth, |[k]| dtype.widen(x.at([batch, &[k]].concat())) * dtype.widen(weight.at((feature, k))));
        dtype.finish(match bias {
            Some(bias) => product + dtype.widen(bias.at(feature)),
            None => product,
        })
    })
}
