"""Seeded generators of products with routed operands, and of reductions over segments."""

import math
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from instruction_sets import targets
from support import assert_close, is_float

import eingrad as eg
from eingrad.graph.passes.routing import count_sort, grouping


@contextmanager
def sorting_always():
    """Sort at any size, and in blocks so short that a few rows need several levels of them."""
    least = {f"_LEAST_{name}": 0 for name in ("ROWS_PER_GROUP", "OPERAND_SIZE", "SIDE", "WORK")}
    with mock.patch.multiple(grouping, **least), mock.patch.object(count_sort, "_BLOCK", 4):
        yield


def to_order(order, forward, gradients):
    """The function that gives `forward`'s result, its gradients, and those of their squares."""

    def results(dy, *inputs):
        floats = list(filter(is_float, inputs))
        found = [forward(*inputs)]
        found += gradients([found[0]], floats, [dy]) if order else []
        if order > 1:
            found += gradients(found[1:], floats, [g.detach() for g in found[1:]])
        return found

    return results


class Experts:
    """One or two layers of experts, in one of their many spellings."""

    def __init__(self, seed):
        rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.seed, self.order = seed, rng.choice([0, 1, 1, 1, 2])
        self.dtype = rng.choice(["float32"] * 3 + ["float64", "bfloat16"])
        self.tokens = rng.choice([(rng.randint(5, 90),), (rng.randint(2, 4), rng.randint(3, 20))])
        self.slots = rng.choice([(), (1,), (2,), (3,)])
        self.experts, self.hidden = rng.randint(2, 7), rng.choice([5, 16, 37, 70])
        self.width = rng.choice([4, 9, 32, 33] + [530] * (self.hidden < 20))
        self.layout = rng.choice(["od", "do", "stacked", "pair"])
        self.spelling = rng.choice(["notation"] * 4 + ["einsum", "matmul", "distance", "max"])
        self.ids = rng.choice(["even", "even", "one", "few", "dropped"])
        self.gate = rng.choice([None, "first", "last", "after"])
        self.has_second_layer = rng.random() < 0.5
        self.has_faults = self.order < 2 and rng.random() < 0.3
        if self.spelling in ("einsum", "matmul"):
            self.layout = self.layout if self.layout == "do" else "od"
            self.ids = self.ids.replace("dropped", "few")
        if self.spelling in ("distance", "max"):
            self.dtype, self.has_faults = self.dtype.replace("bfloat16", "float32"), False

    def __repr__(self):
        return f"Experts({ {k: v for k, v in vars(self).items() if k != 'numbers'} })"

    def inputs(self):
        count, rows = self.experts, (*self.tokens, *self.slots)
        least, stop = {"one": (1, 2), "few": (count // 2, count), "dropped": (-1, count)}.get(
            self.ids, (0, count)
        )
        shapes = [(*self.tokens, self.width), rows]
        shapes += [self.weight_shape(self.hidden, self.width)]
        shapes += [self.weight_shape(self.width, self.hidden)] * self.has_second_layer
        x, gates, *weights = (self.numbers.normal(size=s) / math.sqrt(s[-1]) for s in shapes)
        if self.has_faults:  # in item 0, which the rows of padding repeat, and in expert 0
            x.flat[0] = np.inf
            weights[0].flat[0] = np.nan
        chosen = self.numbers.integers(least, stop, rows).astype(["int64", "int32"][self.seed % 2])
        return chosen, *(a.astype(eg.DType(self.dtype).numpy) for a in (x, gates, *weights))

    def weight_shape(self, outputs, depth):
        count = self.experts
        return {
            "od": (count, outputs, depth),
            "do": (count, depth, outputs),
            "stacked": (count * outputs, depth),
            "pair": (2, (count + 1) // 2, outputs, depth),
        }[self.layout]

    def layer(self, x, w, chosen, outputs, gates=None):
        """With `gates`, the slots are summed over."""
        rank, depth = len(self.tokens), x.shape[-1]
        if self.spelling in ("einsum", "matmul"):
            x = x[..., None, :] if x.ndim == chosen.ndim else x
            own = w[chosen] if self.layout == "od" else w[chosen].transpose(-1, -2)
            if self.spelling == "einsum":
                y = eg.einsum("...d,...od->...o", x, own)
            else:
                y = (own @ x[..., None])[..., 0]
            y = y if gates is None else y * gates[..., None]
            return y.sum(rank) if gates is not None and self.slots else y

        def term(row, o, d):
            e, own = chosen[row].to("int64"), x[*row[: x.ndim - 1], d]
            subscripts = {
                "do": (e, d, o),
                "stacked": (e * outputs + o, d),
                "pair": (e % 2, e // 2, o, d),
            }
            weight = w[subscripts.get(self.layout, (e, o, d))]
            if self.spelling != "notation":
                return abs(own - weight) if self.spelling == "distance" else own + weight
            if gates is None or self.gate == "after":
                return own * weight
            return gates[row] * own * weight if self.gate == "first" else own * weight * gates[row]

        def is_kept(row):
            return chosen[row] >= 0 if self.ids == "dropped" else True

        def one(*row, o):
            reduction = eg.max if self.spelling == "max" else eg.sum
            return eg.where(is_kept(row), reduction(lambda d: term(row, o, d), depth), 0)

        def mixed(*t, o):
            if self.gate == "after" or self.spelling != "notation":
                return eg.sum(lambda *s: gates[*t, *s] * one(*t, *s, o=o), self.slots)
            return eg.sum(
                lambda *s, d: term((*t, *s), o, d),
                (*self.slots, depth),
                where=lambda *s, d: is_kept((*t, *s)),
            )

        if gates is None:
            return eg.compute(one, (*chosen.shape, outputs))
        return eg.compute(mixed, (*self.tokens, outputs))

    def forward(self, chosen, x, gates, first, second=None):
        gates = gates if self.gate else None
        if second is None:
            return self.layer(x, first, chosen, self.hidden, gates)
        hidden = self.layer(x, first, chosen, self.hidden)
        return self.layer(hidden * eg.sigmoid(hidden), second, chosen, self.width, gates)

    def check(self, device="cpu"):
        """Compare with the interpreter, which runs the plain form."""
        inputs, results = self.inputs(), to_order(self.order, self.forward, eg.gradients)
        f = eg.jit(lambda *args: results(*(x.to(device) for x in args)))
        with eg.interpreted():
            shape = eg.jit(self.forward)(*inputs).shape
            dy = self.numbers.normal(size=shape).astype(inputs[1].dtype)
            expected = f(dy, *inputs)
        tolerance = {"float32": 1e-4, "bfloat16": 4e-2}.get(self.dtype)
        with sorting_always():
            assert "rows are sorted" in eg.explain(f, dy, *inputs).rewrites, self
            contexts = targets(device, self.seed)
            with contexts[self.seed % len(contexts)]:
                for actual, wanted in zip(f(dy, *inputs), expected, strict=True):
                    actual, wanted = (np.asarray(a.to("cpu"), np.float64) for a in (actual, wanted))
                    # An infinite factor that is taken out of a sum can give inf in place of NaN.
                    actual, wanted = (np.where(np.isinf(a), np.nan, a) for a in (actual, wanted))
                    assert_close(actual, wanted, tolerance or 1e-10)


class Segments:
    """A reduction over each node's edges. PyTorch does the same, node by node."""

    def __init__(self, seed):
        rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.seed, self.order = seed, rng.choice([1, 1, 2])
        self.kind = ["sum", "max", "min", "mean", "logsumexp", "softmax"][seed % 6]
        self.nodes, self.edges = rng.randint(8, 20), rng.choice([2, 7, 45, 45, 1400])
        self.features = rng.choice([(), (3,), (37,), (2, 5)])
        self.term = rng.choice(["edge", "message", "difference", "dot"])
        self.condition = rng.choice([None, None, "position", "mask", "node"])
        self.dtype = rng.choice(["float32", "float64"])
        self.ids = rng.choice(["int64", "int32", "int8"])
        self.fault = rng.choice([None, None, np.nan, -np.inf]) if self.order < 2 else None
        if self.fault and self.term == "message" and self.kind in ("max", "min"):
            self.fault = np.nan  # PyTorch multiplies a loser's zero by its infinite factor
        if self.kind == "softmax" and self.edges < self.nodes and self.order == 2:
            self.dtype = "float64"  # with an edge for each node, results are zero but for rounding

    def __repr__(self):
        return f"Segments({ {k: v for k, v in vars(self).items() if k != 'numbers'} })"

    def inputs(self):
        numbers, nodes, edges = self.numbers, self.nodes, self.edges
        # Few distinct values make ties. Some ids name no node, and some nodes have no edge.
        x, a = (numbers.integers(-4, 5, (n, *self.features)) / 4 for n in (nodes, edges))
        a.flat[0] = self.fault or a.flat[0]
        q = numbers.integers(-2, 3, (nodes, 3)) / 2
        dst = numbers.choice([-1, nodes, 100, *range(2, nodes)], edges).astype(self.ids)
        ids = [dst, numbers.integers(nodes, size=edges), numbers.random(edges) < 0.7]
        return [array.astype(self.dtype) for array in (x, a, q)] + ids

    def value(self, dot, x, a, q, src, n, e, f):
        if self.term == "dot":
            return a[e, *f] + dot(n, src[e])
        if self.term == "difference":
            return a[e, *f] + x[src[e], *f] - x[n, *f]
        return a[e, *f] * x[src[e], *f] if self.term == "message" else a[e, *f]

    def counts(self, dst, src, mask, n, e):
        further = {"position": e % 3 != 1, "mask": mask[e], "node": src[e] != n}
        return (dst[e] == n) & further.get(self.condition, True)

    def ours(self, x, a, q, dst, src, mask):
        def element(n, *f):
            def value(e):
                return self.value(
                    lambda i, j: eg.sum(lambda k: q[i, k] * q[j, k]), x, a, q, src, n, e, f
                )

            def counts(e):
                return self.counts(dst, src, mask, n, e)

            if self.kind != "softmax":
                return getattr(eg, self.kind)(value, where=counts)
            total = eg.logsumexp(value, where=counts)
            return eg.sum(lambda e: eg.exp(value(e) - total) * x[src[e], *f], where=counts)

        return eg.compute(element, x.shape)

    def theirs(self, x, a, q, dst, src, mask):
        def dot(i, j):
            return (q[i] * q[j]).sum(-1).view(-1, *[1] * len(self.features))

        rows, every = [], torch.arange(self.edges)
        for n in range(self.nodes):
            e = every[self.counts(dst, src, mask, n, every)]
            terms = self.value(dot, x, a, q, src, n, e, ())
            if not len(e):
                empty = {"max": -np.inf, "logsumexp": -np.inf, "min": np.inf, "mean": np.nan}
                rows.append(torch.full_like(x[0], empty.get(self.kind, 0)))
            elif self.kind == "softmax":
                rows.append(((terms - terms.logsumexp(0)).exp() * x[src[e]]).sum(0))
            else:
                name = {"max": "amax", "min": "amin"}.get(self.kind, self.kind)
                rows.append(getattr(terms, name)(0))
        return torch.stack(rows)

    def check(self, device="cpu"):
        inputs = self.inputs()
        inputs.insert(0, self.numbers.normal(size=inputs[0].shape).astype(self.dtype))
        theirs = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in inputs[:4]]
        theirs += map(torch.tensor, inputs[4:])
        expected = to_order(self.order, self.theirs, torch_gradients)(*theirs)
        results = to_order(self.order, self.ours, eg.gradients)
        f = eg.jit(lambda *args: results(*(x.to(device) for x in args)))
        assert "scattered" in eg.explain(f, *inputs).rewrites, self
        contexts = targets(device, self.seed)
        for context in (eg.interpreted(), contexts[self.seed // 6 % len(contexts)]):
            with context:
                for actual, wanted in zip(f(*inputs), expected, strict=True):
                    assert_close(actual.to("cpu"), wanted.detach(), 1e-4)


def torch_gradients(outputs, inputs, cotangents):
    pairs = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return list(map(torch.zeros_like, inputs))
    ys, dys = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, inputs, dys, create_graph=True, materialize_grads=True)
