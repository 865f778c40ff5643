"""Tests that only `run.sh` runs, inside the emulator."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from program_runs import Eingrad, difference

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
