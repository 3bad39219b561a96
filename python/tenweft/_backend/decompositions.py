"""Which operators AOTAutograd replaces by others before a graph reaches the table of operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch._decomp import core_aten_decompositions, get_decompositions

from tenweft._backend.dropout import dropout
from tenweft._backend.operators import LOWERINGS

aten: Any = torch.ops.aten
Tensor = torch.Tensor

# PyTorch has formulas for these too, though it does not use them to reach its core operators.
_ALSO_DECOMPOSED = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training batch_norm_backward native_batch_norm
    native_group_norm native_layer_norm addmv dist linalg_vector_norm std_mean upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_trilinear3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d narrow_copy permute_copy unbind_copy view_copy
    new_empty_strided
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    packets = [getattr(aten, name) for name in _ALSO_DECOMPOSED.split() if hasattr(aten, name)]
    table = {}
    core: Any = core_aten_decompositions()
    for operator, formula in [*core.items(), *get_decompositions(packets).items()]:
        # A formula for random numbers would draw others than eager mode does.
        is_random = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
        if str(operator) not in LOWERINGS and not is_random:
            table[operator] = formula
    table[aten.native_dropout.default] = dropout
    table[aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = _attention_backward
    table[aten._native_multi_head_attention.default] = _multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    return table


@torch.library.custom_op(
    "tenweft::attention_backward",
    mutates_args=(),
    schema="(Tensor seed, Tensor q, Tensor k, Tensor v, bool causal, Tensor? mask, float? scale) -> (Tensor, Tensor, Tensor)",
)
def attention_backward(
    seed: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of attention from its operands alone. PyTorch's operator also wants results that ours never stores."""
    results = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(seed, q, k, v, *results, 0.0, causal, attn_mask=mask, scale=scale)  # type: ignore[no-any-return]


# The body calls only PyTorch's operators, so it serves for fake tensors too.
attention_backward.register_fake(attention_backward._init_fn)


def _attention_backward(
    seed: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    return attention_backward(seed, q, k, v, is_causal, attn_mask, scale)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x.reshape(-1, x.shape[-1]), weight.t()).view(*x.shape[:-1], weight.shape[0])


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """What `nn.MultiheadAttention` calls for inference. Any element of `mask` but 0 hides a key."""
    projected = map(_linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (x.view(*x.shape[:2], heads, width // heads).transpose(1, 2) for x in projected)
    weights = query.new_empty(0)
    if mask is None and not need_weights:
        mixed = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]
    else:
        scores = (q / math.sqrt(width // heads)) @ k.transpose(2, 3)
        if mask is not None:
            is_mask_of_padding = mask_type == 1 and mask.ndim == 2
            scores = scores.masked_fill((mask[:, None, None] if is_mask_of_padding else mask) != 0, -math.inf)
        all_weights = scores.softmax(-1)
        mixed = all_weights @ v
        if need_weights:
            weights = all_weights.mean(1) if average_weights else all_weights
    return _linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_gamma: Tensor,
    first_beta: Tensor,
    second_gamma: Tensor,
    second_beta: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls for inference."""

    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = _linear(x, up_weight, up_bias)
        return _linear(F.gelu(hidden) if use_gelu else F.relu(hidden), down_weight, down_bias)

    for block, gamma, beta in [(attend, first_gamma, first_beta), (feed_forward, second_gamma, second_beta)]:
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gamma, beta, epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], gamma, beta, epsilon)
    return x.contiguous()
