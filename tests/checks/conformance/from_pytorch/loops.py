"""`recur`, `assign` and `slice_scatter` in the language. The recurrent layers have a fixture of their own."""

import torch
from case_group import Group

RNN = """input x: f32[T, 2, 3]
def step(h, row, weight) { h = tanh(h @ weight + row); return h, 2 * h }
last, y = recur(step, [first], [x], reverse=true, weight=w)"""

NEWTON = """def step(root) { better = (root + x / root) / 2; return better, max(abs(better - root)) < 1e-3 }
y, steps = recur(step, [x], length=100, stops=true)"""

NESTED = """def inner(total, element) { return total * 0.5 + element }
def outer(total, row) { total = recur(inner, [total], [row]); return total, total }
last, y = recur(outer, [0.0], [x])"""


def backwards_rnn(x: torch.Tensor, first: torch.Tensor, w: torch.Tensor) -> list[torch.Tensor]:
    h, rows = first, []
    for row in x.flip(0):
        h = (h @ w + row).tanh()
        rows.insert(0, 2 * h)
    return [torch.stack(rows) if rows else x, h]


def newton(x: torch.Tensor) -> list[torch.Tensor]:
    root, steps, change = x, 0, 1.0
    while change >= 1e-3:
        better = (root + x / root) / 2
        root, steps, change = better, steps + 1, (better - root).abs().max()
    return [root, torch.tensor(steps)]


def nested(x: torch.Tensor) -> torch.Tensor:
    total, totals = 0.0, []
    for row in x:
        for element in row:
            total = total * 0.5 + element
        totals.append(total)
    return torch.stack(totals)


def add_cases(group: Group) -> None:
    for length in [0, 4]:
        inputs = {"x": group.floats(length, 2, 3), "first": group.floats(2, 3), "w": group.floats(3, 3)}
        gradients = list(inputs) if length else []
        group.case(f"backwards-{length}", RNN, backwards_rnn, inputs, outputs=["y", "last"], gradients=gradients)
    group.case("stops", NEWTON, newton, {"x": group.floats(3, low=1, high=9)}, outputs=["y", "steps"], gradients=["x"])
    group.case("nested", NESTED, nested, {"x": group.floats(3, 2)}, gradients=["x"])
    group.case(
        "slice-scatter",
        "input n: size\ny = slice_scatter(x, part, 1, n)",
        lambda n, x, part: x.slice_scatter(part, 1, n.item(), n.item() + 2),
        {"n": torch.tensor(1), "x": group.floats(2, 4), "part": group.floats(2, 2)},
        gradients=["x", "part"],
    )

    x = {"x": group.floats(3, 2)}
    step = "def step(total, row) { return total + row }\n"
    group.error("unknown-step", step + "y = recur(stop, [x[0]], [x])", x, ["p.te:2:11", "not a function", "step"])
    group.error("too-few-results", step + "y = recur(step, [x[0]], [x], stops=true)", x, ["condition to stop"])
    group.error("state-changes-shape", step + "y = recur(step, [0.0], [x])", x, ["keeps its dtype and shape"])
    group.error("unknown-option", step + "y = recur(step, [x[0]], [x], reversed=true)", x, ["reversed"])
