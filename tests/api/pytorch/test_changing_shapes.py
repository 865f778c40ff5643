"""Both bridges serve new shapes with no new export and no new trace."""

import pytest
import torch
from changing_forms import FORMS, WIDTH
from open_sizes import before_a_fence
from support import assert_close, counted
from tiers import mostly_slow

import eingrad as eg
from eingrad.tracing.trees import leaves_of

SHAPES = [(3, 9), (4, 21), (2, 5), (7, 60), (5, 17)]


class Tagger(torch.nn.Module):
    """It has operators that we take from PyTorch's decompositions, with their gradients."""

    def __init__(self):
        super().__init__()
        self.positions = torch.nn.Embedding(64, 8)
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)

    def forward(self, x):
        b, t, _ = x.shape
        y = self.layer(x + self.positions(torch.arange(t)) + x.new_ones(b, t, 1))
        return torch.nn.functional.logsigmoid(y[:, :-1].reshape(b * (t - 1), -1)).sinh() / t


class Branching(torch.nn.Module):
    def forward(self, x):
        return x.sum(1) if x.shape[1] > 10 else x.mean(1) * (x.shape[0] % 2 == 0 or 3)


@pytest.fixture
def exports(monkeypatch):
    calls, export = [], torch.export.export
    monkeypatch.setattr(
        torch.export, "export", lambda *a, **k: (calls.append(1), export(*a, **k))[1]
    )
    return calls


def test_an_imported_module_is_exported_and_traced_twice(exports):
    theirs = Tagger()
    ours = eg.from_torch(theirs)
    step, traces = counted(lambda x: (y := ours(x), *eg.gradients(y.sum(), [x])))
    for number, shape in enumerate(SHAPES):
        if number == 2:
            exports.clear(), traces.clear()
        x = torch.randn(*shape, 8, requires_grad=True)
        y, dx = step(x)
        assert_close(y, expected := theirs(x))
        assert_close(dx, torch.autograd.grad(expected.sum(), x)[0], 1e-4)
    assert not (exports or traces)


@pytest.mark.parametrize("wrap", [eg.jit, lambda f: f], ids=["jit", "alone"])
def test_a_module_decides_by_its_shapes_as_it_would(wrap):
    theirs = Branching()
    ours = wrap(eg.from_torch(theirs))
    for shape in [(3, 4), (2, 5), (5, 6), (4, 12), (1, 3), (3, 10), (6, 11)]:
        x = torch.randn(shape)
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    "factor",
    [lambda n: 2 if isinstance(n, int) else 3, lambda n: {"9": 3, "7": 2}.get(f"{n}", 1)],
    ids=["isinstance", "text"],
)
def test_a_module_does_not_see_that_a_size_is_a_symbol(factor):
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x * factor(x.shape[0])

    ours = eg.from_torch(Scaled())
    for size in (5, 9, 5, 7, 4):
        assert ours(torch.ones(size)).tolist() == [factor(size)] * size


def test_an_exported_operator_keeps_a_dynamic_graph_dynamic():
    def differences(x):
        return eg.compute(
            lambda b, t: (x[b, t + 1] - x[b, t]).tanh(), (None, x.shape[1] - 1)
        ).flatten()

    operator, graphs = eg.to_torch(differences), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(lambda x: operator(x * 2).sin(), dynamic=True, backend=backend)
    for shape in SHAPES:
        x = torch.randn(shape, requires_grad=True)
        found, expected = compiled(x), (x * 2).diff().tanh().flatten().sin()
        assert_close(found.detach(), expected)
        assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)))
    assert len(graphs) == 1


@pytest.mark.parametrize("name", mostly_slow(FORMS, 5))
def test_both_passes_keep_within_pytorchs_tensors(name, normal):
    def both_passes(exported, x):
        torch.manual_seed(0)
        ys = leaves_of(exported(x))
        seeds = [torch.from_numpy(before_a_fence(torch.randn(y.shape).numpy())) for y in ys]
        return [*(y.detach() for y in ys), *torch.autograd.grad(ys, x, seeds)]

    changing, exact = (eg.to_torch(lambda x: leaves_of(FORMS[name](x))) for _ in range(2))
    for b, t in [(3, 9), (4, 21), (5, 7), (6, 10), (7, 30), (5, 17)]:
        x = torch.from_numpy(before_a_fence(normal(b, t, WIDTH))).requires_grad_()
        with eg.exact_shapes():
            expected = both_passes(exact, x)
        for found, wanted in zip(both_passes(changing, x), expected, strict=True):
            assert_close(found, wanted, 1e-4)
