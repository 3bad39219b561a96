#!/usr/bin/env python3
"""Writes what PyTorch makes of 20 training steps, for tests/tests/suite/training.rs.

For each model, `MODEL.safetensors` is the initial state dict. `MODEL-run.safetensors` has the batches (`x`, `y`),
and for each optimizer the `losses` and the trained model's `logits` for the first batch, in inference mode.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn, optim

FOLDER = Path(__file__).parents[1] / "tests/suite/fixtures"
STEPS, BATCH, CLASSES = 20, 6, 3

MakeOptimizer = Callable[[Iterable[Tensor]], optim.Optimizer]
OPTIMIZERS: dict[str, MakeOptimizer] = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "momentum": lambda p: optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.01),
    "nesterov": lambda p: optim.SGD(p, 0.05, momentum=0.9, nesterov=True),
    "adam": lambda p: optim.Adam(p, 0.01),
    "adam-decay": lambda p: optim.Adam(p, 0.01, betas=(0.8, 0.99), eps=1e-4, weight_decay=0.1),
    "adamw": lambda p: optim.AdamW(p, 0.01, weight_decay=0.1),
}


class Recurrent(nn.Module):
    """An LSTM cell that feeds an LLTM cell, over the rows of its input."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTMCell(4, 5)
        self.lltm = nn.ParameterDict({"weights": torch.randn(3 * CLASSES, CLASSES + 5), "bias": torch.randn(3 * CLASSES)})

    def forward(self, x: Tensor) -> Tensor:
        state = None
        h = c = torch.zeros(len(x), CLASSES)
        for row in x.unbind(1):
            state = self.lstm(row, state)
            gates = nn.functional.linear(torch.cat([h, state[0]], 1), self.lltm.weights, self.lltm.bias).chunk(3, 1)
            c = c + nn.functional.elu(gates[2]) * gates[0].sigmoid()
            h = c.tanh() * gates[1].sigmoid()
        return h


def models() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    """Each with the shape of one sample."""
    dense = OrderedDict(fc1=nn.Linear(5, 7), relu=nn.ReLU(), fc2=nn.Linear(7, CLASSES))
    # A bias before the normalization would have only rounding errors for a gradient, which Adam magnifies.
    conv = OrderedDict(conv1=nn.Conv2d(2, 4, 3, padding=1, bias=False), norm=nn.BatchNorm2d(4), prelu=nn.PReLU(4),
                       conv2=nn.Conv2d(4, 2, (3, 2), stride=2, groups=2), flat=nn.Flatten(), fc=nn.Linear(8, CLASSES))
    return {"dense": (nn.Sequential(dense), (5,)), "conv": (nn.Sequential(conv), (2, 5, 5)),
            "recurrent": (Recurrent(), (3, 4))}


def train(model: nn.Module, make_optimizer: MakeOptimizer, xs: Tensor, ys: Tensor) -> dict[str, Tensor]:
    optimizer, losses = make_optimizer(model.parameters()), []
    # Halves the rate after 10 steps.
    schedule = optim.lr_scheduler.StepLR(optimizer, STEPS // 2, 0.5)
    for x, y in zip(xs, ys):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return {"losses": torch.stack(losses), "logits": model.eval()(xs[0]).detach()}


def main() -> None:
    torch.manual_seed(0)
    for name, (model, shape) in models().items():
        run = {"x": torch.randn(STEPS, BATCH, *shape), "y": torch.randint(CLASSES, (STEPS, BATCH))}
        for optimizer, make in OPTIMIZERS.items():
            results = train(deepcopy(model), make, run["x"], run["y"])
            run |= {f"{optimizer}.{key}": value for key, value in results.items()}
        save_file(model.state_dict(), FOLDER / f"{name}.safetensors")
        save_file(run, FOLDER / f"{name}-run.safetensors")


if __name__ == "__main__":
    main()
