"""Ordinary code on a batch of sequences, and the check that one program serves all its shapes."""

import math

import numpy as np
from open_sizes import poisoned
from support import assert_close, counted

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.tracing.trees import leaves_of

RNG = np.random.default_rng(0)
WIDTH = 8
W, TABLE, FILTER, EXPERTS = (
    RNG.standard_normal(shape).astype("float32") / 3
    for shape in [(WIDTH, WIDTH), (64, WIDTH), (16, 2, 3, 3), (4, 64, 64)]
)
# The first is exact, and the second sets the ranges. The rest reach both of their ends.
SHAPES = [(3, 9), (4, 21), (2, 5), (7, 64), (5, 17), (8, 32)]


def attention(x, causal=False):
    b, t, _ = x.shape
    q = (x @ W).view(b, t, 2, -1).transpose(1, 2)
    y = F.scaled_dot_product_attention(q, q.tanh(), q, dropout_p=0.2, is_causal=causal)
    return y.transpose(1, 2).reshape(b, t, -1)


def masked_softmax(x):
    t = x.shape[1]
    scores = (x @ x.mT).masked_fill(eg.arange(t)[:, None] < eg.arange(t), -math.inf)
    return scores.softmax(-1) @ x


def next_token_loss(x):
    targets = x[:, 1:].argmax(-1)
    return F.cross_entropy((x[:, :-1] @ W).flatten(0, 1), targets.flatten())


def recurrence(x, reverse=False):
    def step(h, own):
        return (h := (own + h @ W).tanh()), h * eg.rand(h.shape)

    return eg.scan(step, x[:, 0], x.transpose(0, 1), reverse=reverse)


def linear_recurrence(x):
    def step(state, own):
        state = 0.9 * state + own[:, :, None] * own[:, None]
        return state, (state * own[:, None]).sum(-1)

    x = x.repeat(1, 1, 4)
    return eg.scan(step, eg.zeros(x.shape[0], 32, 32), x.transpose(0, 1))[1]


def image(x):
    y = F.conv2d(x.unflatten(2, (2, 4)).transpose(1, 2), FILTER, stride=2, padding=1)
    y = F.batch_norm(y, None, None, training=True).relu()
    return F.adaptive_avg_pool2d(F.interpolate(y, scale_factor=2), 1), F.max_pool2d(y, 3, 2, 1)


def graph(x):
    nodes, edges = x[:, 0], x[0]
    source, target = ((eg.arange(edges.shape[0]) * k) % nodes.shape[0] for k in (3, 5))
    messages = nodes[source] * edges
    return eg.compute(
        lambda n, d: eg.sum(lambda e: messages[e, d], where=lambda e: target[e] == n), nodes.shape
    )


def routed(x):
    rows = x.flatten(0, 1).repeat(1, 8)
    chosen, experts = rows[:, :4].argmax(-1), eg.tensor(EXPERTS)
    return eg.compute(lambda t, o: eg.sum(lambda d: rows[t, d] * experts[chosen[t], o, d]))


def written(x):
    y = x.clone()
    y[:, 1:] += x[:, :-1]
    y.flatten(0, 1)[::2] = 0
    return y


FORMS = {
    "attention": attention,
    "next token": next_token_loss,
    "mean": lambda x: (x.mean(1), x.var((0, 1)), x.sum(1) / x.shape[1], x.amax(1)),
    "positions": lambda x: x + eg.tensor(TABLE)[: x.shape[1]] * eg.arange(x.shape[1])[:, None],
    "cat": lambda x: eg.cat([x, x[:, :1], x.flip(1)], 1).softmax(1),
    "scan": recurrence,
    "image": image,
    "graph": graph,
    "draws": lambda x: (
        F.dropout(x, 0.3) + eg.randn(x.shape[0] * x.shape[1], 1).view(*x.shape[:2], 1)
    ),
    "causal": lambda x: attention(x, causal=True),
    "masked": masked_softmax,
    "scan back": lambda x: recurrence(x, reverse=True),
    "linear scan": linear_recurrence,
    "routed": routed,
    "writes": written,
    "last": lambda x: x[:, -1] * x[-1, x.shape[1] // 2],
    "strides": lambda x: x[:, ::2].sum(1) + x[:, 1::3].sum(1),
    "pad and roll": lambda x: F.pad(x, (0, 0, 2, 1)).roll(3, 1) * x.shape[1] ** -0.5,
    "reflected": lambda x: F.interpolate(F.pad(x.mT, (1, 1), "reflect"), scale_factor=1.5),
    "window": lambda x: eg.compute(lambda b, t, d: eg.sum(lambda k: x[b, t + k, d], 3)),
    "prefixes": lambda x: (x.cumsum(1), x.cos().prod(1)),
    "sort": lambda x: (x.sort(1).values, x.topk(2, 1).values),
    "flat": lambda x: x.transpose(0, 1).reshape(-1)[3:].square(),
    "einsum": lambda x: eg.einsum("bid,bjd,bje->bie", x, x.sin(), x),
    "chunks": lambda x: [part.sum(1) for part in x.chunk(2, 1)],
}


def with_gradient(form):
    def f(x):
        ys = leaves_of(form(x))
        return ys, eg.gradients(sum(y.sin().sum() for y in ys), [x])

    return f


def check(f, calls, device="cpu"):
    """Returns how many traces the calls after the second have taken."""
    function, traces = counted(f)
    for number, arrays in enumerate(calls):
        if number == 2:
            traces.clear()
        eg.manual_seed(number)
        with poisoned():
            found = function(*(eg.tensor(x, device=device) for x in arrays))
        eg.manual_seed(number)
        with eg.interpreted():
            expected = eg.jit(f)(*arrays)
        for a, b in zip(leaves_of(found), leaves_of(expected), strict=True):
            assert_close(a, b, 1e-4)
    return len(traces)
