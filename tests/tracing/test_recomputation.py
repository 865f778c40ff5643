"""`eg.checkpoint`: the same gradients, in less memory."""

import pytest
from habits import WAYS
from support import assert_close

import eingrad as eg
from eingrad import nn
from eingrad.graph.pipeline import make_plan
from eingrad.runtime.launch_list import LaunchList


def gradients_of(blocks, x, wrapped):
    for block in blocks:
        x = wrapped(block)(x)
    return eg.autograd.grad(x.square().mean(), list(blocks.parameters()))


def encoder(width, layers):
    return nn.ModuleList(
        nn.TransformerEncoderLayer(width, 2, 4 * width, 0.2, "gelu") for _ in range(layers)
    )


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.bulk
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_ten_blocks_need_less_than_half_the_memory(is_recurrent):
    x = eg.zeros(128, 8, 64)
    blocks = (
        nn.ModuleList(Recurrent(64, 64) for _ in range(10)) if is_recurrent else encoder(64, 10)
    )

    def memory(wrapped):
        traced, _ = eg.jit(lambda: gradients_of(blocks, x, wrapped)).specialize((), {})
        plan = make_plan(traced.computation)
        return LaunchList.of(plan, [0] * len(plan.kernels)).arena_bytes

    assert memory(eg.checkpoint) < memory(lambda f: f) / 2


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@WAYS
def test_gradients_are_the_same_with_dropout(wrap, is_compiled, request):
    if not is_compiled:
        request.getfixturevalue("interpreted")
    blocks, x, found = encoder(8, 2).double(), eg.randn(5, 2, 8).double(), []
    for wrapped in (lambda f: f, eg.checkpoint, lambda f: eg.checkpoint(eg.checkpoint(f))):
        eg.manual_seed(1)
        found.append([*wrap(gradients_of)(blocks, x, wrapped), eg.rand(2)])
    for plain, once, twice in zip(*found, strict=True):
        assert_close(once, plain)
        assert_close(twice, plain)


@WAYS
def test_state_scans_and_second_order(wrap, interpreted):
    def results(wrapped):
        eg.manual_seed(2)
        norm, w = nn.BatchNorm1d(3).double(), nn.Parameter(eg.randn(3, 3).double())
        x, kept = eg.randn(4, 3).double().requires_grad_(), {}

        def cell(h, row):
            return nn.functional.dropout((h @ w + row).tanh(), 0.3)

        def block(x, view):
            kept["inner"] = inner = norm(x * view)
            last, _ = eg.scan(lambda h, row: (wrapped(cell)(h, row), None), x[0], inner)
            return {"last": last, "x": x, "count": 3, "best": inner.argmax()}

        @wrap
        def step():
            out = wrapped(block)(x, x[1])
            loss = out["last"].sum() * out["count"] + out["x"].sum() + kept["inner"].exp().sum()
            (slope,) = eg.autograd.grad(loss, x, create_graph=True)
            slope.square().sum().backward()

        step()
        return x.grad, w.grad, norm.running_mean

    for actual, expected in zip(results(eg.checkpoint), results(lambda f: f), strict=True):
        assert_close(actual, expected)


@pytest.mark.bulk
def test_cheap_results_are_not_kept_for_the_backward_pass(monkeypatch, normal):
    layers = nn.ModuleList(m for _ in range(6) for m in (nn.LayerNorm(64), nn.Linear(64, 64)))
    x = eg.tensor(normal(4096, 64))

    def compiled():
        return eg.jit(lambda: gradients_of(layers, x, lambda f: f)).compile()

    by_default = compiled()
    monkeypatch.setattr("eingrad.graph.passes.recompute._MOST_COST", -1)
    keeping = compiled()
    assert by_default.memory_bytes < 0.75 * keeping.memory_bytes
    for actual, expected in zip(by_default(), keeping(), strict=True):
        assert_close(actual, expected)


def test_running_out_of_memory_names_the_lines_of_the_largest_tensors():
    def spread(x):
        first = (x[:, None] * x).exp().cumsum(0)
        second = (x[:1000, None] + x).sin()
        return first, second

    with pytest.raises(eg.OutOfMemoryError) as caught:
        eg.jit(spread)(eg.ones(400_000))
    start, listed = spread.__code__.co_firstlineno, caught.value.message.splitlines()[2:]
    assert "[400000, 400000]" in listed[0] and listed[0].endswith(f"line {start + 1}")
    assert any("sin" in text and text.endswith(f"line {start + 2}") for text in listed)


def pooled_block():
    return nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.MaxPool2d(3, 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(32, 2, 64, 0.1, "gelu"), (2048, 1, 32)),
        (pooled_block, (4, 8, 32, 32)),
        (lambda: Recurrent(16, 16), (300, 4, 16)),
    ],
    ids=["streamed attention", "convolutions", "scans"],
)
def test_rewritten_forms_keep_their_gradients(make, shape):
    blocks, x, found = nn.ModuleList(make().double() for _ in range(3)), eg.randn(shape), []
    for wrapped in (lambda f: f, eg.checkpoint):
        eg.manual_seed(1)
        step = eg.jit(gradients_of).compile(blocks, x.double(), wrapped)
        found.append(step(blocks, x.double(), wrapped))
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected)
