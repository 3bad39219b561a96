//! Attention with several heads, between a projection of the inputs and a projection of the result.

use tenweft_abi::{bail, ensure};

use super::{Dense, DenseOptions, Dropout, member};
use crate::nn::{Init, Params};
use crate::prelude::*;

/// The options of [`MultiheadAttention::new_with`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MultiheadAttentionOptions {
    dropout: f64,
    omits_bias: bool,
    kdim: Option<usize>,
    vdim: Option<usize>,
    batch_first: bool,
}

impl MultiheadAttentionOptions {
    /// The default options: biases, no dropout, keys and values as wide as the queries, and the batch as the second axis.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the probability with which training drops each weight of the attention.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Sets whether the projections have biases.
    pub fn bias(self, bias: bool) -> Self {
        Self { omits_bias: !bias, ..self }
    }

    /// Sets the width of the keys.
    pub fn kdim(self, kdim: usize) -> Self {
        Self { kdim: Some(kdim), ..self }
    }

    /// Sets the width of the values.
    pub fn vdim(self, vdim: usize) -> Self {
        Self { vdim: Some(vdim), ..self }
    }

    /// Sets whether sequences are `[batch, length, width]`, and not `[length, batch, width]`.
    pub fn batch_first(self, batch_first: bool) -> Self {
        Self { batch_first, ..self }
    }
}

/// What [`MultiheadAttention::forward_with`] hides from the queries. All masks that are set apply together.
///
/// As in PyTorch's layer, and unlike in [`topi::attention_with`], a `bool` mask is true where a key is *hidden*. A mask of
/// floats is added to the scores.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AttentionMasks {
    attn_mask: Option<Tensor>,
    key_padding_mask: Option<Tensor>,
    causal: bool,
}

impl AttentionMasks {
    /// No masks: every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a mask of the shape `[queries, keys]` or `[batch * heads, queries, keys]`.
    pub fn attn_mask(self, mask: impl AsRef<Tensor>) -> Self {
        Self { attn_mask: Some(mask.as_ref().clone()), ..self }
    }

    /// Sets a mask of the shape `[batch, keys]`, or `[keys]` for inputs without a batch.
    pub fn key_padding_mask(self, mask: impl AsRef<Tensor>) -> Self {
        Self { key_padding_mask: Some(mask.as_ref().clone()), ..self }
    }

    /// Sets whether query `i` sees only the keys `0..=i`.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Both masks as one mask of floats that broadcasts to the `scores`, which are `[batch, heads, queries, keys]`.
    fn merged(&self, scores: [&Size; 4], is_batched: bool) -> Result<Option<Tensor>> {
        let [batch, heads, queries, keys] = scores;
        let mut terms = Vec::new();
        if let Some(mask) = &self.attn_mask {
            terms.push(if mask.rank() == 3 {
                topi::reshape(additive("attn_mask", mask, &[&(batch * heads), queries, keys])?, scores)?
            } else {
                additive("attn_mask", mask, &[queries, keys])?
            });
        }
        if let Some(mask) = &self.key_padding_mask {
            let shape = if is_batched { vec![batch, keys] } else { vec![keys] };
            terms.push(topi::reshape(additive("key_padding_mask", mask, &shape)?, (batch, 1, 1, keys))?);
        }
        match &terms[..] {
            [first, second] => topi::add(first, second).map(Some),
            _ => Ok(terms.pop()),
        }
    }
}

/// What a mask, which must have this `shape`, adds to the scores.
fn additive(name: &str, mask: &Tensor, shape: &[&Size]) -> Result<Tensor> {
    let is_bool = mask.dtype() == DType::Bool;
    ensure!(is_bool || mask.dtype().is_float(), "the {name} {mask} must hold bool, or floats to add to the scores");
    let mismatch = || format!("the {name} {mask} must have the shape {shape:?}");
    ensure!(mask.rank() == shape.len(), "{}", mismatch());
    let mut checked_shape = Vec::new();
    for (size, expected) in mask.shape().iter().zip(shape) {
        checked_shape.push(te::same_size(expected, size, mismatch)?);
    }
    te::compute_dyn(name, checked_shape, |index| {
        if is_bool { Expr::from(f64::NEG_INFINITY).when(mask.at(index), 0.0) } else { mask.at(index) }
    })
}

/// A layer that attends with several heads, as PyTorch's `MultiheadAttention` does.
#[derive(Clone, Debug)]
pub struct MultiheadAttention {
    /// The projections of the queries, the keys and the values.
    in_projections: Vec<Projection>,
    out_projection: Dense,
    heads: usize,
    head_width: usize,
    dropout: Dropout,
    batch_first: bool,
}

#[derive(Clone, Debug)]
struct Projection {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl MultiheadAttention {
    /// Adds the parameters `name.in_proj_weight: [3 * width, width]`, `name.in_proj_bias`, `name.out_proj.weight` and
    /// `name.out_proj.bias`. The `heads` share the `width` equally.
    pub fn new(params: &mut Params, name: &str, width: usize, heads: usize) -> Result<Self> {
        Self::new_with(params, name, width, heads, MultiheadAttentionOptions::new())
    }

    /// Like [`Self::new`], with options. If the keys or the values have another width, `q_proj_weight`, `k_proj_weight`
    /// and `v_proj_weight` take the place of `in_proj_weight`.
    pub fn new_with(
        params: &mut Params,
        name: &str,
        width: usize,
        heads: usize,
        options: MultiheadAttentionOptions,
    ) -> Result<Self> {
        let divides = width > 0 && width.is_multiple_of(heads);
        ensure!(divides, "`{name}`: a width of {width} does not divide among {heads} heads");
        let dropout = Dropout::new(params, options.dropout).map_err(|error| error.context(format!("`{name}`")))?;
        let input_widths = [width, options.kdim.unwrap_or(width), options.vdim.unwrap_or(width)];
        let stacked_width = Size::from(width) * 3;

        let mut weights = Vec::new();
        if input_widths == [width; 3] {
            let stacked = params.add(&member(name, "in_proj_weight"), (&stacked_width, width), Init::XavierUniform)?;
            weights = topi::split(stacked, 3, 0)?;
        } else {
            for (part, inputs) in ["q_proj_weight", "k_proj_weight", "v_proj_weight"].into_iter().zip(input_widths) {
                weights.push(params.add(&member(name, part), (width, inputs), Init::XavierUniform)?);
            }
        }
        let mut in_projections: Vec<_> = weights.into_iter().map(|weight| Projection { weight, bias: None }).collect();
        if !options.omits_bias {
            let stacked = params.add(&member(name, "in_proj_bias"), stacked_width, Init::Constant(0.0))?;
            for (projection, bias) in in_projections.iter_mut().zip(topi::split(stacked, 3, 0)?) {
                projection.bias = Some(bias);
            }
        }

        let out_options = DenseOptions::new().bias(!options.omits_bias);
        let out_projection = Dense::new_with(params, &member(name, "out_proj"), width, width, out_options)?;
        if let Some(bias) = out_projection.bias() {
            params.set(bias.name(), &ndarray::Array1::<f32>::zeros(width))?;
        }
        let batch_first = options.batch_first;
        Ok(Self { in_projections, out_projection, heads, head_width: width / heads, dropout, batch_first })
    }

    /// Lets every query attend to every key. The result has the shape of `query`.
    ///
    /// The inputs are `[length, batch, width]`, or `[batch, length, width]` with
    /// [`batch_first`](MultiheadAttentionOptions::batch_first), or `[length, width]` for one sequence.
    pub fn forward(
        &self,
        query: impl AsRef<Tensor>,
        key: impl AsRef<Tensor>,
        value: impl AsRef<Tensor>,
    ) -> Result<Tensor> {
        self.forward_with(query, key, value, AttentionMasks::new())
    }

    /// Like [`Self::forward`], with some keys hidden. A query that sees no key gives the bias of the last projection.
    pub fn forward_with(
        &self,
        query: impl AsRef<Tensor>,
        key: impl AsRef<Tensor>,
        value: impl AsRef<Tensor>,
        masks: AttentionMasks,
    ) -> Result<Tensor> {
        let inputs = [query.as_ref(), key.as_ref(), value.as_ref()];
        self.attend(inputs, &masks).map_err(|error| error.context("MultiheadAttention"))
    }

    fn attend(&self, inputs: [&Tensor; 3], masks: &AttentionMasks) -> Result<Tensor> {
        let [query, key, value] = inputs;
        let batch_axis = match inputs.map(Tensor::rank) {
            [2, 2, 2] => None,
            [3, 3, 3] => Some(if self.batch_first { 0 } else { 1 }),
            _ => bail!("{query}, {key} and {value} must all have rank 3, or all have rank 2"),
        };
        // The operator would broadcast a batch of 1, which here is rather a sign of the wrong order of axes.
        let mut batch = Size::from(1);
        if let Some(axis) = batch_axis {
            let mismatch = || format!("{query}, {key} and {value} must have the same batch size, along axis {axis}");
            batch = te::same_size(&query.shape()[axis], &key.shape()[axis], mismatch)?;
            batch = te::same_size(&batch, &value.shape()[axis], mismatch)?;
        }
        let layout = Layout { batch_axis, batch, heads: self.heads, head_width: self.head_width };

        let mut by_head = Vec::new();
        for (input, Projection { weight, bias }) in inputs.into_iter().zip(&self.in_projections) {
            let width = &weight.shape()[1];
            te::same_size(&input.shape()[input.rank() - 1], width, || format!("{input} must have the width {width}"))?;
            by_head.push(layout.split_heads(&topi::dense(input, weight, bias.as_ref())?)?);
        }
        let scores = [&layout.batch, &self.heads.into(), &by_head[0].shape()[2], &by_head[1].shape()[2]];
        let mask = masks.merged(scores, batch_axis.is_some())?;
        let options = topi::AttentionOptions::new().mask(mask.as_ref()).causal(masks.causal);
        let drop_weights = &mut |weights| self.dropout.forward(weights);
        let attended = topi::attention_through(&by_head[0], &by_head[1], &by_head[2], &options, drop_weights)?;
        self.out_projection.forward(layout.join_heads(&attended)?)
    }
}

/// Converts between the user's sequences and tensors of the shape `[batch, heads, length, head_width]`.
struct Layout {
    /// The position of the batch among the axes of the user's sequences, if they have a batch.
    batch_axis: Option<usize>,
    batch: Size,
    heads: usize,
    head_width: usize,
}

impl Layout {
    fn length_axis(&self) -> usize {
        if self.batch_axis == Some(0) { 1 } else { 0 }
    }

    fn split_heads(&self, sequences: &Tensor) -> Result<Tensor> {
        let length = &sequences.shape()[self.length_axis()];
        te::compute("heads", (&self.batch, self.heads, length, self.head_width), |[n, head, position, feature]| {
            let mut index = vec![position.into(), head * self.head_width + feature];
            if let Some(axis) = self.batch_axis {
                index.insert(axis, n.into());
            }
            sequences.at(index)
        })
    }

    fn join_heads(&self, by_head: &Tensor) -> Result<Tensor> {
        let mut shape = vec![by_head.shape()[2].clone(), (self.heads * self.head_width).into()];
        if let Some(axis) = self.batch_axis {
            shape.insert(axis, self.batch.clone());
        }
        te::compute_dyn("joined_heads", shape, |index| {
            let n = self.batch_axis.map_or(Expr::from(0), |axis| index[axis].into());
            let column = index[index.len() - 1];
            by_head.at((n, column / self.head_width, index[self.length_axis()], column % self.head_width))
        })
    }
}
