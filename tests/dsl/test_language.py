import math

import numpy as np
import pytest
import torch
from support import assert_close, assert_same, check_against_torch, counted

import eingrad as eg

nan, inf = math.nan, math.inf


@pytest.mark.parametrize(
    ("element", "shape"),
    [
        (lambda x, w: lambda t: eg.sum(lambda k: x[2 * t + k] * w[k]), (5,)),
        (lambda x, w: lambda t: eg.sum(lambda k: x[t + 3 * k] * w[k]), (5,)),
        (lambda x, w: lambda t: eg.sum(lambda k: x[t - k + 2] * w[k]), (9,)),
        (lambda x, w: lambda t: x[10 - 2 * t], (6,)),
        (lambda x, w: lambda t: x[t // 3], (33,)),
        (lambda x, w: lambda t: x[t // 3] * w[t % 3], (33,)),
        (lambda x, w: lambda t: x[t + 1] - x[2 * t], (6,)),
        (lambda x, w: lambda t: x[t] + eg.where(t < 3, w[t], 0), (11,)),
        (lambda x, w: lambda t: eg.where(t > 1, x[t], 0), (11,)),
        (lambda x, w: lambda k, t: x[3 * t + k] * w[k], (3, 3)),
        (lambda x, w: lambda t: eg.sum(lambda k: x[k] * w[t], where=lambda k: k < 2), (3,)),
    ],
)
def test_inferred_extents(element, shape, interpreted):
    assert eg.compute(element(eg.ones(11), eg.ones(3))).shape == shape


def test_shape_wins_and_none_infers(interpreted):
    x = eg.ones(4, 5)
    assert eg.compute(lambda i, j: x[i, j], (2, None)).shape == (2, 5)


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 4, 5)])
def test_a_pack_stands_for_any_number_of_axes(shape, normal, interpreted):
    x = eg.tensor(normal(*shape))
    assert_close(eg.compute(lambda *b: eg.sum(lambda d: x[*b, d])), x.numpy().sum(-1))
    assert_close(eg.compute(lambda d: eg.sum(lambda *b: x[*b, d])), x.numpy().reshape(-1, 5).sum(0))
    assert_close(eg.compute(lambda d, *b: x[*b, d]), np.moveaxis(x.numpy(), -1, 0))
    scales = eg.arange(5.0)
    assert_close(eg.compute(lambda *b: scales[b[-1]] * x[b]), x.numpy() * np.arange(5))


def test_an_empty_domain_gives_the_identity():
    x = eg.tensor([nan, nan])
    kinds = (eg.sum, eg.prod, eg.max, eg.min, eg.logsumexp, eg.mean)
    results = eg.compute(
        lambda: tuple(kind(lambda k: x[k], where=lambda k: x[k] > 0) for kind in kinds)
    )
    assert_same([y.item() for y in results], [0, 1, -inf, inf, -inf, nan])


@pytest.mark.parametrize("size", [5, 100])
@pytest.mark.parametrize("by_data", [False, True])
def test_removed_terms_are_neither_read_nor_differentiated(size, by_data, normal):
    weights, values, mask = normal(size, size), normal(size, 24), np.tri(size, dtype=bool)
    expected = np.tril(weights) @ values
    weights[~mask], values[-1] = nan, inf

    def mix(weights, values, mask):
        def element(i, d):
            return eg.sum(
                lambda j: weights[i, j] * values[j, d],
                where=lambda j: mask[i, j] if by_data else j <= i,
            )

        return eg.compute(element)[:-1]

    assert_close(eg.jit(mix)(weights, values, mask), expected[:-1])
    d_values = eg.grad(lambda *args: mix(*args).sum(), 1)(weights, values, mask)
    assert_close(d_values[:, 0], np.tril(np.nan_to_num(weights))[:-1].sum(0))


def test_a_choice_between_a_bool_and_false_guards_its_read():
    flags = eg.tensor([True, False, True])
    shifted = eg.compute(lambda i: eg.where(i >= 1, flags[i - 1], False), 4)
    assert shifted.tolist() == [False, True, False, True]


def test_a_hoisted_reduction_keeps_its_guard():
    def f(x, wanted):
        def element(i, j):
            return eg.where(wanted[i, j], eg.sum(lambda k: eg.sqrt(x[i, k])), 0)

        return eg.compute(element).sum()

    found = eg.grad(f)(
        eg.tensor([[-1.0, 0.0], [4.0, 1.0]]), eg.tensor([[False, False], [False, True]])
    )
    assert found.tolist() == [[0, 0], [0.25, 0.5]]


def test_a_branch_that_is_not_taken_cannot_fault():
    table, ids = eg.tensor([10, 20]), eg.tensor([1, 2**50, 0, -1])
    safe = eg.compute(lambda t: eg.where((ids[t] > 0) & (ids[t] < 2), table[ids[t]] // ids[t], -1))
    assert safe.tolist() == [20, -1, -1, -1]


def test_lengths_and_offsets_need_no_new_trace():
    def window(x, start, length):
        return eg.sum(lambda k: x[start + k] ** 2, 4, where=lambda k: k < length)

    (f, traces), x = counted(eg.value_and_grad(window)), eg.arange(6.0)
    for start, length in ((0, 4), (3, 2), (5, 1), (99, 0)):
        value, found = f(x, eg.tensor(start), eg.tensor(length))
        inside = np.arange(6.0) * (np.arange(6) >= start) * (np.arange(6) < start + length)
        assert value.item() == (inside**2).sum() and found.tolist() == (2 * inside).tolist()
    assert len(traces) == 1
    with pytest.raises(IndexError):
        f(x, eg.tensor(5), eg.tensor(2))


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("zeros", [0, 1, 2, 3])
def test_prod_with_zeros_to_the_third_order(size, zeros, normal, interpreted):
    x = 1 + 0.1 * normal(2, size, dtype="float64")
    x[0, :: size // 3][:zeros] = 0
    check_against_torch(lambda x: x.prod(1), lambda x: x.prod(1), x)
    assert eg.gradcheck(lambda x: x.prod(1), x, order=3)


def test_logsumexp_with_infinities():
    x = np.array([[-inf, 0, 1], [-inf, -inf, -inf], [inf, 0, -inf], [1e30, 1e30, 0]], "f")
    assert_close(eg.logsumexp(x, 1)[:3], torch.tensor(x).logsumexp(1)[:3])
    assert eg.logsumexp(x, 1)[3].item() == x[3, 0]
    check_against_torch(lambda x: x.logsumexp(1), lambda x: x.logsumexp(1), x[:3])


def test_tuples_and_scatter_add():
    x, ids = eg.tensor([1.0, 2.0, 3.0]), eg.tensor([2, 0, 2])
    doubled, is_large = eg.compute(lambda i: (2 * x[i], x[i] > 1))
    assert (doubled.tolist(), is_large.tolist()) == ([2, 4, 6], [False, True, True])
    base = eg.ones(3)
    assert eg.scatter_add(base, lambda t: (ids[t], x[t])).tolist() == [
        3,
        1,
        5,
    ] and base.tolist() == [1, 1, 1]
    assert eg.scatter_add(eg.zeros(3, dtype="int64"), lambda t: (ids[t], 1)).tolist() == [1, 0, 2]
    with pytest.raises(IndexError):
        eg.scatter_add(eg.zeros(2), lambda t: (ids[t], x[t]))


def test_a_very_long_expression(interpreted):
    x = eg.ones(3)
    f = eg.grad(lambda x: eg.sum(lambda i: sum(x[i] * k for k in range(3000))))
    assert f(x).tolist() == [sum(range(3000))] * 3


def test_numpy_scalars_count_as_numbers(interpreted):
    x = eg.ones(2)
    f = eg.jit(
        lambda p: eg.compute(lambda i: np.float32(2) * x[i] + np.int64(1) * i - np.float64(3) * p)
    )
    assert f(0.5).tolist() == [0.5, 1.5]


@pytest.mark.parametrize("by_data", [False, True])
def test_removed_terms_stay_out_of_the_gradients_of_earlier_stages(by_data):
    mask = eg.tensor([[True, False, False], [True, True, False]])

    def f(q, k):
        scores = eg.compute(lambda i, j: eg.sum(lambda d: q[i, d] * k[j, d]))

        def row(i):
            return eg.sum(
                lambda j: scores[i, j],
                where=lambda j: mask[i, j] if by_data else (j < 1) | (j <= i),
            )

        return eg.compute(row).sum()

    assert eg.grad(f)(eg.ones(2, 1), eg.tensor([[1.0], [1.0], [nan]])).tolist() == [[1], [2]]


def test_an_index_does_not_wrap_in_the_type_of_its_offset():
    x, offset = eg.arange(400), eg.tensor(200, "uint8")
    assert eg.compute(lambda i: x[i + offset], 100)[-1].item() == 299


@pytest.mark.parametrize("kind", [eg.max, eg.min])
def test_the_gradient_of_an_extreme_finds_the_winner_despite_rounding(kind, normal):
    def f(a, b, c):
        return eg.compute(lambda i, j: kind(lambda k: a[i, k] * c[i, k] + b[k, j] * c[j, k])).sum()

    a, b, c = normal(64, 64), normal(64, 64), normal(64, 64)
    found = eg.grad(f, 1)(a, b, c).numpy()
    assert_close((found / c.T).sum(0), np.full(64, 64))  # each of the 64 rows has one winner
