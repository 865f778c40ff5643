"""Programs that between them reach every schedule family, at sizes that no tile divides."""

import masked
import numpy as np
import operators
import recurrences
import routed

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.codegen.backends import backend_for
from eingrad.schedules.records import Variant

IDS = np.random.default_rng(0).integers(11, size=(40, 9))
MASK = np.random.default_rng(0).random((70, 45)) > 0.4
CASES = {
    "linear": (lambda x, w, b: F.gelu(F.linear(x, w, b)), (3, 47, 530), (77, 530), (77,)),
    "batched": (eg.matmul, (5, 33, 40), (5, 40, 150)),
    "few outputs": (eg.matmul, (5, 4000), (4000, 9)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), (2, 60, 6, 10), (7, 60, 3, 3)),
    "strided convolution": (lambda x, w: F.conv1d(x, w, stride=2), (2, 9, 301), (12, 9, 5)),
    "few rows": (F.linear, (3, 530), (301, 530), (301,)),
    "few rows, by columns": (eg.matmul, (3, 530), (530, 301)),
    "few rows of chosen matrices": (
        lambda x, w, ids: eg.compute(
            lambda g, r, o: eg.sum(lambda d: x[g, r, d] * w[ids[g], o, d])
        ),
        (4, 2, 70),
        (3, 300, 70),
        np.array([2, 0, 0, 1]),
    ),
    "one row": (F.linear, (530,), (301, 530)),
    "deep": (lambda a, b: (a.t() @ b).tanh(), (2111, 45), (2111, 50)),
    "distant operands": (F.linear, (70, 1210), (260, 1210)),
    "windows moved first": (lambda w: w.permute(2, 3, 1, 0).sin(), (37, 45, 3, 3)),
    "a few large images": (
        lambda x, w: F.silu(F.conv2d(x.tanh(), w, padding=1, groups=32)).sum((0, 2, 3)),
        (3, 32, 20, 21),
        (32, 1, 3, 3),
    ),
    "transposes": (lambda x, y: x.permute(2, 0, 1) * y, (3, 37, 70), (70, 3, 37)),
    "parts": (lambda x, y: eg.cat([x, y.exp(), x], 1).roll(7, 1), (50, 37), (50, 70)),
    "channels last": (
        lambda x, w, v: F.conv2d(F.max_pool2d(F.conv2d(x, w, padding=1), 3, 2), v, None, 2, 1),
        (2, 7, 19, 14),
        (35, 7, 3, 3),
        (70, 35, 3, 3),
    ),
    "depthwise": (lambda x, w: F.conv2d(x, w, None, 2, 2, 1, 21), (3, 21, 13, 10), (21, 1, 5, 5)),
    "few channels out": (
        lambda x, w: F.conv2d(x, w, padding=2),
        (2, 9, 11, 37),
        (3, 9, 5, 5),
    ),
    "channels that never mix": (
        lambda a, b: eg.einsum("ikc,jkc->ijc", a, b),
        (23, 19, 37),
        (14, 19, 37),
    ),
    "norm": (lambda x, w, b: F.layer_norm(x, (131,), w, b), (3, 101, 131), (131,), (131,)),
    "column softmax": (lambda x: x.softmax(0), (150, 333)),
    "causal": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), *[(3, 139, 20)] * 3),
    "windowed": (lambda *x: operators.alibi_capped_window(eg, *x, 37), *[(1, 1, 290, 12)] * 3),
    "shared keys": (
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        (3, 256, 8),
        *[(1, 256, 8)] * 2,
    ),
    "masked": (
        lambda a, b, m: eg.compute(
            lambda i, d: eg.sum(lambda j: a[i, j] * b[j, d], where=lambda j: m[i, j])
        ),
        (70, 45),
        (45, 50),
        MASK,
    ),
    "documents": (
        lambda *x: masked.documents(eg, *x),
        *[(1, 2, 277, 12)] * 3,
        masked.document_ids(277, 4),
    ),
    "block-sparse weights": (
        lambda x, w, m: eg.compute(
            lambda t, o: eg.sum(lambda k: x[t, k] * w[o, k], where=lambda k: m[o // 32, k // 16])
        ),
        (21, 710),
        (140, 710),
        MASK[:5],
    ),
    "max-plus": (lambda a, b: operators.max_plus(eg, a, b), (45, 200), (200, 37)),
    "selective scan": (
        lambda u, dt, b, c, a: recurrences.selective(eg, u, dt.abs(), b, c, -a.abs()),
        *[(1, 19, 1100)] * 2,
        *[(1, 19, 16)] * 2,
        (1100, 16),
    ),
    "gated": (
        lambda q, k, v, g: recurrences.gated(eg, q, k, v, -g.abs()),
        *[(1, 35, 3, 48)] * 3,
        (1, 35, 3),
    ),
    "lstm": (
        lambda x, u, w: recurrences.lstm(eg, x, u / 4, w / 4, None, None),
        (5, 13, 20),
        (200, 20),
        (200, 50),
    ),
    "experts": (
        lambda *x: routed.experts(eg, *x),
        (290, 25),
        (3, 83, 25),
        routed.choices(290, 3, 2),
    ),
    "embedding": (lambda table, ids: F.embedding(ids, table), (11, 300), IDS),
    "chosen columns": (lambda x, ids: x[:, ids], (21, 11), IDS),
    "sampled image": (F.grid_sample, (3, 11, 7, 9), (3, 6, 5, 2)),
}


def program_of(case, normal):
    f, *inputs = case

    @eg.jit
    def both(*args):
        y = f(*args)
        return y, eg.gradients(y, [x for x in args if x.is_floating_point()], y.detach().sin())

    return both, [normal(*x) / 2 if isinstance(x, tuple) else x for x in inputs]


def sampled(kernel, machine, rng):
    options = backend_for(machine).search_space(kernel, {})
    return Variant(tuple((name, rng.choice(values)) for name, values in options.items()))
