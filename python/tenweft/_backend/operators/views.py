"""Operators that rearrange elements at positions which no data decides: views, and the copies that join or pad tensors."""

from __future__ import annotations

import itertools
from typing import Any

from tenweft._backend.layouts import fills_storage, from_memory_order, order_of, to_memory_order
from tenweft._backend.operators.table import Result, lowers, require, with_an_axis
from tenweft._backend.sizes import typical
from tenweft._backend.te import Element, Index, Size, Tensor, adjoint, compute, replaced, scatter, topi

# An end of a slice that no axis reaches.
_FAR_END = 1 << 62


@lowers("alias detach")
def alias(result: Result, x: Tensor) -> Tensor:
    return x


@lowers("view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze")
def reshape(result: Result, x: Tensor, *how: object) -> Any:
    return topi.reshape(x, result.shape)


@lowers("view.dtype")
def bitcast(result: Result, x: Tensor, dtype: object) -> Any:
    return topi.bitcast(x, result.dtype)


@lowers("expand")
def expand(result: Result, x: Tensor, *how: object) -> Any:
    return topi.broadcast_to(x, result.shape)


@lowers("permute")
def permute(result: Result, x: Tensor, axes: list[int]) -> Any:
    return topi.transpose(x, axes)


@lowers("t transpose.int")
def transpose(result: Result, x: Tensor, first: int = 0, second: int = -1) -> Any:
    x = with_an_axis(x)
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    return topi.transpose(x, axes)


@lowers("slice.Tensor")
def sliced(result: Result, x: Tensor, axis: int, start: Size | None, end: Size | None, step: Size) -> Any:
    if not start and step == 1 and (end is None or (isinstance(end, int) and end >= _FAR_END)):
        return x
    return topi.strided_slice(x, [start or 0], [_FAR_END if end is None else end], [step], [axis])


def _from_start(position: Size, size: Size) -> Any:
    """A position that must be in range, and may count from the end."""
    if not isinstance(position, int):
        return position % size
    return position + size if position < 0 else position


@lowers("select.int")
def select(result: Result, x: Tensor, axis: int, position: Size) -> Tensor:
    axis %= x.rank
    return compute(result.shape, lambda index: x[[*index[:axis], _from_start(position, x.shape[axis]), *index[axis:]]])


@lowers("unbind.int")
def unbind(result: Result, x: Tensor, axis: int) -> list[Tensor]:
    return [select(result, x, axis, position) for position in range(len(result.node.meta["val"]))]


@lowers("split_with_sizes")
def split(result: Result, x: Tensor, sizes: list[Size], axis: int) -> list[Tensor]:
    def part(start: Size, size: Size) -> Tensor:
        return compute(replaced(x.shape, axis, size), lambda index: x[replaced(index, axis, index[axis] + start)])

    return list(map(part, itertools.accumulate(sizes, initial=0), sizes))


@lowers("diagonal")
def diagonal(result: Result, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    def element(index: Index) -> Element:
        positions = {rows % x.rank: index[-1] + max(-offset, 0), columns % x.rank: index[-1] + max(offset, 0)}
        others = iter(index)
        return x[[positions[axis] if axis in positions else next(others) for axis in range(x.rank)]]

    return compute(result.shape, element)


@lowers("unfold")
def unfold(result: Result, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if x.rank == 0:
        return compute(result.shape, lambda _: x[[]])
    axis %= x.rank
    return compute(result.shape, lambda index: x[replaced(index[:-1], axis, index[axis] * step + index[-1])])


def _storage(result: Result, x: Tensor, offset: Size | None) -> Any:
    """The first operand as a vector. An offset counts from the start of its storage, where an input may not start in each call."""
    example = result.example(0)
    is_computed = result.node.all_input_nodes[0].op == "call_function" and not example._is_view()
    require(fills_storage(example) and (offset is None or is_computed), "it may reach outside its operand")
    return topi.reshape(to_memory_order(x, order_of(example)), [-1])


def _place(index: Index, strides: list[Size], offset: Size | None) -> Index:
    return [sum(map(topi.multiply, index, strides), offset or 0)]


@lowers("as_strided")
def as_strided(result: Result, x: Tensor, shape: object, strides: list[Size], offset: Size | None) -> Tensor:
    storage = _storage(result, x, offset)
    return compute(result.shape, lambda index: storage[_place(index, strides, offset)])


@lowers("as_strided_scatter")
def as_strided_scatter(result: Result, x: Tensor, part: Tensor, shape: object, strides: list[Size], offset: Size | None) -> Any:
    def change(index: Index) -> tuple[Index, Element]:
        return _place(index, strides, offset), part[index]

    changed = scatter("storage", _storage(result, x, offset), part.shape, change, None)
    order = order_of(result.example(0))
    return from_memory_order(topi.reshape(changed, to_memory_order(x, order).shape), order)


@lowers("slice_scatter")
def slice_scatter(result: Result, x: Tensor, part: Tensor, axis: int, start: Size | None, end: object, step: Size) -> Any:
    size, first = x.shape[axis], start or 0
    # PyTorch has guarded the sign of a symbolic start.
    traced_first = first if isinstance(first, int) else typical([result.example(3)])[0]
    if traced_first < 0:
        first = topi.maximum(first + size, 0)
    if part.shape[axis] == size:
        return part
    # An update of an input may run in place. Any other is a formula, which fuses with its readers.
    if x.is_input_or_update and step == 1 and part.shape[axis] != 0:
        return topi.slice_scatter(x, topi.cast(part, x.dtype), axis, first)

    def element(index: Index) -> Any:
        offset = index[axis] - first
        is_in_part = (offset >= 0) & (offset // step < part.shape[axis]) & topi.equal(offset % step, 0)
        return topi.where(is_in_part, topi.cast(part[replaced(index, axis, offset // step)], x.dtype), x[index])

    return compute(result.shape, element)


@lowers("select_scatter")
def select_scatter(result: Result, x: Tensor, part: Tensor, axis: int, position: Size) -> Any:
    axis %= x.rank
    if x.is_input_or_update:
        return topi.slice_scatter(x, topi.expand_dims(topi.cast(part, x.dtype), axis), axis, _from_start(position, x.shape[axis]))

    def element(index: Index) -> Any:
        is_in_part = topi.equal(index[axis], _from_start(position, x.shape[axis]))
        return topi.where(is_in_part, topi.cast(part[index[:axis] + index[axis + 1 :]], x.dtype), x[index])

    return compute(result.shape, element)


@lowers("diagonal_scatter")
def diagonal_scatter(result: Result, x: Tensor, part: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    def element(index: Index) -> Any:
        others = [position for axis, position in enumerate(index) if axis not in (rows % x.rank, columns % x.rank)]
        along = index[rows] - max(-offset, 0)
        is_in_part = topi.equal(index[columns] - index[rows], offset) & (along >= 0) & (along < part.shape[-1])
        return topi.where(is_in_part, topi.cast(part[[*others, along]], x.dtype), x[index])

    return compute(result.shape, element)


@lowers("cat")
def concatenate(result: Result, parts: list[Tensor], axis: int) -> Any:
    """PyTorch ignores an empty vector, whatever the rank of the other parts."""
    kept = [part for part in parts if part.shape != [0]]
    return topi.concatenate([topi.cast(part, result.dtype) for part in kept], axis) if kept else parts[0]


@lowers("stack")
def stack(result: Result, parts: list[Tensor], axis: int) -> Any:
    return topi.stack([topi.cast(part, result.dtype) for part in parts], axis)


@lowers("flip")
def flip(result: Result, x: Tensor, axes: list[int]) -> Any:
    return topi.flip(x, axes) if axes and x.rank else x


@lowers("roll")
def roll(result: Result, x: Tensor, shifts: list[Size], axes: list[int]) -> Any:
    return topi.roll(x, shifts, axes or None) if x.rank else x


@lowers("repeat")
def repeat(result: Result, x: Tensor, counts: list[Size]) -> Any:
    return topi.tile(x, counts)


@lowers("tril")
def lower_triangle(result: Result, x: Tensor, diagonal: Size) -> Any:
    return topi.tril(x, diagonal)


@lowers("triu")
def upper_triangle(result: Result, x: Tensor, diagonal: Size) -> Any:
    return topi.triu(x, diagonal)


def _padded(x: Tensor, counts: list[Size], **how: Element | str) -> Any:
    """PyTorch lists the two counts of the last axis first."""
    unpadded = [0] * (x.rank - len(counts) // 2)
    return topi.pad(x, [*unpadded, *counts[0::2][::-1]], [*unpadded, *counts[1::2][::-1]], **how)


@lowers("constant_pad_nd")
def pad(result: Result, x: Tensor, counts: list[Size], value: Element) -> Any:
    return _padded(x, counts, value=topi.cast(value, x.dtype))


def _add_padding(name: str, mode: str) -> None:
    lowers(name)(lambda result, x, counts: _padded(x, counts, mode=mode))
    lowers(f"{name}_backward")(lambda result, seed, x, counts: adjoint(lambda x: _padded(x, counts, mode=mode), x, seed))


for _rank in (1, 2, 3):
    _add_padding(f"reflection_pad{_rank}d", "reflect")
    _add_padding(f"replication_pad{_rank}d", "replicate")
