"""Experts and graph attention, written plainly, each against an expert's rewrite in PyTorch."""

from dataclasses import dataclass

import numpy as np
from operators import Operator


@dataclass
class Indexed(Operator):
    """Its last inputs are `ids`, integer arrays that need no gradient."""

    ids: tuple = ()

    def __post_init__(self):
        self.constants = len(self.ids)

    def data(self):
        return [*super().data(), *self.ids]


def choices(tokens, experts, chosen):
    """Distinct experts for each token. Some are about twice as popular as others."""
    scores = np.random.default_rng(1).gumbel(size=(tokens, experts)) + np.linspace(0, 0.7, experts)
    return np.argsort(-scores, 1)[:, :chosen].copy()


def experts(eg, x, w, chosen):
    return eg.compute(lambda t, s, o: eg.sum(lambda d: x[t, d] * w[chosen[t, s], o, d]))


def sorted_rows(torch, x, chosen, experts):
    """The order that sorts the choices, the rows of `x` in that order, and how many each expert has."""
    order = chosen.flatten().argsort(stable=True)
    sizes = torch.bincount(chosen.flatten(), minlength=experts)
    return order, x.index_select(0, order // chosen.shape[1]), sizes


def experts_torch(torch, x, w, chosen):
    order, rows, sizes = sorted_rows(torch, x, chosen, len(w))
    y = torch._grouped_mm(rows, w.mT, offs=sizes.cumsum(0).int())
    return torch.empty_like(y).index_copy_(0, order, y).view(*chosen.shape, -1)


def swiglu_experts(eg, x, gates, w_gate, w_up, w_down, chosen):
    gate, up = experts(eg, x, w_gate, chosen), experts(eg, x, w_up, chosen)
    hidden = gate * eg.sigmoid(gate) * up
    return eg.compute(
        lambda t, d: eg.sum(lambda s, h: gates[t, s] * hidden[t, s, h] * w_down[chosen[t, s], d, h])
    )


def swiglu_experts_torch(torch, x, gates, w_gate, w_up, w_down, chosen):
    """A loop keeps each expert's activations in cache, and is no slower here than `_grouped_mm`."""
    order, rows, sizes = sorted_rows(torch, x, chosen, len(w_up))
    groups = rows.split(sizes.tolist())
    weights = zip(groups, w_gate.unbind(), w_up.unbind(), w_down.unbind(), strict=True)
    silu = torch.nn.functional.silu
    y = torch.cat([(silu(own @ g.T) * (own @ u.T)) @ d.T for own, g, u, d in weights])
    y = y * gates.flatten()[order, None]
    return torch.zeros_like(x).index_add_(0, order // chosen.shape[1], y)


def graph_attention(eg, x, sending, receiving, src, dst):
    def score(e, h):
        total = sending[src[e], h] + receiving[dst[e], h]
        return eg.where(total > 0, total, 0.2 * total)

    def output(n, h, f):
        total = eg.logsumexp(lambda e: scores[e, h], where=lambda e: dst[e] == n)
        return eg.sum(
            lambda e: eg.exp(scores[e, h] - total) * x[src[e], h, f], where=lambda e: dst[e] == n
        )

    scores = eg.compute(score)
    return eg.compute(output, x.shape)


def graph_attention_torch(torch, x, sending, receiving, src, dst):
    scores = sending.index_select(0, src) + receiving.index_select(0, dst)
    scores = torch.nn.functional.leaky_relu(scores, 0.2)
    peak = torch.zeros_like(sending).scatter_reduce_(
        0, dst[:, None].expand_as(scores), scores.detach(), "amax", include_self=False
    )
    weights = (scores - peak.index_select(0, dst)).exp()
    weights = weights / torch.zeros_like(sending).index_add_(0, dst, weights).index_select(0, dst)
    messages = (weights[..., None] * x.index_select(0, src)).flatten(1)
    return torch.zeros_like(x).flatten(1).index_add(0, dst, messages).view_as(x)


def routed(tokens, count, chosen, width, outputs):
    shapes, flops = (
        [(tokens, width), (count, outputs, width)],
        6 * tokens * chosen * width * outputs,
    )
    ids = (choices(tokens, count, chosen),)
    return Indexed(experts, experts_torch, shapes, (tokens, chosen, outputs), flops=flops, ids=ids)


def routed_swiglu(tokens, count, chosen, width, hidden):
    shapes = [
        (tokens, width),
        (tokens, chosen),
        *[(count, hidden, width)] * 2,
        (count, width, hidden),
    ]
    ids, flops = (choices(tokens, count, chosen),), 18 * tokens * chosen * width * hidden
    return Indexed(swiglu_experts, swiglu_experts_torch, shapes, shapes[0], flops=flops, ids=ids)


def graph(nodes, edges, heads, features):
    shapes = [(nodes, heads, features), (nodes, heads), (nodes, heads)]
    ids = tuple(np.random.default_rng(1).integers(nodes, size=(2, edges)))
    return Indexed(graph_attention, graph_attention_torch, shapes, shapes[0], ids=ids)


ROUTED = {
    "experts": routed(2048, 8, 2, 512, 1024),
    "swiglu_experts": routed_swiglu(2048, 64, 4, 256, 128),
    "graph_attention": graph(20_000, 200_000, 4, 16),
}
