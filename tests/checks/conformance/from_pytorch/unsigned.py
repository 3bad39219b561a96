"""`u16`, `u32`, `u64` and `bitcast`. PyTorch has few operators on these dtypes, so NumPy does their arithmetic."""

import numpy as np
import torch
from case_group import DTYPE_NAMES, Group

UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
# The columns make a whole vector and a tail.
COLUMNS = 19


def awkward(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Pairs of operands on both sides of the top bit, with divisors of 0 and shifts of the whole width."""
    bits = 8 * dtype.itemsize
    top = 1 << (bits - 1)
    most = 2 * top - 1
    pairs = [
        (0, 0), (7, 0), (most, most), (5, most), (most, 2), (top, top - 1), (top - 1, top), (top + 3, 7), (most, bits),
        (most, bits - 1), (1, bits + 1), (3, 5), (most - 1, most), (top, 1), (top + 1, top + 1), (0, most), (12345, 10),
        (most // 3, 3), (top + top // 2 + 1, top // 2),
    ]
    return torch.tensor([a for a, _ in pairs], dtype=dtype), torch.tensor([b for _, b in pairs], dtype=dtype)


def add_numpy_case(group: Group, name: str, results: dict[str, object], inputs: dict[str, torch.Tensor]) -> None:
    """`results` maps each expression to its value."""
    outputs = [f"y{number}" for number in range(len(results))]
    program = "\n".join(f"{output} = {expression}" for output, expression in zip(outputs, results, strict=True))
    values = [value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value)) for value in results.values()]
    group.case(name, program, lambda **_: values, inputs, outputs=outputs, tolerance=0)


def add_arithmetic(group: Group, dtype: torch.dtype) -> None:
    name = DTYPE_NAMES[dtype]
    first, second = awkward(dtype)
    inputs = {"a": first, "b": second}
    a, b = first.numpy(), second.numpy()
    most = int(np.iinfo(a.dtype).max)
    with np.errstate(all="ignore"):
        arithmetic = {
            "a + b": a + b, "a - b": a - b, "a * b": a * b, "a // b": a // b, "a % b": a % b, "-a": -a, "abs(a)": a,
            "a ** (b % 70)": a ** (b % 70), "sign(a)": np.sign(a), f"a * {most - 4} // 3": a * (most - 4) // 3,
        }
    add_numpy_case(group, f"arithmetic_{name}", arithmetic, inputs)
    bits_and_order = {
        "a << b": a << b, "a >> b": a >> b, "~a ^ b": ~a ^ b, "a >> 3": a >> 3, "a < b": a < b, "a >= b": a >= b,
        f"a == {most:#x}": a == most, "maximum(a, b)": np.maximum(a, b), "minimum(a, b)": np.minimum(a, b),
    }
    add_numpy_case(group, f"bits_and_order_{name}", bits_and_order, inputs)
    total = np.uint64 if dtype == torch.uint64 else np.int64
    reductions = {
        "max(a)": a.max(), "min(a | 1)": (a | 1).min(), "argmax(a)": a.argmax(), "sum(a)": a.sum(dtype=total),
        "cumsum(a, 0)": a.cumsum(dtype=total), "a @ b": a @ b, "take(a, b % 19)": a[b % COLUMNS],
    }
    add_numpy_case(group, f"reductions_{name}", reductions, inputs)

    floats = [-1e30, -1.5, -0.5, 0.9, 1.5, 65535.5, 7e4, 3e9, 2.0**32, 2.0**63, 1.5 * 2.0**63, 2.0**64, 1e30]
    x = torch.tensor([*floats, float("inf"), float("nan")])
    saturated = np.array([min(max(int(value), 0), most) for value in x[:-2].tolist()] + [most, 0], a.dtype)
    signed = torch.tensor([-1, -128, 127, 0], dtype=torch.int8)
    casts = {
        f"cast(x, {name})": saturated, f"cast(signed, {name})": signed.numpy().astype(a.dtype), "cast(a, bool)": a != 0,
        **{f"cast(a, {DTYPE_NAMES[to]})": first.to(to) for to in [*UNSIGNED, torch.int8, torch.int64, torch.float32]},
    }
    add_numpy_case(group, f"casts_{name}", casts, {"a": first, "x": x, "signed": signed})

    slots = group.integers(COLUMNS, high=4)
    sums = np.zeros(4, a.dtype)
    np.add.at(sums, slots.numpy(), a)
    program = f"y = full([4], 0, {name}); y[slots[I]] +=. a[I]"
    group.case(f"scatter_add_{name}", program, lambda **_: torch.from_numpy(sums), {"a": first, "slots": slots})


def add_promotion(group: Group) -> None:
    inputs = {f"x_{DTYPE_NAMES[dtype]}": awkward(dtype)[0][:4] for dtype in UNSIGNED}
    inputs["x_i8"] = torch.tensor([-1, -128, 127, 0], dtype=torch.int8)
    pairs = [("u16", "i8"), ("u32", "i8"), ("u16", "u32"), ("u32", "u64")]
    sums = {f"x_{a} + x_{b}": inputs[f"x_{a}"].numpy() + inputs[f"x_{b}"].numpy() for a, b in pairs}
    add_numpy_case(group, "promotion", sums, inputs)
    large = inputs["x_u64"]
    wide = {"cast(x, f64)": large.double(), "cast(cast(x, u32), f64)": large.to(torch.uint32).double()}
    add_numpy_case(group, "to_f64", wide, {"x": large})
    literals = {
        "full([1], 18446744073709551615 - 1, u64)": np.array([2**64 - 2], np.uint64),
        "full([1], -9223372036854775808, i64)": np.array([-(2**63)]),
        "one_hot(x, 2)": np.array([[1, 0], [0, 0], [0, 0], [0, 0]], np.float32),
    }
    add_numpy_case(group, "literals", literals, {"x": large})

    mixed = {"a": large, "b": inputs["x_i8"]}
    group.error("u64_with_signed", "y = a + b", mixed, ["u64", "i8", "cast"])
    group.error("u64_joined_to_signed", "y = concatenate([a, b])", mixed, ["u64", "i8", "cast"])
    group.error("negative_literal", "y = a + -1", {"a": large}, ["-1", "u64"])
    group.error("large_literal", "y = b + 0xffffffffffffffff", {"b": torch.tensor([1])}, ["18446744073709551615", "i64"])
    group.error("large_index", "y = take(b, a)", {**mixed, "a": large[2:3]}, ["out of range"])


def add_bitcasts(group: Group) -> None:
    x = group.floats(2, 20)
    views = {f"bitcast(x, {DTYPE_NAMES[to]})": x.view(to) for to in [torch.int32, torch.uint8, torch.bfloat16, torch.int64]}
    add_numpy_case(group, "bitcast_f32", views, {"x": x})
    half = group.floats(20, dtype=torch.float16)
    views = {f"bitcast(x, {DTYPE_NAMES[to]})": half.view(to) for to in [torch.int16, torch.bfloat16, torch.float32]}
    add_numpy_case(group, "bitcast_f16", {**views, "bitcast(x * 0.1, u16)": (half * 0.1).view(torch.uint16)}, {"x": half})
    double = group.floats(5, dtype=torch.float64)
    views = {"bitcast(x, i64)": double.view(torch.int64), "bitcast(bitcast(x, u16), f64)": double}
    add_numpy_case(group, "bitcast_f64", views, {"x": double})

    # Some of these NaNs are signalling. The floats are stored, since `flip` reads them.
    nans = torch.tensor([0x7F800001, 0xFFC12345, 0x7FA00000, 0xFFFFFFFF, 0x80000000, 1, 0x7F800000] * 3, dtype=torch.uint32)
    program = "x = bitcast(bits, f32); y = bitcast(flip(x), u32); constant = bitcast(full([2], 0x7fa00001, u32), f32)"
    program += "\nz = bitcast(where(arange(2) > 0, constant, 1.0), u32)"
    kept = [nans.view(torch.float32), torch.from_numpy(nans.numpy()[::-1].copy())]
    kept.append(torch.tensor([0x3F800000, 0x7FA00001], dtype=torch.uint32))
    group.case("bitcast_keeps_nan_payloads", program, lambda **_: kept, {"bits": nans}, outputs=["x", "y", "z"], tolerance=0)

    group.case("bitcast_of_elements", "y[I] = bitcast(bitcast(x[I], u32) & 0x7fffffff, f32)", lambda x: x.abs(), {"x": x[0]})
    group.case(
        "bitcast_has_no_gradient", "y = x * bitcast(bitcast(x, i32), f32)", lambda x: x * x.detach(), {"x": x[0, :4]},
        gradients=["x"],
    )
    sized = "input x: u8[B, N]; y = bitcast(x, i32)"
    octets = group.integers(2, 8, high=256, dtype=torch.uint8)
    group.case("bitcast_run_time_sizes", sized, lambda x: x.view(torch.int32), {"x": octets})
    group.error("bitcast_run_time_remainder", sized, {"x": octets[:, :6]}, ["multiple of 4"])
    group.error("bitcast_rank_0", "y = bitcast(x, u8)", {"x": x[0, 0]}, ["last axis"])
    group.error("bitcast_element_width", "y[I] = bitcast(x[I], u8)", {"x": x[0]}, ["widths differ"])


def add_cases(group: Group) -> None:
    for dtype in UNSIGNED:
        add_arithmetic(group, dtype)
    add_promotion(group)
    add_bitcasts(group)
