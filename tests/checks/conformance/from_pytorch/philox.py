"""Random numbers. PyTorch lays its numbers out differently, so the expected values come from Philox in plain Python."""

import math

import torch
from case_group import Group

WORD = (1 << 32) - 1
VECTOR_ROW_LENGTH = 64


def block(key: int, counter: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    low, high = key & WORD, key >> 32 & WORD
    for _ in range(10):
        first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = (second >> 32 ^ counter[1] ^ low, second & WORD, first >> 32 ^ counter[3] ^ high, first & WORD)
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    return counter


def derived(seed: int, stream: int) -> int:
    words = block(seed, (stream & WORD, stream >> 32 & WORD, 1, 0))
    return words[0] | words[1] << 32


def sources(shape: list[int], seed: int, parts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each element, the four words of its block, and its position among the block's values."""
    row_length = shape[-1] if len(shape) > 1 else VECTOR_ROW_LENGTH
    places = [divmod(position, row_length) for position in range(math.prod(shape))]
    blocks = [block(seed, (row // parts * row_length + column, 0, 0, 0)) for row, column in places]
    positions = [row % parts for row, _ in places]
    return torch.tensor(blocks, dtype=torch.int64).reshape(*shape, 4), torch.tensor(positions).long().reshape(shape)


def pick(words: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
    return words.gather(-1, position[..., None])[..., 0]


def bits(shape: list[int], seed: int) -> torch.Tensor:
    return pick(*sources(shape, seed, 4))


def uniform(shape: list[int], seed: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    if dtype == torch.float64:
        words, part = sources(shape, seed, 2)
        return wide_fraction(words, 2 * part)
    precision = 1 - round(math.log2(torch.finfo(dtype).eps))
    return ((bits(shape, seed) >> (32 - precision)).double() / 2**precision).to(dtype)


def wide_fraction(words: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
    return ((pick(words, first) >> 5 << 26) + (pick(words, first + 1) >> 6)).double() / 2**53


def normal(shape: list[int], seed: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    words, part = sources(shape, seed, 2 if dtype == torch.float64 else 4)
    first = part // 2 * 2
    if dtype == torch.float64:
        height, turn = 1 - wide_fraction(words, first), wide_fraction(words, first + 2)
    else:
        height, turn = ((pick(words, first) >> 1).double() + 0.5) / 2**31, (pick(words, first + 1) >> 8).double() / 2**24
    angle = (turn - 0.5) * 2 * math.pi
    return ((-2 * height.log()).sqrt() * torch.where(part % 2 == 0, angle.cos(), angle.sin())).to(dtype)


def dropout(x: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    return x * (bits(list(x.shape), seed) >= int(p * 2**32)) / (1 - p)


def add_cases(group: Group) -> None:
    large = 0x299F31D0_A4093822
    # This is one of the known answers that come with the library of Philox's authors, Random123.
    assert block(large, (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)

    group.case(
        "bits", f"y = random_bits([2, 3, 11], 0); z = random_bits([70], {large}); w = random_bits([], -1)",
        lambda: [result.to(torch.uint32) for result in (bits([2, 3, 11], 0), bits([70], large), bits([], -1))], {},
        outputs=["y", "z", "w"],
    )
    seeds = {
        "a": torch.tensor(large), "b": torch.tensor(-5, dtype=torch.int8), "c": torch.tensor(WORD, dtype=torch.uint32),
        "d": torch.tensor([large & WORD, large >> 32], dtype=torch.uint32),
    }
    group.case(
        "tensors_as_seeds", "y = uniform([3], a); z = uniform([3], derive_seed(derive_seed(d, b), c))",
        lambda **_: [uniform([3], large), uniform([3], derived(derived(large, -5), WORD))], seeds,
        outputs=["y", "z"], tolerance=0,
    )
    halves = [torch.float16, torch.bfloat16]
    group.case(
        "uniform_halves", "y = uniform([5, 3], 2, f16); z = uniform([5, 3], 2, bf16)",
        lambda: [uniform([5, 3], 2, dtype) for dtype in halves], {}, outputs=["y", "z"], tolerance=0,
    )
    group.case("normal", "y = normal([5, 9], 3)", lambda: normal([5, 9], 3), {})
    group.case(
        "f64", "y = uniform([3, 5], 4, f64); z = normal([3, 5], 4, f64)",
        lambda: [uniform([3, 5], 4, torch.float64), normal([3, 5], 4, torch.float64)], {}, outputs=["y", "z"], tolerance=1e-13,
    )

    x = group.floats(2, 3, 9)
    step = torch.tensor(12)
    group.case("dropout", "y = dropout(x, 0.25, s)", lambda x, s: dropout(x, 0.25, 12), {"x": x, "s": step}, gradients=["x"])
    group.case("dropout_bf16", "y = dropout(x, 0.1, 5)", lambda x: dropout(x, 0.1, 5), {"x": x[0].bfloat16()}, tolerance=0)
    group.case(
        "dropout_of_none_and_all", "y = dropout(x, 0, 1); z = dropout(x, 1, 1)", lambda x: [x, x * 0], {"x": x[0, 0]},
        outputs=["y", "z"],
    )
    for name, sized in [("run_time_sizes", x), ("empty", x[:, :0])]:
        group.case(
            name, "input x: f32[B, T, C]; y = dropout(x, 0.5, 6) + uniform([T, C], B); z = uniform([T * 22], 7)",
            lambda x: [dropout(x, 0.5, 6) + uniform(list(x.shape[1:]), 2), uniform([x.shape[1] * 22], 7)], {"x": sized},
            outputs=["y", "z"], gradients=["x"],
        )

    group.error("float_seed", "y = uniform([2], 0.5)", {}, ["seed", "integer"])
    group.error("seed_of_rank_1", "y = normal([2], s)", {"s": torch.tensor([1, 2])}, ["seed", "rank 0"])
    group.error("integer_dtype", "y = uniform([2], 1, i32)", {}, ["float", "i32"])
    group.error("probability", "y = dropout(x, 1.5, 1)", {"x": x[0, 0]}, ["probability", "1.5"])
    group.error("too_many", "y = sum(uniform([200000, 200000], 1))", {}, ["2^32"])
