"""A tensor is one thing, however many routes lead to it."""

import numpy as np
import pytest
import torch
from support import assert_close, assert_same, counted

import eingrad as eg
from eingrad import nn, optim

PAIRS = {
    "itself": lambda x: (x, x),
    "a view": lambda x: (x, x.T),
    "its base": lambda x: (x.T, x),
    "a sibling": lambda x: (x.T, x.flip(0).T.T),
    "a view of a view": lambda x: (y := x.T, y[:1]),
    "detached": lambda x: (x, x.detach()),
}


@pytest.mark.parametrize("route", ["argument", "closure"])
@pytest.mark.parametrize("name", PAIRS)
def test_gradients_count_every_route(name, route, normal, interpreted):
    def slope(a, b):
        return eg.gradients((a * b).sum(), [a])[0]

    held = []
    f = eg.jit(slope if route == "argument" else lambda a, _: slope(a, held[0]))
    # In turns with separate tensors, which must not be served by the same trace.
    for pair in (PAIRS[name], lambda x: (x, x * 1 if isinstance(x, eg.Tensor) else x.detach())) * 2:
        data = normal(3, 3)
        a, b = pair(torch.tensor(data, requires_grad=True))
        (expected,) = torch.autograd.grad((a * b).sum(), [a])
        a, b = pair(eg.tensor(data))
        held[:] = [b]
        assert_close(f(a, b if route == "argument" else None), expected)


def test_new_tensors_that_share_in_the_same_way_need_no_new_trace():
    f, traces = counted(lambda a, b: eg.gradients((a * b).sum(), [a])[0])
    assert [f(x, x).item() for x in map(eg.tensor, (1.0, 2.0, 3.0))] == [2, 4, 6]
    assert len(traces) == 2


def test_slices_of_one_data_set_need_no_new_trace():
    data, w = eg.arange(20.0), eg.ones(())
    f, traces = counted(lambda x, y: eg.gradients((w * x * y).sum() + data[0], [w])[0])
    assert [f(data[k : k + 1], data[k + 1 : k + 2]).item() for k in range(4)] == [0, 2, 6, 12]
    assert len(traces) == 1


def test_python_can_tell_whether_two_arguments_are_one():
    f = eg.jit(lambda a, b: a * 2 if a is b else a * 3)
    x = eg.ones(())
    assert [f(x, y).item() for y in (x, x.clone(), x)] == [2, 3, 2]


def twins():
    ours, theirs = nn.Linear(3, 2), torch.nn.Linear(3, 2)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def test_parameters_as_arguments_and_in_a_closure(normal):
    (ours, theirs), x = twins(), normal(4, 3)
    f = eg.jit(lambda params: eg.gradients(ours(x).square().sum(), params))
    expected = torch.autograd.grad(theirs(torch.tensor(x)).square().sum(), theirs.parameters())
    for actual, wanted in zip(f(list(ours.parameters())), expected, strict=True):
        assert_close(actual, wanted)


def test_grad_refuses_an_argument_that_is_read_around_it(normal):
    model, x, w = nn.Linear(3, 2), normal(4, 3), eg.ones(2)
    params = list(model.parameters())
    for f, argument in (
        (lambda ps: model(x).sum(), params),
        (lambda ps: model(x).sum() + ps[0].square().sum(), params[:1]),
        (lambda _: w.square().sum(), w),
    ):
        with pytest.raises(eg.GradientError, match=r"eg\.gradients"):
            eg.grad(f)(argument)
    with pytest.raises(eg.GradientError, match=r"eg\.gradients"):
        eg.vjp(lambda ps: model(x), params)
    # As in JAX, where the argument is a variable of its own.
    assert eg.grad(lambda v: (v * w).sum())(w).tolist() == [1, 1]
    assert eg.grad(lambda a, b: b.sum())(w, w).tolist() == [0, 0]


def test_a_parameter_made_of_another_shares_its_memory(normal):
    def run(library, step):
        first = library.nn.Parameter(library.tensor([1.0, 2.0]))
        second = library.nn.Parameter(first)
        opt = library.optim.SGD([first, second], lr=0.1)
        for _ in range(2):
            step(opt, lambda: (first.square() + 3 * second).sum())
        return first, second

    def theirs(opt, loss):
        opt.zero_grad()
        loss().backward()
        opt.step()

    def ours(opt, loss):
        eg.jit(lambda: opt.step(eg.gradients(loss(), opt.params)))()

    for actual, expected in zip(run(eg, ours), run(torch, theirs), strict=True):
        assert_close(actual, expected)


def test_a_parameter_that_is_a_view_is_saved_by_name(tmp_path):
    model = nn.Module()
    model.weight = nn.Parameter(eg.arange(6.0).view(2, 3).T)
    eg.jit(lambda: model.weight.mul_(2).sum()).compile().save(tmp_path / "f", model)
    loaded = eg.load(tmp_path / "f")
    loaded()
    assert_same(loaded.state_dict()["weight"], model.weight * 2)


def test_a_parameter_is_not_replaced_by_a_plain_tensor():
    model = nn.Linear(1, 1)
    for f in (lambda f: f, eg.jit):
        with pytest.raises(TypeError, match=r"weight\.assign"):
            f(lambda: setattr(model, "weight", model.weight * 2))()
    model.weight += 1
    model.bias = None
    assert list(model.state_dict()) == ["weight"]


def test_what_is_read_while_frozen_gives_no_gradient():
    model = nn.Linear(1, 1)

    @eg.jit
    def f(x):
        model.requires_grad_(False)
        frozen = model(x) + model.bias.view(1, 1)
        model.requires_grad_(True)
        return eg.gradients((frozen + model(x)).sum(), [model.bias])[0]

    assert f(eg.ones(1)).item() == 1
    model.requires_grad_(False)
    assert eg.jit(lambda x: eg.gradients(model(x).sum(), [model.bias])[0])(eg.ones(1)).item() == 1
    assert f(eg.ones(1)).item() == 1 and model.bias.requires_grad


@pytest.mark.parametrize("share", [eg.from_dlpack, lambda x: x], ids=["tensor", "array"])
@pytest.mark.parametrize(("read", "written"), [(0, 1), (1, 0)])
def test_overlapping_memory_is_read_before_it_is_written(read, written, share):
    memory, expected = np.arange(40, dtype="f"), np.arange(40, dtype="f")
    a, b = share(memory[read:][:39]), eg.from_dlpack(memory[written:][:39])
    b.add_(a)
    expected[written:][:39] += expected[read:][:39]
    assert_same(memory, expected)
    with pytest.raises(eg.ArgumentError, match="shares its memory"):
        eg.jit(lambda a, b: b.add_(1) + a)(a, b)
    assert_same(memory, expected)


def test_an_array_and_a_tensor_in_its_memory_are_not_taken_for_two():
    shared = eg.from_dlpack(array := np.ones(2, "f"))
    for f in (lambda: shared.add_(1) * array, lambda: (array.fill(5), shared * 1)):
        with pytest.raises(eg.ArgumentError, match="shares its memory"):
            eg.jit(f)()
    assert array.tolist() == [1, 1]


def test_a_parameter_of_a_subclass_keeps_its_attributes():
    class Scaled(nn.Parameter):
        pass

    f, p = eg.jit(lambda p: p * getattr(p, "rate", 7)), Scaled([1.0])
    assert f(p).item() == 7
    p.rate = 2
    assert f(p).item() == 2


def test_a_saved_program_refuses_routes_that_it_was_not_compiled_for(tmp_path):
    f, x = eg.jit(lambda a, b: eg.gradients((a * b).sum(), [a])), eg.ones(2)
    program = f.compile(x, x.clone())
    program.save(tmp_path / "f")
    for call in (program, eg.load(tmp_path / "f")):
        with pytest.raises(eg.ArgumentError, match=r"share memory|given twice"):
            call(x, x)
    with pytest.raises(eg.ArgumentError, match="another route"):
        f.compile(x, x).save(tmp_path / "f")


def test_a_saved_program_keeps_state_that_is_rebound(tmp_path):
    state = {"h": [eg.zeros(2)], "n": 0}

    def advance(x):
        state["h"] = [state["h"][0] + x]
        return state["h"][0] * 2

    (f := eg.jit(advance))(x := eg.ones(2))
    f.compile(x).save(tmp_path / "f")
    loaded = eg.load(tmp_path / "f")
    assert (
        [loaded(x)[0].item() for _ in range(3)] == [f(x)[0].item() for _ in range(3)] == [4, 6, 8]
    )
    with pytest.raises(eg.ArgumentError, match="changes Python state"):
        eg.jit(lambda: state.update(n=state["n"] + 1)).compile().save(tmp_path / "f")


def _plainly(opt, slopes):
    opt.step(slopes())


def _clipped(opt, slopes):
    opt.step([g.clamp(-9, 9) * 1.0 for g in optim.clip_grad_norm(slopes(), 99.0)])


def _scaled(opt, slopes):
    with eg.untraced():
        scaler = optim.GradScaler(1.0)
    scaler.step(opt, scaler.unscale(slopes()))


def _accumulated(opt, slopes):
    with eg.untraced():
        accumulator = optim.GradientAccumulator(opt.params)
    accumulator.add(slopes())
    accumulator.add(slopes())
    opt.step(accumulator.take())


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("step", [_plainly, _clipped, _scaled, _accumulated])
def test_a_parameter_that_the_loss_does_not_use_is_left_alone(step, is_compiled, interpreted):
    def made(library):
        params = [library.nn.Parameter(library.ones(2)) for _ in range(4)]
        used, flat, detached, _ = params
        opt = library.optim.AdamW(params, lr=0.1, weight_decay=0.5)
        return params, opt, lambda: (used + flat.round() + detached.detach()).sum()

    expected, opt, loss = made(torch)
    loss().backward()
    opt.step()
    params, opt, loss = made(eg)
    slopes = eg.jit(lambda: eg.gradients(loss(), opt.params))
    (eg.jit(lambda: step(opt, slopes)) if is_compiled else lambda: step(opt, slopes))()
    for actual, wanted in zip(params, expected, strict=True):
        assert_close(actual, wanted)


def test_an_unused_gradient_is_known_in_state_but_not_once_it_is_mixed(interpreted):
    used, other = params = [nn.Parameter([1.0]), nn.Parameter([1.0])]
    opt, state = optim.SGD(params, lr=1.0, weight_decay=0.5), {}

    def slopes(loss):
        return eg.gradients(loss.sum(), params)

    eg.jit(lambda: state.update(grads=slopes(used)))()
    eg.jit(lambda: opt.step(state["grads"]))()
    assert (used.item(), other.item()) == (-0.5, 1)
    eg.jit(lambda: opt.step(map(eg.maximum, slopes(used), slopes(other))))()
    assert other.item() == -0.5
    eg.jit(lambda: opt.step([g.clamp(min=1.0) for g in slopes(used)]))()
    assert other.item() == -1.25


def test_a_step_refuses_the_optimizer_of_an_older_model():
    model = nn.Linear(1, 1)
    opt = optim.SGD(model.parameters())
    step = eg.jit(lambda x: opt.step(eg.gradients(model(x).sum(), opt.params)))
    step(eg.ones(1))
    model = nn.Linear(1, 1)
    with pytest.raises(eg.GradientError, match="make a new optimizer"):
        step(eg.ones(1))
