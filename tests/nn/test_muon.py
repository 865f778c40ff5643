from contextlib import nullcontext

import pytest
import torch
from support import assert_close

import eingrad as eg
from eingrad import nn, optim


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((24, 8), {}),
        ((8, 20), {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}),
    ],
)
def test_steps_and_state_are_pytorchs(shape, settings, compiled, normal):
    start = normal(*shape) / 10
    ours, theirs = nn.Parameter(start), torch.nn.Parameter(torch.tensor(start))
    opt, reference = (
        optim.Muon([ours], 0.1, **settings),
        torch.optim.Muon([theirs], 0.1, **settings),
    )
    for step in range(3):
        theirs.grad = torch.tensor(normal(*shape))
        with nullcontext() if compiled else eg.interpreted():
            opt.step([theirs.grad.clone()])
        reference.step()
        # The direction is found in bfloat16.
        assert_close(ours.numpy() - start, theirs.detach() - torch.tensor(start), 2e-2)
        assert_close(opt.state[ours]["momentum_buffer"], reference.state[theirs]["momentum_buffer"])
        if step == 1:
            opt = optim.Muon([ours])
            opt.load_state_dict(reference.state_dict())


def test_only_matrices_and_known_rules_are_taken():
    with pytest.raises(eg.ShapeError, match="another optimizer"):
        optim.Muon(nn.Linear(2, 2).parameters())
    with pytest.raises(eg.ArgumentError, match="adjust_lr_fn"):
        optim.Muon([nn.Parameter(eg.ones(2, 2))], adjust_lr_fn="other")
