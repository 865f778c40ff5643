"""Tests that only `run.sh` runs, inside the emulator."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from open_sizes import poisoned
from program_runs import Eingrad, difference
from support import assert_close, counted, with_gradients

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.schedules.machine import host

PROGRAMS = pickle.loads(Path(os.environ["ARM_PROGRAMS"]).read_bytes())


def test_this_is_arm():
    assert host().triple.startswith("aarch64")


@pytest.mark.parametrize("seed", range(len(PROGRAMS)))
def test_a_generated_program_agrees_with_pytorch(seed):
    source, expected, tolerance = PROGRAMS[seed]
    exec(source, scope := {})
    assert difference(Eingrad(scope["program"], "cpu").outcome(), expected, tolerance) is None


@pytest.mark.parametrize("weights", [(40, 48, 3, 3), (48, 1, 3, 3)], ids=["winograd", "depthwise"])
def test_a_convolution_on_images_whose_sizes_change(weights, normal):
    def convolved(x, w):
        return F.conv2d(x, w, padding=1, groups=48 // weights[1])

    both, traces = counted(with_gradients(convolved))
    for batch, *sizes in [(4, 15, 18), (5, 12, 21), (2, 4, 5)]:
        given = [normal(batch, 48, *sizes), normal(*weights)], [normal(batch, weights[0], *sizes)]
        with poisoned():
            (y,), gradients = both(*given)
        with eg.interpreted():
            (wanted,), others = with_gradients(convolved)(*given)
        for actual, expected in zip([y, *gradients], [wanted, *others], strict=True):
            assert_close(actual, expected)
    assert len(traces) == 2


def losses():
    eg.manual_seed(0)
    model = eg.nn.GPT(vocab=11, context=16, width=32, heads=2, layers=1, dropout=0.1)
    optimizer = eg.optim.AdamW(model.parameters(), lr=1e-2)
    text = np.arange(4 * 17).reshape(4, 17) * 3 % 11

    @eg.jit
    def step(tokens, targets):
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        optimizer.step(eg.gradients(loss, optimizer.params))
        return loss

    return [step(text[:, :-1], text[:, 1:]).item() for _ in range(20)]


def test_a_short_training_learns_as_the_interpreter_does():
    compiled = losses()
    with eg.interpreted():
        np.testing.assert_allclose(compiled, losses(), rtol=1e-2)
    assert compiled[-1] < compiled[0] / 5
