"""What `sweep.py` times: for each operator's record, and each layer, calls whose sizes are drawn.

A case is a function of `Sizes`. An operator that can be used in very different ways has several.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from operator_records import RECORDS, Call as C, Drawn, N, P, Record, U, dominant


class Sizes:
    """Draws shapes with about `points` elements. Half of the lengths are round, and half are any."""

    def __init__(self, rng, is_large):
        self.rng, self.is_large = rng, is_large
        self.points = self.between(*((1 << 20, 1 << 22) if is_large else (1 << 13, 1 << 16)))

    def between(self, least, most):
        length = round(math.exp(self.rng.uniform(math.log(least), math.log(most))))
        unit = 1 << max(length.bit_length() - 3, 0)
        return max(length // unit * unit, least) if self.rng.random() < 0.5 else length

    def scaled(self, small, large):
        return self.between(*(large if self.is_large else small))

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def rows(self, *row, points=None):
        """As many rows of this shape as make up the points."""
        return max((points or self.points) // math.prod(row), 1), *row

    def matrix(self):
        return self.rows(self.scaled((24, 300), (100, 4000)))

    def cube(self):
        return self.rows(self.scaled((8, 32), (32, 256)), self.scaled((16, 64), (32, 256)))

    def image(self, rank=2, channels=None):
        """A batch, with `rank` axes after the channels."""
        channels = channels or 4 * self.scaled((2, 8), (8, 48))
        side = self.scaled((64, 400), (200, 3500)) ** (1 / rank)
        sides = [max(round(side), 4)] * rank
        return max(self.rows(channels, *sides)[0], 2), channels, *sides

    def product(self):
        """Rows, columns and depth."""
        return [self.scaled((24, 160), (256, 2048)) for _ in range(3)]

    def ids(self, count, *shape):
        return self.rng.integers(count, size=shape)

    def mask(self, *shape):
        return self.rng.random(shape) > 0.3


@dataclass(eq=False)
class Case:
    kind: str
    name: str
    record: (
        Record | None
    )  # a layer has none: `call` gives its class's name, its arguments and a call
    call: Callable
    dtype: str = "float32"


CASES = []


def timed(kind, names, *calls, dtype="float32"):
    for name in names.split():
        CASES.extend(Case(kind, name, RECORDS[name], call, dtype) for call in calls)


def layer(kind, names, call):
    CASES.extend(Case(kind, name, None, call) for name in names.split())


def alike(*draws, **options):
    """A call with arrays of one shape."""
    return lambda s: C(*(draw(*shape) for shape in [s.matrix()] for draw in draws), **options)


def on_matrix(*rest, **options):
    return lambda s: C(N(*s.matrix()), *rest, **options)


def on_image(rank, *rest, **options):
    return lambda s: C(N(*s.image(rank)), *rest, **options)


def with_shape(shape_of, call):
    """`call(sizes, *shape)`, for a shape that one of the methods of `Sizes` draws."""
    return lambda s: call(s, *shape_of(s))


def convolution(rank, window, stride=1, channels=None, is_depthwise=False, is_transposed=False):
    def call(s):
        s.points //= 4
        batch, inputs, *sides = s.image(rank, channels)
        if channels:  # a stem
            batch, sides = s.between(2, 8), [4 * side for side in sides]
        outputs = inputs if is_depthwise else 4 * s.scaled((2, 8), (8, 48))
        pair = (inputs, outputs) if is_transposed else (outputs, 1 if is_depthwise else inputs)
        weight = N(*pair, *[window] * rank)
        groups = inputs if is_depthwise else 1
        return C(
            N(batch, inputs, *sides), weight, N(outputs), stride, (window - 1) // 2, groups=groups
        )

    return call


def attention(**options):
    def call(s):
        shape = (
            s.between(1, 4),
            s.between(2, 8),
            s.scaled((16, 80), (150, 1100)),
            s.choice(32, 48, 64, 80),
        )
        return C(N(*shape), N(*shape), N(*shape), **options)

    return call


def above_one(*shape):
    return Drawn(shape, lambda x: 1.2 + x * x)


def distinct(*shape):
    """For what PyTorch sorts unstably, so that a tie may get another's gradient."""
    return Drawn(shape, lambda x: x.argsort(None).reshape(shape))


def increasing(length):
    return np.linspace(-3, 3, length, dtype="f")


def few_rows(s):
    outputs, inputs = (s.scaled((128, 512), (1024, 4096)) for _ in range(2))
    return C(N(s.between(1, 8), inputs), N(outputs, inputs))


def bags(s):
    count, width = s.matrix()[0], s.scaled((16, 64), (32, 256))
    return C(s.ids(5000, count), N(5000, width), np.arange(0, count, 7), mode="mean")


def sequences(s, count):
    """For a transformer: its arguments, and `count` inputs."""
    heads = s.between(2, 8)
    width, shape = (
        heads * s.scaled((8, 24), (32, 80)),
        (s.between(2, 8), s.scaled((8, 32), (50, 250))),
    )
    return width, heads, [N(*shape, width) for _ in range(count)]


matrix, cube, image, product = Sizes.matrix, Sizes.cube, Sizes.image, Sizes.product
ALONG_EACH = on_matrix(0), on_matrix(1)

# fmt: off
timed("arithmetic", "neg abs square sign floor ceil round trunc", alike(N))
timed("arithmetic", "sqrt rsqrt reciprocal", alike(P))
timed("arithmetic", "add sub rsub mul div maximum minimum", alike(N, P), with_shape(matrix, lambda s, r, c: C(N(r, c), P(*s.choice((c,), (r, 1))))))
timed("arithmetic", "lerp", alike(N, N, U))
timed("arithmetic", "remainder", alike(N, P))
timed("arithmetic", "clamp", on_matrix(-0.5, 1))
timed("arithmetic", "where", with_shape(matrix, lambda s, *n: C(s.mask(*n), N(*n), N(*n))))
timed("arithmetic", "masked_fill", with_shape(matrix, lambda s, *n: C(N(*n), s.mask(*n), -2)))
timed("arithmetic", "tril triu", on_matrix())
timed("tests and integers", "isnan isinf isfinite logical_not", alike(N))
timed("tests and integers", "lt le gt ge eq ne", alike(N, N))
timed("tests and integers", "logical_and logical_or logical_xor", with_shape(matrix, lambda s, *n: C(s.mask(*n), s.mask(*n))))
timed("tests and integers", "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift floor_divide", with_shape(matrix, lambda s, *n: C(s.ids(999, *n), s.ids(9, *n) + 1)))
timed("tests and integers", "bitwise_not", with_shape(matrix, lambda s, *n: C(s.ids(999, *n))))
timed("tests and integers", "any all", with_shape(matrix, lambda s, *n: C(s.mask(*n), s.choice(0, 1))))
timed("tests and integers", "one_hot", with_shape(matrix, lambda s, r, c: C(s.ids(c, r), c)))
for kind, dtype in ("math", "float32"), ("float64 math", "float64"):
    timed(kind, "exp expm1 erf tanh sigmoid sin cos", alike(N), dtype=dtype)
    timed(kind, "log log1p", alike(P), dtype=dtype)
    timed(kind, "atan2 logaddexp", alike(N, N), dtype=dtype)
    timed("pow", "pow", alike(P, N), lambda s: C(P(*s.matrix()), 1.7), lambda s: C(2.5, N(*s.matrix())), dtype=dtype)
timed("float64 math", "softmax", on_matrix(1), dtype="float64")
timed("activations", "relu relu6 elu selu silu mish hardtanh hardsigmoid hardswish softsign logsigmoid softplus leaky_relu gelu", alike(N))
timed("activations", "prelu", with_shape(image, lambda s, *n: C(N(*n), N(n[1]))))
timed("activations", "glu", with_shape(matrix, lambda s, r, c: C(N(r, c // 2 * 2))))
timed("activations", "dropout dropout2d", on_image(2, 0.2))

timed("reductions", "sum mean amax amin max min argmax argmin var std logsumexp", *ALONG_EACH)
timed("reductions", "sum mean max var", on_matrix(), lambda s: C(N(*s.rows(s.between(2, 12))), 1))
timed("reductions", "sum mean", on_image(2, (0, 2, 3)))
timed("reductions", "prod", lambda s: C(U(*s.rows(s.between(8, 40))), 1))
timed("reductions", "norm", on_matrix(2, 1), on_matrix())
timed("cumulative", "cumsum", *ALONG_EACH, lambda s: C(N(s.points), 0))
timed("cumulative", "cumprod", lambda s: C(P(*s.rows(s.between(8, 100))), 1))
timed("softmax", "softmax log_softmax", *ALONG_EACH, lambda s: C(N(*s.rows(s.between(3, 20))), 1))
timed("softmax", "masked_softmax", with_shape(cube, lambda s, b, q, k: C(N(b, q, k), s.ids(k, b) + 1)))
timed("sort", "sort argsort", *(on_matrix(dim=k, stable=True) for k in (0, 1)), lambda s: C(N(s.points // 4), stable=True))
timed("topk", "topk", lambda s: C(N(*s.rows(s.scaled((4000, 32000), (30000, 150000)))), s.between(5, 64)),
      lambda s: C(N(*s.rows(s.choice(8, 16, 60, 64))), s.between(1, 6)), lambda s: C(N(*s.matrix()), s.between(2, 20)))

timed("indexing", "gather", with_shape(matrix, lambda s, r, c: C(N(r, c), 1, s.ids(c, r, c // 2))), with_shape(matrix, lambda s, r, c: C(N(r, c), 0, s.ids(r, r // 2, c))))
timed("indexing", "index_select", with_shape(matrix, lambda s, r, c: C(N(r, c), 0, s.ids(r, r))), with_shape(matrix, lambda s, r, c: C(N(r, c), 1, s.ids(c, c))))
timed("indexing", "scatter", with_shape(matrix, lambda s, r, c: C(N(r, c), 1, np.argsort(s.rng.random((r, c)))[:, : c // 4].copy(), N(r, c // 4))))
timed("indexing", "scatter_add", with_shape(matrix, lambda s, r, c: C(N(r, c), s.choice(0, 1), s.ids(min(r, c), r, c), N(r, c))))
timed("indexing", "embedding", with_shape(matrix, lambda s, r, c: C(s.ids(2 * r, r), N(2 * r, c))))
timed("indexing", "embedding_bag", bags)

timed("transposes", "t", on_matrix())
timed("transposes", "transpose", lambda s: C(N(*s.cube()), 1, 2), lambda s: C(N(*s.cube()), 0, 1), lambda s: C(N(*s.cube()), 0, 2))
timed("transposes", "permute", on_image(2, (0, 2, 3, 1)), lambda s: C(N(*s.image(2, 3)), (0, 2, 3, 1)))
timed("transposes", "pixel_shuffle", on_image(2, 2))
timed("transposes", "pixel_unshuffle", with_shape(image, lambda s, n, c, h, w: C(N(n, c, h // 2 * 2, w // 2 * 2), 2)))
timed("copies", "clone flatten squeeze", alike(N))
timed("copies", "view reshape", on_matrix((-1,)))
timed("copies", "unflatten", on_image(1, 1, (4, -1)))
timed("copies", "unsqueeze", on_matrix(1))
timed("copies", "expand", with_shape(matrix, lambda s, r, c: C(N(*s.choice((r, 1), (1, c))), (r, c))))
timed("copies", "narrow", on_matrix(1, 3, 17))
timed("copies", "split", with_shape(matrix, lambda s, r, c: C(N(r, c), c // 3 + 1, 1)))
timed("copies", "chunk", on_matrix(3, 1))
timed("copies", "unbind", with_shape(matrix, lambda s, r, c: C(N(r // 3 + 1, 3, c), 1)))
timed("copies", "flip", on_matrix((1,)), on_matrix((0,)))
timed("copies", "roll", on_matrix(5, 1))
timed("copies", "cat stack", *(with_shape(matrix, lambda s, r, c, axis=axis: C([N(r // 3 + 1, c) for _ in range(3)], axis)) for axis in (0, 1, -1)))
timed("copies", "repeat tile", with_shape(matrix, lambda s, r, c: C(N(r // 2, c // 3), (2, 3))))
timed("copies", "repeat_interleave", *(with_shape(matrix, lambda s, r, c, axis=axis: C(N(r // 3 + 1, c), 3, axis)) for axis in (0, 1)))
timed("copies", "pad", *(on_image(2, (1, 2, 2, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")))
timed("copies", "dilate", with_shape(matrix, lambda s, r, c: C(N(r // 3 + 1, c // 2), (3, 2))))
timed("copies", "sequence_mask", with_shape(cube, lambda s, b, q, k: C(N(b, q, k), s.ids(k, b, q), 0.1)))
timed("copies", "zeros_like ones_like", alike(N))
timed("copies", "full_like", on_matrix(2.5))
timed("copies", "zeros ones eye", lambda s: C(*s.matrix()))
timed("copies", "full", lambda s: C(s.matrix(), 7.0))
timed("copies", "arange", lambda s: C(s.points))
timed("copies", "linspace", lambda s: C(-1, 3, s.points))

for kind, dtype in ("products", "float32"), ("float64 products", "float64"), ("bfloat16 products", "bfloat16"):
    timed(kind, "mm matmul", with_shape(product, lambda s, m, n, k: C(N(m, k), N(k, n))), dtype=dtype)
    timed(kind, "linear", with_shape(product, lambda s, m, n, k: C(N(m, k), N(n, k), N(n))), dtype=dtype)
    timed("products of few rows", "linear", few_rows, few_rows, dtype=dtype)
timed("products", "mm", lambda s: C(N(n := s.scaled((64, 200), (1500, 2500)), n), N(n, n)))
timed("products", "addmm", with_shape(product, lambda s, m, n, k: C(N(n), N(m, k), N(k, n))))
timed("products", "bmm", with_shape(cube, lambda s, b, m, k: C(N(b, m, k), N(b, k, m))), lambda s: C(N(*(n := s.rows(4, 4))), N(*n)))
timed("products", "baddbmm", with_shape(cube, lambda s, b, m, k: C(N(b, m, m), N(b, m, k), N(b, k, m))))
timed("products", "einsum", with_shape(cube, lambda s, b, m, k: C("bqhd,bkhd->bhqk", N(b // 4 + 1, m, 4, k), N(b // 4 + 1, m, 4, k))))
timed("products", "mm", lambda s: C(N((n := s.rows(s.between(8, 64)))[1], n[0]), N(*n)), lambda s: C(N(*(n := s.rows(s.between(3, 64)))), N(n[1], s.between(2, 20))))
timed("products of few rows", "matmul", with_shape(matrix, lambda s, r, c: C(N(r, c), N(c))), with_shape(matrix, lambda s, r, c: C(N(s.between(1, 8), r), N(r, c))))
timed("products of few rows", "dot", lambda s: C(N(s.points), N(s.points)))
timed("products of few rows", "outer", with_shape(matrix, lambda s, r, c: C(N(r), N(c))))
timed("attention", "scaled_dot_product_attention", attention(), attention(is_causal=True))

for rank in 1, 2, 3:
    timed("convolution", f"conv{rank}d", convolution(rank, 3))
    timed("strided convolution", f"conv{rank}d", convolution(rank, 3, 2))
    timed("transposed convolution", f"conv_transpose{rank}d", convolution(rank, 4 if rank < 3 else 2, 2, is_transposed=True))
    timed("pooling", f"max_pool{rank}d avg_pool{rank}d", on_image(rank, 2), on_image(rank, 3, 2, 1))
    timed("pooling", f"adaptive_max_pool{rank}d adaptive_avg_pool{rank}d", on_image(rank, 1), on_image(rank, 3))
timed("convolution", "conv2d", convolution(2, 1), convolution(2, 3), convolution(2, 5))
timed("strided convolution", "conv2d", convolution(2, 1, 2), convolution(2, 4, 2))
timed("transposed convolution", "conv_transpose2d", convolution(2, 3, 2, is_transposed=True), convolution(2, 2, 2, is_transposed=True))
timed("stem convolution", "conv2d", convolution(2, 7, 2, channels=3), convolution(2, 3, channels=3), convolution(2, 4, 4, channels=3))
timed("depthwise convolution", "conv2d", *(convolution(2, *how, is_depthwise=True) for how in ((3, 1), (7, 1), (3, 2))))
timed("depthwise convolution", "conv1d", convolution(1, 31, is_depthwise=True))
timed("resampling", "interpolate", *(on_image(2, scale_factor=f, mode=m) for f, m in ((2, "nearest"), (2, "bilinear"), (0.6, "bilinear"), (1.5, "bicubic"))))
timed("resampling", "grid_sample", with_shape(image, lambda s, n, c, h, w: C(N(n, c, h, w), U(n, h, w, 2), align_corners=False)))

timed("norms", "layer_norm", with_shape(matrix, lambda s, r, c: C(N(r, c), (c,), N(c), N(c))))
timed("norms", "rms_norm", with_shape(matrix, lambda s, r, c: C(N(r, c), (c,), N(c))))
timed("norms", "normalize", on_matrix(), on_image(2))
timed("norms", "batch_norm", *(with_shape(f, lambda s, *n: C(N(*n), None, None, N(n[1]), N(n[1]), True)) for f in (image, matrix)))
timed("norms", "instance_norm", with_shape(image, lambda s, *n: C(N(*n), None, None, N(n[1]), N(n[1]))))
timed("norms", "instance_layer_norm", with_shape(image, lambda s, *n: C(N(*n), U(n[1]), N(n[1]), N(n[1]))))
timed("norms", "local_response_norm", on_image(2, 5))
timed("group norm", "group_norm", *(with_shape(image, lambda s, *n, k=k: C(N(*n), k or n[1] // 4, N(n[1]), N(n[1]))) for k in (0, 1, 4)))
timed("losses", "mse_loss l1_loss smooth_l1_loss huber_loss", alike(N, N))
timed("losses", "binary_cross_entropy", alike(U, U))
timed("losses", "binary_cross_entropy_with_logits", alike(N, U))
timed("losses", "kl_div", alike(N, U, reduction="sum"))
timed("losses", "cross_entropy nll_loss", with_shape(matrix, lambda s, r, c: C(N(r, c), s.ids(c, r))), with_shape(image, lambda s, n, c, *hw: C(N(n, c, *hw), s.ids(c, n, *hw))))
timed("losses", "masked_cross_entropy", with_shape(matrix, lambda s, r, c: C(N(r, c), s.ids(c, r), s.ids(2, r))))

timed("further math", "tan atan sinh cosh asinh exp2 sinc erfc erfcx ndtr", alike(N))
timed("further math", "asin acos atanh erfinv logit entr ndtri", alike(U))
timed("further math", "log2 log10 lgamma digamma", alike(P))
timed("further math", "acosh", alike(above_one))
timed("further math", "mvlgamma", lambda s: C(above_one(*s.matrix()), 2))
timed("further math", "hypot logaddexp2 xlogy xlog1py float_power", alike(P, P))
timed("arithmetic", "deg2rad rad2deg frac nan_to_num", alike(N))
timed("arithmetic", "copysign fmax fmin true_divide fmod clamp_min clamp_max", alike(N, P))
timed("arithmetic", "addcmul addcdiv", alike(N, N, P))
timed("tests and integers", "signbit isposinf isneginf count_nonzero", alike(N))
timed("tests and integers", "isclose", alike(N, N))
timed("tests and integers", "heaviside", with_shape(matrix, lambda s, *n: C(s.ids(3, *n) - 1, s.ids(9, *n))))
timed("tests and integers", "unravel_index", lambda s: C(s.ids(999, s.points), (10, 100)))
timed("activations", "celu hardshrink softshrink tanhshrink", alike(N))
timed("activations", "threshold", on_matrix(0.2, -3.0))
timed("activations", "dropout1d alpha_dropout", on_image(1, 0.2, True))
timed("activations", "dropout3d", on_image(3, 0.2))
timed("softmax", "softmin", on_matrix(1))
timed("reductions", "var_mean std_mean nansum nanmean", *ALONG_EACH)
timed("reductions", "aminmax", on_matrix(dim=1))
timed("reductions", "sum_to_size", with_shape(matrix, lambda s, r, c: C(N(r, c), (1, c))))
timed("reductions", "vector_norm matrix_norm vector_or_matrix_norm trace trapezoid", alike(N))
timed("reductions", "dist pairwise_distance cosine_similarity vecdot", alike(N, N))
timed("reductions", "renorm", on_matrix(2, 0, 1.0))
timed("cumulative", "cummax cummin logcumsumexp", *ALONG_EACH)
timed("cumulative", "cumulative_trapezoid diff", alike(N))
timed("cumulative", "vander", lambda s: C(U(s.points // 8), N=8))
timed("sort", "msort", alike(distinct))
timed("sort", "median nanmedian", alike(distinct, dim=1))
timed("sort", "quantile nanquantile", alike(distinct, q=0.3, dim=1))
timed("searching", "searchsorted", lambda s: C(increasing(s.between(100, 50000)), N(s.points)))
timed("searching", "bucketize", lambda s: C(N(*s.matrix()), increasing(s.between(8, 300))))
timed("searching", "isin", lambda s: C(s.ids(5000, s.points), s.ids(5000, 500)))
timed("searching", "histc", lambda s: C(s.rng.random(s.points, "f"), 128, 0, 1))
timed("searching", "nonzero_static", with_shape(matrix, lambda s, r, c: C(s.mask(r, c), size=r * c // 2)))
timed("searching", "tril_indices triu_indices", lambda s: C(*s.matrix()))
timed("indexing", "masked_scatter", with_shape(matrix, lambda s, r, c: C(N(r, c), s.mask(r, c), N(r, c))), with_shape(matrix, lambda s, r, c: C(N(r, c), s.mask(r, 1), N(r, c))))
timed("indexing", "index_add", with_shape(matrix, lambda s, r, c: C(N(r, c), 0, s.ids(r, r), N(r, c))))
timed("indexing", "index_copy", with_shape(matrix, lambda s, r, c: C(N(r, c), 0, s.rng.permutation(r), N(r, c))))
timed("indexing", "index_fill", with_shape(matrix, lambda s, r, c: C(N(r, c), 0, s.ids(r, r // 2), 2.0)))
timed("indexing", "index_put", with_shape(matrix, lambda s, r, c: C(N(r, c), (s.ids(r, r),), N(r, c), True)))
timed("indexing", "index_reduce", with_shape(matrix, lambda s, r, c: C(N(r, c), 0, s.ids(r, r), N(r, c), "amax")))
timed("indexing", "scatter_reduce", *(with_shape(matrix, lambda s, r, c, how=how: C(N(r, c), 0, s.ids(r, r, c), N(r, c), how)) for how in ("mean", "amax", "prod")))
timed("indexing", "put", with_shape(matrix, lambda s, r, c: C(N(r, c), s.ids(r * c, r), N(r), True)))
timed("indexing", "take", with_shape(matrix, lambda s, r, c: C(N(r, c), s.ids(r * c, r, c))))
timed("indexing", "take_along_dim", with_shape(matrix, lambda s, r, c: C(N(r, c), s.ids(c, r, c // 2), 1)))
timed("transposes", "rot90", alike(N))
timed("transposes", "movedim", lambda s: C(N(*s.cube()), 0, 2))
timed("copies", "ravel atleast_1d atleast_2d atleast_3d fliplr flipud diagonal diag", alike(N))
timed("copies", "broadcast_tensors reshape_as block_diag", alike(N, N))
timed("copies", "broadcast_to", with_shape(matrix, lambda s, r, c: C(N(c), (r, c))))
timed("copies", "meshgrid", with_shape(matrix, lambda s, r, c: C(N(r), N(c), indexing="ij")))
timed("copies", "cartesian_prod kron", with_shape(matrix, lambda s, r, c: C(N(r), N(c))))
timed("copies", "diagflat diag_embed", lambda s: C(N(math.isqrt(s.points))))
timed("copies", "select", lambda s: C(N(*s.cube()), 1, 2))
timed("copies", "sliding_windows", on_matrix(1, 8, 4))
timed("copies", "split_with_sizes", with_shape(matrix, lambda s, r, c: C(N(r, c), [7, c - 7], 1)))
timed("copies", "tensor_split hsplit vsplit dsplit", lambda s: C(N(*s.cube()), [3]))
timed("copies", "hstack vstack dstack column_stack", with_shape(matrix, lambda s, r, c: C([N(r // 3 + 1, c) for _ in range(3)])))
timed("copies", "new_zeros new_ones", lambda s: C(N(1), s.matrix()))
timed("copies", "new_full", lambda s: C(N(1), s.matrix(), 7.0))
timed("copies", "scalar_tensor", lambda s: C(3))
timed("copies", "logspace", lambda s: C(-1, 3, s.points))
timed("copies", "select_scatter", with_shape(matrix, lambda s, r, c: C(N(r, c), N(r), 1, 2)))
timed("copies", "slice_scatter", with_shape(matrix, lambda s, r, c: C(N(r, c), N(r, 8), 1, 2, 10)))
timed("copies", "diagonal_scatter", with_shape(matrix, lambda s, r, c: C(N(r, c), N(min(r, c)))))
timed("copies", "channel_shuffle", on_image(2, 4))
timed("copies", "unfold", on_image(2, 3, 1, 1, 2))
timed("copies", "fold", with_shape(image, lambda s, n, c, h, w: C(N(n, c // 4 * 9, h * w), (h, w), 3, 1, 1)))
timed("resampling", "affine_grid", with_shape(image, lambda s, *n: C(N(n[0], 2, 3), n, False)))
for rank in 1, 2, 3:
    timed("pooling", f"max_unpool{rank}d", with_shape(lambda s, rank=rank: s.image(rank), lambda s, *n: C(N(*n), np.broadcast_to(2 * np.arange(math.prod(n[2:])).reshape(n[2:]), n).copy(), 2)))
timed("products of few rows", "mv inner", with_shape(matrix, lambda s, r, c: C(N(r, c), N(c))))
timed("products of few rows", "vdot", lambda s: C(N(s.points), N(s.points)))
timed("products of few rows", "addmv", with_shape(matrix, lambda s, r, c: C(N(r), N(r, c), N(c))))
timed("products of few rows", "addr", with_shape(matrix, lambda s, r, c: C(N(r, c), N(r), N(c))))
timed("products of few rows", "cross", lambda s: C(N(*s.rows(3)), N(*s.rows(3)), 1))
timed("products", "addbmm", with_shape(cube, lambda s, b, m, k: C(N(m, m), N(b, m, k), N(b, k, m))))
timed("products", "tensordot", with_shape(product, lambda s, m, n, k: C(N(m, k // 8, 8), N(k // 8, 8, n))))
timed("products", "bilinear", with_shape(cube, lambda s, o, i, j: C(N(64, i), N(64, j), N(o, i, j))))
timed("products", "multi_dot", with_shape(product, lambda s, m, n, k: C([N(m, k), N(k, n), N(n, 16)])))
timed("products", "cov corrcoef pdist", with_shape(product, lambda s, m, n, k: C(N(m, k))))
timed("products", "cdist", with_shape(product, lambda s, m, n, k: C(N(m, k // 4), N(n, k // 4))))
timed("linear systems", "solve_triangular", with_shape(product, lambda s, m, n, k: C(dominant(m, m), N(m, n), upper=False)))
timed("linear systems", "solve", with_shape(product, lambda s, m, n, k: C(dominant(m // 4, m // 4), N(m // 4, n))))
timed("linear systems", "inv slogdet logdet", lambda s: C(dominant(*s.rows(*[s.between(3, 32)] * 2))))
timed("linear systems", "cholesky", with_shape(product, lambda s, m, n, k: C(Drawn((m, m), lambda x: x @ x.T / m + np.eye(m)))))
timed("linear systems", "matrix_power", with_shape(product, lambda s, m, n, k: C(dominant(m, m), 5)))
timed("losses", "soft_margin_loss hinge_embedding_loss", with_shape(matrix, lambda s, r, c: C(N(r, c), 2 * s.ids(2, r, c) - 1)))
timed("losses", "multilabel_soft_margin_loss poisson_nll_loss", alike(N, U))
timed("losses", "margin_ranking_loss triplet_margin_loss gaussian_nll_loss", alike(N, N, P))
timed("losses", "cosine_embedding_loss", with_shape(matrix, lambda s, r, c: C(N(r, c), N(r, c), 2 * s.ids(2, r) - 1)))
timed("losses", "multi_margin_loss", with_shape(matrix, lambda s, r, c: C(N(r, c), s.ids(c, r))))
timed("losses", "multilabel_margin_loss", lambda s: C(N(*(n := s.rows(32))), s.ids(33, *n) - 1))
timed("losses", "ctc_loss", lambda s: C(N(t := s.scaled((30, 60), (200, 600)), 16, 40), s.ids(39, 16, t // 5) + 1, np.full(16, t), np.full(16, t // 5)))

# Every other layer is one call of an operator above.
layer("recurrent layers", "RNN GRU LSTM", lambda s: (C(w := s.scaled((16, 64), (96, 400)), w), C(N(s.scaled((8, 30), (30, 100)), s.between(4, 48), w))))
layer("recurrent layers", "RNNCell GRUCell LSTMCell", with_shape(product, lambda s, m, n, k: (C(k // 2, n // 2), C(N(m // 4, k // 2)))))
layer("transformer layers", "MultiheadAttention", with_shape(lambda s: sequences(s, 3), lambda s, w, h, xs: (C(w, h, batch_first=True), C(*xs))))
for name, count in ("TransformerEncoderLayer", 1), ("TransformerDecoderLayer", 2):
    layer("transformer layers", name, with_shape(lambda s, count=count: sequences(s, count), lambda s, w, h, xs: (C(w, h, 4 * w, 0.0, batch_first=True), C(*xs))))
# fmt: on
