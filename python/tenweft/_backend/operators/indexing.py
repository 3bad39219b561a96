"""Operators whose positions come from data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tenweft._backend.operators.elementwise import scaled
from tenweft._backend.operators.table import Result, lowers, require, with_an_axis
from tenweft._backend.te import (
    Element,
    Index,
    Operand,
    Size,
    Tensor,
    broadcast,
    compute,
    gradients,
    is_one,
    replaced,
    scatter,
    topi,
)

Subscripts = list[Tensor | None]


def _not_negative(indices: Tensor, size: Size) -> Tensor:
    """In `topi` a negative index counts from the end. In most of PyTorch's operators it is an error."""
    return compute(indices.shape, lambda index: indices[index].checked_below(size, "an index"))


@lowers("embedding")
def embedding(result: Result, table: Tensor, indices: Tensor, *options: object) -> Any:
    return topi.take(table, _not_negative(indices, table.shape[0]), 0)


@lowers("embedding_dense_backward")
def embedding_backward(result: Result, seed: Tensor, indices: Tensor, rows: Size, padding: Size, by_count: bool) -> Tensor:
    counts = scatter("counts", topi.full([rows], 0, "i32"), indices.shape, lambda index: ([indices[index]], 1), "sum")

    def change(index: Index) -> tuple[Index, Any]:
        row = indices[index[:-1]]
        term = seed[index] / counts[[row]] if by_count else seed[index]
        return [row, index[-1]], topi.where(topi.equal(row, padding), 0, term)

    return scatter("table", topi.full(result.shape, 0, result.dtype), seed.shape, change, "sum")


@lowers("index_select")
def index_select(result: Result, x: Tensor, axis: int, indices: Tensor) -> Any:
    x = with_an_axis(x)
    return topi.take(x, _not_negative(with_an_axis(indices), x.shape[axis]), axis)


def _into_slices(x: Tensor, axis: int, indices: Tensor, source: Tensor, how: str | None) -> Tensor:
    """Writes or adds each slice of `source` to the slice of `x` that its index names."""
    x, source = with_an_axis(x), with_an_axis(source)
    positions = _not_negative(with_an_axis(indices), x.shape[axis])

    def change(index: Index) -> tuple[Index, Element]:
        return replaced(index, axis, positions[[index[axis]]]), source[index]

    return scatter("slices", x, source.shape, change, how)


@lowers("index_add")
def index_add(result: Result, x: Tensor, axis: int, indices: Tensor, source: Tensor, alpha: Element) -> Tensor:
    return _into_slices(x, axis, indices, scaled(source, alpha), "sum")


@lowers("index_copy")
def index_copy(result: Result, x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Tensor:
    return _into_slices(x, axis, indices, source, None)


def _sampled(x: Tensor, grid: Tensor, mode: int, padding: int, aligns_corners: bool) -> Any:
    return topi.grid_sample(x, grid, ["linear", "nearest", "cubic"][mode], ["zeros", "border", "reflection"][padding], aligns_corners)


@lowers("grid_sampler_2d grid_sampler_3d")
def grid_sample(result: Result, x: Tensor, grid: Tensor, *options: Any) -> Any:
    return _sampled(x, grid, *options)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(result: Result, seed: Tensor, x: Tensor, grid: Tensor, *options: Any) -> list[Tensor]:
    return gradients(lambda x, grid: _sampled(x, grid, *options[:-1]), [x, grid], seed)


@lowers("take")
def take(result: Result, x: Tensor, indices: Tensor) -> Any:
    return topi.take(topi.reshape(x, [-1]), indices, 0)


@lowers("put")
def put(result: Result, x: Tensor, indices: Tensor, values: Tensor, accumulates: bool) -> Any:
    flat, indices, values = (topi.reshape(tensor, [-1]) for tensor in (x, indices, values))
    write = topi.scatter_add if accumulates else topi.scatter
    return topi.reshape(write(flat, 0, indices, values), result.shape)


@lowers("masked_scatter")
def masked_scatter(result: Result, x: Tensor, mask: Tensor, source: Tensor) -> Any:
    flat, mask = (topi.reshape(topi.broadcast_to(tensor, result.shape), [-1]) for tensor in (x, mask))
    counts, source = topi.cumsum(mask, 0), topi.reshape(source, [-1])
    filled = compute(flat.shape, lambda index: topi.where(mask[index], source[[counts[index] - 1]], flat[index]))
    return topi.reshape(filled, result.shape)


@lowers("gather")
def gather(result: Result, x: Tensor, axis: int, indices: Tensor, sparse_grad: bool) -> Any:
    x = with_an_axis(x)
    return topi.gather(x, axis, _not_negative(with_an_axis(indices), x.shape[axis]))


def _scatter_operands(x: Tensor, axis: int, indices: Tensor, source: Operand) -> tuple[Tensor, int, Tensor, Any]:
    x = with_an_axis(x)
    source = with_an_axis(source) if isinstance(source, Tensor) else source
    return x, axis, _not_negative(with_an_axis(indices), x.shape[axis]), topi.cast(source, x.dtype)


@lowers("scatter.src scatter.value")
def scatter_values(result: Result, x: Tensor, axis: int, indices: Tensor, source: Operand) -> Any:
    return topi.scatter(*_scatter_operands(x, axis, indices, source))


@lowers("scatter_add")
def scatter_add(result: Result, x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Any:
    return topi.scatter_add(*_scatter_operands(x, axis, indices, source))


@lowers("scatter_reduce.two")
def scatter_reduce(result: Result, x: Tensor, axis: int, indices: Tensor, source: Tensor, how: str, includes_x: bool) -> Any:
    return topi.scatter_reduce(*_scatter_operands(x, axis, indices, source), how, includes_x)


@lowers("scatter.reduce scatter.value_reduce")
def scatter_with(result: Result, x: Tensor, axis: int, indices: Tensor, source: Operand, how: str) -> Any:
    return topi.scatter_reduce(*_scatter_operands(x, axis, indices, source), {"add": "sum", "multiply": "prod"}[how])


def _is_mask(subscript: Tensor | None) -> bool:
    return subscript is not None and subscript.dtype in ("bool", "u8")


def _selection(x: Tensor, subscripts: Subscripts) -> tuple[list[Size], Callable[[Index], Index]]:
    """The shape of `x[subscripts]`, and the index into `x` for each index into that shape."""
    require(not any(map(_is_mask, subscripts)), "a mask as an index gives a size that depends on data")
    arrays = {axis: array for axis, array in enumerate(subscripts) if array is not None}
    common: list[Size] = [1] * max(array.rank for array in arrays.values())
    for array in arrays.values():
        for axis, size in enumerate(array.shape, len(common) - array.rank):
            if not is_one(size):
                common[axis] = size
    # The common axes take the place of neighbouring indexed axes, and otherwise come first.
    start = min(arrays) if max(arrays) - min(arrays) + 1 == len(arrays) else 0
    end = start + len(common)
    others = [size for axis, size in enumerate(x.shape) if axis not in arrays]

    def source(index: Index) -> Index:
        rest = iter(index[:start] + index[end:])
        return [broadcast(arrays[axis], index[start:end]) if axis in arrays else next(rest) for axis in range(x.rank)]

    return others[:start] + common + others[start:], source


@lowers("index.Tensor _unsafe_index.Tensor")
def subscripted(result: Result, x: Tensor, subscripts: Subscripts) -> Tensor:
    shape, source = _selection(x, subscripts)
    return compute(shape, lambda index: x[source(index)])


@lowers("index_put _unsafe_index_put")
def index_put(result: Result, x: Tensor, subscripts: Subscripts, values: Tensor, accumulates: bool) -> Tensor:
    *skipped, mask = subscripts
    if mask is not None and _is_mask(mask) and values.rank == 0 and not any(skipped):

        def element(index: Index) -> Any:
            value = topi.cast(values[[]], x.dtype)
            is_chosen = mask[index[len(skipped) : len(skipped) + mask.rank]]
            return topi.where(is_chosen, x[index] + value if accumulates else value, x[index])

        return compute(result.shape, element)
    shape, target = _selection(x, subscripts)
    require(values.rank <= len(shape), "the values have more axes than their place")
    spread = topi.broadcast_to(values, shape)
    return scatter("index_put", x, shape, lambda index: (target(index), spread[index]), "sum" if accumulates else None)
