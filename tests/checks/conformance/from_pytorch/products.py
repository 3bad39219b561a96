"""Products with an output dtype, and sums of many operands, which the default rules reorder."""

import string

import torch
from case_group import Group


def add_cases(group: Group) -> None:
    inputs = {
        "a": group.integers(2, 9, low=200, high=256, dtype=torch.uint8),
        "w": group.integers(3, 9, low=-128, high=-60, dtype=torch.int8),
        "b": group.integers(3, high=100000, dtype=torch.int32),
    }
    group.case(
        "bytes_sum_in_i32",
        "input a: u8[M, 9]\ny = dense(a, w, b, i32)\nz = matmul(w, w, transpose_b=true, out_dtype=i32)",
        lambda a, w, b: (a.int() @ w.int().T + b, w.int() @ w.int().T),
        inputs,
        outputs=["y", "z"],
    )
    halves = {"a": group.floats(2, 9, dtype=torch.bfloat16), "b": group.floats(9, 3, dtype=torch.bfloat16)}
    group.case("bf16_gives_f32", "y = matmul(a, b, out_dtype=f32)", lambda a, b: a.float() @ b.float(), halves)
    group.error("floats_in_i32", "y = matmul(a, b, out_dtype=i32)", halves, ["matmul", "out_dtype", "i32"])

    group.case(
        "einsum_from_the_right",
        'input a: f32[N, 6], b: f32[6, N], v: f32[N]\ny = einsum("ij,jk,k->i", a, b, v)',
        lambda a, b, v: torch.einsum("ij,jk,k->i", a, b, v),
        {"a": group.floats(4, 6, low=-1, high=1), "b": group.floats(6, 4, low=-1, high=1), "v": group.floats(4)},
        gradients="abv",
    )
    # From the left, the vectors would make a tensor with an axis for each of them, which is above the limit on ranks.
    letters = string.ascii_lowercase[:18]
    equation = ",".join(letters * 2) + "->"
    group.case(
        "einsum_of_many_vectors",
        f'y = einsum("{equation}", {", ".join(["v"] * 36)})',
        lambda v: (v @ v) ** 18,
        {"v": torch.tensor([0.75, -0.625])},
    )
