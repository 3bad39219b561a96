"""Classifies 1,000 digits. Usage: digits.py examples/digits (needs `pip install safetensors`)."""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import tenweft

folder = Path(sys.argv[1])
classify = tenweft.compile((folder / "classify.te").read_text()).bind(load_file(folder / "weights.safetensors"))
_, _, right, distance = classify(**np.load(folder / "test.npz"), pytorch_logits=np.load(folder / "pytorch_logits.npy"))
print(f"{right} digits are right, and the logits are within {distance:.1e} of PyTorch's")
