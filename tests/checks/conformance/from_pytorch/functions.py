"""Element-wise functions and activations that are formulas over the basic operations."""

import math
from collections.abc import Callable

import torch
from case_group import Group
from torch.nn import functional

Functions = dict[str, Callable[[torch.Tensor], torch.Tensor]]

EVERYWHERE: Functions = {
    "exp2(x)": torch.exp2, "sinh(x)": torch.sinh, "cosh(x)": torch.cosh, "asinh(x)": torch.asinh, "square(x)": torch.square,
}
POSITIVE: Functions = {
    "log2(x)": torch.log2, "log10(x)": torch.log10, "reciprocal(x)": torch.reciprocal,
    "acosh(x + 1)": lambda x: torch.acosh(x + 1), "atanh(x / 8)": lambda x: torch.atanh(x / 8),
}
SMOOTH: Functions = {
    'gelu(x, approximate="tanh")': lambda x: functional.gelu(x, approximate="tanh"), "mish(x)": functional.mish,
    "selu(x)": functional.selu, "celu(x, 0.5)": lambda x: functional.celu(x, 0.5), "softsign(x)": functional.softsign,
    "logsigmoid(x)": functional.logsigmoid, "tanhshrink(x)": functional.tanhshrink,
}
KINKED: Functions = {
    "relu6(x)": functional.relu6, "hardtanh(x)": functional.hardtanh,
    "hardtanh(x, -3, 0.5)": lambda x: functional.hardtanh(x, -3, 0.5), "hardswish(x)": functional.hardswish,
    "hardsigmoid(x)": lambda x: functional.relu6(x + 3) / 6, "hardshrink(x)": functional.hardshrink,
    "softshrink(x, 1)": lambda x: functional.softshrink(x, 1), "threshold(x, 0.5, -7)": lambda x: functional.threshold(x, 0.5, -7),
}
KINKS = [-7.0, -3.0, -2.5, -1.0, -0.5, 0.0, 0.25, 0.5, 1.0, 3.0, 6.0]


def add_values(
    group: Group, name: str, functions: Functions, x: torch.Tensor, *, order: int = 0, tolerance: float = 2e-5,
    is_relative: bool = False,
) -> None:
    """Checks each function, and its derivatives up to `order`. With `is_relative`, even tiny values must be right."""
    statements = []
    for number, call in enumerate(functions):
        statements.append(f"y{number}_0 = {call}")
        statements += [f"y{number}_{level + 1} = grad(y{number}_{level}, [x])" for level in range(order)]

    def reference(x: torch.Tensor) -> list[torch.Tensor]:
        results = []
        for function in functions.values():
            point = x.clone().requires_grad_(order > 0)
            results.append(function(point))
            for _ in range(order):
                results += torch.autograd.grad(results[-1].sum(), point, create_graph=True)
        return results

    outputs = [statement.split(" = ")[0] for statement in statements]
    group.case(name, "\n".join(statements), reference, {"x": x}, outputs=outputs, tolerance=tolerance)
    if is_relative:
        group.cases[-1]["floor"] = 0


def add_functions_of_one(group: Group) -> None:
    kinks = torch.tensor(KINKS)
    add_values(group, "everywhere", EVERYWHERE, kinks, order=2)
    add_values(group, "positive", POSITIVE, kinks[kinks > 0], order=2)
    add_values(group, "smooth", SMOOTH, kinks[kinks != 0], order=2)
    add_values(group, "at_kinks", {**KINKED, "selu(x)": functional.selu, "mish(x)": functional.mish}, kinks, order=1)

    real: Functions = {
        f"{name}(x)": getattr(torch, name) for name in ["exp2", "log2", "log10", "sinh", "cosh", "asinh", "acosh", "atanh"]
    }
    edges = [0.0, 1.0, -1.0, 1e-30, -1e-10, 0.999999, 1.000001, 89.3, -89.3, 127.5, 1000.0, 3e38, -3e38, math.inf, -math.inf]
    x = torch.tensor([*edges, math.nan])
    add_values(group, "edges", {**real, "isfinite(x)": torch.isfinite}, x, tolerance=1e-6, is_relative=True)
    add_values(group, "edges_of_activations", {**SMOOTH, **KINKED}, torch.tensor([-1e4, -100, 100, 1e4, math.inf, math.nan]))
    x = torch.tensor([*edges, 1e-300, 1e300, -1e200, 700.0, 1023.5, -1000.25, 0.3, 2.7, 1e8, 3e8], dtype=torch.float64)
    add_values(group, "f64", real, x, tolerance=2e-15, is_relative=True)
    add_values(group, "f16", real, torch.tensor([0.001, 0.7, 1.5, 11.0, 60000.0], dtype=torch.float16), tolerance=0)
    add_values(group, "bf16", {**SMOOTH, **KINKED}, kinks[1:].bfloat16(), tolerance=0)
    integers = {key: (real | EVERYWHERE | POSITIVE | KINKED)[key] for key in ["log2(x)", "square(x)", "reciprocal(x)", "relu6(x)"]}
    add_values(group, "integers", integers, torch.tensor([1, 8, 100], dtype=torch.int32))

    # PyTorch's own difference cancels, so the reference is the series.
    series: Functions = {"tanhshrink(x)": lambda x: x**3 / 3 - 2 * x**5 / 15 + 17 * x**7 / 315}
    add_values(group, "tanhshrink_near_0", series, torch.tensor([1e-10, -1e-4, 0.01]), tolerance=1e-6, is_relative=True)
    literals: Functions = {
        "x * log2(10) + atan2(1, 3)": lambda x: x * math.log2(10) + math.atan2(1, 3),
        "x * fmod(7.1, -2) + fmod(-7, 2)": lambda x: x * math.fmod(7.1, -2) - 1,
    }
    odd: Functions = {"1 / sinh(asinh(atanh(fmod(x, 2))))": torch.reciprocal}
    add_values(group, "signs_of_zero", odd, torch.tensor([0.0, -0.0]))
    add_values(group, "literals", literals, kinks.double(), tolerance=1e-15)


def add_functions_of_two(group: Group) -> None:
    sides = torch.tensor([0.0, -0.0, 2.0, -3.0, math.inf, -math.inf, math.nan])
    # The reciprocal shows the sign of a zero.
    group.case(
        "atan2_edges", "y = atan2(a, b); z = 1 / y", lambda a, b: [a.atan2(b), 1 / a.atan2(b)],
        {"a": sides[:, None], "b": sides}, outputs=["y", "z"],
    )
    pair = {"a": torch.tensor([1.0, -2.0, 0.0, 0.5, 3.0, -1.5, 0.0]), "b": torch.tensor([1.0, 0.75, -1.0, -3.0, 0.0, -0.5, 0.0])}
    group.case("atan2", "y = atan2(a, b)", lambda a, b: a.atan2(b), pair, gradients=["a", "b"])
    turning: Functions = {"atan2(x, x * x - 2)": lambda x: x.atan2(x * x - 2)}
    add_values(group, "atan2_second_order", turning, torch.tensor(KINKS), order=2)
    far: Functions = {"atan2(x, 1e30)": lambda x: x.atan2(torch.full_like(x, 1e30))}
    add_values(group, "atan2_far_out", far, torch.tensor([1e30, -2e28]), order=1)

    floats = {"a": torch.tensor([5.5, -5.5, 5.5, -5.5, 0.25]), "b": torch.tensor([2.0, 2.0, -2.0, -2.0, 3.0])}
    group.case("fmod", "y = fmod(a, b)", lambda a, b: a.fmod(b), floats, gradients=["a", "b"])
    group.case("fmod_edges", "y = fmod(a, b)", lambda a, b: a.fmod(b), {"a": sides[:, None], "b": sides}, tolerance=0)
    integers = {"a": torch.tensor([7, -7, 7, -7, -128, -6, 5]), "b": torch.tensor([3, 3, -3, -3, 3, 3, -128])}
    group.case("fmod_integers", "y = fmod(a, b)", lambda a, b: a.fmod(b), {key: x.char() for key, x in integers.items()})


def add_cases(group: Group) -> None:
    add_functions_of_one(group)
    add_functions_of_two(group)
    x = group.floats(4, 6)
    group.case(
        "glu", "input x: f32[B, N]; y = glu(x); z = glu(x, axis=0)", lambda x: [functional.glu(x), functional.glu(x, 0)],
        {"x": x}, outputs=["y", "z"], gradients=["x"],
    )
    group.error("glu_of_odd_size", "y = glu(x)", {"x": x[0, :5]}, ["glu", "even"])
    group.error("unknown_approximation", 'y = gelu(x, approximate="fast")', {"x": x[0]}, ["approximate", "tanh", "fast"])
    group.error("hardtanh_of_no_range", "y = hardtanh(x, 2, 1)", {"x": x[0]}, ["hardtanh", "min_val"])
    group.error("celu_of_alpha_0", "y = celu(x, 0)", {"x": x[0]}, ["celu", "alpha"])
    group.error("softshrink_outward", "y = softshrink(x, -1)", {"x": x[0]}, ["softshrink", "lambd"])
    mixed = {"a": torch.tensor([5], dtype=torch.uint64), "b": torch.tensor([-2])}
    group.error("fmod_of_u64_and_signed", "y = fmod(a, b)", mixed, ["u64", "i64"])
