"""One record per operator: calls that must give PyTorch's results, and calls that must be refused.

`N(...)`, `P(...)` and `U(...)` stand for normal, positive and unit-interval arrays. A size of "n" is
tried with several values, 0 and 1 among them.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as TF

import eingrad as eg
from eingrad.tracing.trees import leaves_of, like


@dataclass
class Drawn:
    shape: tuple
    transform: object

    def array(self, rng, n):
        shape = [n if size == "n" else size for size in self.shape]
        return np.asarray(self.transform(rng.standard_normal(shape)), np.float32)


def N(*shape):
    return Drawn(shape, lambda x: x)


def P(*shape):
    return Drawn(shape, lambda x: np.abs(x) + 0.2)


def U(*shape):
    return Drawn(shape, lambda x: 1 / (1 + np.exp(-x)))


def wide(*shape):
    return Drawn(shape, lambda x: 4 * x)


class Call:
    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs


class Bad(Call):
    """Raises in both libraries."""


class Large(Call):
    """Too large for the interpreter: always compiled, and only in the slow suite."""


@dataclass
class Record:
    ours: object
    theirs: object
    calls: tuple


RECORDS = {}


def _find(library, name):
    for place in (library.nn.functional, library, library.Tensor, library.linalg, library.special):
        if hasattr(place, name):
            return getattr(place, name)
    raise AttributeError(name)


def record(names, *calls, ours=None, theirs=None):
    for name in names.split():
        RECORDS[name] = Record(ours or _find(eg, name), theirs or _find(torch, name), calls)


def method(name, f, *calls):
    """For code that runs on either library's tensors."""
    RECORDS[name] = Record(f, f, calls)


def program(name, f, *calls):
    """For code that is given the library first."""
    RECORDS[name] = Record(partial(f, eg), partial(f, torch), calls)


C = Call
IDS = np.array([[2, 0, 2], [4, 2, 1]])
LABELS = np.array([1, -100, 4, 0, 1, 3])
MASK = np.random.default_rng(0).random((5, 7)) > 0.3
TIES = np.float32([[1, 3, 3, math.nan, 1, -math.inf, 3, math.inf, 0], [2] * 9])
SPECIAL = np.float32([0, -0.0, 1, math.nan, math.inf, -math.inf])
PAIR, CLASHING = C(N("n", 1, 5), N(4, 5)), Bad(N(3), N(4))

# fmt: off
record("neg abs exp expm1 erf tanh sigmoid sin cos square sign clone", C(N("n", 19)), C(N()))
record("floor ceil round trunc", C(wide("n", 19)), C(np.float32([0.5, 1.5, 2.5, -0.5])))
record("log log1p sqrt rsqrt reciprocal", C(P("n", 19)))
record("isnan isinf isfinite logical_not", C(SPECIAL), C(IDS))
record("add sub rsub", PAIR, C(N(4), N(), alpha=3), C(IDS, 2.5), C(N(1, 3, 64, 32), N(1, 3, 64, 32)), CLASHING)
record("mul maximum minimum atan2 logaddexp lt le gt ge eq ne", PAIR, C(N(3), N()), CLASHING)
program("angle at the origin", lambda lib, y, x: lib.atan2(y, x), C(np.float32([0, 0, 1]), np.float32([0, 1, 0])))
record("div", PAIR, C(IDS, 2), C(-IDS, 3, rounding_mode="trunc"), C(wide(9), P(9), rounding_mode="floor"), Bad(IDS, 2, rounding_mode="up"))
record("floor_divide", C(IDS, -2), C(IDS - 3, IDS + 1), Bad(IDS, IDS))
record("remainder", C(wide("n", 9), P(9)), C(IDS - 3, -2))
record("pow", C(P("n", 9), N(9)), C(N(9), 3), C(N(9), -2), C(P(9), -0.5), C(2, N(9)), C(IDS, 2), C(IDS, IDS))
record("bitwise_and bitwise_or bitwise_xor", C(IDS, IDS[::-1].copy()), C(MASK, ~MASK[0]), Bad(N(3), N(3)))
record("bitwise_left_shift bitwise_right_shift", C(IDS - 2, IDS), C(IDS * 9, 2))
record("bitwise_not", C(IDS), C(MASK), Bad(N(3)))
record("logical_and logical_or logical_xor", C(MASK, MASK[0]), C(SPECIAL, SPECIAL[::-1].copy()))
record("where", C(MASK, N(5, 7), N(7)), C(MASK, N(5, 7), 0.5), Bad(N(3), N(3), N(3)))
record("clamp", C(N("n", 7), -0.5, 1), C(N(1, 3, 7, 7), -1, 1), C(N(7), max=0.1), C(N(7), N(7)), C(N(3, 19), N(19), N(19)), Bad(N(3)))
record("masked_fill", C(N(5, 7), MASK, -2), C(N(2, 5, 7), MASK[0], -math.inf))
record("lerp", C(N("n", 5), N(5), 0.3), C(N(5), N(5), U(5)))
record("tril triu", C(N("n", 5, 7)), C(N(5, 7), 1), C(MASK, -2), Bad(N(3)))
method("detach", lambda x: x.detach() * x, C(N("n", 3)))

record("sum mean", C(N("n", 4, 5), (0, -1)), C(N(3, 4)), C(N(3, 4), 1, keepdim=True), C(N()), Bad(N(3), 1), Bad(N(3, 4), (0, 0)),
       *(Large(N(32, 16, 45, 12), axis) for axis in range(4)))
record("prod logsumexp", C(N("n", 4, 5), 2), C(N(3, 40), 1, True))
record("amax amin", C(N("n", 4, 5), (1, 2)), C(TIES[1:], 1, True), Bad(N(3, 0), 1))
record("max min", C(N("n", 4, 5), 1), C(N(3, 4)), C(TIES[1:], 1, True), C(N(4), N(4)), Bad(N(0)))
record("argmax argmin", C(N("n", 4, 5), 2), C(N(3, 4)), C(TIES, 1, True))
record("any all", C(MASK, 1), C(MASK), C(N(0)), C(IDS, 0, True), C(IDS, ()))
record("var std", C(N("n", 5), 1), C(N(6, 5)), C(N(6, 5), False), C(np.float32([[1, 1], [1, 2]]), 1), C(N(4), correction=None), C(N(6, 5), 0, correction=0, keepdim=True),
       Large(N(3, 13, 41, 39), (1, 2, 3)), Large(N(3, 13, 41, 39), (2, 3), False, True), Bad(IDS))
record("norm", C(N("n", 5), 2, 1), C(N(3, 5)), C(np.zeros(3, "f")), C(np.float32([0, 2]), 0.5), *(C(N(3, 5), p, 0, True) for p in (1, 3, 0.5, math.inf, -math.inf)))
record("cumsum", C(N("n", 19), 1), C(N(300, 2), 0), C(MASK, 1), C(N(), 0), Bad(N(3), 1))
record("cumprod", C(N("n", 19), 1), C(np.float32([2, 0, 3, 0, 5]), 0))
record("softmax log_softmax", C(N("n", 20, 9), 1), C(N(1, 3, 7, 7), -1), C(N(3, 4), 0), Bad(IDS, 1))
method("chain of reductions", lambda x: x.mean((2, 3)).min(1).values.max(0, True).values.sum(), C(N(4, 5, 3, 2)), Large(N(32, 16, 45, 12)))

record("sort", C(N("n", 19)), C(N(37, 2), 0, True), C(N(1)), C(N(1000)), Bad(N(3), 1))
method("stable sort", lambda x, **options: x.sort(stable=True, **options).indices, C(TIES), C(TIES, descending=True), C(MASK, dim=0))
record("argsort", C(N("n", 19)), C(N(8, 3), 0, True))
record("topk", C(N("n", 19), 4), C(N(9, 3), 2, 0, False), C(N(4), 0), Bad(N(3), 4))
record("gather", C(N(2, 5), 1, IDS), C(N(5, 4), 0, IDS), Bad(N(2, 4), 1, IDS), Bad(N(5), 0, IDS))
record("index_select", C(N("n", 5), 1, IDS[0]), C(N(), 0, np.array([0])), C(N(3, 2), 0, np.array(1)), Bad(N(2), 0, IDS[0]))
record("scatter", C(N(5, 3), 0, IDS, N(2, 3)), C(N(2, 5), 1, IDS, 7.0), C(MASK, 0, IDS, ~MASK[:2, :3]), Bad(N(2, 3), 1, IDS, 1.0))
record("scatter_add", C(N(2, 5), 1, IDS, N(2, 3)), Bad(N(2, 3), 1, IDS, N(2, 3)))
record("one_hot", C(IDS, 6), Bad(IDS, 3))

record("matmul", C(N("n", 1, 5, 6), N(3, 6, 7)), C(N(5, 6), N(6)), C(N(6), N(2, 6, 3)), C(N(6), N(6)), C(N(3, 4, 5), N(3, 5, 6)), Bad(N(3, 4), N(3, 4)))
record("mm", C(N("n", 5), N(5, 6)), Bad(N(5), N(5, 6)))
record("bmm", C(N("n", 4, 5), N("n", 5, 6)), Bad(N(1, 4, 5), N(3, 5, 6)))
method("transposed bmm", lambda a, b: b.transpose(1, 2).bmm(a.transpose(1, 2)), C(N(3, 4, 5), N(3, 5, 6)))
record("dot", C(N("n"), N("n")), CLASHING)
record("outer", C(N("n"), N(4)))
record("addmm", C(N(6), N("n", 5), N(5, 6), beta=0.5, alpha=2), C(N(3, 3), N(3, 3), N(3, 3)), C(SPECIAL, N(2, 5), N(5, 6), beta=0))
record("baddbmm", C(N(4, 6), N("n", 4, 5), N("n", 5, 6), alpha=2))
record("linear", C(N("n", 5, 9), N(7, 9), N(7)), C(N(1, 10), N(100, 10)), C(N(9), N(7, 9)), Bad(N(2, 8), N(7, 9)))
record("einsum", C("bhqd,bkhd->bhqk", N("n", 3, 5, 4), N("n", 6, 3, 4)), C("ij,jk", N(3, 4), N(4, 5)), C("ii->i", N(4, 4)), C("ii", N(4, 4)),
       C("ij->", N(3, 4)), C("...ij,...jk->...ik", N(2, 1, 3, 4), N(5, 4, 6)), C("ab,bc,cd,d->a", N(3, 4), N(4, 5), N(5, 6), N(6)),
       C("a...b,b->...a", N(2, 3, 4), N(4)), Bad("ij,ij->k", N(3, 4), N(3, 4)), Bad("ij,ji", N(3, 4), N(3, 4)))

record("view reshape", C(N("n", 4, 3), (-1, 6)), C(N(5, 4, 3), (3, 5, 4)), C(N(1), ()), Bad(N(3, 4), (5, -1)))
record("flatten", C(N("n", 4, 3), 1), C(N(2, 4, 3)), C(N()), Bad(N(2, 3), 1, 0))
record("unflatten", C(N("n", 12), 1, (3, -1)), Bad(N(12), 0, (5, 2)))
record("permute", C(N("n", 5, 7), (2, 0, 1)), Bad(N(2, 3), (0, 0)))
record("transpose", C(N("n", 5, 7), 0, -1), Bad(N(2, 3), 0, 2))
record("t", C(N("n", 5)), Bad(N(2, 3, 4)))
record("squeeze", C(N(1, "n", 1)), C(N(1, 3, 1), 0), C(N(1, 3), 1), C(N(1, 2), ()))
record("unsqueeze", C(N("n", 3), 1), C(N(1, 3), -1), Bad(N(3), 2))
record("expand", C(N("n", 1, 2), (4, -1, 3, 2)), Bad(N(2), (3,)))
method("broadcast add", lambda x, c: (x + c.expand(1, 3, 2), x[..., 0].unsqueeze(2) + c.unsqueeze(0)), C(N(1, 3, 2), N(3, 1)))
record("narrow", C(N("n", 7), 1, 2, 3), C(N(7), 0, -3, 2), C(N(7), 0, np.array(1), 2), C(N(7), 0, np.array(-3), 2), Bad(N(3), 0, 2, 2))
record("split", C(N("n", 4, 10, 9), 4, 3), C(N(1, 4, 10, 9), 3, 3), C(N(1, 4, 10, 9), [2, 3, 5], 2), Bad(N(5), [2, 2]))
record("chunk", C(N("n", 7), 3, 1), Bad(N(3), 0))
record("unbind", C(N("n", 3), 1))
record("flip", C(N("n", 3), (0, 1)))
record("roll", C(N("n", 5), (1, -7), (0, 1)), C(N(3, 4), 5))
record("cat", C([N("n", 2), N("n", 9), N("n", 1)], 1), C([N(1, 3, 7, 7)] * 2, 1), C([IDS, N(1, 3)]), Bad([N(2, 3), N(3, 2)]))
record("stack", C([N("n", 2), N("n", 2)], -1), C([N(1, 3, 7, 7)] * 2, 1), Bad([N(2), N(3)]))
program("split and stack", lambda lib, x: lib.stack(x.split(2, 1), 2), C(N("n", 8, 2, 3)))
record("repeat", C(N("n", 3), (2, 1)), *(C(N(2, 3), r) for r in [(1, 2), (2, 3), (1, 3, 1), (2, 1, 1), (2, 2, 2), (2, 1, 1, 2), (1, 2, 3, 1)]), Bad(N(2, 3), (2,)))
record("tile", C(N("n", 3), (2,)))
record("repeat_interleave", C(N("n", 3), 2, 1), C(N(2, 3), 3), C(N(3, 2), np.array([2, 0, 3]), 0, output_size=5), Bad(N(3), -1))
method("slices", lambda x: (x[1], x[:, 1:3, ::2], x[..., None, -1], x[2:1], x[1:][:, :-1:2][0, 1:, -3:]), C(N(3, 4, 5)), Large(N(4, 64, 64, 64)), Bad(N(1, 4, 5)))
method("index tensors", lambda x, i: (x[i], x[:, i], x[i, :, i - 3], x[:, [1, 4, 3, 2], [2, 3, 1, 1]]), C(N(5, 10, 10), IDS), Bad(N(3, 10, 10), IDS))
method("assignment", lambda x, v: (y := x.clone(), y.__setitem__((slice(None), [0, 2]), v), y[1:].mul_(2))[0], C(N(3, 4), N(3, 2)), Bad(N(3, 4), N(3, 3)))
method("in place", lambda x: (x * 1).sub_(0.5).abs_().sub_(1).relu_(), C(N("n", 3, 64, 32)))

record("pad", C(N("n", 3, 7, 9), (3, 0, 2, 1), value=3.5), C(N(1, 3, 11, 22, 33), (5, 7, 3, 0, 2, 1), value=1.7), C(N(5, 5), (-1, 2, 1, -2)), C(N(1, 1, 4), (-1, 1), "circular"),
       *(C(N(1, 3, 7, 7), (1, 1, 2, 0), mode) for mode in ("reflect", "replicate", "circular")), Bad(N(1, 2, 3), (3, 0), "reflect"), Bad(N(3), (1,)))
program("padded permute", lambda lib, x, rank: lib.nn.functional.pad(x.transpose(1, -1), (1, 1) * rank), C(N(1, 13, 7, 9), 2), C(N(1, 3, 11, 22, 33), 3))
record("dilate", C(N(2, 3), (3, 2)), theirs=lambda x, steps: torch.kron(x.contiguous(), TF.pad(x.new_ones(1, 1), (0, 1, 0, 2)))[:-2, :-1])
record("sequence_mask", C(N(2, 3, 4), IDS, 0.1), theirs=lambda x, n, value: x.masked_fill(torch.arange(x.shape[-1]) >= n[..., None], value))
record("masked_softmax", C(N(3, 2, 4), IDS[0]), theirs=lambda x, n: x.masked_fill(torch.arange(x.shape[-1]) >= n[:, None, None], -1e6).softmax(-1))

record("relu relu6 elu selu silu mish hardtanh hardsigmoid hardswish softsign logsigmoid softplus leaky_relu gelu", C(wide("n", 3, 7, 7)))
RECORDS["hardsigmoid"].theirs = lambda x: TF.relu6(x + 3) / 6  # its own gradient is a float32 sixth
RECORDS["gelu"].calls += C(wide(1, 3, 24, 24), approximate="tanh"), Bad(N(3), approximate="fast")
RECORDS["softplus"].calls += C(wide(40), 2, 5),
RECORDS["leaky_relu"].calls += C(N(40), 0.2),
record("prelu", C(N("n", 3, 11, 13), N(3)), C(N(1, 3, 11, 13), N(1)), Bad(N(2, 3), N(2)))
record("glu", C(N("n", 6)), Bad(N(2, 5)))
record("dropout dropout2d", C(N("n", 3, 2, 2), 0.5, False), C(N(2, 3, 2, 2), 1.0), Bad(N(2, 3, 2, 2), 1.5))

record("conv1d", C(N("n", 4, 23), N(6, 4, 3), N(6), 3, 2, 2), C(N(4, 9), N(6, 2, 3), groups=2), Bad(N(1, 3, 9), N(6, 4, 3)), Bad(N(1, 4, 2), N(6, 4, 3)))
record("conv2d", C(N("n", 5, 16, 16), N(8, 5, 3, 3), N(8), padding=1), C(N(3, 9, 7, 14), N(13, 9, 3, 5), padding="same"),
       C(N(2, 8, 11, 20), N(12, 4, 3, 2), None, (2, 3), (1, 0), 1, 2), C(N(2, 4, 9, 18), N(4, 1, 3, 3), padding=1, groups=4),
       C(N(2, 3, 32, 64), N(6, 3, 3, 3), N(6), 2, 1), C(N(2, 3, 32, 64), N(6, 3, 3, 3), None, 2, 1))
record("conv3d", C(N("n", 2, 5, 6, 7), N(4, 2, 2, 3, 2), N(4), 2))
record("conv_transpose1d", C(N("n", 4, 7), N(4, 3, 3), N(6), 2, 1, 1, 2), C(N(4, 7), N(4, 3, 2), None, 1, 0, 2, 1, 3), Bad(N(1, 4, 7), N(4, 3, 3), None, 2, 0, 2))
record("conv_transpose2d", C(N("n", 8, 5, 6), N(8, 3, 3, 5), N(3), 2, 1, 1), Large(N(1, 8, 32, 64), N(8, 3, 3, 5), N(3), 2, 1, 1), C(N(1, 3, 64, 130), N(3, 2, 2, 1)))
record("conv_transpose3d", C(N("n", 2, 3, 4, 3), N(2, 3, 2, 3, 2), None, (1, 2, 3)))
record("max_pool1d avg_pool1d", C(N("n", 3, 20), 3, 2, 1), C(N(2, 5), 2, 2, 1, ceil_mode=True), C(N(2, 5), 2, ceil_mode=True), Bad(N(2, 5), 2, 2, 2), Bad(N(2, 2), 3))
record("max_pool2d avg_pool2d", C(N("n", 3, 9, 12), 3, 2, 1), C(N(2, 7, 8), (2, 3), ceil_mode=True), Large(N(1, 23, 54, 96), 3, 2, 1))
record("max_pool3d avg_pool3d", C(N("n", 2, 5, 6, 7), 3, 2, 1), Large(N(1, 14, 23, 54, 96), 3, 2, 1))
RECORDS["max_pool2d"].calls += C(N(2, 9, 9), 2, 1, 1, 2, return_indices=True), C(np.ones((1, 4, 4), "f"), 2, 1)
RECORDS["avg_pool2d"].calls += C(N(2, 8, 8), 3, 2, 1, True, False), C(N(2, 8, 8), 2, divisor_override=3)
record("adaptive_max_pool1d adaptive_avg_pool1d", C(N("n", 3, 10), 4), C(N(2, 3), 7))
record("adaptive_max_pool2d adaptive_avg_pool2d", C(N("n", 4, 10, 9), (5, 7)), C(N(1, 64, 10, 9), (None, 7)), C(N(2, 5, 5), 1), Bad(N(5, 5), 2))
record("adaptive_max_pool3d adaptive_avg_pool3d", C(N("n", 2, 8, 9, 10), (7, 8, 9)), Large(N(1, 64, 8, 9, 10), (7, 8, 9)), C(N(1, 64, 8, 9, 10), (7, None, 8)))
record("interpolate", C(N("n", 2, 5, 7), (8, 3), mode="bilinear"), C(N(1, 1, 2, 2), scale_factor=2), C(N(1, 1, 2, 2), (4, 4)), C(N(1, 2, 7), 5), C(N(1, 2, 7), scale_factor=1.7),
       C(N(1, 2, 7), 12, mode="nearest-exact"), C(N(1, 2, 7), 3, mode="area"), C(N(1, 1, 3), 1, mode="linear", align_corners=True),
       C(N(1, 2, 7), scale_factor=1.7, mode="linear", recompute_scale_factor=True), C(N(1, 2, 3, 4, 5), scale_factor=1.5, mode="trilinear"),
       *(C(N(1, 2, 5, 6), (9, 4), mode="bicubic", align_corners=a) for a in (True, False)),
       *(C(N(1, 128, 20, 20), mode="bilinear", align_corners=a, **how) for a in (True, False) for how in ({"size": 40}, {"scale_factor": 2})),
       *(Large(N(1, 128, 20, 20, 20), mode="trilinear", **how) for how in ({"size": 40}, {"scale_factor": 2})), Bad(N(1, 1, 3)), Bad(N(1, 1, 3), 5, mode="bilinear"))
program("scale factors just above a whole number", lambda lib, x, *how: lib.nn.functional.interpolate(x, None, *how),
        C(N("n", 2, 6, 11), 1.1, "bilinear"), C(N(1, 2, 6, 11), 1.1), C(N(1, 2, 6, 30), 2.05))
record("grid_sample", *(C(N("n", 3, 5, 7), N("n", *grid, 2), mode, padding, a) for mode, grid in (("bilinear", (5, 10)), ("nearest", (6, 7)))
       for padding in ("reflection", "zeros", "border") for a in (False, True)), C(N(1, 2, 3, 4, 5), N(1, 2, 3, 2, 3), align_corners=False), Bad(N(1, 3, 5, 7), N(1, 5, 5, 3)))
# PyTorch gets the shapes of these two wrong for an empty input.
record("pixel_shuffle", C(N(2, 18, 5, 7), 3), C(N(1, 9, 24, 24), 3), Bad(N(1, 8, 2, 2), 3))
record("pixel_unshuffle", C(N(3, 2, 4, 6), 2), Bad(N(1, 2, 4, 5), 2))

BAGS = np.array([1, 0, 3, 1, 4])
record("embedding", C(IDS, N(5, 9), padding_idx=1), C(IDS[:0], N(5, 9)), Bad(IDS, N(3, 9)))
record("embedding_bag", *(C(BAGS, N(5, 4), np.array([0, 2, 2]), mode=mode, padding_idx=p) for mode in ("max", "sum", "mean") for p in (None, 1)),
       C(BAGS, N(5, 4), np.zeros(5, int), mode="sum"), C(IDS, N(5, 4)), C(BAGS, N(5, 4), np.array([0, 1, 5]), mode="sum", per_sample_weights=N(5), include_last_offset=True),
       Bad(BAGS, N(5, 4)), Bad(IDS, N(3, 4)))
record("layer_norm", C(N("n", 5, 10), (10,), N(10), N(10)), C(N(3, 3, 14, 32), (3, 14, 32)), Bad(N(3, 4), (3,)))
record("rms_norm", C(N("n", 33), (33,), N(33)), C(N(2, 3, 4), (3, 4), eps=0.1))
record("batch_norm", C(N("n", 3, 14, 32), None, None, N(3), N(3), True), C(N(5, 3), None, None, training=True), Bad(N(1, 3), None, None, training=True), Bad(N(2, 3), None, None))
record("instance_norm", C(N("n", 3, 7, 7), None, None, N(3), N(3)), C(N(3, 3, 7)), Bad(N(2, 3, 1)))
record("group_norm", C(N("n", 6, 5), 2, N(6), N(6)), C(N(3, 8), 2), Bad(N(2, 5, 3), 2))
record("local_response_norm", C(N("n", 3, 5, 7), 5), C(N(2, 7, 3), 2, 0.5, 0.6, 2), Bad(N(2, 3), 2))
record("normalize", C(N("n", 32, 1, 1)), C(N(3, 4), 1, 0))


def iln(x, rho, gamma, beta):
    instance, layer = ((x - x.mean(axes, True)) / (x.var(axes, keepdim=True) + 1e-5).sqrt() for axes in ((2, 3), (1, 2, 3)))
    rho, gamma, beta = (p[..., None, None] for p in (rho, gamma, beta))
    return gamma * (rho * instance + (1 - rho) * layer) + beta


# Its channels differ. If they did not, the two norms would cancel in rho's gradient, and float32 would
# leave only three of its digits, in PyTorch too.
PICTURE = np.random.default_rng(0).normal(np.arange(7)[:, None, None], 1, (1, 7, 231, 343)).astype("f")
record("instance_layer_norm", C(N(2, 7, 5, 6), U(7), N(7), N(7)), C(N(2, 7, 5, 6), U(7), N(2, 7), N(2, 7)),
       Large(PICTURE, U(7), N(7), N(7)), Large(PICTURE, U(7), N(1, 7), N(1, 7)), theirs=iln)
record("scaled_dot_product_attention", C(N("n", 3, 37, 8), N("n", 3, 41, 8), N("n", 3, 41, 20), is_causal=True), C(N(1, 8, 16), N(1, 40, 16), N(1, 40, 16), is_causal=True),
       C(N(2, 5, 4), N(2, 7, 4), N(2, 7, 3), MASK, scale=0.3), C(N(2, 5, 4), N(1, 7, 4), N(1, 7, 3), N(5, 7)),
       C(N(1, 4, 5, 8), N(1, 2, 7, 8), N(1, 2, 7, 8), enable_gqa=True), Bad(N(5, 4), N(7, 3), N(7, 3)))

REDUCTIONS = ("mean", "sum", "none")
record("mse_loss l1_loss smooth_l1_loss huber_loss", *(C(N("n", 4), N("n", 4), reduction=r) for r in REDUCTIONS), Bad(N(3), N(3), reduction="max"))
RECORDS["smooth_l1_loss"].calls += C(N(9), N(9), beta=0.3), C(N(9), N(9), beta=0.0)
RECORDS["huber_loss"].calls += C(N(9), N(9), delta=0.3),
record("binary_cross_entropy", C(U("n", 4), U("n", 4), reduction="sum"), C(U(3, 4), U(3, 4)), C(np.float32([0, 1]), np.float32([0, 1]), reduction="none"), Bad(U(3), U(4)))
record("binary_cross_entropy_with_logits", C(wide("n", 5), U("n", 5), reduction="sum"), Bad(N(3), U(4)))
record("kl_div", C(N("n", 4), U("n", 4), reduction="sum"), C(N(3, 4), N(3, 4), reduction="batchmean", log_target=True))
record("cross_entropy nll_loss", *(C(N(6, 5), LABELS, reduction=r) for r in REDUCTIONS), C(N(2, 5, 3), IDS, ignore_index=2), C(N(5), np.array(2)), Bad(N(6, 3), LABELS), Bad(N(5, 5), LABELS))
RECORDS["cross_entropy"].calls += C(N(6, 5), LABELS, label_smoothing=0.2), C(N(6, 5), U(6, 5), label_smoothing=0.1)
record("masked_cross_entropy", C(N(6, 5), LABELS, np.array([1, 0, 1, 0, 1, 1])), C(N(6, 5), LABELS, np.zeros(6, int)),
       theirs=lambda x, t, mask: (TF.cross_entropy(x, t, reduction="none") * mask).sum() / mask.sum().clamp(min=1))


def weighted(lib, logits, labels):
    """Class weights are constants here, as PyTorch has no gradient for them."""
    F, weight = lib.nn.functional, lib.arange(1, 6).to(logits.dtype)
    targets = (logits > 0).to(logits.dtype)
    return (F.cross_entropy(logits, labels, weight, label_smoothing=0.1), F.nll_loss(logits, labels, weight),
            F.binary_cross_entropy(logits.sigmoid(), targets, weight), F.binary_cross_entropy_with_logits(logits, targets, weight, pos_weight=weight))


program("weighted losses", weighted, C(N(6, 5), LABELS))
for name, *args in [("zeros", 2, 3), ("ones", (2, 0)), ("full", (2,), 7), ("arange", 1, 2.2, 0.25), ("linspace", -1, 3, 7), ("eye", 2, 3)]:
    record(name, C(*args), C(*args, dtype=torch.float64))
record("zeros_like ones_like", C(IDS), C(MASK, dtype=torch.float16))
record("full_like", C(IDS, 2.5))

# The less used operators. Between edits only their first calls and their refusals run, interpreted.
_MUCH_USED = set(RECORDS)
record("tan atan sinh cosh asinh exp2 sinc deg2rad rad2deg erfc frac", C(N("n", 19)), C(N()), C(np.float32([0, -0.1, 0.1, 30, -30])))
record("asin acos atanh erfinv logit", C(U("n", 19)), C(np.float32([1e-3, 0.5, 0.999])))
record("log2 log10 lgamma digamma", C(P("n", 19)), C(np.float32([1, 2, 8, 1000, 1e-30])), C(IDS + 1))
RECORDS["lgamma"].calls += C(np.float32([-0.5, -2.3, -7.9])),
# Below about 10, PyTorch's slope has only nine digits, so the call that also runs in float64 is above.
RECORDS["digamma"].calls = C(Drawn(("n", 19), lambda x: 30 + x)), *RECORDS["lgamma"].calls
RECORDS["logit"].calls += C(N(19), 0.1),
record("acosh", C(Drawn(("n", 19), lambda x: 1.2 + x * x)), C(np.float32([1e9, 1e15])))
record("mvlgamma", C(Drawn(("n", 5), lambda x: 1.2 + x * x), 2), Bad(P(3), 0))
record("erfcx", C(N("n", 19)), C(np.float32([0, 5, 50])))
record("ndtr", C(N("n", 19)))
record("entr ndtri", C(U("n", 19)))
record("hypot logaddexp2 copysign fmax fmin", PAIR, CLASHING)
record("xlogy xlog1py true_divide fmod", C(wide("n", 5), P(5)), CLASHING)
RECORDS["fmod"].calls += C(IDS - 3, -2), C(wide(9), -1.5)
record("float_power", C(IDS, 2), C(IDS, IDS))
record("clamp_min clamp_max", C(N("n", 7), 0.1), C(N(3, 7), N(7)))
record("addcmul addcdiv", C(N("n", 5), N(5), P(5), value=0.3))
record("signbit isposinf isneginf", C(SPECIAL[[0, 1, 2, 4, 5]]), C(IDS - 2))
record("heaviside", C(IDS - 2, IDS))
record("nan_to_num", C(SPECIAL, 2.0, 3.0, -4.0), C(SPECIAL), C(IDS))
record("isclose", C(SPECIAL, SPECIAL + np.float32(1e-6)), C(SPECIAL, SPECIAL, equal_nan=True), C(IDS, IDS + 1, 0.3))
record("celu hardshrink softshrink", C(N("n", 19)), C(N(19), 0.3))
record("tanhshrink", C(wide("n", 19)))
record("threshold", C(N("n", 19), 0.2, -3.0))
record("softmin", C(N("n", 9), 1))
record("dropout1d", C(N("n", 3, 2), 0.5, False), C(N(3, 2), 1.0), Bad(N(3), 0.5))
record("dropout3d alpha_dropout", C(N("n", 3, 2, 2, 2), 0.5, False), C(N(2, 3, 2, 2, 2), 1.0, True), Bad(N(2, 3, 2, 2, 2), 1.5))

record("broadcast_to", C(N("n", 1), (2, -1, 3)), Bad(N(2), (3,)))
record("broadcast_tensors", PAIR, CLASHING)
record("meshgrid", C(N("n"), N(4), indexing="ij"), C([N(2), N(3), N()], indexing="xy"), Bad(N(2), indexing="ji"))
record("select", C(N("n", 4), 1, -1), Bad(N(3), 0, 3))
record("diagonal", C(N("n", 4, 5), 1, 2, 1), C(N(3, 4), -1), Bad(N(3, 3), 0, 1, 1))
record("sliding_windows", C(N("n", 9), 1, 4, 2), Bad(N(3), 0, 4, 1), ours=eg.Tensor.unfold, theirs=torch.Tensor.unfold)
record("movedim", C(N("n", 3, 4), (0, 2), (1, 0)), Bad(N(2, 3), (0, 0), (0, 1)))
record("ravel atleast_1d atleast_2d atleast_3d fliplr flipud", C(N("n", 3)))
record("reshape_as", C(N("n", 6), N("n", 2, 3)))
record("split_with_sizes", C(N("n", 5), [2, 3], 1))
record("tensor_split", C(N("n", 7), 3, 1), C(N(7), [2, 5, 9]), Bad(N(3), 0))
record("hsplit vsplit dsplit", C(N(4, 6, 2), 2), C(N(4, 6, 2), [1]), Bad(N(3, 3, 3), 2))
record("hstack vstack dstack column_stack", C([N("n", 3), N("n", 3)]), C([N(3), N(3)]))
record("block_diag", C(N("n", 2), N(3), N(2, 3)))
record("cartesian_prod", C(N("n"), N(2)))
record("diag diagflat diag_embed", C(N("n")), C(N(3, 4), 1), C(N(3), -2))
record("rot90", C(N("n", 3)), *(C(N(2, 3, 4), k, (2, 0)) for k in (0, 2, -1)))
record("new_zeros new_ones", C(IDS, (2, 3)), C(MASK, 2, dtype=torch.float16))
record("new_full", C(IDS, (2, 3), 7))
record("scalar_tensor", C(3))
record("logspace", C(-1, 2, 7), C(0, 4, 5, 2, dtype=torch.int64))
record("tril_indices triu_indices", C(4, 5), C(5, 3, -1), C(3, 3, 7), C(3, 3, -7), C(0, 3), C(3, 0), C(150, 70, 9), C(70, 150, -9), Bad(-1, 3))

record("select_scatter", C(N("n", 4), N("n"), 1, 2))
record("slice_scatter", C(N("n", 7), N("n", 2), 1, 1, 6, 3))
record("diagonal_scatter", C(N(4, 5), N(3), 2))
record("masked_scatter", C(N(5, 7), MASK, N(40)), C(N(2, 5, 3), MASK[:, :1], N(10, 3)), C(N(7), MASK, N(35)), Bad(N(5, 7), MASK, N(3)))
record("index_add", C(N("n", 5), 1, IDS[0], N("n", 3), alpha=2), C(N(5, 4), 0, IDS[1], N(3, 4)), Bad(N(2), 0, IDS[0], N(3)), Bad(N(5), 0, IDS[0], N(2)))
record("index_copy", C(N("n", 5), 1, IDS[1], N("n", 3)), Bad(N(2), 0, IDS[1], N(3)))
record("index_fill", C(N("n", 5), 1, IDS[0], 2.0))
record("index_put", C(N(5, 5, 2), (IDS[0], IDS[1]), N(3, 2), True), C(N(5, 2), (IDS[1],), N(2)), C(N(5, 7), (MASK,), N(), True))
record("put", C(N(2, 3), IDS, N(2, 3), True), C(N(2, 3), IDS[1], N(3)))
record("scatter_reduce", *(C(N(2, 5), 1, IDS, N(2, 3), how, include_self=s) for how in ("amax", "amin", "sum", "mean", "prod") for s in (False, True)),
       C(N(2, 5), 1, IDS, np.float32([[0, 2, -3], [0, 0, 5]]), "prod"), C(N(1, 3), 1, IDS[:1] * 0, np.float32([[0, 2, 0]]), "prod"), C(IDS, 1, IDS % 3, IDS - 3, "prod"),
       C(IDS, 1, IDS % 3, -IDS, "mean"), C(IDS, 1, IDS % 3, IDS - 1, "amin"), Bad(N(2, 5), 1, IDS, N(2, 3), "max3"), Bad(N(2, 3), 1, IDS, N(2, 3), "amax"))
record("index_reduce", *(C(N(5, 4), 0, IDS[0], N(3, 4), how, include_self=False) for how in ("mean", "amax", "prod")))
record("take", C(N(2, 3), IDS - 2), Bad(N(3), IDS))
record("take_along_dim", C(N(1, 5), IDS, 1), C(N(2, 3), IDS))
record("count_nonzero", C(MASK, 1), C(SPECIAL))
record("unravel_index", C(IDS, (2, 3)))
record("nonzero_static", C(MASK, size=40), C(SPECIAL, size=2), C(IDS, size=7, fill_value=9))
SORTED = np.float32([[-1, 0, 0, 0.5, 2], [-2, -1, 1, 1, 1]])
record("searchsorted", C(SORTED, N(2, "n")), *(C(SORTED[0], SPECIAL, right=r) for r in (False, True)), C(SORTED[1], 1.0, side="right", out_int32=True),
       C(SORTED[0, ::-1].copy(), N(9), sorter=np.arange(5)[::-1].copy()), C(SORTED[0, :0], N(3)), Bad(SORTED, N(3, 2)))
record("bucketize", C(N("n", 9), SORTED[0]), C(SPECIAL, SORTED[1], right=True))
record("isin", C(IDS, LABELS), C(SPECIAL, SPECIAL[2:], invert=True), C(IDS, 2), C(IDS, IDS[:0]))
record("histc", C(IDS.astype("f"), 5), C(SPECIAL, 4, -1, 1), Bad(SPECIAL))

record("aminmax", C(N("n", 5), dim=1), C(N(3, 4)))
record("var_mean std_mean", C(N("n", 5), 1), C(N(6, 5), 0, correction=0, keepdim=True))
record("nansum nanmean", C(N("n", 5), 1), C(SPECIAL[:4]))
record("sum_to_size", C(N("n", 4, 5), (4, 1)), Bad(N(3), (2,)))
record("msort", C(N(7, "n")))
record("median nanmedian", C(N("n", 6), 1), C(N(3, 5)), C(TIES[1]), C(TIES[:1, :4], 1, True), Bad(N(2, 0), 1))
record("quantile nanquantile", C(N(3, 9), 0.3, 1), C(N(4, 5), U(3)), *(C(N(9, 2), 0.3, 0, True, interpolation=i) for i in ("lower", "higher", "midpoint", "nearest")), Bad(N(3), 1.5))
record("cov corrcoef", C(N(3, 9)), Bad(N(2, 2, 2)))
record("cummax cummin", C(N("n", 19), 1), C(N(300, 2), 0), C(TIES[:, :3], 1), C(IDS, 1))
record("logcumsumexp", C(wide("n", 19), 1), C(N(300, 2), 0))
record("diff", C(N("n", 7), 2), C(N(3, 2), 1, 0, N(1, 2), N(2, 2)), C(MASK))
record("trapezoid cumulative_trapezoid", C(N("n", 7), N(7)), C(N(5, 3), dx=0.5, dim=0))

record("mv", C(N("n", 5), N(5)), Bad(N(5), N(5)))
record("vdot inner", C(N("n"), N("n")), CLASHING)
record("vecdot", C(N("n", 5), N(5)))
record("addmv", C(N("n"), N("n", 5), N(5), beta=0.5, alpha=2))
record("addr", C(N(4), N("n"), N(4), beta=0.5, alpha=2))
record("addbmm", C(N(6), N("n", 4, 5), N("n", 5, 6), alpha=2))
record("tensordot", C(N("n", 3, 4), N(3, 4, 2)), C(N(3, 4, 5), N(5, 2, 3), ([0, 2], [2, 0])), Bad(N(3, 4), N(4, 3)))
record("kron", C(N("n", 3), N(2, 2, 2)))
record("cross", C(N("n", 3), N(1, 3), 1), Bad(N(4), N(4), 0))
record("trace", C(N("n", 4)), Bad(N(3)))
record("bilinear", C(N("n", 3), N("n", 4), N(5, 3, 4), N(5)), Bad(N(2, 3), N(2, 4), N(5, 4, 3)))
record("multi_dot", C([N("n", 9), N(9, 2), N(2, 7), N(7)]), Bad([N(3, 3)]))
record("vander", C(N("n", 4), N=3), theirs=torch.linalg.vander)
record("vector_norm matrix_norm", C(N("n", 4, 5), 1, (2, 1)), C(N(3, 4)), C(N(3, 4), -math.inf, keepdim=True))
record("vector_or_matrix_norm", C(N("n", 4), None, 1), C(N(3, 4), 1), C(N(4), 3), ours=eg.linalg.norm, theirs=torch.linalg.norm)
record("renorm", C(N("n", 5), 2, 0, 2.0), Bad(N(3), 2, 0, 1.0))
record("dist pairwise_distance", C(N("n", 5), N(5)), C(N(3, 5), N(3, 5), 3))
record("cdist", C(N(2, "n", 5), N(4, 5)), *(C(N(3, 5), N(4, 5), p) for p in (1, 3, math.inf)), C(SORTED, SORTED), Bad(N(3, 5), N(3, 4)))
record("pdist", C(N(6, 5)), C(N(4, 5), 1))
record("cosine_similarity", C(N("n", 1, 5), N(4, 5), -1), C(N(4), N(3, 4)), C(np.zeros((1, 3), "f"), N(1, 3)))


def dominant(*shape):
    """Matrices whose diagonals keep them far from singular."""
    return Drawn(shape, lambda x: x / max(x.shape[-1], 1) ** 0.5 / 4 + np.eye(x.shape[-1]))


def shuffled(*shape):
    """Likewise, but they need pivoting."""
    return Drawn(shape, lambda x: np.roll(dominant().transform(x), 1, -2))


record("solve_triangular", C(dominant(2, "n", "n"), N("n", 3), upper=True), C(dominant(70, 70), N(2, 70, 5), upper=False), C(dominant(40, 40), N(3, 40), upper=True, left=False, unitriangular=True),
       Bad(N(3, 4), N(3, 2), upper=True), Bad(N(3, 3), N(4, 2), upper=True))
record("cholesky", C(Drawn((2, "n", "n"), lambda x: x @ x.mT / 20 + np.eye(x.shape[-1]))), C(Drawn((70, 70), lambda x: x @ x.T / 70 + np.eye(70)), upper=True), Bad(-np.eye(2, dtype="f")),
       theirs=torch.linalg.cholesky)
record("solve", C(shuffled(2, "n", "n"), N("n", 3)), C(shuffled(40, 40), N(40)), C(shuffled(4, 4), N(2, 4), left=False), Bad(np.ones((2, 2), "f"), N(2)), theirs=torch.linalg.solve)
record("inv slogdet", C(shuffled(2, "n", "n")), C(shuffled(4, 4)), Bad(N(2, 3)))
record("logdet", C(dominant(2, "n", "n")))
record("matrix_power", C(dominant("n", "n"), 5), C(dominant(2, 3, 3), -2), C(N(3, 3), 0))

record("unfold", C(N(2, 3, 7, 8), (2, 3), 2, 1, (2, 1)), C(N(3, 4, 4), 2), Bad(N(1, 1, 2, 2), 3))
record("fold", C(N(2, 12, 24), (7, 8), (2, 3), 2, 1, (2, 1)), C(N(4, 9), 4, 2), Bad(N(1, 4, 8), 4, 2))
record("channel_shuffle", C(N(2, 6, 5), 2), Bad(N(2, 5, 3), 2))
record("affine_grid", *(C(N(2, 2, 3), (2, 1, 4, 5), a) for a in (False, True)), C(N(1, 3, 4), (1, 1, 2, 3, 4), False), Bad(N(2, 3, 3), (2, 1, 4, 5), False))
for rank in 1, 2, 3:
    record(f"max_unpool{rank}d", C(N(1, 2, 3, *[1] * (rank - 1)), np.array([[0, 2, 5], [1, 3, 4]]).reshape(1, 2, 3, *[1] * (rank - 1)), 2))

SIGNS = np.array([1, -1, -1, 1, 1, -1])
record("soft_margin_loss hinge_embedding_loss", C(N(6), SIGNS), C(N(6), SIGNS, reduction="none"))
record("margin_ranking_loss", C(N(6), N(6), SIGNS, 0.3), Bad(N(2, 6), N(6), SIGNS))
record("cosine_embedding_loss", C(N(6, 4), N(6, 4), SIGNS, -0.3), Bad(N(6), N(6), SIGNS))
record("triplet_margin_loss", C(N(6, 4), N(6, 4), N(6, 4)), C(N(6, 4), N(6, 4), N(6, 4), 0.5, 1, swap=True, reduction="none"))
record("multilabel_soft_margin_loss poisson_nll_loss", C(N("n", 4), U("n", 4), reduction="sum"))
RECORDS["poisson_nll_loss"].calls += C(P(9), P(9), False, True),
record("multi_margin_loss", C(N(3, 5), IDS[1]), C(N(3, 5), IDS[1], 2, 0.5, reduction="none"), Bad(N(3, 3), IDS[1]))
record("multilabel_margin_loss", C(N(2, 3), np.array([[2, -1, 0], [1, 0, -1]])))
record("gaussian_nll_loss", C(N("n", 4), N("n", 4), P("n", 4), reduction="sum"), C(N(3, 4), N(3, 4), P(3), True, 0.5), Bad(N(3), N(3), -np.ones(3, "f")))
SPOKEN = np.array([[1, 1, 2], [3, 2, 0], [1, 2, 3]])
record("ctc_loss", C(N(8, 3, 4), SPOKEN, np.array([8, 5, 6]), np.array([3, 2, 0])), C(N(8, 3, 4), SPOKEN[:, :2].flatten(), (8, 2, 6), (1, 3, 2), reduction="none", zero_infinity=True),
       C(N(6, 4), SPOKEN[0], np.array(6), np.array(3), 3, "sum"), Bad(N(8, 3, 4), SPOKEN, (9, 8, 8), (3, 2, 3)), Bad(N(8, 3, 4), SPOKEN, (8, 8, 8), (4, 2, 3)))
LESS_USED = RECORDS.keys() - _MUCH_USED
# fmt: on


_BLANK = "an array"


def bound(record, call, n=3, dtype=None):
    """Ours and theirs as functions of the call's arrays, and those arrays."""
    rng, tree = np.random.default_rng(0), (call.args, call.kwargs)
    leaves = [x.array(rng, n) if isinstance(x, Drawn) else x for x in leaves_of(tree)]
    arrays = [torch.tensor(x) for x in leaves if isinstance(x, np.ndarray)]
    if dtype:
        arrays = [
            (x if dtype.is_floating_point else 3 * x).to(dtype) if x.is_floating_point() else x
            for x in arrays
        ]

    # A function that could reach the arrays would have to compare them at each call.
    blanks = like(tree, (_BLANK if isinstance(x, np.ndarray) else x for x in leaves))

    def with_arrays(f):
        def function(*given):
            remaining = iter(given)
            filled = (next(remaining) if x is _BLANK else x for x in leaves_of(blanks))
            args, kwargs = like(blanks, filled)
            return f(*args, **kwargs)

        return function

    return with_arrays(record.ours), with_arrays(record.theirs), arrays
