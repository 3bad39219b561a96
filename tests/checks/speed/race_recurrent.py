#!/usr/bin/env python3
"""Times loops over sequences beside PyTorch.

    race_recurrent.py [--tenweft PATH] [--rounds 3] [lstm] [gru] [lltm] [scan]

`lstm` and `gru` run beside `nn.LSTM` and `nn.GRU`. `lltm` and `scan` run beside the faster of an eager loop and
`torch.compile` of that loop. Training is the forward pass and the gradients of all weights. Each of tenweft's programs
takes any length, and its results must match PyTorch's before its time counts.
"""

import argparse
import json
import os
import pathlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import race  # It sets up the allocator, so it comes before the libraries.

# isort: split
import numpy as np
import peers
import torch
import torch.nn.functional as F

# (steps, batch, inputs, hidden)
SHAPES = [(28, 64, 28, 128), (128, 16, 64, 256), (500, 1, 80, 256), (35, 20, 300, 650)]
LLTM_SHAPES = [(64, 16, 32, 128)]
# (steps, batch, channels, states of each channel)
SCAN_SHAPES = [(64, 1, 1536, 16), (64, 4, 256, 16)]

STEPS = {
    "lstm": """def step(h, c, x) {
        i, f, g, o = split(dense(x, weight_ih_l0, bias_ih_l0 + bias_hh_l0) + dense(h, weight_hh_l0), 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)
        return h, c, h
    }
    last_h, last_c, y = recur(step, [zeros, zeros], [x])""",
    "gru": """def step(h, x) {
        xr, xz, xn = split(dense(x, weight_ih_l0, bias_ih_l0), 3, 1)
        hr, hz, hn = split(dense(h, weight_hh_l0, bias_hh_l0), 3, 1)
        n = tanh(xn + sigmoid(xr + hr) * hn)
        h = n + sigmoid(xz + hz) * (h - n)
        return h, h
    }
    last_h, y = recur(step, [zeros], [x])""",
    "lltm": """def step(h, c, x) {
        i, o, g = split(dense(concatenate([h, x], 1), weights, bias), 3, 1)
        c = c + elu(g) * sigmoid(i)
        h = tanh(c) * sigmoid(o)
        return h, c, h
    }
    last_h, last_c, y = recur(step, [zeros, zeros], [x])""",
    "scan": """def step(h, x, dt, b, c) {
        h = exp(dt[:, :, None] * a) * h + (dt * x)[:, :, None] * b[:, None, :]
        return h, sum(h * c[:, None, :], -1)
    }
    last_h, y = recur(step, [zeros], [x, dt, b, c])""",
}

Tensors = dict[str, torch.Tensor]


@dataclass
class Model:
    kind: str
    sequences: Tensors
    weights: Tensors
    state_shape: list[int]
    # Each gives the outputs of all steps.
    forwards: list[Callable[[], torch.Tensor]]

    def program(self, trains: bool) -> str:
        sequences = [f"{name}: f32[T, {str(list(x.shape[1:]))[1:-1]}]" for name, x in self.sequences.items()]
        names = ", ".join(self.weights)
        lines = [f"input {', '.join(sequences)}", f"{'input' if trains else 'param'} {names}"]
        lines += [f"zeros = full({self.state_shape}, 0.0)", STEPS[self.kind]]
        gradients = ", ".join(f"d_{name}" for name in self.weights)
        lines += [f"{gradients} = grad(y * y, [{names}])" if trains else "output y"]
        return "\n".join(lines)

    def peer_calls(self, trains: bool) -> list[Callable[[], list[torch.Tensor]]]:
        def call(forward: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
            with torch.set_grad_enabled(trains):
                y = forward()
                return list(torch.autograd.grad((y * y).sum(), list(self.weights.values()))) if trains else [y]

        return [lambda forward=forward: call(forward) for forward in self.forwards]


def fused_network(kind: str, steps: int, batch: int, inputs: int, hidden: int) -> Model:
    network = (torch.nn.LSTM if kind == "lstm" else torch.nn.GRU)(inputs, hidden)
    x = torch.randn(steps, batch, inputs)
    return Model(kind, {"x": x}, dict(network.named_parameters()), [batch, hidden], [lambda: network(x)[0]])


def lltm(kind: str, steps: int, batch: int, inputs: int, hidden: int) -> Model:
    layer = torch.nn.Linear(hidden + inputs, 3 * hidden)
    x = torch.randn(steps, batch, inputs)

    def forward() -> torch.Tensor:
        h = c = torch.zeros(batch, hidden)
        outputs = []
        for row in x:
            i, o, g = layer(torch.cat([h, row], 1)).chunk(3, 1)
            c = c + F.elu(g) * i.sigmoid()
            h = c.tanh() * o.sigmoid()
            outputs.append(h)
        return torch.stack(outputs)

    weights = {"weights": layer.weight, "bias": layer.bias}
    return Model(kind, {"x": x}, weights, [batch, hidden], [forward, torch.compile(forward, dynamic=False)])


def selective_scan(kind: str, steps: int, batch: int, channels: int, states: int) -> Model:
    a = (-torch.rand(channels, states) * 4).requires_grad_()
    x, dt = torch.randn(steps, batch, channels), torch.rand(steps, batch, channels) * 0.1
    b, c = torch.randn(steps, batch, states), torch.randn(steps, batch, states)

    def forward() -> torch.Tensor:
        h = torch.zeros(batch, channels, states)
        outputs = []
        for t in range(steps):
            h = (dt[t, :, :, None] * a).exp() * h + (dt[t] * x[t])[:, :, None] * b[t, :, None, :]
            outputs.append((h * c[t, :, None, :]).sum(-1))
        return torch.stack(outputs)

    sequences = {"x": x, "dt": dt, "b": b, "c": c}
    return Model(kind, sequences, {"a": a}, [batch, channels, states], [forward, torch.compile(forward, dynamic=False)])


MODELS = {
    "lstm": (fused_network, SHAPES, [False, True]),
    "gru": (fused_network, SHAPES, [False, True]),
    "lltm": (lltm, LLTM_SHAPES, [False]),
    "scan": (selective_scan, SCAN_SHAPES, [False]),
}


def time_model(model: Model, trains: bool, binary: str, rounds: int) -> tuple[float, float, float]:
    """The microseconds of the faster peer and of tenweft, and tenweft's seconds from an empty cache."""
    calls = model.peer_calls(trains)
    expected = [result.detach().numpy() for result in calls[0]()]
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        (folder / "program.te").write_text(model.program(trains))
        np.savez(folder / "in.npz", **{key: x.detach().numpy() for key, x in (model.sequences | model.weights).items()})

        def tenweft(verb: str, *flags: str) -> bytes:
            command = [binary, verb, str(folder / "program.te"), "-i", str(folder / "in.npz"), *flags]
            environment = os.environ | {"TENWEFT_CACHE_DIR": str(folder / "cache")}
            return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout

        start = time.perf_counter()
        tenweft("run", "-o", str(folder / "out.npz"))
        cold_seconds = time.perf_counter() - start
        with np.load(folder / "out.npz") as got:
            race.check([got[f"d_{key}"] for key in model.weights] if trains else [got["y"]], expected)
        for call in calls:
            call()

        theirs, ours = [], []
        for _ in range(rounds):
            theirs += [race.median_us(call) for call in calls]
            time.sleep(race.SETTLE_SECONDS)
            ours.append(json.loads(tenweft("bench", "--json", "--seconds", str(race.ROUND_SECONDS)))["median_us"])
    return min(theirs), min(ours), cold_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(MODELS))
    parser.add_argument("--tenweft", default="target/release/tenweft")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    peers.vectorize_inductor()
    torch.manual_seed(7)
    print(f"{'microseconds':36}{'PyTorch':>10}{'tenweft':>10}{'ratio':>8}{'cold s':>8}")
    for kind in args.kinds:
        make_model, shapes, modes = MODELS[kind]
        for trains in modes:
            label = f"{kind} {'training' if trains else 'inference'}"
            ratios = []
            for shape in shapes:
                theirs, ours, cold = time_model(make_model(kind, *shape), trains, args.tenweft, args.rounds)
                ratios.append(theirs / ours)
                print(f"{label:16}{shape!s:20}{theirs:10.0f}{ours:10.0f}{ratios[-1]:8.2f}{cold:8.1f}", flush=True)
            print(f"{label}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
