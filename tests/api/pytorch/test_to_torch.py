import copy
import runpy
from pathlib import Path

import pytest
import torch
from support import assert_close
from torch_modules import Apply

import eingrad as eg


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


def test_memory_is_shared(monkeypatch):
    seen, launch = [], eg.tracing.running.runner.Runner.launch

    def spy(self, executable, inputs, outputs):
        seen.extend(array.address for array in (*inputs, *outputs))
        launch(self, executable, inputs, outputs)

    monkeypatch.setattr(eg.tracing.running.runner.Runner, "launch", spy)
    inputs = tensors((6, 8), (8,))
    y = eg.to_torch(rms_norm)(*inputs)
    assert {x.data_ptr() for x in (*inputs, y)} <= set(seen)


def test_what_a_backward_could_not_repeat_is_refused():
    with pytest.raises(eg.ArgumentError, match="draws random numbers"):
        eg.to_torch(eg.nn.functional.dropout)(torch.ones(3))
    with pytest.raises(eg.ArgumentError, match="each parameter to have a name"):
        eg.to_torch(lambda *xs: xs[0])


def test_the_example_trains():
    before, after = runpy.run_path(Path(__file__).parents[3] / "examples/inside_pytorch.py")[
        "main"
    ]()
    assert after < before / 10


def test_nothing_is_silently_wrong():
    scale, weight, x = 2.0, torch.ones(1), torch.ones(1, requires_grad=True)
    exported = copy.deepcopy(eg.to_torch(lambda x, shift=0.0: x * scale * weight + shift))
    with pytest.raises(eg.GradientError, match="forward-mode"):
        torch.func.jvp(exported, (torch.ones(1),), (torch.ones(1),))
    with pytest.raises(eg.ArgumentError, match="shift is of type float"):
        exported(x, x.sum())
    y = exported(x)
    weight.mul_(3)
    assert (y.item(), exported(x).item()) == (2, 6)
    y, scale = exported(x), 5.0
    with pytest.raises(eg.GradientError, match="changed between"):
        y.backward()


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
