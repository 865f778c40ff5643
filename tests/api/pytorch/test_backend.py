"""`torch.compile(backend="eingrad")` against eager: results, strides, gradients and what is written."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import eingrad as eg


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    eg.backend_report(clear=True)


def compiled(f, **options):
    return torch.compile(f, backend="eingrad", **options)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def outcome(f, args, used=None):
    """Results, the arguments afterwards, and the gradients of those and of a module's parameters."""
    own = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), args
    )
    results = [y for y in pytree.tree_leaves(f(*own)) if isinstance(y, torch.Tensor)]
    smooth = [y for k, y in enumerate(results) if y.requires_grad and k in (used or [k])]
    tensors = [x for x in pytree.tree_leaves(own) if isinstance(x, torch.Tensor)]
    if isinstance(f, nn.Module):
        f.zero_grad()
        tensors += [*f.parameters(), *f.buffers()]
    if smooth:
        sum((y * torch.arange(y.numel()).cos().view(y.shape)).sum().real for y in smooth).backward()
    layouts = [
        (y.requires_grad, [s for s, n in zip(y.stride(), y.shape, strict=True) if n > 1])
        for y in results
    ]
    return results, tensors, [x.grad for x in tensors], layouts


def assert_as_eager(f, *calls, used=None, fallbacks=(), tolerance=2e-5, **options):
    ours = compiled(copy.deepcopy(f), **options)
    for args in calls:
        actual, expected = outcome(ours, args, used), outcome(f, args, used)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    report = eg.backend_report()
    assert {fallback.operator for fallback in report.fallbacks} == set(fallbacks), str(report)
    return report


def test_a_model_is_one_program_on_its_own_parameters():
    model = nn.Sequential(
        nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 3)
    )
    report = assert_as_eager(model, leaves((5, 6)), leaves((5, 6)))
    assert (report.graphs, report.programs) == (1, 1)
    ours, x = compiled(model.eval()), torch.randn(5, 6)
    with torch.no_grad():
        ours(x)
        model[0].weight.mul_(2)
        torch.testing.assert_close(ours(x), model(x))


def views(x, w):
    y = (x @ w).transpose(0, 1)
    return y, y[1:, ::2], x.view(-1), y.exp(), w


def writes(x, total):
    y = x * 2
    y[0] = 1.5
    row = y[1]
    y += x.sin()
    row.mul_(3)
    y.T[2:].masked_fill_(y.T[2:] > 1, 0)
    with torch.no_grad():
        total.add_(y.sum(0))
        total[1:] *= 2
    return y, row, total * x


def stops(x, w):
    with torch.no_grad():
        scale = (x * w).norm()
    y = x.exp()
    y.detach().mul(2)
    z = x * 3
    with torch.no_grad():
        z.clamp_(max=1)
    return x * scale + w.detach() + x.data * z, scale, y.detach(), x.argmax()


def written_later(x, w):
    y = x * 1
    torch._dynamo.graph_break()
    y += (y * 2).sin() * w
    return y


def reshaped_in_place(x):
    y = x * 2
    y.unsqueeze_(0)
    return y.cos() + torch.tensor([1.0, 2.0, 3.0])


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


def checkpointed(x, w):
    return checkpoint(lambda x: (x @ w).tanh() @ w, x.sin(), use_reentrant=False).cos()


def mixed(x, w):
    with torch.autocast("cpu"):
        y = F.linear(x, w) / 8
        with torch.autocast("cpu", enabled=False):
            z = y.float() @ w
        return y, z, torch.linalg.svdvals(z).sum() * (z @ w).float()


def scaled_together(x, y):
    both = [x * 2, y * 2]
    torch._foreach_mul_(both, 3)
    return both


def inferring(x, w):
    with torch.inference_mode():
        y = x * w
    return y.clone() * w, y


torch.manual_seed(0)  # these are drawn at import, before any fixture
HABITS = {
    "views and strides": (views, leaves((4, 3), (3, 5)), {}),
    "writes": (writes, [*leaves((3, 4)), torch.ones(4)], {}),
    "stopped gradients": (stops, leaves((3,), (3,)), {}),
    "an input that is written": (written_later, leaves((3,), (3,)), {"fallbacks": ["aten.add_"]}),
    "a shape that changes in place": (
        reshaped_in_place,
        leaves((3,)),
        {"fallbacks": ["unsqueeze_"]},
    ),
    "an unused result": (
        lambda x, w: (x.exp(), (x * 0 + w * 0).sqrt()),
        leaves((3,), (3,)),
        {"used": [0]},
    ),
    "a transposed input": (lambda w: (w @ w.T).relu(), [torch.randn(3, 4).T.requires_grad_()], {}),
    "no inputs": (lambda: torch.arange(6.0).view(2, 3).T * 2, [], {}),
    "an empty input": (
        lambda x, e: (torch.cat([e, x]) * 2, e * 2),
        leaves((2, 3), (0, 3)),
        {"fallbacks": ["aten.mul"]},
    ),
    "an empty batch": (
        lambda x, w: F.linear(x, w.sin()).sum(),
        leaves((0, 3), (2, 3)),
        {"fallbacks": ["aten.linear", "aten.sum"]},
    ),
    "a missing operator": (
        lambda x: torch.linalg.svdvals(x.T.sin()).exp(),
        leaves((3, 4)),
        {"fallbacks": ["aten.linalg_svdvals"]},
    ),
    "a custom backward": (
        lambda x: Doubling.apply(x * 3).sin(),
        leaves((3,)),
        {"fallbacks": ["higher_order.autograd_function_apply"]},
    ),
    "a shape from data": (
        lambda x: x[x > 0].exp().sum() * x.cos(),
        leaves((9,)),
        {"fullgraph": True, "fallbacks": ["getitem", "exp", "sum"]},
    ),
    "a checkpoint": (checkpointed, leaves((4, 3), (3, 3)), {}),
    "autocast": (
        mixed,
        leaves((4, 4), (4, 4)),
        {"fallbacks": ["aten.linalg_svdvals"], "tolerance": 3e-2},
    ),
    "statistics that are read after their update": (
        lambda x, m, v: (F.batch_norm(x, m, v, training=True), torch.special.bessel_j0(m)),
        [*leaves((4, 3)), torch.zeros(3), torch.ones(3)],
        {"fallbacks": ["aten.special_bessel_j0"]},
    ),
    "a write to a list": (
        scaled_together,
        leaves((3,), (2,)),
        {"fallbacks": ["aten._foreach_mul_"]},
    ),
    "a sparse gradient": (
        lambda w, ids: F.embedding(ids, w, sparse=True) * 2,
        [*leaves((5, 3)), torch.tensor([1, 2])],
        {"fallbacks": ["aten.embedding"]},
    ),
    "a code for an error": (
        lambda a: torch.linalg.cholesky_ex(-a).info,
        [torch.eye(3)],
        {"fallbacks": ["aten.linalg_cholesky_ex"]},
    ),
    "inference mode": (inferring, leaves((3,), (3,)), {}),
    "writes to new tensors": (
        lambda x, ids: (
            torch.empty_like(x).index_copy_(0, ids, x * x)
            + torch.zeros(3).add_(x)
            + x.new_ones(3).mul_(x)
        ),
        [*leaves((3,)), torch.tensor([2, 0, 1])],
        {},
    ),
    "a write to a detached tensor": (
        lambda x, w: (x * 2).detach().add_(w),
        leaves((3,), (3,)),
        {"fallbacks": ["a whole graph"]},
    ),
}


@pytest.mark.parametrize("name", HABITS)
def test_habits(name):
    f, args, options = HABITS[name]
    assert_as_eager(f, args, args, **options)


def test_results_alias_as_in_pytorch_and_may_be_written():
    x, w = leaves((4, 3), (3, 5))
    y, part, flat, exp, same = compiled(views)(x, w)
    assert same is w and flat.data_ptr() == x.data_ptr() and part._base is y._base
    expected = torch.autograd.grad(views(x, w)[3].sum(), w)
    loss = exp.sum()
    exp.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, w), expected)


def test_inputs_in_the_same_memory():
    def f(a, b):
        a.add_(1)
        return b * 2

    ours, x = compiled(f), torch.zeros(4)
    assert ours(x[:3], torch.zeros(3)).tolist() == [0, 0, 0]
    assert ours(x[:3], x[1:]).tolist() == [4, 4, 0]
    lacking = compiled(lambda a, b: (a.add_(1), torch.special.bessel_j0(b))[1])
    torch.testing.assert_close(lacking(x[:3], x[1:]), torch.special.bessel_j0(x[1:]))


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_that_change_share_a_program(dynamic, monkeypatch):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    calls = [leaves((b, t, 8)) for b, t in ((3, 5), (4, 6))]
    assert_as_eager(layer, *calls, dynamic=dynamic)
    monkeypatch.setattr("eingrad.runtime.building.compile_plan", None)
    assert_as_eager(layer, leaves((2, 7, 8)), leaves((5, 3, 8)), dynamic=dynamic)


def test_two_forward_calls_and_dropout():
    ours = compiled(lambda x: F.dropout(x * x, 0.5))
    (x,) = leaves((200,))
    torch.manual_seed(1)
    first, second = ours(x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(ours(x), first) and not torch.equal(first, second)
    for y in (first, second, first):
        (slope,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        torch.testing.assert_close(slope, 4 * x * (y != 0))
    y = checkpoint(ours, x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 4 * x * (y != 0))


def test_what_cannot_be_done_raises():
    x, w = leaves((3,), (3,))
    ours = compiled(lambda x, w: (x * w).sin().sum())
    with pytest.raises(eg.GradientError, match="first order"):
        torch.autograd.grad(ours(x, w), x, create_graph=True)
    loss = ours(x, w)
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = ours(x, w)
    w.data = torch.ones(1)
    with pytest.raises(eg.GradientError, match="another size or dtype"):
        loss.backward()
    with pytest.raises(IndexError):
        compiled(lambda w, ids: F.embedding(ids, w) * 2)(torch.ones(3, 2), torch.tensor([3]))
    with pytest.raises(Exception, match="takes no mode"):
        compiled(lambda x: x + 1, mode="max-autotune")(x)


def test_an_exported_operator_fuses_with_the_model():
    scale = 2.0
    exported = eg.to_torch(lambda x: eg.compute(lambda i: eg.tanh(x[i]) * scale))

    def f(x):
        return exported(x + 1).exp()

    assert assert_as_eager(f, leaves((5,))).programs == 1
    ours, x = compiled(f), torch.zeros(5)
    for scale in (2.0, 3.0):  # noqa: B007
        torch.testing.assert_close(ours(x), f(x))


def test_inputs_that_are_more_than_their_strides():
    def strided(x):
        return x.as_strided((2,), (1,), 3) * 2

    assert compiled(strided)(torch.arange(8.0)[2:]).tolist() == [6, 8]
    z = torch.tensor([1 + 1j])
    compiled(lambda x: x.mul_(1j))(z.conj())
    assert z.item() == 1 - 1j


def test_a_custom_operator_runs_at_each_call():
    scales = [3, 2]

    @torch.library.custom_op("test_backend::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * scales.pop()

    scaled.register_fake(torch.empty_like)
    ours = compiled(lambda x: scaled(x) + 1)
    assert [ours(torch.ones(1)).item() for _ in range(2)] == [3, 4]


def test_state_may_be_updated_again_before_the_backward_pass():
    layer, x = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), torch.randn(2, 3)
    twin = copy.deepcopy(layer)
    for f in (compiled(layer), twin):
        (f(x) * f(x)).sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (layer, twin)))


def test_a_sparse_cotangent():
    (w,) = leaves((3, 1))
    compiled(lambda w, ids: F.embedding(ids, w * 2, sparse=True))(w, torch.tensor([1])).backward()
    assert w.grad.flatten().tolist() == [0, 2, 0]


@pytest.mark.slow
def test_ddp_and_fsdp():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = Path(__file__).with_name("ranks.py")
    done = subprocess.run([*torchrun, script], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr.count("agrees")) == (0, 4), done.stderr[-5000:]


def test_only_one_file_has_pytorch_s_private_names():
    private = re.compile(r"\btorch(\.\w+)*(?<!\.aten)\._[a-zA-Z]|from torch\S* import _")
    sources = Path(eg.__file__).with_name("pytorch").glob("*.py")
    assert [f.name for f in sources if private.search(f.read_text())] == ["private.py"]
