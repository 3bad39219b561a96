"""Matrix products and attention."""

from __future__ import annotations

from typing import Any

from tenweft._backend.operators.elementwise import scaled
from tenweft._backend.operators.table import Result, lowers, require
from tenweft._backend.te import Element, Expr, Tensor, arithmetic, gradients, topi


@lowers("mm bmm _int_mm")
def matmul(result: Result, a: Tensor, b: Tensor) -> Any:
    return topi.matmul(a, b, out_dtype=result.dtype)


@lowers("addmm baddbmm")
def add_matmul(result: Result, bias: Tensor, a: Tensor, b: Tensor, beta: Element, alpha: Element) -> Any:
    """The sum is rounded once. With a `beta` of 0 the bias is not read, so its NaNs do not count."""
    product = scaled(topi.matmul(a, b, out_dtype=arithmetic(result.dtype)), alpha)
    return product if not isinstance(beta, Expr) and beta == 0 else topi.add(product, scaled(bias, beta))


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    result: Result, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, mask: Tensor | None, scale: float | None
) -> list[Tensor | None]:
    require(dropout == 0 and not result.is_used(1), "it has dropout, or its second result is used")
    return [topi.attention(q, k, v, mask, causal, scale), None]


@lowers("attention_backward", namespace="tenweft")
def attention_backward(
    result: Result, seed: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float | None
) -> list[Tensor]:
    return gradients(lambda q, k, v: topi.attention(q, k, v, mask, causal, scale), [q, k, v], seed)
