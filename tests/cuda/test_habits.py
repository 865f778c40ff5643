"""`backward()` on the GPU, step by step and under `jit`."""

import pytest
from habits import HABITS, WAYS, check

import eingrad as eg


@pytest.mark.slow
@WAYS
@pytest.mark.parametrize("name", HABITS)
def test_habit(name, wrap, gpu):
    check(name, wrap, "cuda")


def test_a_gradient_goes_back_to_the_device_of_its_leaf(gpu):
    w, scale = eg.ones(3).requires_grad_(), eg.tensor(2.0, requires_grad=True)
    (w.to("cuda") * scale).backward(eg.ones(3))
    eg.cuda.synchronize()
    assert eg.cuda.is_available() and (w.grad.device, scale.grad.device) == ("cpu", "cpu")
    assert (w.grad.tolist(), scale.grad.item()) == ([2, 2, 2], 3)
