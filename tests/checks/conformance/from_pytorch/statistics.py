"""Norms, statistics, scans, triangles and rolls."""

import math

import torch
import torch.nn.functional as F
from case_group import Group

INF = math.inf
NAN = math.nan


def add_cases(group: Group) -> None:
    add_norms(group)
    add_reductions(group)
    add_scans(group)
    add_rearrangements(group)


def add_norms(group: Group) -> None:
    inputs = {"x": group.floats(2, 4, 2, 2), "g": group.floats(4), "b": group.floats(4)}
    group.case(
        "group_norm",
        "input x: f32[N, C, H, W]\ny = group_norm(x, 2, g, b)",
        lambda x, g, b: F.group_norm(x, 2, g, b),
        inputs,
        gradients="xgb",
    )
    group.case(
        "instance_norm",
        "y = instance_norm(x, g, g + 1, 0.1)\nfar = group_norm(x + 100000, 1)",
        lambda x, g: (F.instance_norm(x, weight=g, bias=g + 1, eps=0.1), F.group_norm(x + 100000, 1)),
        {"x": group.floats(2, 2, 3), "g": group.floats(2)},
        outputs=["y", "far"],
        gradients="xg",
    )
    group.error("uneven_groups", "y = group_norm(x, 3, g, b)", inputs, ["group_norm", "3 groups"])


def add_reductions(group: Group) -> None:
    group.case(
        "var",
        "input x: f32[N, 2, M]\ny = var(x, [0, 2], true) + std(x, correction=0)\nfar = var(x + 100000, -1, correction=0.5)",
        lambda x: (x.var([0, 2], keepdim=True) + x.std(correction=0), (x + 100000).var(-1, correction=0.5)),
        {"x": group.floats(2, 2, 3)},
        outputs=["y", "far"],
        gradients="x",
    )
    group.case(
        "std_of_a_constant_row",
        "y = std(x, 1)\nhuge = std(x * 1e30, 1)\nof_one = var(sum(x, 1, true), 1)",
        lambda x: (x.std(1), (x * 1e30).std(1), x.sum(1, keepdim=True).var(1)),
        {"x": torch.tensor([[1.5, 1.5, 1.5], [1.0, -2.0, 0.5]])},
        outputs=["y", "huge", "of_one"],
        gradients="x",
    )
    group.case(
        "logsumexp",
        "input nothing: f32[2, N]\ny = logsumexp(x, 1) - 200\nedge = logsumexp(z, -1, true)\nempty = logsumexp(nothing, 1)",
        lambda x, z, nothing: (x.logsumexp(1) - 200, z.logsumexp(-1, True), nothing.logsumexp(1)),
        {
            "x": group.floats(2, 3) + 200,
            "z": torch.tensor([[-INF, -INF], [INF, 1], [NAN, 1], [-INF, 2]]),
            "nothing": group.floats(2, 0),
        },
        outputs=["y", "edge", "empty"],
        gradients="x",
    )


def add_scans(group: Group) -> None:
    group.case(
        "cumprod_with_zeros",
        "input x: f32[3, N]\ny = cumprod(x, 1)\nwide = cumprod(i, 0)",
        lambda x, i: (x.cumprod(1), i.cumprod(0)),
        {"x": torch.tensor([[2, 0, 1.5, -1], [0, 3, 0, 2], [0.5, -1, 2, 1.5]]), "i": torch.tensor([100, -7, 90]).char()},
        outputs=["y", "wide"],
        gradients="x",
    )
    group.case(
        "cummax_and_cummin",
        "y, i = cummax(x, 1)\nlow, j = cummin(z, 0)",
        lambda x, z: (*x.cummax(1), *z.cummin(0)),
        {"x": torch.tensor([[1.0, 1, 0, 2], [3, -1, 3, 2]]), "z": torch.tensor([INF, 1, 1, NAN, 0, NAN]).half()},
        outputs=["y", "i", "low", "j"],
        gradients="x",
    )
    group.case(
        "logcumsumexp",
        "input x: f32[N, 3]\ny = logcumsumexp(x, 0)\nedge = logcumsumexp(z, 0)",
        lambda x, z: (x.logcumsumexp(0), z.logcumsumexp(0)),
        {"x": torch.tensor([[1, -2, 0.5], [1, 1, -100], [0, 2, 1]]), "z": torch.tensor([-INF, -INF, 200, 201, INF, INF, NAN])},
        outputs=["y", "edge"],
        gradients="x",
    )


def add_rearrangements(group: Group) -> None:
    group.case(
        "triangles",
        "input x: f32[2, M, N]\ny = tril(x) + 2 * triu(x, N - M)\nmask = tril(z, -1)",
        lambda x, z: (x.tril() + 2 * x.triu(1), z.tril(-1)),
        {"x": group.floats(2, 2, 3), "z": torch.ones(3, 2, dtype=torch.bool)},
        outputs=["y", "mask"],
        gradients="x",
    )
    group.case(
        "roll",
        "input x: f32[M, N], z: f32[K]\ny = roll(x, [1, -6], [0, -1])\nflat = roll(x, M + 2)\nempty = roll(z, 3, 0)",
        lambda x, z: (x.roll([1, -6], [0, -1]), x.roll(5), z.roll(3, 0)),
        {"x": group.floats(3, 4), "z": group.floats(0)},
        outputs=["y", "flat", "empty"],
        gradients="x",
    )
    group.error("too_few_shifts", "y = roll(x, 1, [0, 1])", {"x": group.floats(2, 2)}, ["roll", "one shift for each axis"])
    group.error("triangle_of_a_vector", "y = triu(x)", {"x": group.floats(2)}, ["triu", "matrix"])
