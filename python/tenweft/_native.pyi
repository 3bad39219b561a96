from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

_Array = TypeVar("_Array")
_Type: TypeAlias = tuple[str, Sequence[int]]
_Typed: TypeAlias = tuple[str, _Type | None]

# How a program spells the name of a stored array.
def identifier(stored: str) -> str: ...
def add_nvrtc_folders(folders: Sequence[Path]) -> None: ...

class Program:
    def __init__(self, text: str) -> None: ...
    # For each input and param: its name, whether it is a param, and its dtype if that is declared.
    def given(self) -> list[tuple[str, bool, str | None]]: ...
    # The name `h` of each `param h.*`.
    def groups(self) -> list[str]: ...
    # The names of the inputs and params whose shapes are declared.
    def declared_shapes(self) -> list[str]: ...
    def lists_outputs(self) -> bool: ...
    # Calls take `inputs`, in this order. A type is None if it is declared, and a shape that is declared is ignored.
    def graph(self, inputs: Sequence[_Typed], params: Sequence[_Typed]) -> Graph: ...

class Graph:
    # Those of the outputs.
    names: list[str]
    # Takes the inputs and then the gradients of the `seeded` outputs, and gives those of the `wanted` inputs.
    def gradient(self, wanted: Sequence[int], seeded: Sequence[int]) -> Graph: ...
    def output_types(self, types: Sequence[_Type]) -> list[tuple[str, list[int]]]: ...
    def compile(self, device: str) -> Module: ...
    def tune(
        self,
        device: str,
        shapes: Sequence[Sequence[int]],
        trials: int,
        reuse: bool,
        seconds: float,
        report: Callable[[str], None],
    ) -> Module: ...

# A copy of the array in a DLPack capsule.
class Param:
    dtype: str
    shape: list[int]
    def __init__(self, capsule: object) -> None: ...
    def to_bytes(self) -> bytes: ...

class Module:
    def bind(self, params: Sequence[tuple[str, Param]]) -> Module: ...
    # Arrays are DLPack capsules. `allocate` gives a new array of a dtype and a shape, and its capsule.
    def run(
        self, capsules: Sequence[object], allocate: Callable[[str, list[int]], tuple[_Array, object]], stream: int
    ) -> list[_Array]: ...
