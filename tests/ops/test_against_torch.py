"""Each case is written once, for `lib` = eingrad or PyTorch, and compared with its gradients."""

import numpy as np
import pytest
import torch
from support import check_against_torch

import eingrad as eg

IDS = np.array([[2, 0, 2], [4, 2, 1]])
LABELS = np.array([1, -100, 4, 0, 1, 3])
MASK = np.random.default_rng(0).random((5, 7)) > 0.3


def attention(**options):
    return lambda lib, *args: lib.nn.functional.scaled_dot_product_attention(*args, **options)


def convolution(rank, **options):
    return lambda lib, *args: getattr(lib.nn.functional, f"conv{rank}d")(*args, **options)


def cross_entropy(**options):
    return lambda lib, *args: lib.nn.functional.cross_entropy(*args, **options)


# A tuple stands for a standard normal array of that shape.
CASES = {
    "arithmetic": (lambda lib, a, b: (a + b) * (2 - a) / (b * b + 1) - -a, (3, 1, 5), (4, 5)),
    "alpha": (lambda lib, a, b: (lib.add(a, b, alpha=3), lib.sub(a, b, alpha=0.5)), (4,), ()),
    "powers": (lambda lib, a, b: (a**3, a.abs() ** b, 2**a, a.abs() ** -0.5, a**-2), (9,), (9,)),
    "functions": (
        lambda lib, x: (x.exp(), x.expm1(), x.tanh(), x.sigmoid(), x.erf(), x.sin(), x.cos()),
        (19,),
    ),
    "logarithms": (
        lambda lib, x: [
            f(x.abs()) for f in (lib.log, lib.log1p, lib.sqrt, lib.rsqrt, lib.reciprocal)
        ],
        (19,),
    ),
    "rounding": (
        lambda lib, x: [f(x * 3) for f in (lib.floor, lib.ceil, lib.round, lib.trunc, lib.sign)],
        (19,),
    ),
    "pairs": (
        lambda lib, a, b: (
            lib.maximum(a, b),
            lib.minimum(a, b),
            lib.atan2(a, b),
            lib.logaddexp(a, b),
            a % b,
        ),
        (11,),
        (11,),
    ),
    "comparisons": (
        lambda lib, a, b: (a < b, a >= b, (a > 0) & ~(b <= 0) | (a == b), (a > 0) ^ (b != 0)),
        (11,),
        (11,),
    ),
    "choices": (
        lambda lib, a, m: (
            lib.where(m, a, 0.5),
            a.masked_fill(m, -2),
            a.clamp(-0.5, 1),
            a.tril(1),
            a.triu(),
        ),
        (5, 7),
        MASK,
    ),
    "integers": (
        lambda lib, a: (
            a // -2,
            a % 3,
            a / 2,
            a**2,
            a << 2,
            ~a,
            lib.div(-a, 3, rounding_mode="trunc"),
            a.sum(),
        ),
        IDS,
    ),
    "sums": (
        lambda lib, x: (
            x.sum(),
            x.sum((0, -1)),
            x.mean(1, keepdim=True),
            x.prod(2),
            x.logsumexp(1),
        ),
        (3, 4, 5),
    ),
    "extremes": (
        lambda lib, x: (
            x.max(),
            *x.max(1),
            *x.min(0, True),
            x.amax((0, 2)),
            x.argmax(),
            x.argmin(2),
        ),
        (3, 4, 5),
    ),
    "spread": (lambda lib, x: (x.var(), x.std(1, keepdim=True), x.var(0, correction=0)), (6, 5)),
    "logic": (lambda lib, m: (m.any(), m.all(1), m.sum(0)), MASK),
    "softmax": (lambda lib, x: (x.softmax(0), x.softmax(-1), x.log_softmax(1)), (3, 20, 9)),
    "matmul": (lambda lib, a, b, v: (a @ b, a @ v, v @ b, v @ v), (2, 1, 5, 6), (3, 6, 7), (6,)),
    "views": (
        lambda lib, x: (
            x.permute(2, 0, 1).reshape(5, -1),
            x.mT.flatten(1),
            x.unsqueeze(1).expand(-1, 2, -1, -1),
            x.view(6, 10).t(),
        ),
        (3, 4, 5),
    ),
    "slices": (
        lambda lib, x: (
            x[1],
            x[:, 1:3, ::2],
            x[..., None, -1],
            x[2:1],
            *x.chunk(3, 2),
            *x.unbind(0),
        ),
        (3, 4, 5),
    ),
    "index tensors": (
        lambda lib, x, i: (x[i], x[:, i], x[i, :, i - 3], x[:, [0, 2], [1, 1]]),
        (5, 5, 5),
        IDS,
    ),
    "joins": (
        lambda lib, a, b: (lib.cat([a, b, a], 1), lib.stack([a, a * 2], -1), a.flip(0, 1)),
        (3, 2),
        (3, 9),
    ),
    "linear": (lambda lib, *args: lib.nn.functional.linear(*args), (2, 5, 9), (7, 9), (7,)),
    "activations": (
        lambda lib, x: [
            getattr(lib.nn.functional, f)(x * 3) for f in ("relu", "gelu", "silu", "softplus")
        ],
        (40,),
    ),
    "layer_norm": (
        lambda lib, x, w, b: lib.nn.functional.layer_norm(x, (4, 5), w, b),
        (3, 4, 5),
        (4, 5),
        (4, 5),
    ),
    "rms_norm": (lambda lib, x, w: lib.nn.functional.rms_norm(x, (33,), w), (6, 33), (33,)),
    "embedding": (lambda lib, i, w: lib.nn.functional.embedding(i, w, padding_idx=1), IDS, (5, 9)),
    "conv1d": (convolution(1, stride=3, padding=2, dilation=2), (4, 23), (6, 4, 3), (6,)),
    "conv2d": (convolution(2, padding=1), (2, 5, 16, 16), (8, 5, 3, 3), (8,)),
    "conv2d, odd sizes": (convolution(2, padding="same"), (3, 9, 7, 14), (13, 9, 3, 5)),
    "conv2d, strided groups": (
        convolution(2, stride=(2, 3), padding=(1, 0), groups=2),
        (2, 8, 11, 20),
        (12, 4, 3, 2),
    ),
    "conv2d, depthwise": (convolution(2, padding=1, groups=4), (2, 4, 9, 18), (4, 1, 3, 3)),
    "conv3d": (convolution(3, stride=2), (1, 2, 5, 6, 7), (4, 2, 2, 3, 2), (4,)),
    "mse": (lambda lib, a, b: lib.nn.functional.mse_loss(a, b), (3, 4), (3, 4)),
    "cross entropy": (cross_entropy(), (6, 5), LABELS),
    "cross entropy, smoothed": (
        cross_entropy(label_smoothing=0.2, reduction="sum"),
        (6, 5),
        LABELS,
    ),
    "cross entropy, weighted": (
        lambda lib, x, t: cross_entropy(label_smoothing=0.1)(lib, x, t, lib.arange(1.0, 6.0)),
        (6, 5),
        LABELS,
    ),
    "cross entropy, per position": (cross_entropy(reduction="none"), (2, 5, 3), IDS),
    "cross entropy, soft": (
        lambda lib, x, t: cross_entropy()(lib, x, t.softmax(1)),
        (6, 5),
        (6, 5),
    ),
    "attention": (attention(scale=0.3), (2, 5, 4), (2, 7, 4), (2, 7, 3)),
    "attention, causal": (attention(is_causal=True), (2, 3, 37, 8), (2, 3, 41, 8), (2, 3, 41, 20)),
    "attention, unseen keys": (attention(is_causal=True), (1, 8, 16), (1, 40, 16), (1, 40, 16)),
    "attention, masked": (attention(), (2, 5, 4), (2, 7, 4), (2, 7, 3), MASK),
    "attention, biased": (attention(), (2, 5, 4), (1, 7, 4), (1, 7, 3), (5, 7)),
    "attention, grouped": (attention(enable_gqa=True), (1, 4, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, normal):
    f, *inputs = CASES[name]
    arrays = [normal(*x) if isinstance(x, tuple) else x for x in inputs]
    check_against_torch(lambda *args: f(eg, *args), lambda *args: f(torch, *args), *arrays)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(3, 4), (4, 5)]),
        ("ii->i", [(4, 4)]),
        ("ii", [(4, 4)]),
        ("i,j->ij", [(3,), (4,)]),
        ("ij->", [(3, 4)]),
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 6)]),
        ("bhqd,bkhd->bhqk", [(2, 3, 5, 4), (2, 6, 3, 4)]),
        ("ab,bc,cd,d->a", [(3, 4), (4, 5), (5, 6), (6,)]),
        ("a...b,b->...a", [(2, 3, 4), (4,)]),
    ],
)
def test_einsum(equation, shapes, normal):
    arrays = [normal(*shape) for shape in shapes]
    check_against_torch(
        lambda *x: eg.einsum(equation, *x), lambda *x: torch.einsum(equation, *x), *arrays
    )


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: x + eg.ones(2), eg.ShapeError),
        (lambda x: x @ x, eg.ShapeError),
        (lambda x: x @ x.T.double(), eg.DTypeError),
        (lambda x: x.view(5, -1), eg.ShapeError),
        (lambda x: x.sum(2), eg.BoundsError),
        (lambda x: x[3], eg.BoundsError),
        (lambda x: x[0, 0, 0], eg.BoundsError),
        (lambda x: x[eg.tensor([0.5])], eg.DTypeError),
        (lambda x: x.long().add_(0.5), eg.DTypeError),
        (lambda x: eg.cat([x, x.T]), eg.ShapeError),
        (lambda x: eg.einsum("ij,ij->k", x, x), eg.ArgumentError),
        (lambda x: eg.einsum("ij,ji", x, x), eg.ShapeError),
        (lambda x: eg.nn.functional.dropout(x, 1.5), eg.ArgumentError),
        (lambda x: x.to("cuda"), eg.DeviceError),
    ],
)
def test_mistakes(call, error):
    with pytest.raises(error):
        call(eg.ones(3, 4))
