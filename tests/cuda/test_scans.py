"""Generated recurrences on the GPU, where a block takes each tile through all the steps."""

import re

import pytest
import recurrences
from scan_grammar import Recurrence, rewriting_eagerly
from tiers import mostly_bulk, seeds


@seeds(4, 4, 40)
def test_a_generated_recurrence(seed, either_order):
    with rewriting_eagerly():
        Recurrence.generated(3000 + seed).check(device="cuda")


@pytest.mark.parametrize("name", mostly_bulk(["gated", "gated_scalar", "delta", "mamba"], 4))
def test_half_inputs_leave_each_direction_one_kernel_with_its_products_on_tensor_cores(name):
    step, arguments = recurrences.RECURRENCES[name].eingrad(dtype="bfloat16")
    program = step.compile(*arguments, target="nvidia/nvidia-h100")
    scans = [kernel for kernel in program.kernels if kernel.family == "scan"]
    assert len(scans) == 2 and not program.plan.bodies
    for kernel in scans:
        products = sum(step.contraction is not None for step in kernel.kernel.steps)
        totals = re.findall(r"eg_multiply_bfloat16\(\(&\((\w+)\[", kernel.binary.functions)
        assert len(set(totals)) == products and bool(products) == name.startswith("gated")
