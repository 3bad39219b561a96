"""Convolutions, transposed convolutions, pools, and the modes of padding."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from case_group import Group


def add_cases(group: Group) -> None:
    add_convolutions(group)
    add_transposed_convolutions(group)
    add_pools(group)
    add_padding(group)
    add_errors(group)


def distinct(group: Group, *shape: int) -> torch.Tensor:
    """Random values without ties, since PyTorch gives the whole gradient of a tie to its first element."""
    return torch.randperm(math.prod(shape), generator=group.generator).reshape(shape) / 64 - 1


def slope_of_sine(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return torch.func.grad(lambda x: function(x).sin().sum())(x)


def add_convolutions(group: Group) -> None:
    group.case(
        "conv1d",
        'input x: f32[2, 4, L]\ny = conv1d(x, w, b, stride=2, padding=2, dilation=2, groups=2, padding_mode="reflect")',
        lambda x, w, b: F.conv1d(F.pad(x, [2, 2], "reflect"), w, b, stride=2, dilation=2, groups=2),
        {"x": group.floats(2, 4, 7), "w": group.floats(4, 2, 3), "b": group.floats(4)},
        gradients=["x", "w", "b"],
    )
    group.case(
        "conv3d-without-batch",
        "y = conv3d(x, w, stride=[1, 2, 1], padding=[1, 0, 0, 0, 1, 2])",
        lambda x, w: F.conv3d(F.pad(x, [0, 2, 0, 1, 1, 0]), w, stride=[1, 2, 1]),
        {"x": group.floats(2, 2, 4, 3, low=-1, high=1), "w": group.floats(2, 2, 2, 2, 3, low=-1, high=1)},
        gradients=["x", "w"],
    )
    group.case(
        "8-bit-sums",
        "y = conv2d(x, w, b, padding=1, out_dtype=i32)\nz = conv_transpose2d(x, w, b, stride=2, out_dtype=i32)",
        lambda x, w, b: [
            F.conv2d(x.long(), w.long(), b.long(), padding=1).int(),
            F.conv_transpose2d(x.long(), w.long(), b.long(), stride=2).int(),
        ],
        {
            "x": group.integers(1, 2, 2, 3, high=256, dtype=torch.uint8),
            "w": group.integers(2, 2, 3, 2, low=-128, high=128, dtype=torch.int8),
            "b": group.integers(2, high=100_000, dtype=torch.int32),
        },
        outputs=["y", "z"],
    )
    group.case(
        "bf16-to-f32",
        "y = conv1d(x, w, out_dtype=f32)\nz = conv_transpose1d(x, w, stride=2, out_dtype=f32)",
        lambda x, w: [F.conv1d(x.float(), w.float()), F.conv_transpose1d(x.float(), w.float(), stride=2)],
        {"x": group.floats(1, 3, 5, dtype=torch.bfloat16), "w": group.floats(3, 3, 3, dtype=torch.bfloat16)},
        outputs=["y", "z"],
    )


def add_transposed_convolutions(group: Group) -> None:
    for name, declarations, x_shape, weight_shape, options in [
        ("uneven-phases", "", (1, 2, 3, 2), (2, 2, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ("run-time-sizes", "input x: f32[N, 4, L]", (2, 4, 3), (4, 2, 5),
         {"stride": 3, "padding": 2, "groups": 2}),
        ("dilated", "", (1, 2, 3, 2), (2, 1, 3, 4), {"stride": [4, 3], "dilation": 2, "padding": [1, 2]}),
        ("long-stride", "", (1, 1, 2, 2, 2), (1, 2, 2, 1, 2), {"stride": [2, 3, 1], "output_padding": [1, 0, 0]}),
    ]:
        operator = f"conv_transpose{len(x_shape) - 2}d"
        arguments = ", ".join(f"{key}={value}" for key, value in options.items())
        filters = weight_shape[1] * options.get("groups", 1)
        group.case(
            f"transposed-{name}",
            f"{declarations}\ny = {operator}(x, w, b, {arguments})",
            lambda x, w, b, operator=operator, options=options: getattr(F, operator)(x, w, b, **options),
            {"x": group.floats(*x_shape), "w": group.floats(*weight_shape), "b": group.floats(filters)},
            gradients=["x", "w", "b"],
        )
    group.case(
        "transposed-run-time-kernel",
        "input w: f32[1, 2, K]\ny = conv_transpose1d(x, w, stride=3, padding=1)",
        lambda x, w: F.conv_transpose1d(x, w, stride=3, padding=1),
        {"x": group.floats(1, 1, 3), "w": group.floats(1, 2, 4)},
    )
    group.case(
        "transposed-second-order",
        "y = grad(sin(conv_transpose1d(x, w, stride=2, padding=1)), [x])",
        lambda x, w: slope_of_sine(lambda x: F.conv_transpose1d(x, w, stride=2, padding=1), x),
        {"x": group.floats(1, 2, 3, low=-1, high=1), "w": group.floats(2, 2, 4, low=-1, high=1)},
        gradients=["x", "w"],
    )
    group.case(
        "transposed-infinite-weight",
        "y = conv_transpose1d(x, w, stride=2)",
        lambda x, w: F.conv_transpose1d(x, w, stride=2),
        {"x": group.floats(1, 1, 3, low=1), "w": torch.tensor([[[math.inf, 1, 2, 3, 4], [1, 2, 3, 4, -math.inf]]])},
    )


def add_pools(group: Group) -> None:
    group.case(
        "max-pool3d",
        "y, i = max_pool3d(x, 2, [1, 2, 2], [0, 1, 0], ceil_mode=true, dilation=[2, 1, 1], return_indices=true)",
        lambda x: F.max_pool3d(x, 2, [1, 2, 2], [0, 1, 0], [2, 1, 1], ceil_mode=True, return_indices=True),
        {"x": distinct(group, 1, 2, 3, 3, 3)},
        outputs=["y", "i"],
        gradients=["x"],
    )
    group.case(
        "max-pool1d-ties-and-nan",
        "input x: f32[C, L]\ny, i = max_pool1d(x, 3, 2, 1, return_indices=true)",
        lambda x: F.max_pool1d(x, 3, 2, 1, return_indices=True),
        {"x": torch.tensor([[-math.inf, -math.inf, 2, 2, math.nan, math.nan, 1, 0, 0]])},
        outputs=["y", "i"],
    )
    group.case(
        "avg-pools",
        "y = avg_pool1d(x, 3, 2, 1, true, false)\nz = avg_pool3d(v, 2, 1, divisor_override=3)\n"
        "d = avg_pool1d(x, 2, 1, [1, 2], count_include_pad=false, dilation=2)",
        lambda x, v: [
            F.avg_pool1d(x, 3, 2, 1, True, False),
            F.avg_pool3d(v, 2, 1, divisor_override=3),
            F.pad(x, [1, 2], value=math.nan).unfold(-1, 3, 1)[..., ::2].nanmean(-1),
        ],
        {"x": group.floats(1, 2, 6), "v": group.floats(1, 2, 3, 3)},
        outputs=["y", "z", "d"],
        gradients=["x"],
    )
    group.case(
        "adaptive-avg-pools",
        "y = adaptive_avg_pool2d(x, [3, 7])\nz = adaptive_avg_pool3d(x, 1)\nh = adaptive_avg_pool1d(x, 2)",
        lambda x: [F.adaptive_avg_pool2d(x, [3, 7]), F.adaptive_avg_pool3d(x, 1), F.adaptive_avg_pool2d(x, [8, 2])],
        {"x": group.floats(1, 2, 8, 4)},
        outputs=["y", "z", "h"],
        gradients=["x"],
    )
    group.case(
        "adaptive-pools-of-run-time-sizes",
        "input x: f32[2, H, 5], like: f32[M]\ny, i = adaptive_max_pool2d(x, [M, 2], return_indices=true)\n"
        "z = adaptive_avg_pool1d(x, M)",
        lambda x, like: [*F.adaptive_max_pool2d(x, [3, 2], return_indices=True), F.adaptive_avg_pool1d(x, 3)],
        {"x": distinct(group, 2, 8, 5), "like": torch.zeros(3)},
        outputs=["y", "i", "z"],
        gradients=["x"],
    )
    group.case(
        "adaptive-max-pool-3d",
        "y = adaptive_max_pool3d(x, [2, 1, 3])",
        lambda x: F.adaptive_max_pool3d(x, [2, 1, 3]),
        {"x": distinct(group, 1, 3, 4, 5)},
        gradients=["x"],
    )
    group.case(
        "empty-batch",
        "input x: f32[N, 2, 5]\ny = conv_transpose1d(x, w, stride=2)\nz = adaptive_max_pool1d(conv1d(x, w), 2)",
        lambda x, w: [F.conv_transpose1d(x, w, stride=2), F.adaptive_max_pool1d(F.conv1d(x, w), 2)],
        {"x": group.floats(0, 2, 5), "w": group.floats(2, 2, 3)},
        outputs=["y", "z"],
        gradients=["x", "w"],
    )


def add_padding(group: Group) -> None:
    for mode, declaration in [("reflect", ""), ("replicate", "input x: f32[1, H, 4]"), ("circular", "input x: f32[1, 3, W]")]:
        group.case(
            f"pad-{mode}",
            f'{declaration}\ny = pad(x, [0, 2, 1], [0, 1, 3], mode="{mode}")\nz = pad(x, [0, 0, -1], [0, 1, 2], mode="{mode}")',
            lambda x, mode=mode: [F.pad(x, [1, 3, 2, 1], mode), F.pad(x, [-1, 2, 0, 1], mode)],
            {"x": group.floats(1, 3, 4)},
            outputs=["y", "z"],
            gradients=["x"],
        )


def add_errors(group: Group) -> None:
    inputs = {"x": torch.zeros(1, 2, 3), "w": torch.zeros(2, 1, 2)}
    for name, program, words in [
        ("rank", "y = conv3d(x, w)", "has rank 3, not 5"),
        ("strides", "y = max_pool1d(x, 2, [1, 1])", "`stride` has 2 numbers"),
        ("output-padding", "y = conv_transpose1d(x, w, stride=2, output_padding=2)", "less than the stride"),
        ("cropped-away", "y = conv_transpose1d(x, w, padding=3)", "padding is too large"),
        ("long-reflection", 'input x: f32[1, 2, L]\ny = pad(x, [0, 0, 3], [0, 0, 0], mode="reflect")', "must be shorter"),
        ("value-with-mode", 'y = pad(x, [0, 0, 1], [0, 0, 1], 2, "circular")', "takes a `value`"),
    ]:
        group.error(f"error-{name}", program, inputs, [words])
