"""A row kernel's tiles leave no thread idle."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.codegen.backends import backend_for
from eingrad.runtime.building import plan_for
from eingrad.schedules.choices import Choices
from eingrad.schedules.cpu import rows
from eingrad.schedules.machine import host


@pytest.mark.parametrize(("batch", "channels"), [(2, 32), (4, 96), (8, 256)])
def test_a_few_large_images_are_shared_among_threads(batch, channels):
    @eg.jit
    def step(x, *weights):
        for w, groups in zip(weights, (1, channels, 1), strict=True):
            x = F.conv2d(x, w, padding="same", groups=groups)
            x = F.silu(F.batch_norm(x, None, None, training=True))
        return eg.gradients(x.sum(), weights)

    shapes = (batch, 32, 56, 56), (channels, 32, 3, 3), (channels, 1, 3, 3), (32, channels, 1, 1)
    traced, _ = step.specialize(tuple(np.zeros(shape, np.float32) for shape in shapes), {})
    machine, tasks, choose = replace(host(), threads=2), [], rows.choose_tiling

    def noted(builder, kernel):
        tiling = choose(builder, kernel)
        if max(stage.work for stage in kernel.stages) > 1 << 17:
            tasks.append(tiling.chunks * np.prod([axis[0].extent for axis in tiling.parallel]))
        return tiling

    with mock.patch.object(rows, "choose_tiling", noted):
        for kernel in plan_for(traced.computation, machine, {}).kernels:
            backend_for(machine).schedule(kernel, Choices(), {})
    assert min(tasks) >= 2
