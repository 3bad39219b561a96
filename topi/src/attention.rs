//! Scaled dot-product attention. For each head, with `i` over the queries and `j` over the keys:
//!
//! ```text
//! scores[i, j]    = (sum over e of q[i, e] * k[j, e]) * scale, or -inf where the key is hidden
//! weights[i, j]   = softmax over j of scores[i, j], or 0 if every key is hidden
//! attention[i, e] = sum over j of weights[i, j] * v[j, e]
//! ```
//!
//! Each row `i` needs only its own scores, so the default rules compute all of this a block of rows at a time.

use tenweft_abi::{DType, Result, ensure};
use tenweft_te::{self as te, Expr, IndexVar, Size, Tensor, broadcast_index, broadcast_shapes, compute_dyn, same_size};

use crate::lines::Lines;
use crate::shapes::is_one;

/// The options of [`attention_with`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AttentionOptions {
    mask: Option<Tensor>,
    causal: bool,
    scale: Option<f64>,
}

impl AttentionOptions {
    /// The default options: every query sees every key, and the scale is `1 / sqrt(E)` for queries of width `E`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a mask that broadcasts to the scores, `[..., heads, queries, keys]`.
    ///
    /// A `bool` mask is true where a query sees a key. A mask of floats is added to the scaled scores.
    pub fn mask<'a>(self, mask: impl Into<Option<&'a Tensor>>) -> Self {
        Self { mask: mask.into().cloned(), ..self }
    }

    /// Sets whether query `i` sees only the keys `0..=i`. A mask applies as well.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets the factor of the scores.
    pub fn scale(self, scale: impl Into<Option<f64>>) -> Self {
        Self { scale: scale.into(), ..self }
    }
}

/// `softmax(q · kᵀ / sqrt(E)) · v`, as PyTorch's `scaled_dot_product_attention`.
///
/// The shapes are `q: [..., heads, L, E]`, `k: [..., heads, S, E]` and `v: [..., heads, S, V]`, and the result is
/// `[..., heads, L, V]`. The leading axes broadcast. `k` and `v` may have fewer heads than `q`, in which case each of
/// their heads serves a group of consecutive heads of `q`.
pub fn attention(q: impl AsRef<Tensor>, k: impl AsRef<Tensor>, v: impl AsRef<Tensor>) -> Result<Tensor> {
    attention_with(q, k, v, AttentionOptions::new())
}

/// Like [`attention`], with options for a mask and the scale. A query that sees no key gives zeros.
pub fn attention_with(
    q: impl AsRef<Tensor>,
    k: impl AsRef<Tensor>,
    v: impl AsRef<Tensor>,
    options: AttentionOptions,
) -> Result<Tensor> {
    attention_through(q.as_ref(), k.as_ref(), v.as_ref(), &options, &mut Ok)
}

/// Like [`attention_with`], but the weights go through `hook`, such as a dropout, which must keep their shape.
#[doc(hidden)]
pub fn attention_through(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    options: &AttentionOptions,
    hook: &mut dyn FnMut(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let attention = Attention::new(q, k, v)?;
    let scores = attention.scores(options)?;
    attention.mix(&hook(attention.weights(&scores)?)?)
}

/// The queries, the keys or the values: a batch of matrices, whose last axis before the matrix is that of the heads.
struct Heads<'a> {
    tensor: &'a Tensor,
    /// The sizes of the axes before the matrix, as if each head were repeated for its group.
    batch: Vec<Size>,
    /// How many heads of the queries each head serves, or `None` if the heads broadcast like any other axis.
    group: Option<Size>,
    length: &'a Size,
    width: &'a Size,
}

impl<'a> Heads<'a> {
    fn new(tensor: &'a Tensor) -> Result<Self> {
        ensure!(tensor.rank() >= 2, "attention: {tensor} must have a length and a width, and so rank 2 or more");
        let (batch, matrix) = tensor.shape().split_at(tensor.rank() - 2);
        Ok(Self { tensor, batch: batch.to_vec(), group: None, length: &matrix[0], width: &matrix[1] })
    }

    /// The same matrices, with the heads shared out among those of `queries`.
    fn serving(mut self, queries: &Heads<'_>) -> Result<Self> {
        if let (Some(heads), Some(query_heads)) = (self.batch.last_mut(), queries.batch.last())
            && heads != query_heads
            && !is_one(heads)
            && !is_one(query_heads)
        {
            let uneven =
                || format!("attention: the heads of {} must be a multiple of those of {}", queries.tensor, self.tensor);
            let group = query_heads.divided_evenly(heads, uneven)?;
            *heads = query_heads.checked_with(&group);
            self.group = Some(group);
        }
        Ok(self)
    }

    /// The element for the result's `batch` index.
    fn at(&self, batch: &[IndexVar], position: IndexVar, feature: IndexVar) -> Expr {
        let mut index = broadcast_index(&self.batch, batch);
        if let (Some(head), Some(group)) = (index.last_mut(), &self.group) {
            *head = head.floor_div(group);
        }
        index.extend([position.into(), feature.into()]);
        self.tensor.at(index)
    }
}

/// The operands of an attention, and their checked sizes.
struct Attention<'a> {
    q: Heads<'a>,
    k: Heads<'a>,
    v: Heads<'a>,
    batch: Vec<Size>,
    key_count: Size,
    key_width: Size,
    dtype: DType,
}

impl<'a> Attention<'a> {
    fn new(q: &'a Tensor, k: &'a Tensor, v: &'a Tensor) -> Result<Self> {
        let queries = Heads::new(q)?;
        let keys = Heads::new(k)?.serving(&queries)?;
        let values = Heads::new(v)?.serving(&queries)?;
        let key_width = same_size(queries.width, keys.width, || {
            format!("attention: the queries {q} and the keys {k} must end in the same size")
        })?;
        let key_count = same_size(keys.length, values.length, || {
            format!("attention: the keys {k} and the values {v} must have the same length")
        })?;
        let batch = broadcast_shapes(&[&queries.batch, &keys.batch, &values.batch], || {
            format!("attention: {q}, {k} and {v} have leading axes that do not broadcast")
        })?;
        let dtype = q.dtype().promote(k.dtype()).promote(v.dtype()).floating();
        Ok(Self { q: queries, k: keys, v: values, batch, key_count, key_width, dtype })
    }

    /// The shape of the scores, with the checks that `mask` suits it.
    fn scores_shape(&self, mask: Option<&Tensor>) -> Result<Vec<Size>> {
        let mut shape = self.batch.clone();
        shape.extend([self.q.length.clone(), self.key_count.clone()]);
        let Some(mask) = mask else { return Ok(shape) };
        ensure!(
            mask.dtype() == DType::Bool || mask.dtype().is_float(),
            "attention: the mask {mask} must hold bool, or floats to add to the scores"
        );
        // `attention(q, k, v, true)` most likely means `causal=true`.
        ensure!(mask.rank() > 0, "attention: the mask must have an axis for the keys; `causal` is given by keyword");
        let mismatch = format!("attention: the mask {mask} does not broadcast to the scores, of shape {shape:?}");
        ensure!(mask.rank() <= shape.len(), "{mismatch}");
        for (size, mask_size) in shape.iter_mut().rev().zip(mask.shape().iter().rev()) {
            if !is_one(mask_size) {
                *size = size.checked_with(&same_size(size, mask_size, || mismatch.clone())?);
            }
        }
        Ok(shape)
    }

    fn scores(&self, options: &AttentionOptions) -> Result<Tensor> {
        let wide = self.dtype.arithmetic();
        let scale = match (options.scale, self.key_width.as_usize()) {
            (Some(scale), _) => Expr::from(scale),
            (None, Some(width)) => Expr::from(1.0 / (width.max(1) as f64).sqrt()),
            (None, None) => 1.0 / Expr::from(self.key_width.at_least(1)).cast(wide).sqrt(),
        };
        compute_dyn("scores", self.scores_shape(options.mask.as_ref())?, |index| {
            let (batch, i, j) = split_matrix_index(index);
            let term = |[e]: [IndexVar; 1]| self.q.at(batch, i, e).cast(wide) * self.k.at(batch, j, e).cast(wide);
            let mut score = te::sum(&self.key_width, term) * scale;
            if let Some(mask) = &options.mask {
                let element = mask.at(broadcast_index(mask.shape(), index));
                score = match mask.dtype() {
                    DType::Bool => score.when(element, f64::NEG_INFINITY),
                    _ => score + element.cast(wide),
                };
            }
            if options.causal { score.when(j.less_equal(i), f64::NEG_INFINITY) } else { score }
        })
    }

    /// The softmax of each row of `scores`, or zeros for a row that is all `-inf`.
    ///
    /// The weights have the result's dtype, as in PyTorch's fused kernels, so that matrix instructions can take them.
    fn weights(&self, scores: &Tensor) -> Result<Tensor> {
        let rows = Lines::new("attention", scores, -1)?;
        let peak = rows.compute("peak", |row| te::max(rows.length(), |[j]| scores.at(row.index(j))))?;
        let exp = compute_dyn("exp", scores.shape(), |index| {
            let peak = rows.read(&peak, index);
            // The shift cancels in every weight, so its gradient would cancel too.
            let shift = peak.when(peak.not_equal(f64::NEG_INFINITY), 0).with_slopes([]);
            (scores.at(index) - shift).exp()
        })?;
        let scale = rows.compute("scale", |row| {
            let total = te::sum(rows.length(), |[j]| exp.at(row.index(j)));
            1.0 / total.when(total.not_equal(0), 1)
        })?;
        compute_dyn("weights", scores.shape(), |index| (exp.at(index) * rows.read(&scale, index)).cast(self.dtype))
    }

    /// The sum of the values under each row of `weights`.
    fn mix(&self, weights: &Tensor) -> Result<Tensor> {
        let mut shape = weights.shape().to_vec();
        shape.pop();
        shape.push(self.v.width.clone());
        compute_dyn("attention", shape, |index| {
            let (batch, i, e) = split_matrix_index(index);
            te::sum(&self.key_count, |[j]| weights.at([batch, &[i, j]].concat()) * self.v.at(batch, j, e))
        })
    }
}

/// The batch index, the row and the column of an index into a batch of matrices.
fn split_matrix_index(index: &[IndexVar]) -> (&[IndexVar], IndexVar, IndexVar) {
    let (batch, in_matrix) = index.split_at(index.len() - 2);
    (batch, in_matrix[0], in_matrix[1])
}
