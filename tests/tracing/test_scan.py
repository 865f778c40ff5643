import numpy as np
import pytest
import torch
from support import assert_same, check_against_interpreter, check_against_torch

import eingrad as eg


def recurrent(h, xs, w, reverse=False):
    def step(carry, x):
        h, count = carry
        h = eg.tanh(h @ w.T + x)
        return (h, count + 1), (h, h.sum() * count)

    (last, steps), (states, sums) = eg.scan(step, (h, 0), xs, reverse=reverse)
    return last, steps, states, sums


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 2, 7])
def test_a_recurrent_network_matches_a_python_loop(reverse, length, normal):
    def loop(h, xs, w):
        states, sums = [None] * length, [None] * length
        for count, t in enumerate(range(length)[:: -1 if reverse else 1]):
            states[t] = h = torch.tanh(h @ w.T + xs[t])
            sums[t] = h.sum() * count
        return h, torch.tensor(length), torch.stack(states), torch.stack(sums)

    check_against_torch(
        lambda *args: recurrent(*args, reverse),
        loop,
        normal(3, 5),
        normal(length, 3, 5),
        normal(5, 5) / 2,
    )


def test_three_derivatives_of_a_scan(normal, interpreted):
    assert eg.gradcheck(recurrent, normal(2, 3), normal(4, 2, 3), normal(3, 3) / 2, order=3)


def test_nested_scans_and_their_second_derivatives(normal):
    def f(xs, decay):
        def row(carry, items):
            return eg.scan(lambda c, x: (eg.sin(c * decay + x), c), carry, items)

        last, stacked = eg.scan(row, decay, xs)
        return last + (stacked * stacked).sum()

    args = normal(3, 4, dtype="float64"), np.array(0.7)
    assert eg.gradcheck(f, *args)
    check_against_interpreter(eg.grad(f, (0, 1)), *args)


def test_the_kernels_do_not_depend_on_the_number_of_steps(normal):
    f = eg.grad(lambda *args: recurrent(*args)[0].sum(), (0, 1, 2))
    short, long = (f.compile(normal(3, 5), normal(n, 3, 5), normal(5, 5)) for n in (4, 100_000))
    assert len(short.kernels) == len(long.kernels) < 20
    assert len(long.source()) < 1.5 * len(short.source())


def test_carries_that_swap_or_never_change_and_no_steps_at_all():
    def fibonacci(length):
        return eg.scan(lambda c, _: ((c[1], c[0] + c[1], c[2]), c[0]), (0, 1, 7), length=length)

    last, numbers = fibonacci(8)
    assert [x.item() for x in last] == [21, 34, 7] and numbers.tolist() == [0, 1, 1, 2, 3, 5, 8, 13]
    last, numbers = fibonacci(0)
    assert [x.item() for x in last] == [0, 1, 7] and numbers.shape == (0,)


def test_a_constant_that_the_steps_share_has_a_gradient(interpreted):
    def slope():
        w = eg.zeros(())
        return eg.gradients(eg.scan(lambda s, x: (s + x * w, None), w + 1, eg.ones(3))[0], [w])[0]

    assert eg.jit(slope)().item() == 4


def test_each_step_draws_afresh_and_its_gradient_draws_the_same():
    def f(xs):
        ys = eg.scan(lambda _, x: (None, eg.nn.functional.dropout(x, 0.5)), None, xs)[1]
        return ys.sum(), ys

    found, ys = eg.grad(f, has_aux=True)(eg.ones(3, 64))
    assert len({tuple(row) for row in ys.tolist()}) == 3
    assert_same(found, ys.numpy())


def test_a_fault_in_one_step_is_raised():
    table = eg.tensor([1.0, 2.0])
    total = eg.jit(lambda ids: eg.scan(lambda c, i: (c + table[i], None), 0.0, ids)[0])
    assert total(eg.tensor([0, 1, 1])).item() == 5
    with pytest.raises(IndexError):
        total(eg.tensor([0, 2, 1]))
