import pytest

import eingrad as eg


def test_a_failed_requirement_raises_and_changes_no_state():
    total = eg.zeros(2)

    @eg.jit
    def accumulate(x):
        eg.require(x > 0, "x must be positive")
        total.add_(x)

    accumulate(eg.ones(2))
    with pytest.raises(eg.ArgumentError, match="x must be positive"):
        accumulate(eg.tensor([1.0, 0.0]))
    assert total.tolist() == [1, 1]


def test_a_requirement_holds_outside_jit_and_in_each_step_of_a_scan(interpreted):
    def step(total, x):
        eg.require(total < 3, "too much")
        return total + x, None

    eg.require(eg.zeros(0), "there is nothing to be false")
    assert eg.scan(step, eg.zeros(()), eg.ones(3))[0].item() == 3
    with pytest.raises(eg.ArgumentError, match="too much"):
        eg.scan(step, eg.zeros(()), eg.ones(4))
    with pytest.raises(eg.ArgumentError, match="false"):
        eg.require(eg.tensor([True, False]), "false")
