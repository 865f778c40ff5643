"""Recurrences written as a scan over tokens, each against the form that an expert writes in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from operators import Operator


@dataclass
class Recurrence(Operator):
    """`prepare` brings the random inputs into the range that a model gives them."""

    prepare: Callable = lambda *inputs: inputs

    def data(self):
        dy, *inputs = super().data()
        return [dy, *(x.astype(np.float32) for x in self.prepare(*inputs))]


def over_tokens(eg, step, state, *inputs):
    """Inputs and outputs are (batch, time, ...), as models have them."""
    return eg.scan(step, state, tuple(x.transpose(0, 1) for x in inputs))[1].transpose(0, 1)


def gated(eg, q, k, v, log_decay):
    """Gated linear attention. The decay is one number for each head, or one for each channel."""

    def step(state, token):
        q, k, v, log_decay = token
        decay = log_decay.exp().reshape(*q.shape[:2], -1, 1)
        state = decay * state + k[..., :, None] * v[..., None, :]
        return state, eg.einsum("bhi,bhij->bhj", q, state)

    batch, _, heads, width = q.shape
    return over_tokens(
        eg,
        step,
        eg.zeros(batch, heads, width, v.shape[-1], dtype=q.dtype.working),
        q,
        k,
        v,
        log_decay,
    )


def in_chunks(x, size):
    """From (batch, time, heads, ...) to (batch, heads, chunk, step, ...)."""
    return x.transpose(1, 2).unflatten(2, (-1, size))


def gated_torch(torch, q, k, v, log_decay):
    """Chunked, with the decays folded into the queries and keys, which overflows if they are strong."""
    size = 32 if log_decay.ndim == q.ndim else 64  # the fastest of 16 to 128
    q, k, v, log_decay = (
        in_chunks(x, size) for x in (q, k, v, log_decay.reshape(*q.shape[:3], -1))
    )
    so_far = log_decay.cumsum(3)
    whole = so_far[..., -1:, :]
    q = q * so_far.exp()
    within = (q @ (k * (-so_far).exp()).mT).tril() @ v
    added = (k * (whole - so_far).exp()).mT @ v
    states = [torch.zeros_like(added[:, :, 0])]
    for decay, term in list(zip(whole.exp().mT.unbind(2), added.unbind(2), strict=True))[:-1]:
        states.append(decay * states[-1] + term)
    return (within + q @ torch.stack(states, 2)).flatten(2, 3).transpose(1, 2)


def delta(eg, q, k, v, beta):
    def step(state, token):
        q, k, v, beta = token
        error = beta[..., None] * (v - eg.einsum("bhi,bhij->bhj", k, state))
        state = state + k[..., :, None] * error[..., None, :]
        return state, eg.einsum("bhi,bhij->bhj", q, state)

    batch, _, heads, width = q.shape
    return over_tokens(
        eg, step, eg.zeros(batch, heads, width, v.shape[-1], dtype=q.dtype.working), q, k, v, beta
    )


def delta_torch(torch, q, k, v, beta, size=32):
    """Chunked. A triangular solve finds what each token writes, apart from the entering state's part."""
    q, k, v, beta = (in_chunks(x, size) for x in (q, k, v, beta[..., None]))
    scaled = beta * k
    matrices = (scaled @ k.mT).float(), torch.cat([scaled, beta * v], -1).float()
    solved = torch.linalg.solve_triangular(*matrices, upper=False, unitriangular=True).to(k.dtype)
    w, u = solved.split([k.shape[-1], v.shape[-1]], -1)
    states, written = [k.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1])], []
    for chunk_w, chunk_u, chunk_k in zip(w.unbind(2), u.unbind(2), k.unbind(2), strict=True):
        written.append(chunk_u - chunk_w @ states[-1])
        states.append(states[-1] + chunk_k.mT @ written[-1])
    y = q @ torch.stack(states[:-1], 2) + (q @ k.mT).tril() @ torch.stack(written, 2)
    return y.flatten(2, 3).transpose(1, 2)


def selective_step(a):
    """Mamba's, the same in both libraries."""

    def step(state, token):
        u, dt, b, c = token
        state = (dt[..., None] * a).exp() * state + (dt * u)[..., None] * b[:, None]
        return state, (state * c[:, None]).sum(-1)

    return step


def selective(eg, u, dt, b, c, a):
    return over_tokens(
        eg, selective_step(a), eg.zeros(u.shape[0], *a.shape, dtype=u.dtype.working), u, dt, b, c
    )


def selective_torch(torch, u, dt, b, c, a):
    step, state, outputs = selective_step(a), u.new_zeros(u.shape[0], *a.shape), []
    for token in zip(*(x.unbind(1) for x in (u, dt, b, c)), strict=True):
        state, y = step(state, token)
        outputs.append(y)
    return torch.stack(outputs, 1)


def lstm(eg, x, *weights):
    from eingrad.ops.recurrent import Weights, recurrence

    zeros = eg.zeros(x.shape[1], weights[1].shape[1], dtype=x.dtype)
    return recurrence("lstm", x, (zeros, zeros), Weights(*weights))[1]


def lstm_torch(torch, x, *weights):
    """What `nn.LSTM` calls, which is oneDNN's fused layer."""
    zeros = x.new_zeros(1, x.shape[1], weights[1].shape[1])
    return torch.lstm(x, (zeros, zeros), weights, True, 1, 0.0, True, False, False)[0]


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gated_attention(shape, per_channel=True):
    def prepare(q, k, v, gate):
        return unit(q), unit(k), v, np.log(sigmoid(gate)) / 16

    shapes = [shape] * 3 + [shape if per_channel else shape[:3]]
    return Recurrence(gated, gated_torch, shapes, shape, prepare=prepare)


def delta_rule(shape):
    def prepare(q, k, v, beta):
        return unit(q), unit(k), v, sigmoid(beta)

    return Recurrence(delta, delta_torch, [shape] * 3 + [shape[:3]], shape, prepare=prepare)


def selective_scan(batch, steps, width, states):
    def prepare(u, dt, b, c, a):
        return u, sigmoid(dt) / 10, b, c, -np.exp(a)

    shapes = [(batch, steps, width)] * 2 + [(batch, steps, states)] * 2 + [(width, states)]
    return Recurrence(selective, selective_torch, shapes, shapes[0], prepare=prepare)


def lstm_layer(steps, batch, width):
    def prepare(x, *weights):
        return x, *(w / width**0.5 for w in weights)

    shapes = [(steps, batch, width)] + [(4 * width, width)] * 2 + [(4 * width,)] * 2
    flops = 6 * steps * batch * 8 * width**2
    return Recurrence(lstm, lstm_torch, shapes, shapes[0], flops=flops, prepare=prepare)


TOKENS = (2, 1024, 8, 64)
RECURRENCES = {
    "gated": gated_attention(TOKENS),
    "gated_scalar": gated_attention(TOKENS, per_channel=False),
    "delta": delta_rule(TOKENS),
    "mamba": selective_scan(4, 512, 512, 16),
    "lstm": lstm_layer(100, 32, 256),
}
