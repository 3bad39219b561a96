"""`resize` and `grid_sample`."""

import json
import math

import torch
import torch.nn.functional as F
from case_group import Group


def add_cases(group: Group) -> None:
    add_resizes(group)
    add_grid_samples(group)
    add_errors(group)


def add_resize(group: Group, name: str, declaration: str, x: torch.Tensor, *calls: dict[str, object]) -> None:
    """Adds a case with an output for each of `calls`, and the gradient of the first output."""
    outputs = [f"y{number}" for number in range(len(calls))]
    program = declaration
    for output, options in zip(outputs, calls, strict=True):
        arguments = ", ".join(f"{key}={json.dumps(value)}" for key, value in options.items())
        program += f"\n{output} = resize(x, {arguments})"
    group.case(
        name,
        program,
        lambda x: [F.interpolate(x, **options) for options in calls],
        {"x": x},
        outputs=outputs,
        gradients=["x"] if x.is_floating_point() else [],
    )


def add_resizes(group: Group) -> None:
    add_resize(
        group, "nearest", "", group.floats(1, 2, 3, 5),
        {"scale_factor": 2}, {"size": [5, 3]}, {"size": [5, 3], "mode": "nearest-exact"}, {"size": 2, "mode": "area"},
    )
    add_resize(
        group, "linear", "", group.floats(1, 2, 5),
        {"scale_factor": 1.7, "mode": "linear"},
        {"scale_factor": 1.7, "mode": "linear", "recompute_scale_factor": True},
        {"scale_factor": 1.1, "mode": "linear"},
        {"size": 1, "mode": "linear", "align_corners": True},
    )
    add_resize(
        group, "trilinear", "", group.floats(1, 1, 2, 4, 3), {"size": [3, 3, 4], "mode": "trilinear", "align_corners": True}
    )
    add_resize(
        group, "bicubic", "", group.floats(1, 1, 3, 6, dtype=torch.float64),
        {"size": [5, 4], "mode": "bicubic"}, {"size": [5, 4], "mode": "bicubic", "align_corners": True},
    )
    add_resize(
        group, "antialias", "", group.floats(1, 1, 3, 9),
        {"size": [4, 4], "mode": "bicubic", "antialias": True}, {"size": 2, "mode": "bilinear", "antialias": True},
    )
    add_resize(
        group, "run-time-sizes", "input x: f32[1, 1, H, W]", group.floats(1, 1, 5, 3),
        {"size": [3, 4], "mode": "bilinear"},
        {"size": [3, 4], "mode": "nearest-exact"},
        {"scale_factor": [0.6, math.sqrt(2)], "mode": "bilinear", "antialias": True, "align_corners": True},
    )
    add_resize(group, "empty-batch", "input x: f32[N, 1, 2, 3]", group.floats(0, 1, 2, 3), {"scale_factor": 2, "mode": "bicubic"})


def add_grid_samples(group: Group) -> None:
    for mode, padding_mode, align_corners, declaration, shape in [
        ("bilinear", "zeros", False, "", (2, 2, 3, 4)),
        ("bilinear", "border", True, "input x: f32[N, C, H, W]", (1, 2, 3, 5)),
        ("bilinear", "reflection", False, "", (1, 2, 2, 3, 4)),
        ("bicubic", "reflection", True, "", (1, 2, 3, 5)),
        ("nearest", "zeros", True, "", (1, 2, 3, 5)),
    ]:
        rank = len(shape) - 2
        # Multiples of 1/4 often lie exactly on an element or on the border, where the gradient has a choice.
        grid = group.integers(shape[0], *[3] * rank, rank, low=-6, high=7) / 4
        options = (mode, padding_mode, align_corners)
        group.case(
            f"grid-{mode}-{padding_mode}",
            f"{declaration}\ny = grid_sample(x, grid, {json.dumps(options)[1:-1]})",
            lambda x, grid, options=options: F.grid_sample(x, grid, *options),
            {"x": group.floats(*shape), "grid": grid},
            gradients=["x", "grid"],
        )
    group.case(
        "grid-far-from-an-infinite-image",
        "y = grid_sample(x, grid)",
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        {"x": torch.full((1, 1, 2, 2), math.inf), "grid": torch.tensor([[[[1e30, 0], [0, -1e30], [3, 3], [0.9, 0]]]])},
    )
    group.case(
        "f16",
        'y = grid_sample(x, grid)\nz = resize(x, [4, 5], mode="bicubic")',
        lambda x, grid: [F.grid_sample(x, grid, align_corners=False), F.interpolate(x, [4, 5], mode="bicubic")],
        {"x": group.floats(1, 1, 3, 3, dtype=torch.float16), "grid": group.floats(1, 2, 3, 2, low=-1, high=1, dtype=torch.float16)},
        outputs=["y", "z"],
        tolerance=1e-3,
    )

    def slope(x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        def loss(x: torch.Tensor) -> torch.Tensor:
            resized = F.interpolate(x, [3, 4], mode="bilinear")
            # The decomposition has a second derivative, which PyTorch's own kernel may lack.
            return torch._decomp.decompositions.grid_sampler_2d(resized, grid).sin().sum()

        return torch.func.grad(loss)(x)

    group.case(
        "second-order",
        'y = grad(sin(grid_sample(resize(x, [3, 4], mode="bilinear"), grid)), [x])',
        slope,
        {"x": group.floats(1, 2, 2, 3), "grid": group.floats(1, 2, 2, 2, low=-1, high=1)},
        gradients=["x", "grid"],
    )


def add_errors(group: Group) -> None:
    inputs = {"x": torch.zeros(1, 1, 2, 2), "grid": torch.zeros(1, 1, 1, 3)}
    for name, program, words in [
        ("no-size", "y = resize(x)", "either `size` or `scale_factor`"),
        ("negative-factor", "y = resize(x, scale_factor=-1)", "`scale_factor` is -1"),
        ("aligned-nearest", "y = resize(x, 3, align_corners=true)", "need a linear or a cubic"),
        ("coordinates", "y = grid_sample(x, grid)", "must have size 2"),
    ]:
        group.error(f"error-{name}", program, inputs, [words])
