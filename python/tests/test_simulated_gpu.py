"""The native half on a GPU's memory and stream. PyTorch cannot run on the simulator, so the capsules are made here."""

import ctypes
import os
import shutil
import subprocess
import sys
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest

import tenweft
from tenweft import _native

pytestmark = pytest.mark.skipif("GPU_SIM_FOLDER" not in os.environ, reason="it runs under tests/gpu-sim/run")
NAME = b"dltensor"
F32 = 2 | 32 << 8 | 1 << 16


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("dtype", c_uint32),
        ("shape", POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )


def capsule(tensor):
    new = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
    return new(ctypes.addressof(tensor), NAME, None)


def test_a_call_uses_the_callers_memory_between_two_waits():
    module = _native.Program("y = x * x").graph([("x", ("f32", [64]))], []).compile("cuda:0")
    driver, values, size = ctypes.CDLL("libcuda.so"), np.arange(64, dtype="f4"), c_size_t(256)

    def allocate(dtype, shape):
        data = c_void_p()
        assert (dtype, shape, driver.cuMemAllocAsync(byref(data), size, None)) == ("f32", [64], 0)
        tensor = Tensor(data, (2, 0), 1, F32, (c_int64 * 1)(64))
        return tensor, capsule(tensor)

    x, _ = allocate("f32", [64])
    assert driver.cuMemcpyHtoDAsync_v2(c_void_p(x.data), values.ctypes, size, None) == 0
    (y,) = module.run([capsule(x)], allocate, 0)
    assert [driver.sim_calls(name) for name in (b"cuStreamWaitEvent", b"cuStreamSynchronize")] == [2, 0]
    assert driver.cuMemcpyDtoHAsync_v2(values.ctypes, c_void_p(y.data), size, None) == 0
    np.testing.assert_array_equal(values, np.arange(64) ** 2)

    x.byte_offset = 4
    for wrong, words in [(capsule(x), "multiple of 32"), (values.__dlpack__(), "not on cuda:0")]:
        with pytest.raises(tenweft.InvalidError, match=words):
            module.run([wrong], allocate, 0)


def test_the_nvrtc_of_pytorchs_packages_is_found(tmp_path):
    simulator = Path(os.environ["GPU_SIM_FOLDER"])
    packaged = tmp_path / "nvidia/cuda_nvrtc/lib"
    packaged.mkdir(parents=True)
    shutil.copy(simulator / "libnvrtc.so", packaged / "libnvrtc.so.12.6")
    shutil.copy(simulator / "libcuda.so", tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    code = "import tenweft.torch; tenweft._native.Program('y = arange(3)').graph([], []).compile('cuda')"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
