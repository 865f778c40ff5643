"""Products of bfloat16 operands, two terms at a time."""

import numpy as np
import pytest
from instruction_sets import compiled_for, runnable
from support import assert_close
from tiers import mostly_bulk

import eingrad as eg

ZEN = {"kind": "llvm", "mcpu": "znver4"}


def product(equation, limit):
    def f(a, b, length):
        a, b = a.to("bfloat16"), b.to("bfloat16")
        a, b = (
            x if term[1] == "k" else x.T
            for x, term in zip((a, b), equation.split(","), strict=True)
        )
        where = (lambda k: k < length) if limit else None
        return eg.compute(lambda i, j: eg.sum(lambda k: a[i, k] * b[j, k], where=where))

    return eg.jit(f)


CASES = [
    ("ki,kj", 77, 51),
    ("ik,jk", 64, 0),
    ("ik,kj", 530, 0),
    ("ki,kj", 33, 0),
    ("ki,kj", 700, 600),
    ("ki,jk", 48, 0),
]


@pytest.mark.parametrize(("equation", "depth", "limit"), mostly_bulk(CASES, 3))
def test_pairs_give_the_exact_products(equation, depth, limit):
    """Small integers leave nothing to round. A NaN past the last term must not be its partner."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (n, depth)).astype("float32") for n in (19, 81))
    a[3, 5], b[80, 6] = np.inf, np.nan
    a[:, limit or depth :] = b[:, limit or depth :] = np.nan
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ik,jk->ij", a[:, : limit or depth], b[:, : limit or depth])
    a, b = (
        x if t[1] == "k" else x.T.copy() for x, t in zip((a, b), equation.split(","), strict=True)
    )
    f, length = product(equation, limit), np.array(limit)
    assert "dpbf16ps" in f.compile(a, b, length, target=ZEN).source()
    for machine in runnable(["znver4"]):
        with compiled_for(machine):
            assert_close(f(a, b, length), expected, 1e-9)


@pytest.mark.parametrize(
    ("equation", "first", "stop"),
    mostly_bulk(
        [("bik,bjk", 0, 67), ("bik,bkj", 1, 65), ("bki,bjk", 2, 99), ("bik,bjk", 1, 34)], 2
    ),
)
def test_pairs_that_straddle_words_are_copied_first(equation, first, stop):
    """Rows of odd length, or that begin at an odd place. Their neighbours are NaN."""
    rng = np.random.default_rng(0)
    terms = equation.split(",")
    arrays = [rng.integers(-2, 3, (3, n, stop + 2)).astype("float32") for n in (70, 81)]
    for x in arrays:
        x[..., :first] = x[..., stop:] = np.nan
    expected = np.einsum("bik,bjk->bij", *(x[..., first:stop] for x in arrays))
    arrays = [
        eg.tensor(x if term[-1] == "k" else x.swapaxes(1, 2), "bfloat16")
        for x, term in zip(arrays, terms, strict=True)
    ]

    @eg.jit
    def f(*arrays):
        a, b = (x if t[-1] == "k" else x.mT for x, t in zip(arrays, terms, strict=True))
        return a[..., first:stop] @ b[..., first:stop].mT

    assert "dpbf16ps" in f.compile(*arrays, target=ZEN).source()
    for machine in runnable(["znver4"]):
        with compiled_for(machine):
            assert_close(f(*arrays).float(), expected, 1e-9)


def test_each_step_of_a_scan_copies_its_own_pairs():
    rng = np.random.default_rng(0)
    xs, w = (rng.integers(-1, 2, shape).astype("float32") for shape in ((3, 400, 129), (400, 129)))

    @eg.jit
    def f(xs, w):
        def step(carry, x):
            y = x @ carry.T
            return y[:, :129].sign(), y

        return eg.scan(step, w.to("bfloat16"), xs.to("bfloat16"))[1].float()

    expected, carry = [], w
    for x in xs:
        expected.append(x @ carry.T)
        carry = np.sign(expected[-1][:, :129])
    for machine in runnable(["znver4"]):
        with compiled_for(machine):
            assert_close(f(xs, w), np.stack(expected), 1e-9)


@pytest.mark.parametrize("cpu", ["sapphirerapids", "znver3"])
def test_other_processors_take_one_term_at_a_time(cpu):
    x = eg.zeros(32, 64)
    program = product("ik,jk", 0).compile(x, x, np.array(0), target={"kind": "llvm", "mcpu": cpu})
    assert "dpbf16ps" not in program.source()
