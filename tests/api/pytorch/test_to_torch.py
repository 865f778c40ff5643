import copy
import pickle
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch
from support import assert_close
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch_modules import Apply

import eingrad as eg
from eingrad.dsl.ir.values import topological
from eingrad.tracing.running.runner import GraphRunner
from eingrad.tracing.state import authors


@pytest.fixture(autouse=True)
def only_thread(monkeypatch):
    """As in a user's script. A trace then watches PyTorch's generator too, which pytest's threads prevent."""
    monkeypatch.setattr("threading.active_count", lambda: 1)


@eg.op
def rms_norm(x, w, eps=1e-6):
    return eg.compute(
        lambda *b, d: x[*b, d] * w[d] * eg.rsqrt(eg.mean(lambda k: x[*b, k] ** 2) + eps)
    )


@eg.op
def conv1d(x, w, stride: int, bias=None):
    y = eg.compute(lambda o, t: eg.sum(lambda c, k: x[c, stride * t + k] * w[o, c, k]))
    return y if bias is None else y + bias[:, None]


@eg.op
def pick(table, ids):
    rows = eg.compute(lambda t, d: eg.tanh(table[ids[t], d]))
    return rows, rows.sum(), rows.argmax(1)


def tensors(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator, dtype=dtype, requires_grad=True) for shape in shapes
    ]


x, w, bias = tensors((2, 9), (3, 2, 3), (3,))
CALLS = {
    "defaults": (rms_norm, tensors((2, 3, 4), (4,))),
    "a float, and a constant": (
        rms_norm,
        [tensors((4, 3))[0].T.detach().requires_grad_(), torch.ones(4).double(), 0.5],
    ),
    "an int": (conv1d, [x, w, 2]),
    "an optional tensor": (conv1d, [x, w, 3, bias]),
    "integers and several results": (pick, [*tensors((5, 3)), torch.tensor([4, 0, 4])]),
}


@pytest.mark.parametrize("name", CALLS)
def test_pytorch_s_own_checks_pass(name):
    operator, args = CALLS[name]
    exported = eg.to_torch(operator)
    assert set(torch.library.opcheck(exported, tuple(args)).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(exported, args)
    assert torch.autograd.gradgradcheck(exported, args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_compiles_with_no_graph_break(dtype):
    exported, inputs = eg.to_torch(rms_norm), tensors((6, 8), (8,), dtype=dtype)
    results = []
    for f in (
        torch.compile(
            lambda x, w: exported(x.sin(), w, eps=0.1).cos(), fullgraph=True, backend="aot_eager"
        ),
        lambda x, w: torch.nn.functional.rms_norm(x.sin(), (8,), w, 0.1).cos(),
    ):
        y = f(*inputs)
        results.append([y, *torch.autograd.grad(y.sum(), inputs)])
    for actual, expected in zip(*results, strict=True):
        assert_close(eg.tensor(actual), expected)


@pytest.mark.slow
def test_inductor_takes_it_too():
    exported, inputs = eg.to_torch(rms_norm), tensors((6, 8), (8,))
    compiled = torch.compile(lambda x, w: exported(x.T.sin().T, w).cos(), fullgraph=True)
    assert torch.autograd.gradcheck(compiled, inputs, check_undefined_grad=False)


def launches(monkeypatch):
    """For each run of a program from now on: its runner, and the addresses of its inputs and outputs."""
    seen, run_at = [], GraphRunner.run_at

    def spy(self, inputs, outputs):
        seen.append((self, {*inputs, *outputs}))
        run_at(self, inputs, outputs)

    monkeypatch.setattr(GraphRunner, "run_at", spy)
    return seen


def test_memory_is_shared_and_the_forward_runs_once(monkeypatch):
    seen, (x, w) = launches(monkeypatch), tensors((6, 8), (8, 8))
    y = eg.to_torch(lambda x, w: (x @ w).tanh())(x, w)
    y.mul_(2)  # a result is the caller's to change
    slopes = torch.autograd.grad(y.sum(), (x, w))
    torch.testing.assert_close(slopes, torch.autograd.grad(2 * (x @ w).tanh().sum(), (x, w)))
    assert {t.data_ptr() for t in (x, w, y)} <= seen[0][1]
    stages = (topological(runner.computation.roots) for runner, _ in seen)
    assert [sum(bool(getattr(s, "contraction", None)) for s in own) for own in stages] == [1, 2]


def test_what_pytorch_would_not_see_is_refused():
    with pytest.raises(eg.ArgumentError, match="assigns to a tensor"):
        eg.to_torch(lambda x: x.add_(1))(torch.ones(3))
    with pytest.raises(eg.ArgumentError, match="each parameter to have a name"):
        eg.to_torch(lambda *xs: xs[0])


@eg.to_torch
@eg.op
def noisy(x):
    return x * x * eg.rand(x.shape, dtype=x.dtype)


@pytest.mark.parametrize("backend", [None, "aot_eager", "eingrad"])
def test_draws_follow_pytorch_s_seed_and_reach_the_gradients(backend):
    def twice(x):
        return noisy(x), noisy(x)

    f, (x,) = torch.compile(twice, backend=backend) if backend else twice, tensors((50,))
    torch.manual_seed(3)
    (first, second), later = f(x), f(x)[0]
    torch.manual_seed(3)
    assert torch.equal(f(x)[0], first) and (first != second).all() and (first != later).all()
    (slope,) = torch.autograd.grad(first.sum(), x, create_graph=not backend)
    torch.testing.assert_close(slope, 2 * first / x)
    if not backend:
        torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], 2 * first / x**2)


def test_draws_under_vmap():
    def slope_and_value(x):
        return torch.func.grad_and_value(lambda x: noisy(x).sum())(x)

    x = torch.ones(3, 1)
    for randomness, distinct in (("same", 1), ("different", 3)):
        slopes, values = torch.func.vmap(slope_and_value, randomness=randomness)(x)
        torch.testing.assert_close(slopes[:, 0], 2 * values)
        assert values.unique().numel() == distinct
    with pytest.raises(RuntimeError, match="randomness"):
        torch.func.vmap(noisy)(x)


def in_forward_mode(f):
    def tangent(x, w):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), w)).tangent

    return tangent


TRANSFORMATIONS = {
    "vmap": lambda f: torch.func.vmap(f, (0, None)),
    "per-sample gradients": lambda f: torch.func.vmap(
        torch.func.grad(lambda x, w: f(x, w).sin().sum(), 1), (0, None)
    ),
    "jacrev": lambda f: torch.func.jacrev(f, (0, 1)),
    "hessian": lambda f: torch.func.hessian(lambda x, w: f(x, w).sin().sum()),
    "forward mode": in_forward_mode,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    ours, inputs = eg.to_torch(rms_norm), tensors((2, 3), (3,))
    with eg.interpreted():
        actual = TRANSFORMATIONS[name](ours)(*inputs)
    expected = TRANSFORMATIONS[name](
        lambda x, w: x * w * (x.square().mean(-1, True) + 1e-6).rsqrt()
    )
    torch.testing.assert_close(actual, expected(*inputs))


def test_fx_traces_it_but_not_its_tangents():
    exported, x = eg.to_torch(lambda x: x * x), torch.arange(3.0)
    assert torch.fx.symbolic_trace(lambda x: exported(x) + 1)(x).tolist() == [1, 2, 5]
    with pytest.raises(eg.GradientError, match="no forward mode in a graph"):
        torch.func.linearize(exported, x)
    with pytest.raises(RuntimeError, match="no forward mode in a graph"):
        torch.compile(lambda x: torch.func.jvp(exported, (x,), (x,)), backend="eingrad")(x)


@pytest.mark.parametrize("backend", [None, "aot_eager", "eingrad"])
def test_it_follows_autocast(backend):
    exported = eg.to_torch(lambda x, w: x @ w)

    def f(x, w, product):
        with torch.autocast("cpu"):
            return product(x, w)

    inputs = tensors((4, 5), (5, 3), dtype=torch.float32)
    actual = (torch.compile(f, backend=backend) if backend else f)(*inputs, exported)
    results = [(y, *torch.autograd.grad(y.sum(), inputs)) for y in (actual, f(*inputs, torch.mm))]
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)
    assert exported(*inputs).dtype == torch.float32


def test_it_can_be_pickled(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, types.SimpleNamespace(**globals()))
    assert pickle.loads(pickle.dumps(noisy)) is noisy
    module, inputs = Apply(eg.to_torch(rms_norm)), tensors((6, 8), (8,))
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(*inputs), module(*inputs))


def test_the_example_trains():
    before, after = runpy.run_path(Path(__file__).parents[3] / "examples/inside_pytorch.py")[
        "main"
    ]()
    assert after < before / 10


def test_nothing_is_silently_wrong():
    scale, weight, x = 2.0, torch.ones(1), torch.ones(1, requires_grad=True)
    exported = copy.deepcopy(eg.to_torch(lambda x, shift=0.0: x * scale * weight + shift))
    assert torch.func.jvp(exported, (torch.ones(1),), (torch.ones(1),))[1].item() == 2
    with pytest.raises(eg.ArgumentError, match="shift is of type float"):
        exported(x, x.sum())
    with pytest.raises(eg.GradientError, match=r"use torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(exported, x, vectorize=True)
    y = exported(x)
    weight.mul_(3)
    assert (y.item(), exported(x).item()) == (2, 6)
    y, scale = exported(x), 5.0
    with pytest.raises(eg.GradientError, match="changed between"):
        torch.autograd.grad(y, x, create_graph=True, retain_graph=True)
    assert torch.autograd.grad(y, x)[0].item() == 6


def test_a_backward_pass_is_traced_only_with_its_forward():
    f, (x, w) = eg.to_torch(rms_norm), tensors((3, 4), (4,))
    y = f(x, w)
    with pytest.raises(eg.GradientError, match="its forward pass was not"):
        make_fx(lambda dy: torch.autograd.grad(y, x, dy))(torch.ones_like(y))

    def both(x, dy):
        return torch.autograd.grad(f(x, w), x, dy)

    graph, dy = make_fx(both)(x, torch.ones_like(y)), torch.randn_like(y)
    torch.testing.assert_close(graph(x * 2, dy), both(x * 2, dy))


def test_pytorch_is_not_taken_for_the_users_code_once_it_has_compiled_one():
    model = torch.nn.Sequential(Apply(eg.to_torch(lambda x: x * x)))
    torch.compile(model, backend="eager")(torch.ones(3))
    authors._author_of_package.cache_clear()
    assert authors.author_of(torch.nn.Linear) is authors.Author.OTHER


def test_it_can_be_imported_again():
    inputs = tensors((6, 8), (8,))
    module = Apply(eg.to_torch(rms_norm))
    assert_close(eg.from_torch(module, inputs)(*inputs), module(*inputs))


def test_a_weight_in_a_closure_is_refused_unless_detached():
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2)
    for f in (lambda x: x * weight, lambda x: x * eg.tensor(weight * 2)):
        with pytest.raises(eg.GradientError, match="not one of its arguments"):
            eg.to_torch(f)(x)
    assert eg.to_torch(lambda x: x * weight.detach() * len(weight))(x).tolist() == [2, 2]
