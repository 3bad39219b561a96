"""Matrix products and attention."""

from __future__ import annotations

from typing import Any

from tenweft._backend.operators.elementwise import scaled
from tenweft._backend.operators.table import Result, lowers, require
from tenweft._backend.te import Element, Expr, Size, Tensor, arithmetic, gradients, topi


def _unmerged_batch(result: Result) -> list[Size] | None:
    """PyTorch merges the axes of a batch for a product, and splits them again by a view. These are the axes of that view."""
    merged = result.node.meta["val"]
    for user in result.node.users:
        if str(user.target) in ("aten.view.default", "aten._unsafe_view.default"):
            split = user.meta["val"]
            # Comparing symbolic sizes themselves would add guards.
            if split.ndim > merged.ndim == 3 and list(map(str, split.shape[-2:])) == list(map(str, merged.shape[1:])):
                return result.symbols.shape(split)[:-2]
    return None


def _product(result: Result, a: Tensor, b: Tensor, dtype: str) -> Any:
    """With its batch as its readers have it, a product can share their kernel, as the products of attention do."""
    require(a.dtype == b.dtype, "its operands' dtypes differ")
    if batch := _unmerged_batch(result):
        a, b = (topi.reshape(operand, [*batch, *operand.shape[1:]]) for operand in (a, b))
        return topi.reshape(topi.matmul(a, b, out_dtype=dtype), result.shape)
    return topi.matmul(a, b, out_dtype=dtype)


@lowers("mm bmm _int_mm")
def matmul(result: Result, a: Tensor, b: Tensor) -> Any:
    return _product(result, a, b, result.dtype)


@lowers("addmm baddbmm")
def add_matmul(result: Result, bias: Tensor, a: Tensor, b: Tensor, beta: Element, alpha: Element) -> Any:
    """The sum is rounded once. With a `beta` of 0 the bias is not read, so its NaNs do not count."""
    product = scaled(_product(result, a, b, arithmetic(result.dtype)), alpha)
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
