"""Chains three tuned operators, and times them beside PyTorch's own. Usage: three_layers.py [STEPS [DEVICE]]"""

import statistics
import sys
import time
from collections.abc import Callable

import torch

from tenweft.torch import CustomOp

LAYER = "product[N, M] += x[N, K] * w[K, M]; biased[N, M] = product[N, M] + b[M]"
RELU = "; y[N, M] = biased[N, M].call(`max`, [0.0])"

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100
device = torch.device(sys.argv[2] if len(sys.argv) > 2 else "cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
x = torch.randn(64, 784, device=device)
w0, w1, w2 = (torch.randn(n, m, device=device) / n**0.5 for n, m in [(784, 512), (512, 512), (512, 10)])
b0, b1, b2 = (torch.randn(m, device=device) for m in [512, 512, 10])

fc0 = CustomOp(ir=LAYER + RELU, input_orders={"x": x, "w": w0, "b": b0}, device=device)
fc1 = CustomOp(ir=LAYER + RELU, input_orders={"x": fc0.output(0), "w": w1, "b": b1}, device=device)
fc2 = CustomOp(ir=LAYER, input_orders={"x": fc1.output(0), "w": w2, "b": b2}, device=device)
fc0, fc1, fc2 = (op.tune(step=steps, use_cache=True, timeout=600).emit() for op in (fc0, fc1, fc2))


def with_tenweft() -> torch.Tensor:
    return fc2(fc1(fc0(x, w0, b0), w1, b1), w2, b2)


def with_pytorch() -> torch.Tensor:
    return torch.addmm(b2, torch.addmm(b1, torch.addmm(b0, x, w0).relu(), w1).relu(), w2)


def microseconds(model: Callable[[], torch.Tensor]) -> float:
    # The other library's threads spin for a while after its last call.
    time.sleep(0.3)
    times = []
    for _ in range(20):
        start = time.perf_counter()
        for _ in range(10):
            result = model()
        result[0, 0].item()
        times.append((time.perf_counter() - start) * 1e5)
    return statistics.median(times)


torch.testing.assert_close(with_tenweft(), with_pytorch(), rtol=1e-4, atol=1e-4)
rounds = [(microseconds(with_tenweft), microseconds(with_pytorch)) for _ in range(3)]
ours, theirs = map(min, zip(*rounds))
print(f"the results match; tenweft takes {ours:.0f} µs, and PyTorch {theirs:.0f} µs")
