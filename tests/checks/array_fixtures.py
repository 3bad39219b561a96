"""Writes tests/tests/suite/fixtures/arrays: one array, in the ways that NumPy, PyTorch and safetensors store it."""

import json
import pathlib
import struct

import numpy as np
import safetensors.torch
import torch

folder = pathlib.Path(__file__).parent.parent / "tests/suite/fixtures/arrays"
folder.mkdir(exist_ok=True)
x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
others = {"scalar": np.array(7, np.int64), "empty": np.zeros((0, 3), np.float16)}

np.save(folder / "fortran.npy", np.asfortranarray(x))
np.save(folder / "big-endian.npy", x.astype(">f4"))
for major in (2, 3):
    with open(folder / f"version-{major}.npy", "wb") as file:
        np.lib.format.write_array(file, x, version=(major, 0))
# Python 2 wrote a size as a long integer.
text = b"{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L, 4L), }".ljust(69) + b"\n"
(folder / "python-2.npy").write_bytes(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text + x.tobytes())
# NumPy gives each member of an archive a zip64 header.
np.savez(folder / "plain.npz", x=x, **others)
np.savez_compressed(folder / "compressed.npz", x=np.asfortranarray(x.astype(">f4")), **others)
tensors = {name: torch.from_numpy(array) for name, array in {"x": x, **others}.items()}
safetensors.torch.save_file(tensors, folder / "metadata.safetensors", metadata={"format": "pt"})

# Early writers did not pad the header, or sort the arrays by width.
header = {
    "byte": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
    "x": {"dtype": "F32", "shape": list(x.shape), "data_offsets": [1, 1 + x.nbytes]},
}
text = json.dumps(header).encode()
text += b" " * (-len(text) % 4)
(folder / "unaligned.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + b"\x01" + x.tobytes())

np.save(folder / "pickled.npy", np.array([{}], dtype=object))
np.save(folder / "complex.npy", x.astype(np.complex64))
torch.save(tensors["x"], folder / "torch.pt")
