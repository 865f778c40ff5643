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


@pytest.mark.parametrize("cpu", ["sapphirerapids", "znver3"])
def test_other_processors_take_one_term_at_a_time(cpu):
    x = eg.zeros(32, 64)
    program = product("ik,jk", 0).compile(x, x, np.array(0), target={"kind": "llvm", "mcpu": cpu})
    assert "dpbf16ps" not in program.source()
