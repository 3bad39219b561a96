"""`sort`, `argsort` and `topk`. PyTorch's `topk` leaves the order of equal elements open, so a stable sort stands for it."""

import math

import torch
from case_group import Group

PAIR = ("y", "at")


def stable_sort(x: torch.Tensor, axis: int = -1, descending: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.sort(x, dim=axis, descending=descending, stable=True)


def stable_topk(x: torch.Tensor, k: int, axis: int = -1, largest: bool = True) -> list[torch.Tensor]:
    return [result.narrow(axis, 0, k) for result in stable_sort(x, axis, largest)]


def add_cases(group: Group) -> None:
    awkward = torch.tensor([0.0, math.nan, -math.inf, -0.0, 1e-30, -math.nan, math.inf, -1e-30, 0.0, -3.0, 3.0])
    long_row = torch.cat([awkward, group.floats(289)])
    cube = group.floats(3, 5, 4)

    group.case("middle-axis", "y, at = sort(x, 1)", lambda x: stable_sort(x, 1), {"x": cube}, outputs=PAIR, gradients=["x"])
    for name, x in [("awkward", awkward), ("long", long_row)]:
        group.case(
            name,
            "y = argsort(x)\nfalling = argsort(x, descending=true)",
            lambda x: [stable_sort(x)[1], stable_sort(x, descending=True)[1]],
            {"x": x},
            outputs=("y", "falling"),
        )
    for dtype in [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64]:
        x = group.integers(2, 9, low=-100, high=100).clamp(min=0 if dtype == torch.bool else -100).to(dtype)
        group.case(str(dtype).removeprefix("torch."), "y, at = sort(x)", stable_sort, {"x": x}, outputs=PAIR)

    group.case(
        "topk", "y, at = topk(x, 2, 0)", lambda x: stable_topk(x, 2, 0), {"x": cube}, outputs=PAIR, gradients=["x"]
    )
    group.case(
        "least-of-long",
        "y, at = topk(x, 5, largest=false)",
        lambda x: stable_topk(x, 5, largest=False),
        {"x": long_row},
        outputs=PAIR,
    )
    for shape in [(2, 0), (2, 7), (1, 300)]:
        program = "input x: i8[B, N]\ny, at = sort(x)"
        x = group.integers(*shape, low=-128, high=128, dtype=torch.int8)
        group.case(f"run-time-{shape[1]}", program, stable_sort, {"x": x}, outputs=PAIR)

    group.error("k-too-large", "y, at = topk(x, 5)", {"x": cube}, ["topk", "k is 5", "axis 2"])
    group.error("k-too-large-at-run-time", "input x: f32[N]\ny, at = topk(x, 12)", {"x": awkward}, ["topk", "k is 12"])
    group.error("bad-axis", "y = argsort(x, 3)", {"x": cube}, ["argsort", "axis"])
