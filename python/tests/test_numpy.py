import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tenweft

random = np.random.default_rng(0)


def floats(*shape):
    return random.standard_normal(shape, dtype=np.float32)


def test_inputs_go_by_position_or_name_and_may_change_shape():
    product = tenweft.compile("c[N, M] += a[N, K] * b[K, M]")
    assert product.inputs == ("a", "b")
    for a, b in [(floats(3, 4), floats(4, 5)), (floats(0, 2), floats(2, 7))]:
        for got in [product(a, b), product(a, b=b), product(b=b, a=a)]:
            np.testing.assert_allclose(got, a @ b, atol=1e-5, strict=True)
    with pytest.raises(TypeError, match=r"\(a, b\)"):
        product(a, c=b)


def test_inputs_are_told_from_other_names():
    text = "input x: f32[B, 2]; t = cast(z, f64); u[N] = table[picks[N]] + B; y = t + sum(u) + sum(x); output y, extra"
    assert tenweft.compile(text).inputs == ("x", "z", "table", "picks", "extra")


def test_one_build_serves_a_run_time_size(monkeypatch):
    both = tenweft.compile("input x: f32[B, 4]; s = sum(x, 1); m = max(x); output s, m")
    both(floats(2, 4))
    monkeypatch.setenv("CC", "no-such-compiler")
    x = floats(9, 4)
    sums, largest = both(x)
    np.testing.assert_allclose(sums, x.sum(1), atol=1e-5)
    assert largest.shape == () and largest == x.max()
    with pytest.raises(tenweft.UnavailableError, match="no-such-compiler"):
        tenweft.compile("y = x")(x)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_every_dtype_crosses(dtype):
    x = np.arange(5).astype(dtype)
    np.testing.assert_array_equal(tenweft.compile("y[N] = x[4 - N] where N in 5")(x), x[::-1], strict=True)


def test_a_python_number_does_not_widen_the_result():
    x = floats(3)
    for text in ["y = x * s", "input s: float32[]; y = x * s"]:
        np.testing.assert_array_equal(tenweft.compile(text)(x=x, s=2.5), x * 2.5, strict=True)
    with pytest.raises(tenweft.InvalidError, match=r"must be i32\[\]"):
        tenweft.compile("input s: i32[]; y = s")(2.5)


def test_any_layout_gives_the_same_result():
    double, x = tenweft.compile("y = x * 2"), floats(6, 4)
    unaligned = np.frombuffer(b"." + x.tobytes(), "f4", offset=1).reshape(6, 4)
    read_only = np.frombuffer(x.tobytes(), "f4").reshape(6, 4)
    for same in [np.asfortranarray(x), x.astype(">f4"), x[::-1].copy()[::-1], unaligned, read_only]:
        np.testing.assert_array_equal(double(same), x * 2, strict=True)
    np.testing.assert_array_equal(double(np.broadcast_to(x[0], (6, 4))), np.tile(x[0] * 2, (6, 1)))


def test_a_contiguous_array_is_not_copied_or_kept():
    total, x = tenweft.compile("y = sum(x)"), np.ones(1 << 20, "f4")
    total(x)
    references = sys.getrefcount(x)
    tracemalloc.start()
    assert total(x) == x.size
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes // 100 and sys.getrefcount(x) == references


def test_bind_copies_and_a_param_may_be_passed_instead():
    layer, x, w = tenweft.compile("param fc_w; y = x @ fc_w"), floats(3, 4), floats(4, 5)
    want, bound = x @ w, layer.bind({"fc.w": w, "other": x})
    np.testing.assert_allclose(layer(w, x), want, atol=1e-5)
    w[:] = 0
    np.testing.assert_allclose(bound(x), want, atol=1e-5)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(bound))(x), want, atol=1e-5)
    with pytest.raises(ValueError, match="`x` is not a param"):
        layer.bind(x=x)
    with pytest.raises(ValueError, match="could be"):
        layer.bind({"fc.w": w, "fc/w": w})


def test_bind_spells_stored_names_as_rust_does():
    total = tenweft.compile("param _0_weight, größe_1; y = _0_weight + größe_1")
    assert total.bind({"0.weight": np.array(1), "größe.1": np.array(2)})() == 3
    assert total.bind({"0.weight": np.array(1), "_0_weight": np.array(5), "größe_1": np.array(2)})() == 7
    with pytest.raises(ValueError, match="could be"):
        total.bind({"0.weight": np.array(1), "0_weight": np.array(1)})


@pytest.mark.parametrize(
    ("text", "arrays", "words"),
    [
        ("y = x +", [], "program:1:"),
        ("input x: f32[3]; y = x", [np.zeros(3)], r"must be f32\[3\], but is f64\[3\]"),
        ("y = x", [np.zeros(3, complex)], "complex128"),
        ("y = x", [np.ma.array([1.0], mask=[True])], "masked"),
        ("y = cast(x, bf16)", [floats(3)], "NumPy has no bf16"),
        ("y[N] = x[at[N]]", [floats(3), np.array([3])], "out of range"),
    ],
)
def test_faults_are_exceptions(text, arrays, words):
    with pytest.raises(tenweft.InvalidError, match=words):
        tenweft.compile(text)(*arrays)


@pytest.mark.parametrize("path", ["models/my gpt2.te", Path("gpt2.te")])
def test_the_path_of_a_program_is_not_taken_for_its_text(path):
    with pytest.raises(tenweft.InvalidError, match="not its path"):
        tenweft.compile(path)


def test_threads_call_at_once():
    square, xs = tenweft.compile("y = x @ x"), [floats(100, 100) for _ in range(32)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(square, xs)), [x @ x for x in xs], atol=1e-4)


def test_other_threads_run_during_a_call():
    square, x = tenweft.compile("y = x @ x"), floats(300, 300)
    square(x)
    go, ran, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    other.start()
    # Now the other thread can run only if this one gives up the lock.
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(square(x) is not None and ran for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_builds_for_other_batch_sizes_share_the_packed_params():
    def resident_mebibytes():
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        return int(status["RssAnon"].split()[0]) / 1024

    layer = tenweft.compile("param w; y = dense(x, w)").bind(w=np.ones((4096, 4096), np.float32))
    layer(np.ones((24, 4096), np.float32))
    before = resident_mebibytes()
    for rows in (48, 72, 96):
        assert (layer(np.ones((rows, 4096), np.float32)) == 4096).all()
    assert resident_mebibytes() - before < 64


def test_a_shape_without_a_dtype_has_one_build_for_each_dtype():
    tail = tenweft.compile("input x: [B, 3]; y = x[1:, ::-1]")
    for x in [floats(2, 3), floats(5, 3), floats(4, 3).astype(np.int16)]:
        np.testing.assert_array_equal(tail(x), x[1:, ::-1], strict=True)
    assert len(tail._builds) == 2
    with pytest.raises(tenweft.InvalidError, match="`x`"):
        tail(floats(2, 4))


def test_a_group_of_params_is_bound_from_a_checkpoint():
    text = "input x: [B, 3]; param h.*, scale: [N]; for i in range(2) { x = x @ h[i].weight * scale }"
    stored = {"h.0.weight": floats(3, 3), "h.1.weight": floats(3, 3), "h.1.unused": floats(1), "scale": floats(3)}
    layers = pickle.loads(pickle.dumps(tenweft.compile(text).bind(stored)))
    assert layers.inputs == ("x",)
    x = floats(2, 3)
    want = (x @ stored["h.0.weight"] * stored["scale"]) @ stored["h.1.weight"] * stored["scale"]
    np.testing.assert_allclose(layers(x), want, atol=1e-5)


def test_a_loop_takes_any_length():
    decay = tenweft.compile("""
        def step(h, x) { h = h / 2 + x; return h, h }
        last, ys = recur(step, [full([3], 0.0)], [xs])
        output ys""")
    for length in [0, 1, 50]:
        xs = floats(length, 3)
        weights = np.tril(0.5 ** np.subtract.outer(np.arange(length), np.arange(length)))
        np.testing.assert_allclose(decay(xs), weights @ xs, atol=1e-5)


def test_a_precision_is_checked_and_is_kept_by_bind_and_pickle():
    with pytest.raises(tenweft.InvalidError, match="`int4` is not a precision"):
        tenweft.compile("y = x", precision="int4")
    text = "param q, s; y = dense(x, dequantize(q, s))"
    weights = {"q": np.ones((64, 64), np.int8), "s": np.ones((64, 1), np.float32)}
    x = np.tile(np.float32([1, 0.3]), (8, 32))
    exact = tenweft.compile(text).bind(weights)(x)
    rounding = tenweft.compile(text, precision="int8").bind(weights)
    np.testing.assert_allclose(exact, 41.6, rtol=1e-6)
    np.testing.assert_allclose(rounding(x), 41.6, rtol=1e-3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(rounding))(x), rounding(x))
    if "avx2" in Path("/proc/cpuinfo").read_text():
        np.testing.assert_allclose(rounding(x), 32 + 32 * 38 / 127, rtol=1e-6)


def test_a_pickle_without_a_precision_still_loads():
    function = object.__new__(tenweft.Function)
    function.__setstate__(("y = x + 1", {}))
    assert function(np.float32(1)) == 2
