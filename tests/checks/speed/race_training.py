#!/usr/bin/env python3
"""Times a whole training step (forward, backward, update) of the `train` example's models beside PyTorch's.

Both start from the same weights and repeat the same batch of 64, and their first losses must agree. They take turns,
on all cores, and each keeps its best round's median. PyTorch runs eagerly, with the faster of its default and fused
optimizers. `ratio` is its time over tenweft's.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn, optim

ROOT = Path(__file__).parents[3]
BATCH, CHECKED_STEPS, ROUND_SECONDS = 64, 3, 1.0

# The first losses, and the median time of a step in microseconds.
Measurement = tuple[list[float], float]


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.fc = nn.LSTM(28, 128, batch_first=True), nn.Linear(128, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.lstm(images)[1][0][0])


def network(name: str) -> nn.Module:
    torch.manual_seed(0)
    if name == "mlp":
        return nn.Sequential(OrderedDict(flat=nn.Flatten(), fc1=nn.Linear(784, 128), relu=nn.ReLU(), fc2=nn.Linear(128, 10)))
    if name == "lenet":
        return nn.Sequential(OrderedDict(
            channel=nn.Unflatten(1, (1, 28)),
            conv1=nn.Conv2d(1, 6, 5, padding=2), relu1=nn.ReLU(), pool1=nn.MaxPool2d(2),
            conv2=nn.Conv2d(6, 16, 5), relu2=nn.ReLU(), pool2=nn.MaxPool2d(2), flat=nn.Flatten(),
            fc1=nn.Linear(400, 120), relu3=nn.ReLU(), fc2=nn.Linear(120, 84), relu4=nn.ReLU(), fc3=nn.Linear(84, 10)))
    return Recurrent()


def pytorch(name: str, fused: bool) -> Measurement:
    data, model = np.load(ROOT / "examples/mnist/mnist_5k.npz"), network(name)
    images, labels = torch.tensor(data["images"][:BATCH]) / 255, torch.tensor(data["labels"][:BATCH]).long()
    if name == "lenet":
        optimizer = optim.SGD(model.parameters(), 0.03, momentum=0.9, fused=fused)
    else:
        optimizer = optim.Adam(model.parameters(), 1e-3 if name == "mlp" else 3e-3, fused=fused)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    losses, times = [step().item() for _ in range(CHECKED_STEPS)], []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return losses, statistics.median(times) * 1e6


def pytorch_alone(name: str, fused: bool) -> Measurement:
    """In a process that ends, so that no thread of it spins during the next turn."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(pytorch, (name, fused))


def tenweft(program: Path, name: str) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "weights.safetensors")
        save_file(network(name).state_dict(), weights)
        output = subprocess.check_output([program, name, "--time", "--checkpoint", weights], text=True)
    *losses, microseconds = (float(line.split()[1]) for line in output.splitlines())
    return losses, microseconds


def race(program: Path, name: str, rounds: int) -> None:
    tenweft_best = pytorch_best = float("inf")
    for _ in range(rounds):
        losses, microseconds = tenweft(program, name)
        tenweft_best = min(tenweft_best, microseconds)
        for fused in (False, True):
            expected, microseconds = pytorch_alone(name, fused)
            np.testing.assert_allclose(losses, expected, atol=1e-4, rtol=0, err_msg=f"the losses of {name}")
            pytorch_best = min(pytorch_best, microseconds)
    print(f"| {name} | {pytorch_best:.0f} | {tenweft_best:.0f} | {pytorch_best / tenweft_best:.2f} |", flush=True)


def main() -> None:
    models = ["mlp", "lenet", "lstm"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", type=Path, default=ROOT / "target/release/examples/train", help="the built example")
    options = parser.parse_args()
    if not options.train.is_file():
        parser.error(f"{options.train} is missing; run `cargo build --release --example train`")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    # Freed tensors stay in the heap, so that PyTorch pays for no page faults.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
    print("| model | PyTorch | tenweft | ratio |\n|---|--:|--:|--:|")
    for name in options.models:
        race(options.train, name, options.rounds)


if __name__ == "__main__":
    main()
