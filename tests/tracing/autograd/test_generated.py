"""Random programs of views, writes, modes and hooks give PyTorch's gradients."""

import random

import numpy as np
import pytest
import torch
from habits import WAYS
from support import assert_close
from tiers import mostly_slow

import eingrad as eg

NAMES = "wpxabcabc"  # two leaves, a constant and three variables, all 2 by 2
COPIES = ["{0} * {1}", "{0} + {1}", "{0}.sin()", "{0} @ {1}", "{0}.clone()", "{0}[[1, 0]]"]
COPIES += ["{0}.T.contiguous() * 2", "{0}.sum(0) * {1}", "{0}.clone().detach().requires_grad_()"]
VIEWS = [
    "{0}.T",
    "{0}[:]",
    "{0}.view(4).view(2, 2)",
    "{0}.detach()",
    "{0}.detach().requires_grad_()",
]
STATEMENTS = [
    *["{v} = {copy}", "{v} = {view}"] * 4,
    "{v}.mul_({0} + 1)",
    "{v}.add_({0} * 2)",
    "{v}[0] = {0}[1] * 3",
    "{v}[:, 1] = 0.5",
    "with T.no_grad(): {v} = {copy}",
    "with T.no_grad(): {1}.add_({0} * 0.5)",
    "{v} = {0} * w; {v}.register_hook(lambda g: g if g is None else g * 3)",
    "({0} * {1} * w).sum().backward(retain_graph=True)",
    "{v} = T.autograd.grad(({0} * {1} * {leaf}).sum(), {leaf}, create_graph=True)[0] * 1",
    "{v} = T.autograd.grad(({0} * {1} * {leaf}).sum(), {leaf}, retain_graph=True)[0] * 1",
    "{v} = {0} if {leaf}.grad is None else {leaf}.grad.clone()",
    "{leaf}.grad = None",
]


def source(seed):
    rng = random.Random(seed)

    def filled(texts, **more):
        return rng.choice(texts).format(*rng.choices(NAMES, k=2), **more)

    def statement():
        names = {"v": rng.choice("abc"), "leaf": rng.choice("wp")}
        return filled(STATEMENTS, copy=filled(COPIES), view=filled(VIEWS), **names)

    lines = [
        "def step():",
        "a, b, c = w + x, p * 2, x + 1",
        *(statement() for _ in range(rng.randint(2, 8))),
        "(a.sin() + b.cos() + c * 2 + w + p).sum().backward()",
        "return [y.detach().clone() for y in (a, b, c, w, p, w.grad, p.grad)]",
    ]
    return "\n    ".join(lines)


def results(T, text, wrap=lambda f: f):
    w, p, x = map(T.tensor, np.random.default_rng(0).standard_normal((3, 2, 2)))
    exec(text, scope := {"T": T, "w": w.requires_grad_(), "p": T.nn.Parameter(p), "x": x})
    step = wrap(scope["step"])
    return [*step(), *step()]


@WAYS
@pytest.mark.parametrize("seed", mostly_slow(range(42, 1542), every=150))
def test_program(seed, wrap, interpreted):
    for attempt in range(100):
        try:
            expected = results(torch, text := source(100 * seed + attempt))
        except RuntimeError:  # such as for a write to what a gradient needs
            continue
        print(text)
        try:
            found = results(eg, text, wrap)
            break
        except eg.GradientError as error:  # the two limits that the manual gives
            assert "computed outside" in error.message or "written in place" in error.message
    assert attempt < 20
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)
