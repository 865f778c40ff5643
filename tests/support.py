"""Comparisons that many tests share."""

import subprocess
import sys

import numpy as np

import eingrad as eg
from eingrad.runtime.foreign import as_array
from eingrad.tracing.trees import leaves_of

TOLERANCE = {"float64": 1e-10, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def assert_close(actual, expected, tolerance=None):
    """Equal shapes and values; floats to a tolerance relative to the largest expected element."""
    actual = np.asarray(actual)
    is_torch = type(expected).__module__.startswith("torch")
    expected = as_array(expected) if is_torch else np.asarray(expected)
    assert actual.shape == expected.shape
    tolerance = tolerance or TOLERANCE.get(actual.dtype.name)
    if tolerance is None:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(scale, 1e-3))


def assert_same(actual, expected):
    """Exactly equal, NaN included."""
    actual = np.asarray(actual)
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual.astype(np.float64), np.asarray(expected, np.float64))


def is_float(x):
    return "float" in str(x.dtype)


def with_gradients(f):
    """A jit function from `(inputs, cotangents)` to `f`'s results and its gradients for the floats."""

    @eg.jit
    def both(inputs, cotangents):
        results = leaves_of(f(*inputs))
        smooth = list(filter(is_float, results))
        return results, eg.gradients(smooth, filter(is_float, inputs), cotangents) if smooth else []

    return both


def check_against_torch(ours, theirs, *arrays, tolerance=None):
    """Values, dtypes and gradients, with random cotangents."""
    import torch  # which `make test-arm` does without

    inputs = [torch.as_tensor(x).clone().requires_grad_(is_float(x)) for x in arrays]
    expected = theirs(*inputs)
    expected = list(expected) if isinstance(expected, tuple | list) else [expected]
    generator = torch.Generator().manual_seed(0)
    smooth = list(filter(is_float, expected))
    cotangents = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in smooth]
    results, gradients = with_gradients(ours)(inputs, cotangents)
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.dtype == str(wanted.dtype).removeprefix("torch.")
        assert_close(actual, wanted, tolerance)
    if reached := [(y, dy) for y, dy in zip(smooth, cotangents, strict=True) if y.requires_grad]:
        (ys, dys), floats = zip(*reached, strict=True), list(filter(is_float, inputs))
        wanted = torch.autograd.grad(ys, floats, dys, materialize_grads=True)
        for actual, reference in zip(gradients, wanted, strict=True):
            assert_close(actual, reference, tolerance)


def check_against_interpreter(f, *args, tolerance=None):
    eg.manual_seed(0)
    compiled = f(*args)
    eg.manual_seed(0)
    with eg.interpreted():
        expected = f(*args)
    for actual, wanted in zip(leaves_of(compiled), leaves_of(expected), strict=True):
        assert_close(actual, wanted, tolerance)


def counted(f):
    """`f` under jit, and a list that grows with each of its traces."""
    function, traces = eg.jit(f), []
    inline = function._inline
    function._inline = lambda *args, **kwargs: (traces.append(1), inline(*args, **kwargs))[1]
    return function, traces


def run_python(*arguments, **options):
    """Run a new interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
