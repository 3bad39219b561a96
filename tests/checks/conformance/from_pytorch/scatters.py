"""The scatter operators, and scatters by maximum, minimum and product in index statements."""

import math

import torch
from case_group import Group


def add_cases(group: Group) -> None:
    # The values have ties, and elements that get one zero, two zeros or nothing at all.
    inputs = {
        "x": torch.tensor([[1.5, 0, -1, 2], [0.5, 1, 2, -2]]),
        "i": torch.tensor([[0, 0, 1, 2, 2], [1, 1, 1, 0, 0]]),
        "v": torch.tensor([[1.5, 1.5, 2, -0.5, 0], [0, 0, -1, -1.5, -1.5]]),
    }
    for symbol, reduce in [(">=.", "amax"), ("<=.", "amin"), ("*=.", "prod")]:
        group.case(
            f"statement_{reduce}",
            f"input x: f32[M, 4], i: i64[M, N], v: f32[M, N]\ny = x * 1\ny[M, i[M, N]] {symbol} v[M, N]",
            lambda x, i, v, reduce=reduce: x.scatter_reduce(1, i, v, reduce),
            inputs,
            gradients="xv",
        )
    for reduce in ["amin", "prod", "mean"]:
        group.case(
            f"{reduce}_without_self",
            f'y = scatter_reduce(x + 0.25, 1, i, v, "{reduce}", false)\nz = scatter_reduce(x, -1, i, v, "{reduce}")',
            lambda x, i, v, reduce=reduce: (
                (x + 0.25).scatter_reduce(1, i, v, reduce, include_self=False),
                x.scatter_reduce(-1, i, v, reduce),
            ),
            inputs,
            outputs=["y", "z"],
            gradients="xv",
        )

    reductions = ["amax", "amin", "prod", "mean"]
    program = "\n".join(f'{reduce}_of = scatter_reduce(x, 0, i, v, "{reduce}")' for reduce in reductions)
    with_nan = torch.tensor([-1, math.nan, 2, -3, 0.5, -0.25])
    integers = torch.tensor([-1, 4, 2, -3, 5, -2])
    for name, values in [
        ("nan_f32", with_nan), ("nan_bf16", with_nan.bfloat16()), ("nan_f64", with_nan.double()),
        ("i32", integers.int()), ("i64", integers), ("i16", integers.short()),
    ]:
        group.case(
            name,
            program,
            lambda x, i, v: [x.scatter_reduce(0, i, v, reduce) for reduce in reductions],
            {"x": values[[0, 3, 2, 1]], "i": torch.tensor([0, 0, 0, 1, 1, 3]), "v": values},
            outputs=[f"{reduce}_of" for reduce in reductions],
            tolerance=1e-2 if values.dtype == torch.bfloat16 else 2e-5,
        )

    group.case(
        "scatter",
        "y = scatter(x, 0, i, v) + scatter_add(x, 1, i, v)\nfilled = scatter(x, 1, i, 7)",
        lambda x, i, v: (x.scatter(0, i, v) + x.scatter_add(1, i, v), x.scatter(1, i, 7)),
        {"x": group.floats(3, 3), "i": torch.tensor([[2, 2], [0, 1]]), "v": group.floats(2, 2)},
        outputs=["y", "filled"],
        gradients="xv",
    )
    group.case(
        "index_add",
        "input i: i32[N], v: f32[2, N, 2]\ny = index_add(x, 1, i, v, alpha=-0.5)",
        lambda x, i, v: x.index_add(1, i, v, alpha=-0.5),
        {"x": group.floats(2, 3, 2), "i": torch.tensor([2, 0, 2]).int(), "v": group.floats(2, 3, 2)},
        gradients="xv",
    )
    group.error("bad_index", 'y = scatter_reduce(x, 1, i + 2, v, "amax")', inputs, ["out of range", "4"])
    group.error("unknown_reduction", 'y = scatter_reduce(x, 1, i, v, "median")', inputs, ["reduce", "amax"])
    group.error("too_many_indices", "y = scatter(v, 1, i, x)", inputs, ["scatter", "larger than `x`"])
    group.error("floats_into_integers", "y = scatter_add(i, 1, i, v)", inputs, ["scatter_add", "cannot hold"])
