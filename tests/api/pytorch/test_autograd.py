"""An imported module has the gradients that PyTorch gives it, or refuses to have any."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint
from torch_modules import Apply

import eingrad as eg

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("interpreted"),
]


def check(f, *values, order=1):
    """`f(w, x)`: its result, and its derivatives for the weight and for the input."""
    torch.manual_seed(0)
    x = torch.tensor(values) if values else torch.randn(6)
    theirs = Apply(f, nn.Parameter(torch.ones(len(x)) if values else torch.randn(6)))
    ours, scales = eg.from_torch(theirs, x), torch.rand(len(x)) + 0.5

    def derivatives(module, x, scales, gradients):
        found = [module(x)]
        for _ in range(order):
            found += gradients((found[-1] * scales).sum(), [module.part0, x])
        return found

    def their_gradients(y, xs):
        if not y.requires_grad:
            return list(map(torch.zeros_like, xs))
        if order > 1:
            return torch.autograd.grad(y, xs, create_graph=True, materialize_grads=True)
        y.backward()
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in xs]

    actual = eg.jit(lambda x, scales: derivatives(ours, x, scales, eg.gradients))(x, scales)
    expected = derivatives(theirs, x.requires_grad_(), scales, their_gradients)
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found, wanted.detach())


def only_forward_works(module, cause):
    x = torch.randn(6)
    ours = eg.from_torch(module, x)
    assert_close(ours(x), module(x.clone().requires_grad_()).detach())
    with pytest.raises(eg.Error, match=cause):
        eg.grad(lambda x: ours(x).sum())(x)


def function(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), methods).apply


straight_through = function(lambda ctx, x: x.round(), lambda ctx, dy: dy)


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -ctx.strength * dy, None


class Binarize(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        with torch.no_grad():
            y = x.sign()
        return y.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        dx = dy.clone()
        dx[ctx.saved_tensors[0].abs() > 1] = 0
        return dx


class Several(Function):
    @staticmethod
    def forward(a, label, b, scale=2.0):
        return a * b * scale, "text", a.argmax(), a.exp(), b.cos()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], inputs[2], None, output[3])
        ctx.mark_non_differentiable(output[4])

    @staticmethod
    def backward(ctx, product, text, position, exponential, cosine):
        a, b, _, y = ctx.saved_tensors
        assert text is None and not ctx.needs_input_grad[1]
        return 3 * product * b + exponential * y, None, product * a * a, None


def several(w, x):
    product, _, _, exponential, cosine = Several.apply(x, "label", w[:1], scale=3.0)
    return product + exponential * cosine


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        return 5 * dy


def in_place(w, x):
    y = w * x
    InPlace.apply(y)
    return y.sin()


class Recompute(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.sign()

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            return torch.autograd.grad(x.tanh(), x, dy)


@torch.library.custom_op("eingrad_tests::cube", mutates_args=())
def cube(x: torch.Tensor, scale: float) -> torch.Tensor:
    return scale * x**3


cube.register_fake(lambda x, scale: torch.empty_like(x))
cube.register_autograd(
    lambda ctx, dy: (dy * ctx.saved_tensors[0].cos(), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


def hooked(w, x):
    y = w * x
    before = y.sin()
    if y.requires_grad:
        y.register_hook(lambda dy: dy.clamp(-0.3, 0.3))
        y.register_hook(lambda dy: dy * y.detach() * later.detach())
        y.register_hook(lambda dy: 100 * dy).remove()
        y.register_hook(lambda dy: None)
        F.dropout(y.contiguous().float(), training=False).register_hook(torch.neg)
    later = y.cos()
    return before + later


def hooked_and_written(w, x):
    y = x * 2
    y.register_hook(lambda dy: dy.abs())
    return y.mul_(-3) * w


def stopped(w, x):
    y = w * x
    with torch.inference_mode():
        a = y.sin()
    b = (2 * y).detach_()
    held = y.detach()[:]
    y.mul_(2)
    with torch.no_grad():
        c = y.cos()
        with torch.enable_grad():
            d = y.exp()
    return y + a + b * y.data + c * d + held * torch.tensor(y)


def frozen_for_a_while(w, x):
    a = w.requires_grad_(False) * x
    w.requires_grad = True
    return a + w.sin()


def stopped_in_autocast(w, x):
    with torch.autocast("cpu", enabled=False):
        with torch.no_grad():
            a = (w * x).sin_()
        return a * straight_through(x * w)


def force(w, x):
    energy = (w * x).tanh().sum()
    (kept,) = torch.autograd.grad(energy, x, create_graph=True)
    return kept + torch.autograd.grad(energy, x, retain_graph=True)[0] * x


CASES = {
    "straight through": lambda w, x: straight_through(w * x) * w,
    "reversal": lambda w, x: Reverse.apply(w * x, 0.5).sin() + x,
    "saved tensors": lambda w, x: Binarize.apply(w) * Binarize.apply(x),
    "several inputs and outputs": several,
    "no gradient": lambda w, x: function(lambda _, a, b: a * b, lambda _, dy: (None, dy))(w, x),
    "in place": in_place,
    "autograd in the backward": lambda w, x: Recompute.apply(w * x),
    "under no_grad": lambda w, x: torch.no_grad()(straight_through)(w) * x,
    "custom operator": lambda w, x: cube(w * x, 2.0),
    "reentrant checkpoint": lambda w, x: checkpoint(
        lambda x: straight_through(w * x).sin(), x, use_reentrant=True
    ),
    "checkpoint": lambda w, x: checkpoint(
        lambda x: straight_through(w * x).sin(), x, use_reentrant=False
    ),
    "tensor hooks": hooked,
    "a hook, and then a write": hooked_and_written,
    "stopped": stopped,
    "stopped in autocast": stopped_in_autocast,
    "frozen for a while": frozen_for_a_while,
    "autograd in the forward": force,
}


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    check(CASES[name])


def test_second_derivatives_pass_through_what_was_saved():
    check(several, order=2)
    check(lambda w, x: cube(w * x, 2.0).square(), order=2)
    check(lambda w, x: F.celu(w * x) + F.logsigmoid(x) + torch.logaddexp(w, x), order=2)


def test_a_supplied_operator_keeps_its_registered_backward():
    ours = eg.from_torch(
        Apply(lambda x: cube(x, 1.0)), operators={"eingrad_tests::cube": lambda x, _: x * x * x}
    )
    value, slope = eg.value_and_grad(ours)(eg.tensor(2.0))
    assert value.item() == 8
    assert_close(slope, torch.tensor(2.0).cos())


def test_the_backward_sees_the_forwards_random_numbers_in_a_scan_too():
    def noisy(ctx, x):
        ctx.noise = torch.rand_like(x)
        return x * ctx.noise

    ours = eg.from_torch(Apply(function(noisy, lambda ctx, dy: -dy * ctx.noise)))

    @eg.jit
    def both(x):
        _, y = eg.scan(lambda carry, row: (carry, ours(row)), eg.zeros(()), x)
        return y, eg.gradients(y.sum(), x)[0]

    y, dx = both(eg.ones(3, 4))
    assert len(set(y.flatten().tolist())) == 12
    assert_close(dx, -y)


ONES = torch.ones(6)
EXTREMES = {
    "BCE": (lambda p: F.binary_cross_entropy(p.sigmoid(), ONES, reduction="none"), 17, -120),
    "softplus": (lambda x: torch.ops.aten.softplus(x) + F.logsigmoid(x), 100, -100),
    "celu": (lambda x: F.celu(x, 2.0), 1000, -1000),
    "logit": (lambda x: torch.logit(x, 0.1), 0.1, 2),
    "xlogy": (lambda x: torch.xlogy(x, x + 1) + torch.sinc(x), 100, 0.5),
    "cosine": (lambda x: F.cosine_similarity(x[:, None] * 1e-9, ONES[:2]), -1, 100),
    "shrinks": (lambda x: F.softshrink(x, 1.0) + F.hardshrink(x, 1.0), -100, -1),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_decompositions_have_pytorchs_gradient_at_the_extremes(name):
    f, *values = EXTREMES[name]
    check(lambda w, x: f(w * x), 0.0, 1.0, 0.25, 3.0, *map(float, values))


def test_what_cannot_be_followed_refuses_the_gradient_alone():
    def with_hook(register):
        module = nn.Sequential(nn.Linear(6, 6))
        register(module[0])
        return module

    def hook_on_input(x):
        x.register_hook(lambda dy: dy.clamp(max=0))
        return x * 2

    def reentrant(ctx, dy):
        x = torch.ones(6, requires_grad=True)
        (x * dy).sum().backward()
        return x.grad

    for module, cause in (
        (with_hook(lambda m: m.register_full_backward_hook(print)), "backward hook on 0"),
        (with_hook(lambda m: m.register_full_backward_pre_hook(print)), "backward hook on 0"),
        (with_hook(lambda m: m.weight.register_hook(torch.neg)), "hook on a parameter"),
        (Apply(hook_on_input), "or an input"),
        (Apply(function(lambda _, x: x + 1, reentrant)), r"calls backward\(\)"),
        (Apply(function(lambda _, x: x + 1, lambda _, dy: dy.numpy())), "Custom.backward"),
        (Apply(function(lambda _, x: x + 1, lambda _, dy: dy.i0())), "aten.i0"),
    ):
        only_forward_works(module, cause)


def test_once_differentiable_is_just_that():
    once = torch.autograd.function.once_differentiable(lambda ctx, dy: 3 * dy)
    slope = eg.grad(eg.from_torch(Apply(lambda x: function(lambda _, x: x + 1, once)(x) ** 2)))
    assert slope(1.0).item() == 12
    with pytest.raises(eg.GradientError, match="once_differentiable"):
        eg.grad(slope)(1.0)


def test_a_backward_may_not_write_to_the_module():
    module = nn.Module()
    module.register_buffer("total", torch.zeros(()))
    count = function(lambda _, x: x + 1, lambda _, dy: dy * module.total.add_(1))
    with pytest.raises(eg.ArgumentError):
        eg.from_torch(Apply(lambda _, x: count(x), module), torch.ones(2))


def test_a_function_outside_an_import_is_left_alone():
    eg.from_torch(nn.Identity())
    x = torch.ones(2, requires_grad=True)
    Reverse.apply(x, 2.0).sum().backward()
    assert x.grad.tolist() == [-2, -2]
    slope = torch.func.grad(lambda a: Several.apply(a, "label", a.detach())[0].sum())
    assert slope(torch.ones(2)).tolist() == [3, 3]
