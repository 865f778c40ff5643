"""`vmap` against `torch.func`'s, and against a loop over the instances."""

import numpy as np
import pytest
import torch
from support import assert_close, assert_same
from tiers import mostly_slow
from transform_checks import check_vmap

import eingrad as eg
from eingrad.func import grad, vmap
from eingrad.tracing.function import Function
from eingrad.tracing.trees import leaves_of, map_leaves

pytestmark = pytest.mark.usefixtures("interpreted")


def written(lib, x, w):
    y = lib.zeros(2, 4, dtype=x.dtype) + x.sum()
    y[0, 1:] = x[1:] * w[:3]
    y.T[2] *= w[:2]
    return y


# Each takes the library, x of shape (3, 4), and w of shape (4, 3).
CALLS = {
    "axes": lambda lib, x, w: lib.func.vmap(lib.outer, (0, -1), -2)(x, w),
    "shared": lambda lib, x, w: lib.func.vmap(lib.matmul, (0, None))(x, w),
    "nested": lambda lib, x, w: lib.func.vmap(lib.func.vmap(lib.dot, (None, 1)), (0, None))(x, w),
    "closure": lambda lib, x, w: lib.func.vmap(lambda a: lib.func.vmap(lambda b: a * b[0])(w))(x),
    "constant result": lambda lib, x, w: lib.func.vmap(lambda a: (w, w.sum()))(x),
    "shared result": lambda lib, x, w: lib.func.vmap(lambda a: (a, w * 2), 0, (0, None))(x),
    "one result": lambda lib, x, w: lib.func.vmap(lambda a: a, 0, (1,))(x),
    "trees": lambda lib, x, w: lib.func.vmap(
        lambda d, s: {"y": [d["a"] * d["b"][0], d["b"][1] * s]}, ({"a": 0, "b": (1, None)}, None)
    )({"a": x, "b": (w, w)}, 2.5),
    "keywords": lambda lib, x, w: lib.func.vmap(lambda a, b, n: a @ b * n)(x, b=w, n=3),
    "chunks": lambda lib, x, w: lib.func.vmap(lambda a: x @ a.cos()[[0, 1, 2, 0]], chunk_size=3)(w),
    "one instance": lambda lib, x, w: lib.func.vmap(lambda a: a.softmax(0) @ w)(x[:1]),
    "no instance": lambda lib, x, w: lib.func.vmap(lambda a: a.softmax(0) @ w)(x[:0]),
    "writes": lambda lib, x, w: lib.func.vmap(lambda a, b: written(lib, a, b), (0, 1))(x, w),
    "sorts": lambda lib, x, w: lib.func.vmap(lambda a: (*a.sort(), a.cumsum(0), a[a.argmin()]))(x),
}


@pytest.mark.parametrize("inside_jit", mostly_slow([False, True], 2))
@pytest.mark.parametrize("name", CALLS)
def test_against_pytorch(name, inside_jit, normal):
    arrays, call = (normal(3, 4), normal(4, 3)), CALLS[name]
    if name == "sorts":  # PyTorch cannot index with a mapped number
        x = torch.tensor(arrays[0])
        expected = (*x.sort(), x.cumsum(1), x.amin(1))
    else:
        expected = call(torch, *map(torch.tensor, arrays))
    found = (eg.jit(call) if inside_jit else call)(eg, *map(eg.tensor, arrays))
    assert map_leaves(lambda _: 0, found) == map_leaves(lambda _: 0, expected)
    for actual, wanted in zip(leaves_of(found), leaves_of(expected), strict=True):
        assert_close(actual, wanted)


def segments(x, ids):
    return [
        eg.compute(lambda n, kind=kind: kind(lambda e: x[e], where=lambda e: ids[e] == n), 8).tanh()
        for kind in (eg.sum, eg.max, eg.logsumexp)
    ]


def nested_scans(x, ids):
    def outer(carry, row):
        inner, ys = eg.scan(lambda c, k: ((c * x[k]).sin() + row, c), carry, ids[:3], reverse=True)
        return inner, ys.sum(0)

    return eg.scan(outer, eg.ones((), dtype=x.dtype), x[:4])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("f", [segments, nested_scans])
def test_against_a_loop(f, seed, normal):
    check_vmap(f, [normal(12, dtype="float64"), np.arange(12) % 7], seed)


def test_no_instances_of_a_scatter():
    assert vmap(segments)(eg.zeros(0, 12), eg.zeros(0, 12).long())[0].shape == (0, 8)


def test_a_scan_and_its_gradient_share_one_forward_loop():
    def loss(w, xs):
        return eg.scan(lambda h, x: ((w @ h + x).tanh(), None), eg.zeros(4), xs)[0].square().sum()

    f = vmap(eg.func.grad_and_value(loss), (None, 0))
    kernels = f.compile(eg.ones(4, 4), eg.ones(3, 5, 4)).kernels
    assert sum(kernel.family == "scan" for kernel in kernels) == 2


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_fault_in_any_instance_raises_and_changes_nothing(chunk_size):
    table, total = eg.arange(4.0), eg.zeros(())
    look_up = vmap(
        lambda k: eg.scan(lambda s, j: (s + table[j], None), eg.zeros(()), k)[0],
        chunk_size=chunk_size,
    )
    step = eg.jit(lambda ids: total.add_(look_up(ids).sum()))
    for bad in range(3):
        ids = np.ones((3, 2), np.int64)
        ids[bad, 1] = 4
        with pytest.raises(eg.BoundsError):
            step(ids)
    assert step(np.ones((3, 2), np.int64)).item() == 6
    with pytest.raises(eg.DivisionError):
        vmap(lambda k: 6 // k, chunk_size=chunk_size)(eg.tensor([1, 2, 0]))


@eg.op
def scaled(x, w, k):
    return x * w


@scaled.gradient
def _(dy, y, x, w, k):
    """Not the derivative, so that a test can tell which was used."""
    return dy * y, dy * x[k], None


@pytest.mark.parametrize("seed", range(4))
def test_a_custom_gradient_is_used_inside_and_outside(seed, normal):
    arrays = [normal(3, dtype="float64"), normal(3, dtype="float64"), np.array([2, 0, 1])]
    dims = [(0, None, None), (None, 0, None), (0, 0, 0), (None, None, 0)][seed]
    xs = [
        eg.tensor(x if dim is None else np.stack([x, x[::-1]]))
        for x, dim in zip(arrays, dims, strict=True)
    ]

    def by_loop(*xs):
        rows = (
            [x if dim is None else x[n] for x, dim in zip(xs, dims, strict=True)] for n in range(2)
        )
        return eg.stack([scaled(*row) for row in rows])

    def second(f):
        first = grad(lambda *xs: f(*xs).sin().sum(), (0, 1))
        return first(*xs), grad(lambda *xs: sum(g.square().sum() for g in first(*xs)), (0, 1))(*xs)

    for actual, expected in zip(
        *(leaves_of(second(f)) for f in (vmap(scaled, dims), by_loop)), strict=True
    ):
        assert_close(actual, expected)


def test_a_custom_gradient_keeps_its_checks_and_its_closure():
    slope = grad(lambda x, k, n: vmap(scaled, (0, None, 0), chunk_size=n)(x, x[0], k).sum())
    for chunk_size, error in ((None, eg.BoundsError), (1, eg.GradientError)):
        with pytest.raises(error):
            slope(eg.ones(2, 2), eg.tensor([[0, 1], [0, 2]]), chunk_size)

    def closes(x, factor):
        same = eg.op(lambda x: x.clone())
        same.gradient(lambda dy, y, x: dy * factor)
        return same(x)

    assert grad(lambda x: vmap(closes)(x, eg.arange(2.0)).sum())(eg.ones(2)).tolist() == [0, 1]


def test_draws():
    def noisy(x):
        return x + eg.scan(lambda c, _: (c, eg.rand(2)), None, length=2)[1]

    def drawn(f):
        eg.manual_seed(3)
        return f(eg.zeros(5, 3)).numpy(), eg.rand(1).item()

    def nested(outer, inner, **options):
        return drawn(vmap(vmap(noisy, randomness=inner), randomness=outer, **options))

    plain, following = drawn(eg.jit(lambda x: noisy(x[0, 0])))
    assert_same(nested("same", "same")[0], np.broadcast_to(plain, (5, 3, 2, 2)))
    for outer, inner, count in (
        ("different", "same", 20),
        ("same", "different", 12),
        ("different", "different", 60),
    ):
        numbers, after = nested(outer, inner)
        assert np.unique(numbers).size == count and after == following
        assert_same(nested(outer, inner, chunk_size=2)[0], numbers)
    for modes in (("error", "different"), ("same", "error")):
        with pytest.raises(eg.TraceError, match=r"(?s)randomness=.*eg.rand\(2\)"):
            nested(*modes)


def test_a_gradient_sees_each_instances_own_draws():
    dropped = vmap(lambda x: eg.nn.functional.dropout(x, 0.5), randomness="different")
    slopes, ys = grad(lambda x: ((y := dropped(x)).sum(), y), has_aux=True)(eg.ones(4, 32))
    assert_same(slopes, ys.numpy())

    noisy = eg.op(lambda x: x.clone())
    noisy.gradient(lambda dy, y, x: dy * eg.rand(()))

    def slopes_of(randomness):
        return grad(lambda x: vmap(noisy, randomness=randomness)(x).sum())(eg.ones(4)).tolist()

    assert [len(set(slopes_of(mode))) for mode in ("same", "different")] == [1, 4]
    with pytest.raises(eg.TraceError, match="randomness="):
        slopes_of("error")


def test_a_write_to_a_mapped_argument_reaches_the_caller():
    x = eg.zeros(2, 3)
    vmap(lambda column, k: column[1:].add_(k), (1, 0))(x, eg.arange(3.0))
    assert x.tolist() == [[0, 0, 0], [0, 1, 2]]
    for twice in (
        lambda x: vmap(lambda a, b: a.add_(1) + b)(x, x),
        lambda x: vmap(lambda a, b: a.add_(1) + b, (0, None))(x, x),
        lambda x: vmap(lambda a: a.add_(1) + x[0])(x),
    ):
        for call in (twice, eg.jit(twice), eg.jit(lambda x, twice=twice: twice(x * 2))):
            with pytest.raises(eg.TraceError, match="another route"):
                call(x)
    assert x.tolist() == [[0, 0, 0], [0, 1, 2]]


def test_a_write_to_a_shared_tensor_raises():
    def add_up(x, total):
        return vmap(lambda a: total.add_(a))(x)

    total = eg.zeros(())
    for call in (add_up, eg.jit(lambda x, total: add_up(x, total + 1))):
        with pytest.raises(eg.TraceError, match="all its instances share"):
            call(eg.ones(3), total)
    assert total.item() == 0


def test_an_instance_cannot_escape():
    seen = []
    keep = vmap(lambda a: seen.append(a * 2) or a)
    for call in (keep, eg.jit(lambda x: keep(x) + seen.pop())):
        with pytest.raises(eg.TraceError, match="vmap, and is used outside"):
            call(eg.ones(3))
        assert not seen


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: vmap(eg.add)(x, x.T), eg.ShapeError, "one size"),
        (lambda x: vmap(eg.sin, 2)(x), eg.ShapeError, "in_dims has 2"),
        (lambda x: vmap(eg.sin, 0, -3)(x), eg.ShapeError, "out_dims has -3"),
        (lambda x: vmap(eg.sin, None)(x), eg.ArgumentError, "names none"),
        (lambda x: vmap(eg.sin, (0, 0))(x), eg.ArgumentError, "in_dims has"),
        (lambda x: vmap(eg.sin, 0, (0, 0))(x), eg.ArgumentError, "out_dims has"),
        (lambda x: vmap(eg.sin, 0, None)(x), eg.ArgumentError, "depends on a mapped"),
        (lambda x: vmap(eg.sin, "0"), eg.ArgumentError, "only ints"),
        (lambda x: vmap(eg.add)(x, 2.0), eg.DTypeError, "over a float"),
        (lambda x: vmap(lambda a: 1)(x), eg.DTypeError, "cannot be stacked"),
        (lambda x: vmap(eg.sin, randomness="other"), eg.ArgumentError, "randomness"),
        (lambda x: vmap(eg.sin, chunk_size=0), eg.ArgumentError, "chunk_size"),
        (lambda x: vmap(x), eg.ArgumentError, "expected a function"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(eg.ones(2, 3))


def test_a_repeated_call_is_traced_once_and_sees_new_state(monkeypatch):
    settings, traces, trace = {"power": 2}, [], Function.traced_once
    monkeypatch.setattr(Function, "traced_once", lambda *args: traces.append(1) or trace(*args))

    def f(x):
        return x ** settings["power"]

    x = eg.tensor([3.0])
    assert [vmap(grad(f), [0])(x).item() for _ in range(3)] == [6, 6, 6] and len(traces) == 1
    settings["power"] = 3
    assert vmap(grad(f), [0])(x).item() == 27
