//! Sums of products.

use tenweft_abi::{Result, bail, ensure};
use tenweft_te::{self as te, Expr, IndexVar, Size, Tensor, broadcast_index, broadcast_shapes, compute_dyn, same_size};

/// The options of [`matmul_with`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MatmulOptions {
    transpose_a: bool,
    transpose_b: bool,
}

impl MatmulOptions {
    /// No transposes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Swaps the last two axes of `a`.
    pub fn transpose_a(self, transpose_a: bool) -> Self {
        Self { transpose_a, ..self }
    }

    /// Swaps the last two axes of `b`.
    pub fn transpose_b(self, transpose_b: bool) -> Self {
        Self { transpose_b, ..self }
    }
}

/// One side of a matrix product: a vector, or a batch of matrices.
struct Factor<'a> {
    tensor: &'a Tensor,
    batch: &'a [Size],
    /// The axis that stays in the result. A vector has none.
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

    fn at(&self, batch: &[IndexVar], kept: &[IndexVar], depth: IndexVar) -> Expr {
        let mut index = broadcast_index(self.batch, batch);
        index.extend(kept.iter().map(Expr::from));
        index.insert(if self.depth_is_last { index.len() } else { self.batch.len() }, depth.into());
        self.tensor.at(index)
    }
}

/// The matrix product, as NumPy's: leading axes broadcast, and a vector stands for one row or column.
pub fn matmul(a: impl AsRef<Tensor>, b: impl AsRef<Tensor>) -> Result<Tensor> {
    matmul_with(a, b, MatmulOptions::new())
}

/// [`matmul`] with either side transposed.
pub fn matmul_with(a: impl AsRef<Tensor>, b: impl AsRef<Tensor>, options: MatmulOptions) -> Result<Tensor> {
    let (a, b) = (Factor::new(a.as_ref(), !options.transpose_a)?, Factor::new(b.as_ref(), options.transpose_b)?);
    let mismatch = |what: &str| format!("matmul: {} and {} {what}", a.tensor, b.tensor);
    let depth = same_size(a.depth, b.depth, || mismatch(&format!("have depths {} and {}", a.depth, b.depth)))?;
    let batch = broadcast_shapes(&[a.batch, b.batch], || mismatch("have leading axes that do not broadcast"))?;
    compute_dyn("matmul", batch.iter().chain(a.kept).chain(b.kept).collect::<Vec<_>>(), |index| {
        let (batch, kept) = index.split_at(batch.len());
        let (row, column) = kept.split_at(usize::from(a.kept.is_some()));
        te::sum(depth, |[k]| a.at(batch, row, k) * b.at(batch, column, k))
    })
}

/// `x · weightᵀ + bias`, for `x: [..., in]`, `weight: [out, in]` and `bias: [out]`.
pub fn dense(x: impl AsRef<Tensor>, weight: impl AsRef<Tensor>, bias: Option<&Tensor>) -> Result<Tensor> {
    let (x, weight) = (x.as_ref(), weight.as_ref());
    let [mut out, weight_depth] = weight.dims().map_err(|error| error.context("dense"))?;
    let Some((depth, batch)) = x.shape().split_last() else { bail!("dense: {x} has rank 0") };
    let depth =
        same_size(depth, &weight_depth, || format!("dense: {x} and the weight {weight} must end in the same size"))?;
    if let Some(bias) = bias {
        let mismatch = || format!("dense: the bias {bias} must have one element for each row of {weight}");
        ensure!(bias.rank() == 1, "{}", mismatch());
        out = same_size(&out, &bias.shape()[0], mismatch)?;
    }
    compute_dyn("dense", [batch, &[out]].concat(), |index| {
        let (row, o) = (&index[..batch.len()], index[batch.len()]);
        let product = te::sum(depth, |[k]| x.at([row, &[k]].concat()) * weight.at((o, k)));
        bias.map_or(product.clone(), |bias| product + bias.at(o))
    })
}
