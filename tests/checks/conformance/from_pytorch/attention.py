"""`attention` and `cross_entropy`."""

import math

import torch
import torch.nn.functional as F
from case_group import Group


def add_cases(group: Group) -> None:
    add_attention(group)
    add_cross_entropy(group)


def add_attention(group: Group) -> None:
    attend = F.scaled_dot_product_attention

    def operands(heads: int, key_heads: int, dtype: torch.dtype = torch.float32) -> dict[str, torch.Tensor]:
        shapes = {"q": (2, heads, 3, 2), "k": (2, key_heads, 4, 2), "v": (1, key_heads, 4, 3)}
        return {name: group.floats(*shape, dtype=dtype) for name, shape in shapes.items()}

    group.case(
        "causal_with_grouped_heads",
        # With more run-time sizes, lavapipe takes minutes to compile the gradient's products.
        "input q: f32[B, 4, 3, 2], k: f32[B, 2, 4, 2]\ny = attention(q, k, v, causal=true)",
        lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True),
        operands(4, 2),
        gradients="qkv",
    )
    sees = torch.tensor([[True, False, True, True], [False] * 4, [False, False, False, True]])
    group.case(
        "a_row_sees_no_key",
        "y = attention(q, k, v, mask, scale=0.3)",
        lambda q, k, v, mask: attend(q, k, v, mask, scale=0.3),
        operands(2, 1) | {"mask": sees},
        gradients="qkv",
    )
    group.case(
        "additive_mask",
        "y = attention(q, k, v, mask)",
        lambda q, k, v, mask: attend(q, k, v, mask),
        operands(1, 1) | {"mask": group.floats(2, 1, 3, 4).masked_fill(~sees, -math.inf)},
        gradients=["q", "k", "v", "mask"],
    )
    group.case(
        "bf16_with_run_time_heads",
        "input q: bf16[2, H, 3, 2], k: bf16[2, G, 4, 2], v: bf16[1, G, 4, 3]\ny = attention(q, k, v)",
        lambda q, k, v: attend(q, k, v, enable_gqa=True),
        operands(4, 2, torch.bfloat16),
        tolerance=1e-2,
    )
    group.case(
        "no_keys",
        "input k: f32[S, 2], v: f32[S, 3]\ny = attention(q, k, v)",
        lambda q, k, v: attend(q, k, v),
        {"q": group.floats(3, 2), "k": group.floats(0, 2), "v": group.floats(0, 3)},
    )
    group.error("uneven_heads", "y = attention(q, k, v)", operands(3, 2), ["attention", "heads", "multiple"])
    for name, mask, words in [("integer_mask", sees.int(), "bool"), ("transposed_mask", sees.T, "does not broadcast")]:
        group.error(name, "y = attention(q, k, v, mask)", operands(1, 1) | {"mask": mask}, ["mask", words])


def add_cross_entropy(group: Group) -> None:
    logits = group.floats(4, 5)
    logits[0] += 200
    logits[1, 0] = -math.inf
    group.case(
        "class_numbers",
        "input x: f32[N, C], t: i64[N]\ny = cross_entropy(x, t)\neach = cross_entropy(x, t, reduction=none)",
        lambda x, t: (F.cross_entropy(x, t), F.cross_entropy(x, t, reduction="none")),
        {"x": logits, "t": torch.tensor([4, 2, -100, 0])},
        outputs=["y", "each"],
        gradients="x",
    )
    group.case(
        "weights_and_smoothing",
        'y = cross_entropy(x, t, w, 1, label_smoothing=0.2)\ntotal = cross_entropy(x, t, w, reduction="sum")',
        lambda x, t, w: (
            F.cross_entropy(x, t.long(), w, ignore_index=1, label_smoothing=0.2),
            F.cross_entropy(x, t.long(), w, reduction="sum"),
        ),
        {"x": group.floats(2, 3, 2), "t": torch.tensor([[0, 1], [2, 2]]).byte(), "w": group.floats(3, low=0.5)},
        outputs=["y", "total"],
        gradients="x",
    )
    group.case(
        "probabilities",
        "y = cross_entropy(x, t, w, label_smoothing=0.1)",
        lambda x, t, w: F.cross_entropy(x, t, w, label_smoothing=0.1),
        {"x": group.floats(2, 3), "t": group.floats(2, 3, low=0, high=1), "w": group.floats(3, low=0.5)},
        gradients="xt",
    )
    group.case(
        "one_ignored_sample",
        "y = cross_entropy(x, t)\nz = cross_entropy(x, t + 102)",
        lambda x, t: (F.cross_entropy(x, t), F.cross_entropy(x, t + 102)),
        {"x": group.floats(3, dtype=torch.float16), "t": torch.tensor(-100)},
        outputs=["y", "z"],
        tolerance=1e-3,
    )
    for name, number in [("class_too_large", 5), ("negative_class", -1)]:
        inputs = {"x": logits, "t": torch.tensor([0, number, 1, 1])}
        group.error(name, "y = cross_entropy(x, t)", inputs, ["class number", "out of range", str(number)])
    inputs = {"x": group.floats(2, 3, 4), "t": group.integers(2, 3, high=3)}
    group.error("classes_on_the_last_axis", "y = cross_entropy(x, t)", inputs, ["cross_entropy", "without axis 1"])
