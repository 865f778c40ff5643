"""Sizes that change, on the GPU."""

import pytest
from changing_forms import FORMS, SHAPES, WIDTH, check, with_gradient
from open_sizes import all_sizes_open
from programs import Program
from support import check_against_interpreter

import eingrad as eg
import eingrad.nn.functional as F

_QUICK = next(iter(FORMS)), "reflected"  # which has a check, and so two more inputs


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in _QUICK)) for name in FORMS],
)
def test_ordinary_code_takes_one_program(name, gpu, normal):
    calls = [[normal(b, t, WIDTH)] for b, t in SHAPES]
    assert check(with_gradient(FORMS[name]), calls, "cuda") == 0


@pytest.mark.slow
def test_attention_on_tensor_cores(gpu, normal):
    def f(q, w):
        y = F.scaled_dot_product_attention(q, q @ w, q, is_causal=True)
        return y, *eg.gradients(y, [q], y)

    arrays = [eg.tensor(x, "bfloat16", "cuda") for x in (normal(3, 300, 16), normal(16, 16) / 8)]
    w = arrays.pop()
    with all_sizes_open() as pins:
        check_against_interpreter(eg.jit(lambda q: f(q, w)), *arrays, tolerance=4e-2)
    assert len(pins) <= 1  # the features, which must match the weight's


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("seed", range(100, 160))
def test_a_generated_program_agrees_with_its_sizes_left_open(seed, gpu):
    with all_sizes_open():
        Program.generated(seed).check("cuda")
