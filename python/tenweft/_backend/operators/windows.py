"""Convolutions and pools, each for 1, 2 and 3 dimensions, and their gradients."""

from __future__ import annotations

from typing import Any

from tenweft._backend.operators.table import Result, lowers, require
from tenweft._backend.te import Index, Size, Tensor, adjoint, arithmetic, compute, gradients, reduce, scatter, topi


def _per_axis(values: list[int], rank: int) -> list[int]:
    require(all(isinstance(value, int) for value in values), "its window is not fixed")
    return values * rank if len(values) == 1 else values


@lowers("convolution")
def convolution(
    result: Result,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    is_transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Any:
    require(x.dtype == weight.dtype, "its operands' dtypes differ")
    rank = weight.rank - 2
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    if is_transposed:
        window["output_padding"] = output_padding
    operator = getattr(topi, f"conv_transpose{rank}d" if is_transposed else f"conv{rank}d")
    return operator(x, weight, bias, groups=groups, **{name: _per_axis(values, rank) for name, values in window.items()})


@lowers("convolution_backward")
def convolution_backward(result: Result, seed: Tensor, x: Tensor, weight: Tensor, bias_shape: object, *options: Any) -> Any:
    """A gradient that the graph does not ask for is never computed."""
    *window, _ = options
    of_operands = gradients(lambda x, weight: convolution(result, x, weight, None, *window), [x, weight], seed)
    return [*of_operands, topi.sum(seed, [0, *range(2, seed.rank)])]


class _Pools:
    """The rows of the pools over the last `rank` axes."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        lowers(f"max_pool{rank}d_with_indices")(self.maximum)
        lowers(f"max_pool{rank}d_with_indices_backward")(self.maximum_backward)
        lowers(f"adaptive_max_pool{rank}d")(self.adaptive_maximum)
        lowers(f"adaptive_max_pool{rank}d_backward")(self.adaptive_maximum_backward)
        lowers(f"avg_pool{rank}d")(self.average)
        lowers(f"avg_pool{rank}d_backward")(self.average_backward)
        lowers(f"_adaptive_avg_pool{rank}d")(self.adaptive_average)
        lowers(f"_adaptive_avg_pool{rank}d_backward")(self.adaptive_average_backward)

    def _window(self, kernel: list[int], stride: list[int], *others: list[int]) -> list[list[int]]:
        """An empty stride is the kernel's size."""
        return [_per_axis(values, self._rank) for values in (kernel, stride or kernel, *others)]

    def maximum(self, result: Result, x: Tensor, *options: Any) -> Any:
        *window, rounds_up = options
        kernel, stride, padding, dilation = self._window(*window)
        pooled = getattr(topi, f"max_pool{self._rank}d")(x, kernel, stride, padding, rounds_up, dilation, result.is_used(1))
        return pooled if result.is_used(1) else [pooled, None]

    def maximum_backward(self, result: Result, seed: Tensor, x: Tensor, *options: Any) -> Tensor:
        """Each element looks for itself in the windows that may hold it. Unlike a scatter, that fuses with its readers."""
        *window, _, winners = options
        kernel, stride, padding, dilation = self._window(*window)
        overlaps = [((size - 1) * spacing) // step + 1 for size, spacing, step in zip(kernel, dilation, stride)]

        def term(index: Index, windows_back: Index) -> Any:
            place: Any = 0
            exists: Any = True
            pooled = index[: -self._rank]
            for axis in range(-self._rank, 0):
                place = place * result.shape[axis] + index[axis]
                pooled.append((index[axis] + padding[axis]) // stride[axis] - windows_back[axis])
                exists = (pooled[-1] >= 0) & (pooled[-1] < seed.shape[axis]) & exists
            return topi.where(exists, topi.where(topi.equal(winners[pooled], place), seed[pooled], 0), 0)

        if max(overlaps) == 1:
            return compute(result.shape, lambda index: term(index, [0] * self._rank))
        return compute(result.shape, lambda index: reduce("sum", overlaps, lambda back: term(index, back)))

    def adaptive_maximum(self, result: Result, x: Tensor, sizes: list[Size]) -> Any:
        return getattr(topi, f"adaptive_max_pool{self._rank}d")(x, sizes, True)

    def adaptive_maximum_backward(self, result: Result, seed: Tensor, x: Tensor, winners: Tensor) -> Any:
        planes = topi.reshape(topi.full(result.shape, 0, arithmetic(result.dtype)), [*result.shape[: -self._rank], -1])
        sums = scatter("sums", planes, seed.shape, lambda index: ([*index[: -self._rank], winners[index]], seed[index]), "sum")
        return topi.reshape(sums, result.shape)

    def average(self, result: Result, x: Tensor, kernel: list[int], stride: list[int], padding: list[int], *options: Any) -> Any:
        return getattr(topi, f"avg_pool{self._rank}d")(x, *self._window(kernel, stride, padding), *options)

    def average_backward(self, result: Result, seed: Tensor, x: Tensor, *options: Any) -> Tensor:
        return adjoint(lambda x: self.average(result, x, *options), x, seed)

    def adaptive_average(self, result: Result, x: Tensor, sizes: list[Size]) -> Any:
        return getattr(topi, f"adaptive_avg_pool{self._rank}d")(x, sizes)

    def adaptive_average_backward(self, result: Result, seed: Tensor, x: Tensor) -> Tensor:
        return adjoint(lambda x: self.adaptive_average(result, x, seed.shape[-self._rank :]), x, seed)


# PyTorch takes a pool in one dimension as one in two.
_Pools(2)
_Pools(3)
