#!/usr/bin/env python3
"""`race.py` on sorting and selection, beside PyTorch. It takes the same arguments; give it `--peers torch`."""

import math

import numpy as np
import race
from workloads import Workload


class Selection(Workload):
    def inputs(self) -> dict[str, np.ndarray]:
        """Normal values that are all distinct, since PyTorch's fastest sort leaves the order of equal values open."""
        rng = np.random.default_rng(7)
        shape = self.shapes["x"]
        values = np.unique(rng.standard_normal(2 * math.prod(shape)).astype(np.float32))
        return {"x": rng.choice(values, shape, replace=False)}


def selection(call: str, *shape: int) -> Workload:
    return Selection("sorting", f"y, at = {call}", {"x": shape})


WORKLOADS = {
    "top-8-of-64": selection("topk(x, 8)", 4096, 64),
    "top-50-of-50000": selection("topk(x, 50)", 1, 50_000),
    "top-50-batch": selection("topk(x, 50)", 32, 50_000),
    "sort-million": selection("sort(x)", 1_000_000),
    "sort-rows": selection("sort(x)", 1024, 1000),
    "sort-short-rows": selection("sort(x)", 8192, 100),
}

if __name__ == "__main__":
    race.main(WORKLOADS)
