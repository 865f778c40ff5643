import itertools
import math

import numpy as np
import pytest
from instruction_sets import compiled_for, machines

import eingrad as eg

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 88.72, 88.73, -103.9, 1e-45, 3.4e38]
SPECIAL += [709.78, 709.79, -745.1, -745.2, 5e-324, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 2.0**24, 1e25]
MOST_ULP = {
    "exp": 1.5,
    "expm1": 2.5,
    "log": 1.5,
    "log1p": 2,
    "tanh": 3,
    "sigmoid": 3,
    "erf": 3,
    "sin": 3,
    "cos": 3,
}
DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_magnitude(rng, dtype, count):
    return rng.integers(256, size=count * np.dtype(dtype).itemsize, dtype=np.uint8).view(dtype)


def exactly(name, *arrays):
    """In long double, which has at least 11 more bits than float64."""
    wide = [x.astype(np.longdouble) for x in arrays]
    if name == "erf":  # NumPy has none. The C library's is within 1 ulp of float64.
        return np.array(list(map(math.erf, arrays[0].tolist())), np.longdouble)
    if name == "sigmoid":
        return 1 / (1 + np.exp(-wide[0]))
    return getattr(np, name)(*wide)


def check(name, most_ulp, *arrays):
    """With fused multiply-adds, and without."""
    exact = exactly(name, *arrays)
    rounded = exact.astype(arrays[0].dtype)
    finite = np.isfinite(rounded)
    for machine in machines(threads=[1]):
        with compiled_for(machine):
            actual = getattr(eg, name)(*arrays).numpy()
            np.testing.assert_array_equal(actual[~finite], rounded[~finite])
            ulps = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
            assert np.nanmax(ulps) <= most_ulp
            assert np.isfinite(actual[finite]).all()
            if name != "remainder":  # the sign of its zero is left open
                assert (np.signbit(actual) == np.signbit(rounded))[exact == 0].all()


@DTYPES
@pytest.mark.parametrize("name", MOST_ULP)
def test_functions_are_within_a_few_ulp_everywhere(name, dtype):
    rng = np.random.default_rng(0)
    near_zeros_of_sine = np.concatenate([np.arange(20_000), rng.integers(2**23, size=20_000)])
    ordinary = [rng.uniform(-scale, scale, 150_000) for scale in (1, 6, 110, 760)]
    x = np.concatenate([SPECIAL, near_zeros_of_sine * (np.pi / 2), *ordinary]).astype(dtype)
    has_inexact_peer = (name, dtype) == ("erf", "float64")
    most = MOST_ULP[name] + has_inexact_peer
    check(name, most, np.concatenate([x, every_magnitude(rng, dtype, 200_000)]))


@DTYPES
@pytest.mark.parametrize(("name", "most_ulp"), [("pow", 1.5), ("atan2", 3), ("remainder", 0.5)])
def test_functions_of_two_numbers_are_too(name, most_ulp, dtype):
    rng, count = np.random.default_rng(0), 50_000
    span = math.log(np.finfo(dtype).max) * 1.06
    bases = np.exp(rng.standard_normal(count) * 10 ** rng.uniform(-7, 1.3, count))
    groups = [
        np.array(list(itertools.product(SPECIAL, repeat=2))).T,
        rng.standard_normal((2, count)) * 3,
        [rng.standard_normal(count) * 3, rng.integers(-40, 40, count)],
        [bases, rng.uniform(-span, span, count) / np.log(bases)],  # powers of every magnitude
        [rng.integers(2**29, size=count) * 0.1, np.full(count, 0.1)],  # nearly whole quotients
        every_magnitude(rng, dtype, 2 * count).reshape(2, -1),
    ]
    arrays = np.concatenate([np.asarray(group).astype(dtype) for group in groups], axis=1)
    check(name, most_ulp, *arrays)


def test_constant_operands_fold_to_the_same_powers():
    x = np.float32(SPECIAL)
    for number in (1.7, -5.0, 6.0, 0.0, math.inf, math.nan):
        constants = np.full_like(x, number)
        for args, expected in (
            ((lambda x, c: (x, c)), x**constants),
            ((lambda x, c: (c, x)), constants**x),
        ):
            folded = eg.jit(lambda x, args=args, number=number: eg.pow(*args(x, number)))(x)
            np.testing.assert_allclose(folded.numpy(), expected, rtol=2e-7)


@DTYPES
def test_functions_saturate_exactly(dtype):
    x = eg.tensor([-1e9, -30.0, 30.0, 1e9], dtype=dtype)
    assert eg.erf(x).tolist() == eg.tanh(x).tolist() == [-1, -1, 1, 1]
    assert eg.nn.functional.gelu(x).tolist() == [0, 0, 30, 1e9]
