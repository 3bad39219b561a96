"""Builds conformance cases from PyTorch's results. `check.py` describes their format."""

import json
import math
import zlib
from collections.abc import Callable, Sequence

import torch

DTYPE_NAMES = {
    torch.bool: "bool", torch.uint8: "u8", torch.uint16: "u16", torch.uint32: "u32", torch.uint64: "u64",
    torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64",
    torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64",
}

# Nine digits tell all `f32` values apart.
F32_DIGITS = 9

Results = torch.Tensor | Sequence[torch.Tensor]


class Group:
    """The cases of one file. Random inputs are seeded by the group's name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.cases: list[dict[str, object]] = []
        self.generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))

    def floats(self, *shape: int, low: float = -2, high: float = 2, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Random multiples of 1/32, which are short in text and exact in every float dtype."""
        steps = self.integers(*shape, low=round(low * 32), high=round(high * 32) + 1)
        return (steps / 32).to(dtype)

    def integers(self, *shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Random integers from `low` up to, but not including, `high`."""
        return torch.randint(low, high, shape, generator=self.generator).to(dtype)

    def case(
        self,
        name: str,
        program: str,
        reference: Callable[..., Results],
        inputs: dict[str, torch.Tensor],
        *,
        outputs: Sequence[str] = ("y",),
        gradients: Sequence[str] = (),
        tolerance: float = 2e-5,
    ) -> None:
        """Adds a case in which `program` defines `outputs`, and `reference(**inputs)` gives their values.

        The reference runs on the inputs as they are for the dtypes of its results, and in `float64` for their values.
        The case also checks the gradient of `sum(sin(first output))` with respect to each input in `gradients`.
        """
        dtypes = [result.dtype for result in as_list(reference(**inputs))]
        wide = {key: value.double() if value.is_floating_point() else value for key, value in inputs.items()}
        for key in gradients:
            wide[key] = wide[key].clone().requires_grad_()
        results = as_list(reference(**wide))
        expected = {key: result.to(dtype) for key, result, dtype in zip(outputs, results, dtypes, strict=True)}
        if gradients:
            slopes = torch.autograd.grad(results[0].sin().sum(), [wide[key] for key in gradients])
            for key, slope in zip(gradients, slopes, strict=True):
                expected[f"d_{key}"] = slope.to(inputs[key].dtype)
            names = ", ".join(f"d_{key}" for key in gradients)
            program += f"\n{names} = grad(sin({outputs[0]}), [{', '.join(gradients)}])"
        program += f"\noutput {', '.join(expected)}"
        self.add(name, program, inputs, outputs=stored_arrays(expected), tolerance=tolerance)

    def error(self, name: str, program: str, inputs: dict[str, torch.Tensor], words: Sequence[str]) -> None:
        """Adds a case that must fail with a message that holds each of `words`."""
        self.add(name, program, inputs, error=list(words))

    def add(self, name: str, program: str, inputs: dict[str, torch.Tensor], **outcome: object) -> None:
        self.cases.append({"name": f"{self.name}/{name}", "program": program, "inputs": stored_arrays(inputs), **outcome})

    def text(self) -> str:
        return "".join(json.dumps(case, separators=(",", ":")) + "\n" for case in self.cases)


def as_list(results: Results) -> list[torch.Tensor]:
    return [results] if isinstance(results, torch.Tensor) else list(results)


def stored_arrays(arrays: dict[str, torch.Tensor]) -> dict[str, object]:
    stored: dict[str, object] = {}
    for name, array in arrays.items():
        data = [stored_number(number, array.dtype) for number in array.detach().flatten().tolist()]
        stored[name] = {"dtype": DTYPE_NAMES[array.dtype], "shape": list(array.shape), "data": data}
    return stored


def stored_number(number: float, dtype: torch.dtype) -> float | str:
    if not dtype.is_floating_point:
        return number
    if not math.isfinite(number):
        return str(number)
    return number if dtype == torch.float64 else float(f"{number:.{F32_DIGITS}g}")
