"""Decides which sizes of a program's inputs become run-time sizes, so that a new length needs no new build.

The first call fixes every size. When a later call has other sizes, those that differ become run-time sizes. A size of 0 or 1
stays fixed, since only a fixed 1 broadcasts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from tenweft import _native
from tenweft._errors import InvalidError

# The latest patterns of one program are remembered.
_MOST_PATTERNS = 256


class Variable(NamedTuple):
    """A run-time size, and the value to be fastest at."""

    name: str
    hint: int


# The name of an array's dtype, and its shape.
Type = tuple[str, tuple[int, ...]]
# What a build is made for: the type of each input, as far as the program does not declare it.
Pattern = tuple[tuple[str, tuple[int | Variable, ...]] | None, ...]
NativeType = tuple[str, Sequence[int | _native.Expr]] | None


class Declarations:
    """What a program says of the types of its arrays."""

    def __init__(self, program: _native.Program) -> None:
        self.dtypes = {name: dtype for name, _, dtype in program.given() if dtype}
        self.has_shape = set(program.declared_shapes())

    def undeclared(self, name: str, dtype: str, shape: Sequence[int]) -> Type | None:
        """The part of an array's type that a build depends on. A declared shape is left empty."""
        if name in self.dtypes:
            return None
        return dtype, () if name in self.has_shape else tuple(shape)


def native_types(pattern: Pattern) -> list[NativeType]:
    def native(size: int | Variable) -> int | _native.Expr:
        return _native.var(*size) if isinstance(size, Variable) else size

    return [array and (array[0], list(map(native, array[1]))) for array in pattern]


def with_sizes(pattern: Pattern, sizes: Sequence[int | Variable]) -> Pattern:
    """The pattern with other sizes, which are listed as `sizes_of` lists them."""
    rest = iter(sizes)
    return tuple(array and (array[0], tuple(next(rest) for _ in array[1])) for array in pattern)


def sizes_of(pattern: Pattern) -> list[int | Variable]:
    return [size for array in pattern if array for size in array[1]]


class Patterns:
    """The patterns of one program so far. `graph_of` gives the program's graph for a pattern, and compiles nothing."""

    def __init__(self, graph_of: Callable[[Pattern], _native.Graph]) -> None:
        self._graph_of = graph_of
        self._known: dict[Pattern, None] = {}

    def __contains__(self, pattern: Pattern) -> bool:
        return pattern in self._known

    def remember(self, pattern: Pattern) -> Pattern:
        """From now on, a call of just these types gets this pattern."""
        self._known = dict.fromkeys([*self._known, pattern][-_MOST_PATTERNS:])
        return pattern

    def choose(self, fixed: Pattern, types: Sequence[Type]) -> Pattern:
        """The pattern for inputs of these `types`, whose undeclared parts are `fixed`."""
        kin = [known for known in self._known if _kind(known) == _kind(fixed)]
        if fixed in kin or not kin:
            return self.remember(fixed)
        # Wrong shapes are refused here, in words that name no size that the user never wrote.
        outputs = self._graph_of(fixed).output_types(types)
        for pattern in _candidates(kin, fixed):
            try:
                if self._graph_of(pattern).output_types(types) == outputs:
                    return self.remember(pattern)
            except InvalidError:
                # The program needs one of those sizes as a number, as it does to unroll a loop.
                continue
        return self.remember(fixed)


def _kind(pattern: Pattern) -> Hashable:
    """The dtypes and the ranks."""
    return tuple(array and (array[0], len(array[1])) for array in pattern)


def _candidates(kin: list[Pattern], fixed: Pattern) -> Iterator[Pattern]:
    """The known patterns that take these sizes, and then a new one, made from the known one that differs least."""
    sizes = sizes_of(fixed)
    yield from (known for known in kin if _takes(sizes_of(known), sizes))

    def differences(known: Pattern) -> int:
        return sum(isinstance(old, int) and old != new for old, new in zip(sizes_of(known), sizes))

    yield with_sizes(fixed, _generalized(sizes_of(min(reversed(kin), key=differences)), sizes))


def _takes(known: Sequence[int | Variable], sizes: Sequence[int | Variable]) -> bool:
    values: dict[Variable, int | Variable] = {}
    for old, new in zip(known, sizes):
        if isinstance(old, Variable) and new not in (0, 1):
            old = values.setdefault(old, new)
        if old != new:
            return False
    return True


def _generalized(known: Sequence[int | Variable], sizes: Sequence[int | Variable]) -> list[int | Variable]:
    """Sizes that have always been equal share one variable, so that the compiler knows them to be equal."""
    variables: dict[Hashable, Variable] = {}
    generalized = []
    for old, new in zip(known, sizes):
        if isinstance(new, int) and old != new and new > 1:
            new = variables.setdefault((old, new), Variable(f"size.{len(variables)}", new))
        generalized.append(new)
    return generalized
