"""transformers' models through the `torch.compile` backend: trained, in its `Trainer`, and generating."""

import copy

import pytest
import torch
from architectures import ARCHITECTURES, build, text, tokens

import eingrad as eg


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    eg.backend_report(clear=True)


def assert_near(actual, expected, tolerance=2e-4):
    """Sums lose digits in proportion to their terms, for which the largest element stands."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(x.abs().max().item() for x in expected.values())
    for name, x in expected.items():
        margin = tolerance * max(x.abs().max().item(), floor)
        torch.testing.assert_close(actual[name], x, atol=margin, rtol=0, msg=lambda m: f"{name}: {m}")  # noqa: B023


def step(model, call, batch):
    """One of SGD. Returns the outputs and the gradients."""
    model.zero_grad()
    output = call(**batch)
    output.loss.backward()
    slopes = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    torch.optim.SGD(model.parameters(), 0.01).step()
    results = {name: y for name, y in output.items() if isinstance(y, torch.Tensor)}
    return results, slopes


def assert_trains_as_eager(model, batches, **options):
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, backend="eingrad", **options)
    for batch in batches:
        for actual, expected in zip(step(model, compiled, batch), step(twin, twin, batch), strict=True):
            assert_near(actual, expected)
    assert_near(*({k: x.double() for k, x in m.state_dict().items()} for m in (model, twin)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_trains_as_in_eager(name):
    model, batch = build(name)
    assert_trains_as_eager(model, [batch(), batch()])
    report = eg.backend_report()
    print(report)
    assert report.programs and not report.fallbacks, str(report)
