"""`functional_call` and `stack_module_state`, alone and under the transformations."""

import pytest
import torch
from support import assert_close, counted

import eingrad as eg
from eingrad import nn
from eingrad.func import functional_call, grad, stack_module_state, vmap

pytestmark = pytest.mark.usefixtures("interpreted")


def network(lib):
    first, second = lib.Linear(3, 3), lib.Linear(3, 3)
    second.weight = first.weight
    return lib.Sequential(first, lib.Tanh(), lib.LayerNorm(3), second)


@pytest.mark.parametrize("detach", [False, True])
def test_per_sample_gradients_are_pytorchs(detach, normal):
    ours, theirs = network(nn), network(torch.nn)
    ours.load_state_dict(theirs.state_dict())

    def slopes(lib, model, *data):
        def loss(params, x, y):
            return lib.nn.functional.mse_loss(lib.func.functional_call(model, params, x), y)

        params = {name: p.detach() if detach else p for name, p in model.named_parameters()}
        return lib.func.vmap(lib.func.grad(loss), (None, 0, 0))(params, *map(lib.tensor, data))

    data, before = (normal(4, 3), normal(4, 3)), ours.state_dict(keep_vars=True)
    found, expected = slopes(eg, ours, *data), slopes(torch, theirs, *data)
    assert list(found) == list(expected)
    for name, slope in found.items():
        assert_close(slope, expected[name].detach())
    assert all(x is before[name] for name, x in ours.state_dict(keep_vars=True).items())


def test_a_compiled_call_reads_the_given_tensors_and_the_modules_others():
    layer, x = nn.Linear(1, 1), eg.ones(1)
    f, traces = counted(
        lambda w: functional_call(layer, {"weight": w}, x) - layer.weight * layer(x)
    )
    for k in range(3):
        layer.weight, layer.bias = nn.Parameter([[k + 1.0]]), nn.Parameter([10.0 * k])
        assert f(eg.full((1, 1), 7.0)).item() == 7 + 10 * k - (k + 1) * (11 * k + 1)
    assert len(traces) == 1


def test_the_module_lists_what_it_is_given_and_is_restored_after_an_error():
    class Penalty(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter([1.0])

        def forward(self, power):
            return sum((p**power).sum() for p in self.parameters()) + getattr(self, "extra", 0)

    model = Penalty()
    own, given = model.weight, {"weight": eg.tensor([3.0]), "extra": eg.tensor(1.0)}
    slopes = grad(lambda given: functional_call(model, given, kwargs={"power": 2}))(given)
    assert (slopes["weight"].item(), slopes["extra"].item()) == (6, 1)
    with pytest.raises(TypeError):
        functional_call(model, given)
    assert model.weight is own and not hasattr(model, "extra")


def test_buffers_that_are_written_or_bound_anew_are_the_given_ones():
    class Counter(nn.Module):
        def __init__(self):
            self.register_buffer("written", eg.zeros(()))
            self.register_buffer("bound", eg.zeros(()))

        def forward(self):
            self.bound = self.bound + self.written.add_(1)

    model = Counter()
    for call in (functional_call, eg.jit(functional_call)):
        given = {"written": eg.tensor(1.0), "bound": eg.tensor(10.0)}
        call(model, given)
        call(model, given)
        assert [x.item() for x in (*given.values(), *model.buffers())] == [3, 15, 0, 0]


def test_an_ensemble_is_its_members(normal):
    models = [nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)) for _ in range(3)]
    state, x = stack_module_state(models), eg.tensor(normal(5, 3))
    found = vmap(lambda *state: functional_call(models[0], state, x, strict=True))(*state)
    assert_close(found, eg.stack([model(x) for model in models]))
    for name, stacked in stack_module_state(models)[1].items():
        assert_close(state[1][name], stacked)
    assert all(isinstance(p, nn.Parameter) for p in state[0].values())


def test_ties(normal):
    model, w, x = network(nn), eg.tensor(normal(3, 3)), eg.tensor(normal(3))
    untied = functional_call(model, {"3.weight": w}, x, tie_weights=False)
    assert_close(untied, w @ model[:3](x) + model[3].bias)
    tied = functional_call(model, {"3.weight": w}, x)
    model[0].weight.assign(w)
    assert_close(tied, model(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: functional_call(m, {"0.weight": x, "3.weight": x + 1}, x), "are tied"),
        (lambda m, x: functional_call(m, {"0.weight": x}, x, strict=True), "lacks 0.bias"),
        (lambda m, x: functional_call(m, [{"0.bias": x}, {"0.bias": x}], x), "more than one"),
        (lambda m, x: functional_call(m, {"9.weight": x}, x), "no submodule"),
        (lambda m, x: functional_call(m, {"2.eps": x}, x), "is a float"),
        (lambda m, x: functional_call(m, [x], x), "a dict of tensors"),
        (lambda m, x: functional_call(eg.sin, {}, x), "takes an eingrad Module"),
        (lambda m, x: stack_module_state([]), "one or more"),
        (lambda m, x: stack_module_state([m, network(nn).eval()]), "training mode"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(eg.Error, match=message):
        call(network(nn), eg.ones(3, 3))
