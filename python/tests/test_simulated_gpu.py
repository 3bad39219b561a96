"""The native half on a GPU's memory and stream. PyTorch cannot run on the simulator, so the capsules are made here."""

import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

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
