"""The conformance cases, every operator's record and larger runs, on the GPU."""

import numpy as np
import pytest
from conformance_cases import CASES
from conformance_runs import check_case
from operator_records import RECORDS, Bad, Large, bound
from support import assert_same, check_against_torch, with_gradients

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim
from eingrad.tracing.trace import use_device

pytestmark = [
    pytest.mark.usefixtures("either_order"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


@pytest.mark.parametrize("name", CASES)
def test_conformance_case(name):
    check_case(name, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDS)
def test_operator_record(name):
    for call in RECORDS[name].calls:
        if not isinstance(call, Bad | Large):
            ours, theirs, arrays = bound(RECORDS[name], call)
            check_against_torch(lambda *x, f=ours: use_device("cuda") or f(*x), theirs, *arrays)


RNG = np.random.default_rng(0)


def floats(*shape, scale=1.0):
    return (scale * RNG.uniform(-1, 1, shape)).astype("f")


def lengths(count, most):
    return np.array([0, *RNG.integers(most + 1, size=count - 1)])


def attention(q, k, v):
    return (q @ k.mT / 20).softmax(-1) @ v


# A function, its absolute tolerance, and its inputs.
VALUES = {
    "add": (eg.add, 1e-5, floats(330, 620), floats(330, 620)),
    "add in place": (lambda a, b: a.clone().add_(b), 1e-5, floats(103, 80), floats(103, 80)),
    "bias": (eg.add, 1e-5, floats(103, 80), floats(80)),
    "multiply": (eg.mul, 1e-5, floats(103, 80), floats(103, 80)),
    "column sum": (lambda x: x.sum(0), 1e-5, floats(103, 80)),
    "transpose and reshape": (lambda x: x.T.reshape(600, 200), 1e-5, floats(300, 400)),
    "repeat_interleave": (lambda x: x.repeat_interleave(37), 0, lengths(500, 1 << 40)),
    "mask": (
        lambda x, n: F.sequence_mask(x.flatten(0, 1), n, 0.1),
        1e-5,
        floats(100, 500, 30),
        lengths(50000, 30),
    ),
    "wide mask": (
        lambda x, n: F.sequence_mask(x.flatten(0, 1), n, 0.1),
        1e-5,
        floats(66, 30, 2000),
        lengths(1980, 2000),
    ),
    "softmax": (lambda x: x.softmax(-1), 1e-5, floats(100, 500, 30, scale=1.5e5)),
    "masked softmax": (F.masked_softmax, 1e-5, floats(100, 500, 30, scale=1.5e5), lengths(100, 30)),
    "matmul": (eg.matmul, 1e-3, floats(103, 80), floats(80, 102)),
    "cross entropy": (F.cross_entropy, 1e-3, floats(50, 10), lengths(50, 9)),
}
GRADIENTS = {
    "cross entropy": (F.cross_entropy, 1e-5, floats(103, 10), lengths(103, 9)),
    "masked softmax": (F.masked_softmax, 1e-5, floats(100, 500, 10), lengths(100, 10)),
    "scaled matmul": (lambda a, b: a @ b / 500**0.5, 1e-5, floats(100, 500), floats(500, 10)),
    "permute and matmul": (
        lambda a, b: a.permute(0, 2, 1, 3) @ b.permute(0, 2, 3, 1),
        1e-5,
        floats(10, 50, 30, 10),
        floats(10, 50, 30, 10),
    ),
    "embedding": (F.embedding, 1e-5, lengths(400, 99), floats(100, 50)),
    "bmm": (eg.bmm, 1e-3, floats(32, 50, 512), floats(32, 512, 10)),
    "attention": (attention, 1e-2, floats(32, 100, 400), floats(32, 512, 400), floats(32, 512, 10)),
}


def compare(f, tolerance, arrays):
    ours, expected = (
        f(*(eg.tensor(x, device=device) for x in arrays)) for device in ("cuda", "cpu")
    )
    for a, b in zip(ours, expected, strict=True):
        assert (a.device, b.device) == ("cuda", "cpu")
        if tolerance:
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)
        else:
            assert_same(a, b)


@pytest.mark.slow
@pytest.mark.parametrize("name", VALUES)
def test_values_match_the_cpu(name):
    f, tolerance, *arrays = VALUES[name]
    compare(eg.jit(lambda *x: [f(*x)]), tolerance, arrays)


@pytest.mark.slow
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_match_the_cpu(name):
    f, tolerance, *arrays = GRADIENTS[name]
    dy, both = floats(*f(*map(eg.tensor, arrays)).shape), with_gradients(f)
    compare(lambda *x: [y for part in both(x, [np.asarray(dy)]) for y in part], tolerance, arrays)


@pytest.mark.slow
def test_twenty_steps_of_an_mlp_match_the_cpu():
    def losses(device):
        eg.manual_seed(0)
        model = nn.Sequential(nn.Linear(784, 30), nn.ReLU(), nn.Linear(30, 10)).to(device)
        opt = optim.Adam(model.parameters(), 1e-3)

        @eg.jit
        def step():
            loss = F.cross_entropy(model(eg.rand(100, 784)), eg.arange(100) % 10)
            opt.step(optim.clip_grad_norm(eg.gradients(loss, opt.params), 1.0))
            return loss

        return [step().item() for _ in range(20)]

    assert losses("cuda") == pytest.approx(losses("cpu"), abs=1e-2)


def test_sorting_and_scattered_bools_agree_with_the_cpu(normal):
    @eg.jit
    def f(x):
        chosen = x.topk(5).indices
        mask = eg.zeros_like(x, dtype="bool").scatter(1, chosen, True)
        return x.argsort(), x.double().argsort(descending=True), chosen, mask

    x = normal(2, 700).round(1)
    for actual, expected in zip(f(eg.tensor(x, device="cuda")), f(x), strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected.numpy())
