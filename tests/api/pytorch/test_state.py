"""An imported module's Python state is followed, or the import raises."""

import random
import types

import numpy as np
import pytest
import torch
from support import assert_close
from torch import nn

import eingrad as eg

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("interpreted"),
]
X = torch.tensor([1.0, 2.0])
SETTINGS = {"scale": 2.0}


class Stateful(nn.Module):
    calls = 0

    def __init__(self, f):
        super().__init__()
        self.f, self.layer = f, nn.Linear(2, 2)
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("empty", None)
        self.hidden, self.older = torch.zeros(2), torch.zeros(2)
        self.cache, self.count, self.is_first = None, 0, True
        self.items, self.entries = [torch.zeros(2)], {"h": torch.zeros(2)}
        self.box = types.SimpleNamespace(h=torch.zeros(2))
        self.rng, self.listed = np.random.default_rng(0), [self.layer.weight]
        self.transposed = self.layer.weight.t()

    def forward(self, x):
        return self.f(self, x)


def running(code):
    """The module whose forward is these statements, of which the last gives the result."""
    *statements, result = code.split("; ")
    namespace = {"torch": torch, "np": np, "random": random, "outer": {"h": X.clone()}}
    exec("\n  ".join(["def f(self, x):", *statements, f"return {result}"]), namespace)
    torch.manual_seed(0)
    return Stateful(namespace["f"])


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("self.hidden = self.hidden + x; self.hidden", "self.hidden"),
        ("self.hidden += x; self.hidden", "hidden"),
        ("self.hidden.add_(1); x * self.hidden", "hidden"),
        ("y, self.older, self.hidden = self.older, self.hidden, x; x + y", "self.(older|hidden)"),
        ("self.items[0] = self.items[0] + x; self.items[0]", r"self.items\[0\]"),
        ("self.items.append(x); sum(self.items)", "self.items"),
        ("self.entries['h'] = self.entries['h'] * 2 + 1; x + self.entries['h']", "self.entries"),
        ("self.box.h = self.box.h + x; self.box.h", "self.box.h"),
        ("self.count += 1; x * (self.count > 5)", "self.count"),
        ("type(self).calls += 1; x * (self.calls > 500)", "calls"),
        ("y, self.is_first = x * self.is_first, False; y", "self.is_first"),
        ("self.cache = x if self.cache is None else self.cache; x + self.cache", "self.cache"),
        ("if self.cache is None: self.cache = torch.rand(2); x + self.cache", "self.cache"),
        ("self.empty = x if self.empty is None else self.empty + x; self.empty", "self.empty"),
        ("self.total = torch.cat([self.total, x]); self.total.sum()", "total"),
        ("outer['seen'] = x * 2; x", "outer"),
        ("outer['h'].add_(1); x * outer['h']", "mutated"),
        ("x * random.random()", "random or NumPy"),
        ("x * np.random.beta(1, 1)", "random or NumPy"),
        ("x * self.rng.normal()", "random or NumPy"),
        ("x * np.random.default_rng().normal()", "random or NumPy"),
        (
            "with torch.random.fork_rng(): torch.manual_seed(1), (y := x + torch.rand(2)); y",
            "seeds",
        ),
        ("x * torch.bernoulli(x / 2, generator=torch.Generator())", "Generator"),
        ("torch.manual_seed(1); x + torch.randn(2)", "seeds"),
        ("self.layer.weight.data = self.layer.weight.data * 2; x", r"\.data"),
        ("self.layer.weight.data.mul_(2); self.layer(x)", "in place"),
    ],
)
def test_state_that_a_graph_cannot_keep_is_refused(code, cause):
    module = running(code)
    with pytest.raises(eg.ArgumentError, match=cause):
        eg.from_torch(module, X)
    assert module.count == 0 and not module.hidden.any() and len(module.items) == 1


@pytest.mark.parametrize(
    "code",
    [
        "self.total = self.total * 2 + self.layer(x); self.total * x",
        "self.total.data.add_(self.layer(x)); self.total * x",
        "with torch.no_grad(): self.total[:1].add_(x[1:]); self.total * x",
        "self.weights = self.layer(x).softmax(0); self.weights * x",
        "if self.cache is None: self.cache = torch.arange(2.0).cos(); self.layer(x) * self.cache",
        "self.count = len(x); self.total.add_(1); x * self.count * self.total",
        "self.shape = [*x.shape]; x * np.random.default_rng(0).normal()",
        "x @ self.listed[0] + self.layer(x)",
        "x @ self.transposed + self.layer(x)",
    ],
)
def test_buffers_notes_caches_and_ties_are_followed(code):
    theirs = running(code)
    ours = eg.from_torch(theirs, X)

    @eg.jit
    def twice(x):
        first, second = ours(x), ours(2 * x)
        return first, second, *eg.gradients(second.sum(), [x, ours.layer.weight])

    x = X.clone().requires_grad_()
    first, second = theirs(x), theirs(2 * x)
    slopes = torch.autograd.grad(second.sum(), [x, theirs.layer.weight], materialize_grads=True)
    for found, wanted in zip(twice(X), (first, second, *slopes), strict=True):
        assert_close(found, wanted.detach())


def test_a_forward_hook_may_change_a_result_but_not_keep_it():
    module, seen = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2))), {}
    module[0].register_forward_hook(lambda _, inputs, y: y + inputs[0])
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] * 3)
    assert_close(eg.from_torch(module, X)(X), module(X).detach())
    module[0].register_forward_hook(lambda _, inputs, y: seen.update(y=y))
    with pytest.raises(eg.ArgumentError, match="seen"):
        eg.from_torch(module, X)


def test_a_global_that_changes_is_followed():
    ours = eg.from_torch(Stateful(lambda _, x: x * SETTINGS["scale"]), X)
    step = eg.jit(lambda x: ours(x) + 1)
    for scale in (2.0, 5.0, 2.0):
        SETTINGS["scale"] = scale
        assert_close(step(X), X * scale + 1)
        assert_close(ours(X), X * scale)


@pytest.mark.parametrize("make", [torch.ones, np.ones, lambda n: [1.0] * n])
def test_a_large_table_outside_is_followed_into_a_custom_backward(make):
    table = make(5000)

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, dy):
            return dy * torch.as_tensor(table[4000:4002], dtype=dy.dtype)

    ours = eg.from_torch(Stateful(lambda _, x: Scaled.apply(x)), X)
    slope = eg.grad(lambda x: ours(x).sum())
    assert slope(X).tolist() == [1, 1]
    table[4001] = 3.0
    assert slope(X).tolist() == [1, 3]


def test_closures_over_the_module_follow_the_import():
    class Closed(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(2.0))
            self.f = lambda x: x * self.scale + self.training

        def forward(self, x):
            return self.f(x)

    ours = eg.from_torch(Closed(), X)
    ours.scale.assign(3)
    assert [ours(X).tolist(), ours.eval()(X).tolist()] == [[4, 7], [3, 6]]


def test_a_modules_own_train_is_followed_or_refused():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 1

    theirs, x = Frozen(nn.BatchNorm1d(2), nn.BatchNorm1d(2)).eval(), torch.randn(4, 2)
    assert_close(eg.from_torch(theirs, x).train()(x), theirs.train()(x).detach())
    part = getattr(eg.from_torch(nn.Sequential(theirs)), "0").train()
    assert [layer.training for layer in part.children()] == [False, True]
    merging = Merging(2, 2)
    weight = merging.weight.clone()
    with pytest.raises(eg.ArgumentError, match="own train"):
        eg.from_torch(merging).eval()
    assert torch.equal(merging.weight, weight)


def test_modes_of_scripts_and_programs():
    x = torch.ones(100)
    script = eg.from_torch(torch.jit.script(nn.Dropout()), x)
    assert script(x).min().item() == 0 and script.eval()(x).min().item() == 1
    program = eg.from_torch(torch.export.export(nn.Dropout(), (x,)))
    assert program(x).min().item() == 0
    with pytest.raises(eg.ArgumentError, match="train mode written"):
        program.eval()(x)
    assert not eg.from_torch(torch.export.export(nn.Dropout().eval(), (x,))).training


def test_what_a_record_of_a_script_would_miss_is_refused():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = 0

        def forward(self, x):
            self.count += 1
            return x * self.count

    class Stopping(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                y = 2 * x
            return x * y

    with pytest.raises(eg.ArgumentError, match="attribute count"):
        eg.from_torch(torch.jit.script(Counting()))
    ours = eg.from_torch(torch.jit.script(Stopping()))
    assert ours(X).tolist() == [2, 8]
    with pytest.raises(eg.GradientError, match="no_grad"):
        eg.grad(lambda x: ours(x).sum())(X)


def test_memory_that_is_shared_unseen_is_refused():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module[1].weight = nn.Parameter(module[0].weight.t())
    with pytest.raises(eg.ArgumentError, match="same memory"):
        eg.from_torch(module)

    class Writes(nn.Module):
        def forward(self, a, b):
            return a.add_(1) * b

    strided = eg.from_torch(Stateful(lambda _, x: x.as_strided((2,), (1,))))
    with pytest.raises(eg.ArgumentError, match="as_strided"):
        strided(torch.ones(2, 2).t())

    x = eg.ones(2)
    with pytest.raises(eg.ArgumentError, match="shares its memory"):
        eg.from_torch(Writes())(x, x)
