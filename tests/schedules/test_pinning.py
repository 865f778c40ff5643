"""A schedule can be printed, changed and pinned, and one that does not apply raises."""

import numpy as np
import pytest
from support import assert_close

import eingrad as eg

A, B = (np.random.default_rng(0).standard_normal((n, n), "f") for n in (48, 72))


@pytest.fixture
def square():
    @eg.op
    def square(a):
        return eg.compute(lambda i, j: eg.sum(lambda k: a[i, k] * a[k, j]))

    return square


def schedule_of(f, *args):
    return f.compile(*args).kernels[0].schedule


def test_it_prints_its_decisions_and_refuses_others(square):
    schedule = schedule_of(square, A)
    assert "  unroll = 1  # of 1, 2, 4" in str(schedule).splitlines()
    assert dict(schedule.replace(unroll=2)) == dict(schedule) | {"unroll": 2}
    with pytest.raises(eg.ArgumentError, match=r"no decision 'unrol'; it has .*unroll"):
        schedule.replace(unrol=2)
    with pytest.raises(eg.ArgumentError, match="can be 1, 2, 4, not 3"):
        schedule.replace(unroll=3)
    with pytest.raises(eg.ArgumentError, match="pin takes schedules"):
        square.pin({"unroll": 2})


def test_a_pin_follows_its_operator_into_other_sizes_and_programs(square):
    outer = eg.op(lambda a: square(a).relu())
    earlier = outer.compile(B)
    schedule = dict(earlier.kernels[0].schedule)
    square.pin(schedule_of(square, A).replace(tile_rows=3))
    (kernel,) = earlier.kernels
    assert kernel.schedule["tile_rows"] == 3 != schedule["tile_rows"] and not kernel.tuned
    assert_close(outer(B), np.maximum(B @ B, 0))
    assert schedule_of(eg.matmul, B, B)["tile_rows"] != 3
    square.unpin()
    assert dict(earlier.kernels[0].schedule) == schedule


def test_a_pin_that_does_not_apply_raises(square):
    square.pin(schedule_of(square, A).replace(tile_rows=6))
    with pytest.raises(eg.ArgumentError, match="tile_rows"):
        square(A[:3, :3].copy())
    with pytest.raises(eg.ArgumentError, match="no kernel of that form"):
        square(A.astype("d"))


def test_a_pin_for_the_backward_pass(square):
    slope = eg.grad(lambda a: square(a).sin().sum())
    (kernel, *_) = (k for k in slope.compile(A).kernels if k.name.startswith("square'"))
    square.pin(kernel.schedule.replace(unroll=4))
    assert [k.schedule["unroll"] for k in slope.compile(A).kernels if k.key == kernel.key] == [4]
    assert schedule_of(square, A)["unroll"] == 1
