//! Attention, and the rotation of its queries and keys.

use tenweft_te::broadcast_index;

use super::prelude::*;

pub(super) const TABLE: &[Operator] = &[
    many(
        "Attention",
        "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision \
         left_window_size right_window_size",
        attention,
    ),
    one("ai.onnx.preview.FlexAttention", "scale score_mod prob_mod softmax_precision", flexible_attention),
    many("LinearAttention", "chunk_size kv_num_heads q_num_heads v_num_heads scale update_rule", linear_attention),
    one("RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary_embedding),
];

/// `[batch, length, heads * width]` as `[batch, length, heads, width]`.
fn with_heads(x: &Tensor, heads: impl Into<Size>) -> Result<Tensor> {
    let [batch, length, all] = x.dims()?;
    let heads: Size = heads.into();
    let width = all.divided_evenly(&heads, || format!("{x} cannot be cut into {heads} heads"))?;
    topi::reshape(x, (batch, length, heads, width))
}

/// `x` as `[batch, heads, length, width]`. If it has rank 3, it is cut into so many `heads`.
pub(super) fn split_heads(x: &Tensor, heads: impl FnOnce() -> Result<Size>) -> Result<Tensor> {
    if x.rank() == 4 { Ok(x.clone()) } else { move_axis(&with_heads(x, heads()?)?, 2, 1) }
}

/// Undoes [`split_heads`], for a tensor that had this `rank`.
pub(super) fn join_heads(x: &Tensor, rank: usize) -> Result<Tensor> {
    let [batch, heads, length, width] = x.dims()?;
    if rank == 4 { Ok(x.clone()) } else { topi::reshape(move_axis(x, 1, 2)?, (batch, length, heads * width)) }
}

/// The input at `position`, by the heads that the attribute `count` gives.
pub(super) fn heads_of(node: &Node<'_>, position: usize, count: &str) -> Result<Tensor> {
    split_heads(&node.input(position)?, || Ok(node.attribute::<usize>(count)?.into()))
}

/// `new` after any past keys or values, which are the input at `position`.
pub(super) fn after_past(node: &Node<'_>, position: usize, new: Tensor) -> Result<Tensor> {
    match node.optional_input(position)? {
        Some(past) => topi::concatenate([past, new], 2),
        None => Ok(new),
    }
}

/// The operands of attention, each as `[batch, heads, length, width]`.
pub(super) struct Attention {
    pub queries: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    pub scale: Option<f64>,
    /// The limit that `tanh` puts on the scores, or 0 for none.
    pub cap: f64,
    /// What is added to the scores. It is `-inf` where a query does not see a key.
    pub bias: Option<Tensor>,
}

impl Attention {
    /// Adds `bias` to what is added to the scores.
    pub fn add_bias(&mut self, node: &Node<'_>, bias: Tensor) -> Result<()> {
        self.bias = Some(match self.bias.take() {
            Some(earlier) => {
                let terms = node.aligned(&[earlier, bias])?;
                topi::add(&terms[0], &terms[1])?
            }
            None => bias,
        });
        Ok(())
    }

    /// Hides each key for which `sees` of the sample, the query and the key is false.
    pub fn hide_unless(
        &mut self,
        node: &Node<'_>,
        sees: impl FnOnce(IndexVar, IndexVar, IndexVar) -> Expr,
    ) -> Result<()> {
        let [batch, _, query_count, _] = self.queries.dims()?;
        let [_, _, key_count, _] = self.keys.dims()?;
        let bias = compute("mask", (batch, 1, query_count, key_count), |[n, _, i, j]| self.zero_if(sees(n, i, j)))?;
        self.add_bias(node, bias)
    }

    fn zero_if(&self, is_seen: Expr) -> Expr {
        zero(self.queries.dtype().arithmetic()).when(is_seen, f64::NEG_INFINITY)
    }

    pub fn result(&self) -> Result<Tensor> {
        if self.cap != 0.0 {
            return self.mix(&weights(&self.biased_scores()?)?);
        }
        let options = topi::AttentionOptions::new().mask(self.bias.as_ref()).scale(self.scale);
        topi::attention_with(&self.queries, &self.keys, &self.values, options)?.cast(self.queries.dtype())
    }

    /// Keys or values with a head for each head of the queries.
    fn for_each_head(&self, x: &Tensor) -> Result<Tensor> {
        let uneven = || format!("the heads of {} are no multiple of those of {x}", self.queries);
        topi::repeat(x, self.queries.dims::<4>()?[1].divided_evenly(&x.dims::<4>()?[1], uneven)?, 1)
    }

    fn scores(&self) -> Result<Tensor> {
        let wide = self.queries.dtype().arithmetic();
        let options = topi::MatmulOptions::new().transpose_b(true).out_dtype(wide);
        let products = topi::matmul_with(&self.queries, self.for_each_head(&self.keys)?, options)?;
        let width = Expr::from(&self.queries.shape()[3]).cast(wide);
        topi::multiply(products, self.scale.map_or(1.0 / width.sqrt(), Expr::from))
    }

    fn capped_scores(&self) -> Result<Tensor> {
        if self.cap == 0.0 { self.scores() } else { map(&self.scores()?, |score| (score / self.cap).tanh() * self.cap) }
    }

    fn biased_scores(&self) -> Result<Tensor> {
        self.bias.iter().try_fold(self.capped_scores()?, topi::add)
    }

    fn mix(&self, weights: &Tensor) -> Result<Tensor> {
        topi::matmul(weights, self.for_each_head(&self.values)?)?.cast(self.queries.dtype())
    }
}

/// The softmax of each row, or zeros for a query that sees no key.
fn weights(scores: &Tensor) -> Result<Tensor> {
    let peaks = reduce(scores, Reducer::Max, &[3], true)?;
    zip([&topi::softmax(scores, 3)?, &peaks], |[weight, peak]| weight.when(peak.not_equal(f64::NEG_INFINITY), 0))
}

fn attention(node: &Node<'_>) -> Result<Vec<Tensor>> {
    let mut attention = Attention {
        queries: heads_of(node, 0, "q_num_heads")?,
        keys: after_past(node, 4, heads_of(node, 1, "kv_num_heads")?)?,
        values: after_past(node, 5, heads_of(node, 2, "kv_num_heads")?)?,
        scale: node.optional_attribute("scale")?,
        cap: node.attribute_or("softcap", 0.0)?,
        bias: None,
    };
    if let Some(mask) = node.optional_input(3)? {
        attention.add_bias(node, mask_as_bias(node, &attention, &mask)?)?;
    }
    hide_by_position(node, &mut attention)?;

    let mut outputs = vec![
        join_heads(&attention.result()?, node.input(0)?.rank())?,
        attention.keys.clone(),
        attention.values.clone(),
    ];
    if node.has_output(3) {
        let scores = match node.attribute_or("qk_matmul_output_mode", 0_i64)? {
            0 => attention.scores()?,
            1 => attention.capped_scores()?,
            2 => attention.biased_scores()?,
            _ => weights(&attention.biased_scores()?)?,
        };
        outputs.push(scores.cast(attention.queries.dtype())?);
    }
    Ok(outputs)
}

/// A mask whose last axis is too short hides the other keys.
fn mask_as_bias(node: &Node<'_>, attention: &Attention, mask: &Tensor) -> Result<Tensor> {
    require_rank(mask, 1)?;
    let last = mask.rank() - 1;
    let key_count = &attention.keys.dims::<4>()?[2];
    let length = &mask.shape()[last];
    let is_repeated = length.index().is(1) && !node.is_at_least(24);
    let shape: Vec<Size> = with_element(mask.shape(), last, key_count);
    compute_dyn("mask", shape, |index| {
        let element = mask.at(if is_repeated { broadcast_index(mask.shape(), index) } else { as_exprs(index) });
        let bias = if mask.dtype() == DType::Bool {
            attention.zero_if(element)
        } else {
            element.cast(attention.queries.dtype().arithmetic())
        };
        bias.when(index[last].less(length) | is_repeated, f64::NEG_INFINITY)
    })
}

/// Applies the causal mask, the window and the lengths of the keys.
fn hide_by_position(node: &Node<'_>, attention: &mut Attention) -> Result<()> {
    let lengths = node.optional_input(6)?;
    let window =
        |name: &str| -> Result<Option<i64>> { Ok(Some(node.attribute_or(name, -1_i64)?).filter(|&size| size >= 0)) };
    let most_behind = window("left_window_size")?;
    let most_ahead = if node.flag("is_causal")? { Some(0) } else { window("right_window_size")? };
    if lengths.is_none() && most_behind.is_none() && most_ahead.is_none() {
        return Ok(());
    }
    let past_length = node.optional_input(4)?.map(|past| past.shape()[2].clone());
    let query_count = attention.queries.dims::<4>()?[2].clone();
    attention.hide_unless(node, |n, i, j| {
        let length = lengths.map(|lengths| lengths.at(n));
        let first_position = past_length.map(Expr::from).or(length.as_ref().map(|length| length - query_count));
        let lead = j - i - first_position.unwrap_or_else(|| 0.into());
        let conditions = [
            length.map(|length| j.less(length)),
            most_behind.map(|most| lead.greater_equal(-most)),
            most_ahead.map(|most| lead.less_equal(most)),
        ];
        conditions.into_iter().flatten().fold(Expr::from(true), |all, condition| all & condition)
    })
}

fn flexible_attention(node: &Node<'_>) -> Result<Tensor> {
    let scale = node.optional_attribute("scale")?;
    let attention = Attention {
        queries: node.input(0)?,
        keys: node.input(1)?,
        values: node.input(2)?,
        scale,
        cap: 0.0,
        bias: None,
    };
    let modified = |name: &str, x: Tensor| {
        let Some(graph) = node.optional_attribute(name)? else { return Ok(x) };
        node.run_subgraph(graph, vec![Value::Tensor(x)])?.first().unwrap_or(&Value::Absent).tensor()
    };
    let scores = attention.scores()?;
    let scores = modified("score_mod", scores.cast(node.dtype_or("softmax_precision", scores.dtype())?)?)?;
    attention.mix(&modified("prob_mod", topi::softmax(scores, -1)?)?)
}

/// Each head's state is a matrix from keys to values, which each token decays and then adds to.
fn linear_attention(node: &Node<'_>) -> Result<Vec<Tensor>> {
    let rules =
        [("gated_delta", (true, true)), ("gated", (true, false)), ("delta", (false, true)), ("linear", (false, false))];
    let (decays, corrects) = node.choice("update_rule", &rules)?;
    let key_heads: usize = node.attribute("kv_num_heads")?;
    let query_heads: usize = node.attribute("q_num_heads")?;
    let heads = Some(node.attribute_or("v_num_heads", 0_usize)?).filter(|&heads| heads > 0).unwrap_or(key_heads);
    let output_heads = heads.max(query_heads);
    ensure!(key_heads > 0 && query_heads > 0, "the numbers of heads must be positive");
    // Each sequence becomes `[length, batch, heads, width]`, with its own heads repeated up to the wanted number.
    let sequence = |position: usize, own_heads: usize, wanted_heads: usize| {
        let by_heads = with_heads(&node.input(position)?.cast(DType::F32)?, own_heads)?;
        move_axis(&topi::repeat(by_heads, wanted_heads / own_heads, 2)?, 1, 0)
    };
    let queries = sequence(0, query_heads, output_heads)?;
    let keys = sequence(1, key_heads, heads)?;
    let values = sequence(2, heads, heads)?;
    let [length, batch, _, key_width] = keys.dims()?;
    let none = topi::full((&length, 1, 1, 1), 0, DType::F32)?;
    let log_decays = if decays { sequence(4, heads, heads)? } else { none.clone() };
    let rates =
        if corrects { move_axis(&topi::expand_dims(node.input(5)?.cast(DType::F32)?, 3)?, 1, 0)? } else { none };

    let dtype = node.input(0)?.dtype();
    let initial = node
        .optional_input(3)?
        .map_or_else(|| topi::full((&batch, heads, &key_width, &values.shape()[3]), 0, dtype), Ok)?;
    let results = te::recur(
        "linear_attention",
        [initial.cast(DType::F32)?],
        [queries, keys, values, log_decays, rates],
        |states, rows| {
            let [query, key, value, log_decay, rate] = [0, 1, 2, 3, 4].map(|position| &rows[position]);
            let decayed = topi::multiply(&states[0], topi::expand_dims(topi::exp(log_decay)?, 3)?)?;
            let mut news = value.clone();
            if corrects {
                news = topi::multiply(rate, topi::subtract(value, topi::einsum("bhkv,bhk->bhv", [&decayed, key])?)?)?;
            }
            let state = topi::add(decayed, topi::einsum("bhk,bhv->bhkv", [key, &news])?)?;
            let read = topi::einsum("bhkv,bhk->bhv", [&topi::repeat(&state, output_heads / heads, 1)?, query])?;
            Ok(te::Step::new([state.clone()], [read, state]))
        },
    )?;

    let scale = match node.attribute_or("scale", 0.0)? {
        0.0 => 1.0 / Expr::from(key_width).cast(DType::F32).sqrt(),
        scale => scale.into(),
    };
    let output = join_heads(&move_axis(&topi::multiply(&results.outputs[0], scale)?, 0, 2)?, 3)?;
    let all_states = move_axis(&results.outputs[1], 0, 1)?;
    Ok(vec![output.cast(dtype)?, results.states[0].cast(initial.dtype())?, all_states.cast(initial.dtype())?])
}

/// Rotates pairs of the first `width` elements of each head of `x: [batch, heads, length, width]`.
///
/// `angle` gives the cosine and the sine for a sample, a token and a pair.
pub(super) fn rotate(
    x: &Tensor,
    width: &Size,
    is_interleaved: bool,
    angle: impl FnOnce(IndexVar, IndexVar, Expr) -> [Expr; 2],
) -> Result<Tensor> {
    let [batch, heads, length, head_width] = x.dims()?;
    let half = width / 2;
    let rotated = compute("rotated", (batch, heads, length, &half * 2), |[n, h, t, e]| {
        let (pair, member) = if is_interleaved { (e / 2, e % 2) } else { (e % &half, e / &half) };
        let partner = if is_interleaved { &pair * 2 + 1 - &member } else { &pair + (1 - &member) * &half };
        let [cosine, sine] = angle(n, t, pair);
        x.at((n, h, t, e)) * cosine + x.at((n, h, t, partner)) * (-&sine).when(member.equal(0), &sine)
    })?;
    let rest = head_width - &half * 2;
    if rest.index().is(0) { Ok(rotated) } else { topi::concatenate([rotated, part(x, 3, half * 2, rest)?], 3) }
}

/// The attribute that says how much of each head rotates, or else `default`.
pub(super) fn rotated_width(node: &Node<'_>, default: &Size) -> Result<Size> {
    Ok(match node.attribute_or("rotary_embedding_dim", 0_usize)? {
        0 => default.clone(),
        width => width.into(),
    })
}

fn rotary_embedding(node: &Node<'_>) -> Result<Tensor> {
    let x = heads_of(node, 0, "num_heads")?;
    let tables = [node.input(1)?, node.input(2)?];
    let positions = node.optional_input(3)?;
    let rotated =
        rotate(&x, &rotated_width(node, &x.shape()[3])?, node.flag("interleaved")?, |n, t, pair| {
            tables.map(|table| match &positions {
                Some(positions) => table
                    .at((positions.at(broadcast_index(&positions.shape()[..positions.rank().min(2)], &[n, t])), &pair)),
                None => table
                    .at([broadcast_index(&table.shape()[..table.rank().min(2)], &[n, t]), vec![pair.clone()]].concat()),
            })
        })?;
    join_heads(&rotated, node.input(0)?.rank())
}
