"""What PyTorch users do with gradients, each written once for both libraries.

A habit takes the library and a source of equal random tensors. It sets things up, and returns a step, which
is called three times. Each step returns what there is to compare.
"""

from itertools import pairwise

import numpy as np
import pytest
import torch
from support import assert_close

import eingrad as eg
from eingrad.tracing.trees import leaves_of

HABITS = {}


def habit(f):
    HABITS[f.__name__] = f
    return f


def network(T, new, *widths):
    layers = [T.nn.Linear(a, b).double().to(new().device) for a, b in pairwise(widths)]
    with T.no_grad():
        for layer in layers:
            layer.weight.copy_(new(*layer.weight.shape))
            layer.bias.copy_(new(*layer.bias.shape))
    return T.nn.Sequential(*(m for layer in layers for m in (layer, T.nn.Tanh())))


def state(model):
    return [x if x is None else x.clone() for p in model.parameters() for x in (p, p.grad)]


@habit
def training_loop(T, new):
    model, x = network(T, new, 3, 4, 2), new(5, 3)
    opt = T.optim.AdamW(model.parameters(), lr=0.1)

    def step():
        opt.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        norm = T.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        opt.step()
        return loss, norm, state(model)

    return step


@habit
def accumulating_over_calls_and_within_one(T, new):
    model, xs = network(T, new, 3, 2), new(2, 5, 3)

    def step():
        for x in xs:
            (model(x).sum() / 2).backward()
        return state(model)

    return step


@habit
def updating_by_hand(T, new):
    w, b, x = new(3).requires_grad_(), T.nn.Parameter(new(3)), new(3)

    def step():
        for _ in range(2):
            (w * x + b).sin().sum().backward()
            with T.no_grad():
                w.sub_(0.1 * w.grad)
            b.data -= 0.1 * b.grad.data
            w.grad.zero_()
            b.grad = None
        return w.clone(), b.clone(), w.grad.clone(), b.grad

    return step


@habit
def unused_and_frozen_parameters(T, new):
    model, spare, x = network(T, new, 3, 4, 2), T.nn.Parameter(new(2)), new(5, 3)
    model[0].weight.requires_grad_(False)
    opt = T.optim.SGD([*model.parameters(), spare], lr=0.1, weight_decay=0.5)

    def step():
        model.zero_grad(set_to_none=False)
        model(x).sum().backward()
        T.nn.utils.clip_grad_value_(model.parameters(), 0.3)
        norm = T.nn.utils.clip_grad_norm_(model.parameters(), 0.5, norm_type="inf")
        opt.step()
        return state(model), spare.clone(), spare.grad, norm

    return step


@habit
def a_target_under_no_grad(T, new):
    model, x = network(T, new, 3, 3), new(5, 3)

    def step():
        with T.no_grad():
            target = model(model(x))[:, :2].T
            with T.enable_grad():
                extra = model(target.T[:, [0, 1, 0]])
        ((model(x)[:, :2].T - target).square().sum() + extra.sum()).backward()
        return state(model), target.requires_grad, extra.requires_grad

    return step


@habit
def views_of_every_kind(T, new):
    w, x = new(4, 6).requires_grad_(), new(3, 4, 2)

    def step():
        h = w.exp()
        a, b, c = h.split(2, 1)
        parts = a.T[1], (b.expand(3, 4, 2) * x), c.reshape(-1)[::3], h.view(2, 12).T[3:], w[2, 1]
        sum(part.sin().sum() for part in parts).backward()
        return w.grad.clone()

    return step


@habit
def writing_in_place(T, new):
    w, x = new(3, 4).requires_grad_(), new(3, 4)

    def step():
        out = T.zeros_like(x)
        out[0] = w[1].exp()
        out[1:, 1:3] = w[0, :2].sin()
        out[[2, 0], 3] = w[2, 2]
        h = w * x
        h += out
        row = h[1]
        h[:, 1] *= 3
        h[2] = 0
        T.nn.functional.relu(h, inplace=True)
        (h.cos().sum() + row.sum()).backward()
        return w.grad.clone(), out

    return step


@habit
def writes_that_gradients_overlook(T, new):
    w, v = new(4).requires_grad_(), new(4).requires_grad_()

    def step():
        h, g = w * 2, w * 3
        h.data.clamp_(-1, 1)
        with T.no_grad():
            g[1:] = g[1:].sign()
        z = (w * 5).detach()
        z[:2] += v[2:] * 2
        (h * g + z.square()).sum().backward()
        return w.grad.clone(), v.grad.clone()

    return step


@habit
def leaves_that_are_views(T, new):
    source = new(2, 3).requires_grad_()
    a, b = (source * 2).detach().requires_grad_(), T.nn.Parameter(new(3, 2).T)
    c, d = new(6).view(2, 3).requires_grad_(), T.nn.Parameter(source.exp())

    def step():
        (a[0] * b * c.T.T * d).sin().sum().backward()
        return [x.grad.clone() for x in (a, b, c, d)], source.grad, a.is_leaf, (a * 2).is_leaf

    return step


@habit
def a_gradient_penalty(T, new):
    model, data = network(T, new, 3, 4, 1), new(5, 3)

    def step():
        x = (data * 1).requires_grad_()
        y = model(x.T[[2, 0, 1]].T + x[:, :1])
        (slope,) = T.autograd.grad(y, x, T.ones_like(y), create_graph=True)
        (plain,) = T.autograd.grad(y.sum(), [x], retain_graph=True)
        (slope.square().sum() + (plain * y).sum()).backward()
        return state(model), x.grad.clone(), plain.requires_grad

    return step


@habit
def second_order_through_writes(T, new):
    w = new(2, 3).requires_grad_()

    def step():
        h = w * 2
        h[0, 1:] = w[1, :2].sin()
        (slope,) = T.autograd.grad(
            (h.float() ** 3).sum() + w.T[0].exp().sum(), w, create_graph=True
        )
        return T.autograd.grad((slope.double() ** 2).sum(), w)[0].float()

    return step


@habit
def chosen_inputs(T, new):
    a, b, c = (new(3).requires_grad_() for _ in range(3))
    seed = new(3)

    def step():
        middle = a * b
        y = middle.sin()
        found = T.autograd.grad(y, [middle, c], seed, retain_graph=True, allow_unused=True)
        zeros = T.autograd.grad(y.sum(), c, retain_graph=True, materialize_grads=True)
        T.autograd.backward([y, y.sum()], [seed, None], inputs=[a])
        return found, zeros, a.grad.clone(), b.grad, seed

    return step


@habit
def gradient_hooks(T, new):
    w, mask, seen = new(4).requires_grad_(), new(4), {}
    w.register_hook(lambda gradient: gradient * mask)
    w.register_hook(lambda gradient: gradient + 1).remove()

    def step():
        h = w.sin()
        early = h.exp()
        h.register_hook(lambda gradient: gradient.clamp(max=1.5))
        h.register_hook(lambda gradient: seen.update(h=gradient))
        part = early[1:]
        part.retain_grad()
        (part.square().sum() + h.sum() + (w * w).sum()).backward()
        return w.grad.clone(), seen["h"], part.grad

    return step


@habit
def gradients_of_what_is_no_leaf(T, new):
    w, other = new(4).requires_grad_(), new(4).requires_grad_()
    other.register_hook(lambda gradient: 1 / 0)

    def step():
        a, b = w * 2, w * T.ones(4, dtype=T.float64, device=w.device, requires_grad=True)
        a.retain_grad()
        a += 1
        b.data = b.data.sign()
        (a * b * other).sum().backward(inputs=[a, b, w])
        return a.grad, b.grad, w.grad.clone()

    return step


@habit
def module_hooks(T, new):
    model, x, seen = network(T, new, 3, 4, 2), new(5, 3), {}

    def keep(module, args, output):
        seen["hidden"] = output

    def watch(module, grad_input, grad_output):
        seen["backward"] = grad_input, grad_output
        return (grad_input[0] * 2,)

    model[0].register_forward_pre_hook(lambda module, args: args[0] * 2)
    model[1].register_forward_hook(keep)
    model[2].register_forward_hook(lambda module, args, output: output + 1, prepend=True)
    model[2].register_full_backward_hook(watch)
    model[3].register_forward_hook(lambda *_: 1 / 0).remove()

    def step():
        (model(x).sum() + seen["hidden"].square().sum()).backward()
        return state(model), seen["hidden"], seen["backward"]

    return step


@habit
def adversaries(T, new):
    maker, judge, noise = network(T, new, 2, 3), network(T, new, 3, 1), new(5, 2)
    makers, judges = (T.optim.SGD(m.parameters(), 0.1, 0.9) for m in (maker, judge))

    def step():
        fake = maker(noise)
        judges.zero_grad()
        judge(fake.detach()).mean().backward()
        judges.step()
        makers.zero_grad()
        (-judge(fake)).mean().backward()
        makers.step()
        return state(maker), state(judge)

    return step


@habit
def truncated_in_time(T, new):
    cell, xs, kept = network(T, new, 3, 3), new(4, 2, 3), {"h": new(2, 3)}
    opt = T.optim.SGD(cell.parameters(), 0.1)

    def closure():
        opt.zero_grad()
        h = kept["h"]
        for x in xs:
            h = cell(h + x)
        kept["h"], loss = h.detach(), h.sum()
        loss.backward()
        return loss

    return lambda: (opt.step(closure), state(cell))


@habit
def batch_statistics(T, new):
    norm, w, x = T.nn.BatchNorm1d(3).double().to(new().device), new(3).requires_grad_(), new(6, 3)

    def step():
        (norm.train()(x * w).sin().sum() + norm(x + w).exp().sum()).backward()
        return state(norm), w.grad.clone(), norm.running_var.clone(), norm.running_var.requires_grad

    return step


@habit
def scaled_loss(T, new):
    model, x = network(T, new, 3, 2).float(), new(5, 3).float()
    opt, scaler = T.optim.SGD(model.parameters(), 0.1), T.amp.GradScaler("cpu", growth_interval=2)

    def step():
        scaler.scale(model(x).sum()).backward()
        scaler.unscale_(opt)
        norm = T.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        return state(model), norm, scaler.scale(norm)

    return step


def results_of(name, library, wrap=lambda f: f, device="cpu"):
    rng = np.random.default_rng(0)

    def new(*shape):
        return library.tensor(rng.standard_normal(shape), device=device)

    step = wrap(HABITS[name](library, new))
    return leaves_of([step() for _ in range(3)])


def check(name, wrap, device="cpu"):
    found = results_of(name, eg, wrap, device)
    for ours, theirs in zip(found, results_of(name, torch), strict=True):
        if isinstance(theirs, torch.Tensor):
            assert ours.device == device
            assert_close(ours, theirs.detach())
        else:
            assert ours is theirs


WAYS = pytest.mark.parametrize("wrap", [lambda f: f, eg.jit], ids=["stepwise", "jit"])
