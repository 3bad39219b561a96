//! The operators that ONNX Runtime's optimizers put into transformers, in the domain `com.microsoft`.

use super::attention::{Attention, after_past, heads_of, join_heads, rotate, rotated_width, split_heads};
use super::elementwise::swish;
use super::normalization::{layer_norm, rms_norm};
use super::prelude::*;
use super::slicing::parts_of;

pub(super) const TABLE: &[Operator] = &[
    one("com.microsoft.Gelu", "", |node| topi::gelu(node.input(0)?)),
    one("com.microsoft.BiasGelu", "", |node| topi::gelu(with_bias(node, node.input(0)?, 1)?)),
    one("com.microsoft.FastGelu", "", |node| topi::gelu_tanh(with_bias(node, node.input(0)?, 1)?)),
    one("com.microsoft.QuickGelu", "alpha", |node| swish(&node.input(0)?, node.attribute_or("alpha", 1.702)?)),
    values("com.microsoft.SkipLayerNormalization", "epsilon", |node| {
        after_skip(node, 4, |sum, epsilon| {
            Ok(layer_norm(node, sum, &node.input(2)?, node.optional_input(3)?, epsilon)?.remove(0))
        })
    }),
    values("com.microsoft.SkipSimplifiedLayerNormalization", "epsilon", |node| {
        after_skip(node, 3, |sum, epsilon| rms_norm(node, sum, &node.input(2)?, epsilon))
    }),
    // The accuracy level allows narrower arithmetic, and does not ask for it.
    one("com.microsoft.MatMulNBits", "K N bits block_size accuracy_level", matmul_of_packed_bits),
    one("com.microsoft.RotaryEmbedding", "interleaved num_heads rotary_embedding_dim scale", rotary_embedding),
    many("com.microsoft.MultiHeadAttention", "num_heads scale unidirectional mask_filter_value", multi_head_attention),
    many(
        "com.microsoft.GroupQueryAttention",
        "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved smooth_softmax qk_output",
        group_query_attention,
    ),
];

fn with_bias(node: &Node<'_>, x: Tensor, position: usize) -> Result<Tensor> {
    node.optional_input(position)?.iter().try_fold(x, topi::add)
}

fn refuse_inputs(node: &Node<'_>, positions: impl IntoIterator<Item = usize>) -> Result<()> {
    match positions.into_iter().find(|&position| node.has_input(position)) {
        Some(position) => bail!("its input number {} is not supported", position + 1),
        None => Ok(()),
    }
}

/// Normalizes the sum of the first two inputs and any bias. The sum is the fourth output.
fn after_skip(
    node: &Node<'_>,
    bias_position: usize,
    normalize: impl FnOnce(&Tensor, f64) -> Result<Tensor>,
) -> Result<Vec<Value>> {
    let terms = node.aligned(&[node.input(0)?, node.input(1)?])?;
    let sum = with_bias(node, topi::add(&terms[0], &terms[1])?, bias_position)?;
    let normalized = normalize(&sum, node.attribute_or("epsilon", 1e-12)?)?;
    Ok(vec![Value::Tensor(normalized), Value::Absent, Value::Absent, Value::Tensor(sum)])
}

fn matmul_of_packed_bits(node: &Node<'_>) -> Result<Tensor> {
    refuse_inputs(node, [4])?;
    let x = node.input(0)?;
    let (depth, width): (usize, usize) = (node.attribute("K")?, node.attribute("N")?);
    let bits: usize = node.attribute_or("bits", 4)?;
    let block: usize = node.attribute("block_size")?;
    ensure!([2, 4, 8].contains(&bits) && block > 0, "only 2, 4 and 8 bits are supported, in blocks that are not empty");
    let by_rows = |position: usize| topi::reshape(node.input(position)?, (width, -1));
    let (packed, scales) = (by_rows(1)?, by_rows(2)?);
    let zero_points = node.has_input(3).then(|| by_rows(3)).transpose()?;
    let per_byte = 8 / bits;
    let unpack = |bytes: &Tensor, row: IndexVar, position: Expr| {
        let shift = (&position % per_byte * bits).cast(DType::U8);
        (bytes.at((row, position.floor_div(per_byte))) >> shift & ((1 << bits) - 1)).cast(DType::F32)
    };
    let weight = compute("weight", (width, depth), |[n, k]| {
        let zero_point = match &zero_points {
            Some(floats) if floats.dtype().is_float() => floats.at((n, k.floor_div(block))),
            Some(bytes) => unpack(bytes, n, k.floor_div(block)),
            None => (1 << (bits - 1)).into(),
        };
        ((unpack(&packed, n, k.into()) - zero_point) * scales.at((n, k.floor_div(block)))).cast(x.dtype())
    })?;
    topi::dense(x, weight, node.optional_input(5)?.as_ref())
}

/// The width that tables of cosines and sines rotate.
fn width_of_tables(tables: &[Tensor; 2]) -> Result<Size> {
    Ok(&tables[0].dims::<2>()?[1] * 2)
}

fn rotary_embedding(node: &Node<'_>) -> Result<Tensor> {
    let input = node.input(0)?;
    let positions = node.input(1)?;
    let tables = [node.input(2)?, node.input(3)?];
    let table_width = width_of_tables(&tables)?;
    let x = split_heads(&input, || match node.attribute_or("num_heads", 0_usize)? {
        0 => Ok(&input.dims::<3>()?[2] / &table_width),
        heads => Ok(heads.into()),
    })?;
    let rotated = rotate(&x, &rotated_width(node, &x.shape()[3])?, node.flag("interleaved")?, |n, t, pair| {
        // One position is that of the first token.
        let position = if positions.rank() == 2 { positions.at((n, t)) } else { Expr::or_fault(|| node.scalar(1)) + t };
        tables.map(|table| table.at((&position, &pair)))
    })?;
    join_heads(&rotated, input.rank())
}

fn multi_head_attention(node: &Node<'_>) -> Result<Vec<Tensor>> {
    refuse_inputs(node, 8..node.inputs.len())?;
    let mut operands = [node.input(0)?, node.input(1)?, node.input(2)?];
    if let Some(biases) = node.optional_input(3)? {
        let mut start = Size::from(0);
        // Keys and values that are cut into heads already have their biases.
        for operand in operands.iter_mut().filter(|operand| operand.rank() == 3) {
            let width = operand.shape()[2].clone();
            *operand = topi::add(&*operand, part(&biases, 0, &start, &width)?)?;
            start = start + width;
        }
    }
    let [queries, keys, values] =
        operands.map(|operand| split_heads(&operand, || Ok(node.attribute::<usize>("num_heads")?.into())));
    let mut attention = Attention {
        queries: queries?,
        keys: after_past(node, 6, keys?)?,
        values: after_past(node, 7, values?)?,
        scale: stated_scale(node)?,
        cap: 0.0,
        bias: node.optional_input(5)?,
    };
    let [batch, _, query_count, _] = attention.queries.dims()?;
    let [_, _, key_count, _] = attention.keys.dims()?;
    if let Some(mask) = node.optional_input(4)? {
        ensure!(
            mask.rank() > 1 || mask.shape() == [batch.clone()],
            "the mask {mask} has a layout that is not supported"
        );
        let penalty = node.attribute_or("mask_filter_value", -10_000.0)?;
        let bias = compute("mask", (batch, 1, &query_count, &key_count), |[n, _, i, j]| {
            let is_seen = match mask.rank() {
                1 => j.less(mask.at(n)),
                2 => mask.at((n, j)).greater(0),
                _ => mask.at((n, i, j)).greater(0),
            };
            zero(DType::F32).when(is_seen, penalty)
        })?;
        attention.add_bias(node, bias)?;
    }
    if node.flag("unidirectional")? {
        attention.hide_unless(node, |_, i, j| j.less_equal(i + (key_count - query_count)))?;
    }
    Ok(vec![join_heads(&attention.result()?, 3)?, attention.keys, attention.values])
}

/// A scale of 0 stands for the default.
fn stated_scale(node: &Node<'_>) -> Result<Option<f64>> {
    Ok(node.optional_attribute("scale")?.filter(|&scale| scale != 0.0))
}

/// The queries, keys and values, which may be packed into the first input.
fn grouped_operands(node: &Node<'_>) -> Result<Vec<Tensor>> {
    if node.has_input(1) {
        return Ok(vec![
            heads_of(node, 0, "num_heads")?,
            heads_of(node, 1, "kv_num_heads")?,
            heads_of(node, 2, "kv_num_heads")?,
        ]);
    }
    let key_heads: Size = node.attribute::<usize>("kv_num_heads")?.into();
    let heads = [node.attribute::<usize>("num_heads")?.into(), key_heads.clone(), key_heads];
    parts_of(&split_heads(&node.input(0)?, || Ok(&heads[0] + &heads[1] * 2))?, 1, &heads)
}

/// Each sample has its own length, and its new keys follow its own past in the cache.
fn group_query_attention(node: &Node<'_>) -> Result<Vec<Tensor>> {
    refuse_inputs(node, 11..node.inputs.len())?;
    ensure!(node.attribute_or("smooth_softmax", 0_i64)? != 1, "`smooth_softmax` is not supported");
    let mut operands = grouped_operands(node)?;
    let token_count = operands[0].dims::<4>()?[2].clone();
    let last_positions = flattened(&node.input(5)?)?;
    let past_lengths = map(&last_positions, |last| (last.cast(DType::I64) + 1 - &token_count).max(0))?;

    if node.flag("do_rotary")? {
        let tables = [node.input(7)?, node.input(8)?];
        let positions = node.optional_input(9)?;
        for operand in &mut operands[..2] {
            *operand = rotate(operand, &width_of_tables(&tables)?, node.flag("rotary_interleaved")?, |n, t, pair| {
                let position = positions.as_ref().map_or(past_lengths.at(n) + t, |positions| positions.at((n, t)));
                tables.each_ref().map(|table| table.at((&position, &pair)))
            })?;
        }
    }

    let total = node.shapes().changing_size_from(node.scalar(6)?, node.name)?;
    let mut attention = Attention {
        queries: operands[0].clone(),
        keys: extended_cache(node.optional_input(3)?, &operands[1], &past_lengths, &total)?,
        values: extended_cache(node.optional_input(4)?, &operands[2], &past_lengths, &total)?,
        scale: stated_scale(node)?,
        cap: node.attribute_or("softcap", 0.0)?,
        bias: node.optional_input(10)?,
    };
    let window = Some(node.attribute_or("local_window_size", -1_i64)?).filter(|&window| window >= 0);
    attention.hide_unless(node, |n, i, j| {
        let age = past_lengths.at(n) + i - j;
        age.greater_equal(0) & window.map_or(true.into(), |window| age.less(window))
    })?;
    Ok(vec![join_heads(&attention.result()?, 3)?, attention.keys, attention.values])
}

/// Each sample's past, then its `new` tokens, and then zeros. A `past` that is longer than `total` keeps its length.
fn extended_cache(past: Option<Tensor>, new: &Tensor, past_lengths: &Tensor, total: &Size) -> Result<Tensor> {
    let [batch, heads, token_count, width] = new.dims()?;
    let room = past.as_ref().map_or(Ok(0.into()), |past| past.dims::<4>().map(|[_, _, room, _]| room))?;
    compute("cache", (batch, heads, total.at_least(&room), width), |[n, h, j, e]| {
        let token = j - past_lengths.at(n);
        let nothing = zero(new.dtype());
        let old = past.map_or(nothing.clone(), |past| past.at((n, h, j, e)).when(j.less(&room), &nothing));
        old.when(token.less(0), new.at_clamped((n, h, &token, e)).when(token.less(&token_count), nothing))
    })
}
