#!/usr/bin/env python3
"""Runs PyTorch's own OpInfo samples through `torch.compile(backend="tenweft")`, and compares values and gradients with eager mode.

The samples come from the installed PyTorch, whose test helpers need `expecttest` and `hypothesis`. A sample counts only if nothing
of it ran in PyTorch. At the end this lists the rows of the backend's table that no sample reached.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import logging
import random
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from tenweft._backend.operators import LOWERINGS

# The values of these are undefined.
UNDEFINED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided", "resize_", "resize_as_"}
# PyTorch does not say in which order these give equal elements.
UNSTABLE = {"topk", "sort", "msort"}
# PyTorch's wrappers of random operators set this seed, but a traced graph does not hold that call.
SEED_OF_WRAPPERS = 42
# The relative and the absolute tolerance. Those of 16 bits are two units in the last place.
TOLERANCES = {torch.float64: (1e-7, 1e-7), torch.float32: (1e-4, 1e-4), torch.float16: (2e-3, 2e-3), torch.bfloat16: (1.6e-2, 1.6e-2)}


class Observer(logging.Handler):
    """Notes what the backend leaves to PyTorch, and which rows of its table it uses."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.fallbacks: list[str] = []
        self.rows: set[str] = set()
        logging.getLogger("tenweft").addHandler(self)
        logging.getLogger("tenweft").propagate = False
        for name, lowering in LOWERINGS.items():
            LOWERINGS[name] = self.noting(name, lowering)

    def emit(self, record: logging.LogRecord) -> None:
        self.fallbacks.append(record.getMessage())

    def noting(self, name: str, lowering: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*arguments: Any) -> Any:
            value = lowering(*arguments)
            self.rows.add(name)
            return value

        return noted


@dataclasses.dataclass
class Tally:
    outcomes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    rows: set[str] = dataclasses.field(default_factory=set)
    operators: set[str] = dataclasses.field(default_factory=set)


def values_and_gradients(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
    torch.manual_seed(SEED_OF_WRAPPERS)
    results = pytree.tree_leaves(function(*tensors))
    outputs = [result for result in results if isinstance(result, torch.Tensor) and result.requires_grad]
    inputs = [tensor for tensor in tensors if tensor.requires_grad]
    if not outputs or not inputs:
        return results
    torch.manual_seed(0)
    # Every dtype holds these seeds exactly.
    seeds = [(torch.randint(-64, 64, output.shape) / 32).to(output.dtype) for output in outputs]
    gradients = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
    return results + [torch.zeros_like(tensor) if gradient is None else gradient for tensor, gradient in zip(inputs, gradients)]


def difference(got: Sequence[Any], want: Sequence[Any]) -> str | None:
    try:
        for result, expected in zip(got, want, strict=True):
            relative, absolute = TOLERANCES.get(getattr(expected, "dtype", None), (0, 0))
            torch.testing.assert_close(result, expected, rtol=relative, atol=absolute, equal_nan=True)
    except AssertionError as mismatch:
        return " ".join(str(mismatch).split())
    return None


def error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return torch.dist(result.detach().double(), exact.detach().double()).item()


def has_ties(x: torch.Tensor) -> bool:
    return x.unique().numel() < x.numel()


def strides(results: Sequence[Any]) -> list[list[int]]:
    """Only the strides of axes with several elements mean anything."""
    tensors = [result for result in results if isinstance(result, torch.Tensor) and result.layout == torch.strided]
    return [[stride for size, stride in zip(x.shape, x.stride()) if size > 1] for x in tensors if x.numel() and x.grad_fn]


def check_sample(operator: Any, sample: Any, observer: Observer, dynamic: bool) -> tuple[str, str]:
    """The outcome, and its details."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    operation = operator.get_op()

    def function(*tensors: torch.Tensor) -> Any:
        filled = list(leaves)
        for place, tensor in zip(places, tensors):
            filled[place] = tensor
        first, arguments, keywords = pytree.tree_unflatten(filled, structure)
        return operation(first, *arguments, **keywords)

    def run(backend: str | None, widens: bool = False) -> list[Any]:
        torch.compiler.reset()
        # Some operators change their inputs, as a batch norm does its statistics.
        tensors = [leaves[place] if leaves[place].requires_grad else leaves[place].clone() for place in places]
        if widens:
            tensors = [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
        if backend is None:
            return values_and_gradients(function, tensors) + tensors
        # The tracer would not follow every one of the tests' wrappers.
        traced = torch.compiler.allow_in_graph(function)
        compiled = torch.compile(lambda *tensors: traced(*tensors), backend=backend, fullgraph=True, dynamic=dynamic)
        return values_and_gradients(compiled, tensors) + tensors

    try:
        want = run(None)
    except Exception:  # noqa: BLE001
        return "refused by PyTorch", ""
    got = None
    try:
        got = run("tenweft")
        problem = difference(got, want)
    except Exception as raised:  # noqa: BLE001
        problem = f"{type(raised).__name__}: {' '.join(str(raised).split())[:300]}"
    if problem is None:
        if observer.fallbacks:
            return "right, with help from PyTorch", observer.fallbacks[0]
        if not observer.rows:
            return "right, with nothing to compile", ""
        return "right", "" if strides(got or []) == strides(want) else "but with other strides"
    if got is not None and operator.name in UNSTABLE and has_ties(sample.input) and not difference(got[:1], want[:1]):
        return "right, but for the order of equal elements", ""
    if got is not None and getattr(sample.input, "dtype", None) in (torch.float16, torch.bfloat16):
        exact = run(None, widens=True)
        if all(error(ours, true) <= error(eager, true) or not difference([ours], [eager]) for ours, eager, true in zip(got, want, exact)):
            return "nearer to the float64 result than eager mode is", problem
    try:
        traced = run("aot_eager")
    except Exception:  # noqa: BLE001
        return ("PyTorch cannot trace it", "") if got is None else ("WRONG", problem)
    if got is not None and difference(traced, want) and not difference(got, traced):
        return "as PyTorch's own trace, which differs from eager mode", problem
    return "WRONG", problem


def samples_of(operator: Any, dtype: torch.dtype, most: int, seed: int) -> list[Any]:
    if dtype not in operator.supported_dtypes("cpu") or operator.name in UNDEFINED:
        return []
    has_gradients = operator.supports_autograd and dtype in operator.supported_backward_dtypes("cpu") and dtype.is_floating_point
    torch.manual_seed(seed)
    samples = list(operator.sample_inputs("cpu", dtype, requires_grad=has_gradients))
    return samples if len(samples) <= most else random.Random(seed).sample(samples, most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the OpInfos to run, by default all")
    parser.add_argument("--dtypes", default="float32", help="separated by commas")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="the most samples of each operator and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", default="1/1", help="2/3 runs every third operator, from the second on")
    parser.add_argument("--dynamic", action="store_true", help="make every size a run-time size")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    part, parts = map(int, options.part.split("/"))

    observer, tally = Observer(), Tally()
    operators = [operator for operator in op_db if not options.names or operator.name in options.names]
    for operator in operators[part - 1 :: parts]:
        for dtype in options.dtypes.split(","):
            for sample in samples_of(operator, getattr(torch, dtype), options.samples, options.seed):
                observer.fallbacks.clear()
                observer.rows.clear()
                outcome, details = check_sample(operator, sample, observer, options.dynamic)
                tally.outcomes[outcome] += 1
                if outcome == "right":
                    tally.rows |= observer.rows
                    tally.operators.add(operator.full_name)
                if details:
                    summary = " ".join(sample.summary().split())[:250] if outcome == "WRONG" else ""
                    print(f"{outcome}: {operator.full_name} {dtype}: {details} {summary}", flush=True)
                # The other samples of an operator that the backend does not claim would say nothing new.
                if any(message.endswith("tenweft lacks it") for message in observer.fallbacks):
                    break
    print(f"{len(tally.operators)} operators;", ", ".join(f"{outcome}: {count}" for outcome, count in tally.outcomes.items()))
    print(f"{len(tally.rows)} of {len(LOWERINGS)} rows were reached, and not these:", *sorted(set(LOWERINGS) - tally.rows))
    sys.exit(1 if tally.outcomes["WRONG"] or not tally.outcomes["right"] else 0)


if __name__ == "__main__":
    main()
