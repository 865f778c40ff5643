"""Whatever the algebra makes of lengths, it has the value that Python's own integers give."""

import itertools
import operator
import random

import pytest

from eingrad.dsl.ir import affine, algebra
from eingrad.dsl.ir.conditions import impossible
from eingrad.dsl.ir.lengths import (
    SizeNeeded,
    Symbol,
    as_data,
    capacity,
    evaluated,
    from_data,
    least,
    length_of,
)
from eingrad.dsl.ir.operations import Op

B, T = length_of(Symbol(0, 2, 4)), length_of(Symbol(1, 2, 9))
SIZES = list(itertools.product(range(2, 5), range(2, 10)))


def drawn(rng, leaves, depth, divisors):
    """A function that does the same arithmetic on whatever it is given."""
    if not depth:
        position = rng.randrange(leaves)
        return lambda x: x[position]
    a, b = (drawn(rng, leaves, rng.randrange(depth), divisors) for _ in range(2))
    k, size = rng.randint(-5, 5), rng.choice(divisors)
    op = rng.choice([operator.mul, operator.floordiv, operator.mod])
    return rng.choice(
        [lambda x: a(x) + b(x), lambda x: a(x) - b(x) + k, *[lambda x: op(a(x), size(x))] * 3]
    )


DIVISORS = [
    *(lambda x, n=n: n for n in (2, 3, 4)),
    lambda x: x[0],
    lambda x: x[1],
    lambda x: x[1] - 1,
    lambda x: 2 * x[0] * x[1],
    lambda x: (x[1] + 1) // 2,
]


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_and_ranges(seed):
    rng = random.Random(seed)
    for _ in range(150):
        f = drawn(rng, 2, 4, DIVISORS)
        length = f([B, T])
        assert from_data(as_data(length)) == length
        for sizes in SIZES:
            assert least(length) <= evaluated(length, sizes) == f(sizes) <= capacity(length)


class Index:
    def __init__(self, e):
        self.e = e

    def __getitem__(self, op):
        return lambda other: Index(algebra.apply(op, self.e, getattr(other, "e", other)))

    def __rmul__(self, other):
        return self * other


for name, op in {
    "add": Op.ADD,
    "sub": Op.SUB,
    "mul": Op.MUL,
    "floordiv": Op.FLOORDIV,
    "mod": Op.MOD,
}.items():
    setattr(Index, f"__{name}__", lambda self, other, op=op: self[op](other))


def value_of(e, sizes, point):
    args = [value_of(arg, sizes, point) for arg in e.args]
    match e.op:
        case Op.VAR:
            return point[e.value.slot]
        case Op.SIZE | Op.CONST:
            return evaluated(e.value, sizes)
        case Op.LINEAR:
            return sum(map(operator.mul, e.value[0], args)) + e.value[1]
        case Op.NONNEGATIVE:
            return args[0] >= 0
    return getattr(operator, str(e.op))(*args)


@pytest.mark.parametrize("seed", range(4))
def test_indices_and_proofs(seed):
    rng = random.Random(seed)
    leaves = [*map(affine.integer, (B, T)), *affine.variables((B, T, B * T, 3))]
    for _ in range(150):
        f = drawn(rng, len(leaves), 4, DIVISORS)
        e = f(list(map(Index, leaves))).e
        condition = affine.nonnegative(e)
        for b, t in rng.choices(SIZES, k=30):
            point = [rng.choice([0, n - 1, rng.randrange(n)]) for n in (b, t, b * t, 3)]
            expected, (first, last) = f([b, t, *point]), (evaluated(n, (b, t)) for n in e.ends)
            assert max(first, e.lo) <= value_of(e, (b, t), point) == expected <= min(last, e.hi)
            assert value_of(condition, (b, t), point) == (expected >= 0)
            assert expected < 0 or not impossible(condition)


def test_merged_axes_come_apart_again():
    b, t = affine.variables((B, T - 1))
    assert affine.unflatten(affine.flat_index((b, t), (B, T - 1)), (B, T - 1)) == (b, t)
    (n,) = affine.variables([B * (T - 1)])
    assert affine.flat_index(affine.unflatten(n, (B, T - 1)), (B, T - 1)) is n


@pytest.mark.parametrize(
    "use", [int, range, lambda n: n > 5, lambda n: bool(n - 3), lambda n: n * 0.5]
)
def test_code_that_needs_a_value_is_stopped(use):
    with pytest.raises(SizeNeeded):
        use(T)
