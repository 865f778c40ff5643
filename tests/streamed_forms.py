"""Seeded attention and losses in many spellings, and a way to stream them at sizes that a test can afford."""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
from support import assert_close

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.codegen.backends import backend_for
from eingrad.runtime.building import build, plan_for
from eingrad.runtime.device import DeviceArray
from eingrad.schedules.records import Variant

SCORES = ("dot", "capped", "alibi", "l1", "bias", "two products")
MASKS = ("none", "causal", "strict", "window", "documents", "lengths", "table")
SPELLINGS = ("after", "before", "guarded", "scaled", "sink", "logsumexp")
SPELLINGS += ("softmax", "low softmax", "log_softmax")
TILE_SIZES = ("block", "stretch", "strip")
LOSSES = ("plain", "smoothed", "weighted", "soft", "own", "shifted", "z-loss")


@dataclass(frozen=True)
class Attention:
    score: str = "dot"
    mask: str = "causal"
    spelling: str = "after"
    dropout: bool = False
    group: int = 1
    heads: int = 2
    queries: int = 70
    keys: int = 150
    width: int = 8

    @classmethod
    def drawn(cls, rng):
        group = rng.choice([1, 1, 2])
        kinds = [rng.choice(options) for options in (SCORES, MASKS, SPELLINGS)]
        sizes = rng.choice([(70, 150), (128, 128), (131, 67), (33, 200)])
        return cls(*kinds, rng.random() < 0.2, group, group * rng.choice([1, 2]), *sizes)

    def inputs(self, rng):
        shared = (self.heads // self.group, self.keys, self.width)
        shapes = (self.heads, self.queries, self.width), shared, shared
        ids = np.sort(rng.integers(4, size=max(self.queries, self.keys)))
        table = rng.random((self.queries, self.keys)) < 0.5
        table[3], table[5, :100] = False, False
        return [*(rng.standard_normal(shape) for shape in shapes), ids, table]

    def __call__(self, q, k, v, ids, table):
        rows, pairs = (self.heads, self.queries), (self.heads, self.queries, self.keys)

        def score(h, i, j):
            if self.score == "l1":
                return -eg.sum(lambda d: abs(q[h, i, d] - k[h // self.group, j, d]))
            dot = eg.sum(lambda d: q[h, i, d] * k[h // self.group, j, d]) * 0.7
            if self.score == "two products":
                return dot + eg.sum(lambda d: q[h, i, d] * v[h // self.group, j, d])
            bias = {"alibi": 0.1 * (h + 1) * (j - i), "bias": k[0, j, 0] * q[h, i, 1]}
            return 3 * eg.tanh(dot / 3) if self.score == "capped" else dot + bias.get(self.score, 0)

        def visible(i, j):
            return {
                "none": j >= 0,
                "causal": j <= i,
                "strict": j < i - 2,
                "window": (j <= i + 70) & (j > i - 9),
                "documents": (j <= i) & (ids[i] == ids[j]),
                "lengths": j < 40 * ids[i],
                "table": table[i, j],
            }[self.mask]

        def over(reducer, i, term):
            return reducer(term, self.keys, where=lambda j: visible(i, j))

        def mixed(weight):
            weights = F.dropout(eg.compute(weight, pairs), 0.3 * self.dropout)

            def element(h, i, d):
                return over(eg.sum, i, lambda j: weights[h, i, j] * v[h // self.group, j, d])

            return eg.compute(element, (*rows, self.width))

        s = eg.compute(score, pairs)
        if "softmax" in self.spelling:
            low = -1e4 if self.spelling == "low softmax" else -math.inf
            filled = eg.compute(lambda h, i, j: eg.where(visible(i, j), s[h, i, j], low), pairs)
            p = filled.log_softmax(-1).exp() if "log" in self.spelling else filled.softmax(-1)
            return F.dropout(p, 0.3 * self.dropout) @ v.repeat_interleave(self.group, 0)
        if self.spelling == "logsumexp":
            total = eg.compute(lambda h, i: over(eg.logsumexp, i, lambda j: s[h, i, j]), rows)
            return mixed(lambda h, i, j: eg.exp(s[h, i, j] - total[h, i]))
        peak = eg.compute(lambda h, i: over(eg.max, i, lambda j: s[h, i, j]), rows)
        if self.spelling == "guarded":
            peak = eg.where(peak == -math.inf, 0, peak).detach()
        if self.spelling == "sink":
            peak = eg.maximum(peak, q[:, :, 0])
        rate = 0.3 if self.spelling == "scaled" else 1
        w = eg.compute(lambda h, i, j: eg.exp((s[h, i, j] - peak[h, i]) * rate))
        total = eg.compute(lambda h, i: over(eg.sum, i, lambda j: w[h, i, j]), rows)
        if self.spelling == "before":
            return mixed(lambda h, i, j: w[h, i, j] / total[h, i])
        if self.spelling == "guarded":
            total = eg.where(total == 0, 1, total)
        if self.spelling == "sink":
            total = total + (q[:, :, 0] - peak).exp()
        return mixed(lambda h, i, j: w[h, i, j]) / total[:, :, None]


@dataclass(frozen=True)
class Loss:
    kind: str = "plain"
    batch: int = 3
    length: int = 30
    classes: int = 150
    width: int = 12

    @classmethod
    def drawn(cls, rng):
        return cls(rng.choice(LOSSES), *rng.choice([(3, 30, 150), (1, 128, 128), (2, 100, 70)]))

    def inputs(self, rng):
        shapes = (self.batch, self.length, self.width), (self.classes, self.width), (self.classes,)
        targets = rng.integers(self.classes, size=(self.batch, self.length))
        if self.kind in ("plain", "smoothed", "weighted"):
            targets[0, 2] = -100
        return [*(rng.standard_normal(shape) for shape in shapes), targets]

    def __call__(self, x, w, bias, targets):
        logits = F.linear(x, w, bias)
        if self.kind == "own":
            return -logits.log_softmax(-1).gather(-1, targets[..., None]).mean()
        if self.kind == "shifted":
            return F.cross_entropy(logits[:, :-1].transpose(1, 2), targets[:, 1:])
        logits, targets = logits.flatten(0, 1), targets.flatten()
        if self.kind == "soft":
            return F.cross_entropy(logits, F.one_hot(targets, self.classes).to(x.dtype) * 0.9)
        weight = bias.detach().abs() if self.kind == "weighted" else None
        smoothing = 0.1 * (self.kind == "smoothed")
        loss = F.cross_entropy(logits, targets, weight, label_smoothing=smoothing)
        return loss + 0.01 * logits.logsumexp(-1).square().mean() if self.kind == "z-loss" else loss


def generated(seed):
    """A form, the order up to which to differentiate it, and its inputs."""
    rng = random.Random(seed)
    form = (Attention if seed % 4 else Loss).drawn(rng)
    return form, rng.choice([0, 1, 1, 1, 2]), form.inputs(np.random.default_rng(seed))


def derivatives(f, order, device="cpu", dtype="float64"):
    """A jit function that gives `f`, and its gradients up to an order."""

    @eg.jit
    def results(*args):
        args = [(x.to(dtype) if x.is_floating_point() else x).to(device) for x in args]
        floats = [x for x in args if x.is_floating_point()]
        found = last = [f(*args)]
        for _ in range(order):
            last = eg.gradients(last, floats, [(y.detach() + 1).sin() for y in last])
            found = [*found, *last]
        return found

    return results


@contextmanager
def always_streaming(machine):
    backend = backend_for(machine)
    limits = replace(
        backend.limits, streamed_row=32, streamed_band_row=32, least_rows=1, stored_bytes=0
    )
    with mock.patch.object(type(backend), "limits", limits):
        yield


def check_streamed(f, arrays, seed=None, tolerance=None):
    """Compare with the interpreter, in tiles that are smaller than the data, and return the plan.

    With a seed, the streamed kernels' other choices are sampled.
    """
    traced, arguments = f.specialize(tuple(arrays), {})
    inputs, device, rng = traced.input_arrays(arguments), traced.device, random.Random(seed)
    eg.manual_seed(0)
    with eg.interpreted():
        expected = traced.runner.run(inputs)
    with always_streaming(device.machine):
        plan = plan_for(traced.computation, device.machine, {})

    def variant(kernel):
        options = backend_for(device.machine).search_space(kernel, {})
        sizes = {n: min(v) for n, v in options.items() if n.split(".")[-1] in TILE_SIZES}
        others = {name: rng.choice(values) for name, values in options.items() if seed is not None}
        return Variant(tuple((others | sizes).items()))

    variants = {kernel.key: variant(kernel) for kernel in plan.kernels if kernel.is_streamed}
    outputs = [DeviceArray.empty(x.shape, x.dtype, device) for x in expected]
    eg.manual_seed(0)
    traced.runner.launch(build(plan, device, variants), traced.input_arrays(arguments), outputs)
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_close(actual.read(), wanted.read(), tolerance)
    return plan


def sweeps(plan):
    return sum(kernel.is_streamed for kernel in plan.kernels)


def largest_stored(plan):
    return max(value.size for kernel in plan.kernels for value in kernel.outputs)
