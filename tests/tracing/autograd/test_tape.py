"""What is particular to `backward()`: its errors, its memory, and where `jit` meets the tape."""

import gc
import weakref

import numpy as np
import pytest
import torch
from habits import WAYS
from support import assert_close, assert_same

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim
from eingrad.graph.pipeline import make_plan

pytestmark = pytest.mark.usefixtures("interpreted")


def leaf(*shape):
    return eg.randn(shape, dtype="float64").requires_grad_()


@pytest.mark.parametrize("zeroes_first", [False, True])
def test_a_step_is_the_program_that_gradients_gives(zeroes_first):
    model = nn.GPT(vocab=11, context=8, width=8, heads=2, layers=1, dropout=0.1)
    opt, tokens = optim.AdamW(model.parameters()), eg.randint(11, (2, 8))

    def loss_of():
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    def by_gradients():
        grads = optim.clip_grad_norm(eg.gradients(loss_of(), opt.params), 1.0)
        opt.step(grads)
        return grads if zeroes_first else None

    def by_backward():
        if zeroes_first:
            opt.zero_grad()
        loss_of().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        if not zeroes_first:
            opt.zero_grad()

    def kernels(f):
        computation = eg.jit(f).specialize((), {})[0].computation
        return sorted(kernel.key for kernel in make_plan(computation).kernels)

    assert kernels(by_backward) == kernels(by_gradients)


def test_a_step_is_traced_once_and_leaves_earlier_gradients_alone(capsys):
    w = nn.Parameter([1.0, 2.0])
    opt = optim.SGD([w], 0.25)

    @eg.jit
    def step():
        print("traced")
        opt.zero_grad()
        (w * w).sum().backward()
        opt.step()

    grads = [(step(), w.grad)[1] for _ in range(4)]
    assert [g[0].item() for g in grads] == [2, 1, 0.5, 0.25]
    assert capsys.readouterr().out == "traced\n"


@WAYS
def test_random_draws_and_floats_are_those_of_the_forward_pass(wrap):
    x, settings = leaf(50), {"scale": 2.0}
    y = wrap(lambda x, p: F.dropout(x, p) * eg.runtime_float(lambda: settings["scale"]))(x, 0.5)
    eg.rand(3), settings.update(scale=5.0)
    y.sum().backward()
    assert_close(x.grad, (y != 0).numpy() * 4.0)


def test_a_compiled_forward_pass_reaches_all_that_it_captures():
    model, view, kept = nn.Linear(3, 2).double(), leaf(2, 3).detach().T.requires_grad_(), {}

    def forward(x):
        kept["extra"] = (view * view).sum()
        return model(x) @ view.T, x.argmax()

    found = []
    for f in (forward, eg.jit(forward)):
        x = eg.ones(4, 3, dtype="float64").requires_grad_()
        y, index = f(x * 2)
        loss = y.sin().sum() + kept["extra"]
        found.append(eg.autograd.grad(loss, [x, view, *model.parameters()]))
        assert not index.requires_grad
    for a, b in zip(*found, strict=True):
        assert_close(a, b)


def test_arguments_collect_gradients_under_jit():
    @eg.jit
    def slope(x, w):
        (x.requires_grad_() * w).sum().backward()

    x, w = eg.ones(2), nn.Parameter([2.0, 3.0])
    slope(x, w), slope(x, w), slope(other := eg.ones(2), w)
    assert [t.grad.tolist() for t in (x, other, w)] == [[4, 6], [2, 3], [3, 3]]


def test_a_trace_follows_which_tensors_are_leaves_and_their_hooks():
    w, v = nn.Parameter([1.0]), eg.tensor([5.0])
    step = eg.jit(lambda: (w * v).sum().backward())
    step()
    v.requires_grad_()
    with w.register_hook(lambda g: g * 100):
        step()
        assert eg.jit(lambda: eg.gradients((w * v).sum(), w)[0])().item() == 500
    step()
    assert (w.grad.item(), v.grad.item()) == (510, 2)


@WAYS
def test_a_rule_sees_its_floats_and_the_state_of_the_moment(wrap):
    settings = {"sign": -1, "weight": eg.tensor(1.0)}
    reverse = eg.op(lambda x, alpha: x * 1)
    reverse.gradient(lambda dy, y, x, a: dy * max(a, 0.5) * settings["sign"] * settings["weight"])
    f, x = wrap(lambda x, alpha: reverse(x, alpha).sum()), eg.ones(1).requires_grad_()

    def slope(alpha, **changes):
        y, before = f(x, alpha), dict(settings)
        settings.update(changes)
        (found,) = eg.autograd.grad(y, x)
        settings.update(before)
        return found.item()

    assert [slope(2.0, sign=1), slope(2.0), slope(3.0), slope(0.1)] == [2, -2, -3, -0.5]
    assert slope(3.0, weight=eg.tensor(2.0)) == -6


def test_what_is_overwritten_is_kept_or_refused(normal):
    w, array = leaf(2000), normal(2000, dtype="float64")
    x, expected = eg.tensor(array), array * 2
    y = (w * x + w * array).sum()
    x.zero_(), array.fill(0)
    y.backward()
    assert_close(w.grad, expected)
    y = w.sin().sum()
    w.data.mul_(2)
    with pytest.raises(eg.GradientError, match="written in place"):
        y.backward()
    assert_close(w.grad, expected)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda w: (w * 2).backward(), eg.ShapeError, "one number"),
        (lambda w: w.sin().backward(eg.ones(3)), eg.ShapeError, "cotangent has shape"),
        (lambda w: w.detach().sum().backward(), eg.GradientError, "does not depend on any"),
        (lambda w: eg.no_grad(w.sum)().backward(), eg.GradientError, "no_grad"),
        (lambda w: eg.autograd.grad(w.sum(), leaf(1)), eg.GradientError, "allow_unused"),
        (lambda w: eg.arange(2).requires_grad_(), eg.DTypeError, "only floats"),
        (lambda w: (w * 2).requires_grad_(False), eg.GradientError, "detach"),
        (lambda w: w.detach().register_hook(print), eg.GradientError, "never run"),
        (lambda w: setattr(w, "grad", eg.ones(3)), eg.ShapeError, "grad of a"),
        (lambda w: (w.register_hook(eg.sum), w.sum().backward()), eg.GradientError, "a hook must"),
    ],
)
@WAYS
def test_mistakes(mistake, error, message, wrap):
    w = leaf(2)
    with pytest.raises(error, match=message):
        wrap(lambda: mistake(w))()
    assert w.grad is None


def test_no_gradient_is_lost_in_silence_between_jit_and_the_tape():
    w, state = nn.Parameter([1.0, 2.0]), eg.zeros(2)
    loss = w.sin().sum()
    loss.backward()
    eg.jit(lambda: state.add_(w))()
    hooked = eg.jit(lambda: ((h := w * 2).register_hook(abs), h.sum())[1])()
    stepped = eg.jit(lambda: ((y := (w * w).sum()).backward(), y)[1])()
    cases = {"retain_graph": loss, "in place": state, "hook": hooked, "itself": stepped}
    for message, y in cases.items():
        with pytest.raises(eg.GradientError, match=message):
            (y.sum() + w.sum()).backward()
    h = w * 2
    for f in (lambda: eg.jit(lambda x: x.sum().backward())(h), eg.jit(lambda: h.sum().backward())):
        with pytest.raises(eg.GradientError, match="computed outside"):
            f()


@WAYS
def test_a_running_total_keeps_no_batch(wrap):
    model, total, batches = nn.Linear(2, 1), eg.zeros(()), []
    opt = optim.SGD(model.parameters())

    @wrap
    def step(x):
        (loss := model(x).square().mean()).backward()
        opt.step()
        return loss

    for _ in range(4):
        batches.append(weakref.ref((x := eg.randn(3, 2)).backing.array.owner))
        total += (loss := step(x))
    gc.collect()
    assert batches[1]() is None and total.backing.vertex is loss.backing.vertex


def test_a_long_tape_is_swept_and_freed():
    x = y = leaf(1)
    for _ in range(3000):
        y = eg.tensor(y)[:]
    y.sum().backward()
    assert x.grad.item() == 1


def test_a_long_chain_of_views_still_reaches_its_leaf():
    x = y = eg.ones(50).view(50).requires_grad_()
    for _ in range(45):
        y = y[1:]
    y.sum().backward()
    assert_same(x.grad, np.arange(50) >= 45)


def test_a_loss_over_no_elements_has_a_gradient_of_zero():
    x = leaf(3, 2)
    ((x[x > 100] * 2).sum() + x[:0].T.exp().sum()).backward()
    assert_same(x.grad, np.zeros((3, 2)))


def test_modes():
    @eg.no_grad()
    def modes():
        yield eg.is_grad_enabled()

    assert [(mode, eg.is_grad_enabled()) for mode in modes()] == [(False, True)]
    with eg.no_grad():
        assert eg.grad(lambda x: x * x)(eg.tensor(3.0)).item() == 6
        with pytest.raises(eg.GradientError, match="enable_grad"):
            eg.jit(lambda x: eg.gradients(x * x, x))(eg.tensor(3.0))
    with pytest.raises(eg.TraceError, match="with"):
        eg.jit(lambda: eg.set_grad_enabled(False) and None)()
    assert eg.is_grad_enabled()


def test_converting_a_model_keeps_its_gradients_and_hooks():
    model = nn.Linear(1, 1)
    model.bias.register_hook(lambda g: g * 2)
    model(eg.ones(1)).sum().backward()
    model.double()(eg.ones(1).double()).sum().backward()
    assert (model.bias.grad.dtype, model.bias.grad.item()) == ("float64", 4)
    assert model.float().weight.grad.dtype == "float32"


def test_buffers_and_parameter_containers_have_pytorchs_keys():
    def keys(T):
        module = T.nn.Module()
        module.kept, module.left = T.nn.Buffer(T.ones(1)), T.nn.Buffer(T.ones(1), persistent=False)
        module.rows = T.nn.ParameterList([T.nn.Parameter(T.ones(1)), T.ones(2)]).append(T.ones(3))
        module.named = T.nn.ParameterDict({"a": T.nn.Parameter(T.ones(1))})
        sizes = len(module.rows[1:]), module.rows[-1].numel(), len(list(module.buffers()))
        return list(module.state_dict()), list(module.named), sizes

    assert keys(eg) == keys(torch)


@WAYS
def test_an_imported_module_trains_with_its_own_backward(wrap):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.exp())
            return y

        @staticmethod
        def backward(ctx, dy):
            return 2 * dy * ctx.saved_tensors[0]

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return Doubling.apply(super().forward(x))

    theirs, x = Layer(3, 2), torch.randn(4, 3)
    ours = eg.from_torch(theirs, (x,))
    theirs(x).sum().backward()
    wrap(lambda x: ours(x).sum().backward())(x)
    assert_close(ours.weight.grad, theirs.weight.grad)


def two_depths(x, w):
    return (h := (x * w).sin()), (g := h.exp()), g * h


@pytest.mark.parametrize("wrap", [eg.jit, eg.checkpoint])
def test_one_result_of_a_compiled_call_may_lead_to_another(wrap):
    def found(f):
        h, g, y = f(x, w)
        g.register_hook(lambda gradient: gradient * gradient)
        alone = eg.autograd.grad(y.sum(), h, retain_graph=True)
        return *alone, *eg.autograd.grad((y + h).sum(), [h, g, w])

    x, w = eg.randn(3).double(), leaf(3)
    for actual, expected in zip(found(wrap(two_depths)), found(two_depths), strict=True):
        assert_close(actual, expected)


def test_leaves_and_modes_from_inside_jit_hold_outside():
    w, x = nn.Parameter(3.0), eg.tensor(2.0)
    eg.jit(lambda x: x.requires_grad_() * w)(x).backward()
    made, from_made = eg.jit(lambda: ((v := (w * 2).detach().requires_grad_()), v * w))()
    (made * 5).backward()
    with pytest.raises(eg.GradientError, match="make that leaf outside"):
        from_made.backward()
    with eg.no_grad():
        y, slope = eg.jit(eg.enable_grad(lambda: w * 10))(), eg.func.grad(lambda x: x * w * w)(x)
    y.backward()
    assert [t.grad.item() for t in (x, made, w)] == [3, 5, 12] and not slope.requires_grad
    h = w * 2
    with pytest.raises(eg.GradientError, match="computed outside"):
        eg.jit(lambda: eg.autograd.grad(h * w, w))()


@pytest.mark.parametrize(
    "slopes", [eg.value_and_grad, lambda f: eg.jit(lambda w: eg.gradients(f(w), w))]
)
def test_a_loop_with_no_backward_builds_no_tape(slopes):
    w, step = nn.Parameter([1.0]), slopes(lambda w: w.sin().sum())
    for _ in range(3):
        w = step(w)[-1] * 0.5
    assert not w.backing.vertex.operation.inputs


def test_data_and_state_dict_are_apart_from_the_parameter():
    def results(T):
        model, shadow, flat = T.nn.Linear(1, 1), T.ones(1, 1) * 7, T.zeros(2)
        w, b = T.nn.init.ones_(model.weight), model.bias
        anchor = {name: x.clone() for name, x in model.state_dict().items()}
        backup, w.data, b.data = w.data, shadow, flat[1:]
        seen = model(T.ones(1)).item()
        w.data = backup
        w.data += 1
        flat += 4
        ((w - anchor["weight"]).square().sum() + b.square().sum()).backward()
        v = T.ones(1, requires_grad=True)
        for _ in range(2):
            (v.requires_grad_() * 3).sum().backward()
            v.requires_grad_(False)
        return seen, [x.item() for x in (w, w.grad, b.grad, shadow, v.grad)]

    assert results(eg) == results(torch)


def test_a_state_dicts_view_is_not_given_zeros_in_its_parameters_place():
    model = nn.Linear(1, 1)
    with pytest.raises(eg.GradientError, match="keep_vars"):
        eg.jit(lambda x: eg.gradients(model(x), model.state_dict().values()))(eg.ones(1))
