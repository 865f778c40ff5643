"""Thirty operators from the literature, each written as its paper has it, for which no rule was made.

They come in pairs of a kind. The defaults were first shaped on one of each, and the other is `KEPT_ASIDE`.
"""

from operators import Operator


def bilinear(eg, x, y, w):
    return eg.compute(lambda b, o: eg.sum(lambda i, j: x[b, i] * w[o, i, j] * y[b, j]))


def biaffine_scores(eg, heads, tails, w):
    return eg.compute(
        lambda b, r, s, t: eg.sum(lambda i, j: heads[b, s, i] * w[r, i, j] * tails[b, t, j])
    )


def low_rank_update(eg, x, down, up):
    return x @ (down @ up)


def singular_values(eg, x, u, s, v):
    return eg.compute(lambda b, o: eg.sum(lambda r, i: u[o, r] * s[r] * v[i, r] * x[b, i]))


def locally_connected_1d(eg, x, w):
    return eg.compute(lambda b, o, t: eg.sum(lambda c, k: x[b, c, t + k] * w[t, o, c, k]))


def locally_connected_2d(eg, x, w):
    return eg.compute(
        lambda b, o, i, j: eg.sum(lambda c, p, q: x[b, c, i + p, j + q] * w[o, c, i, j, p, q])
    )


def tensor_train(eg, x, g, h, k):
    return eg.compute(
        lambda b, p, q, r: eg.sum(
            lambda i, j, m, s, t: x[b, i, j, m] * g[i, p, s] * h[s, j, q, t] * k[t, m, r]
        )
    )


def tucker_layer(eg, x, core, u, v):
    return eg.compute(
        lambda b, o: eg.sum(lambda i, j, p, q: x[b, i, j] * u[i, p] * v[j, q] * core[p, q, o])
    )


def clebsch_gordan(eg, x, y, w, coupling):
    return eg.compute(
        lambda n, u, k: w[n, u] * eg.sum(lambda i, j: coupling[i, j, k] * x[n, u, i] * y[n, j])
    )


def equivariant_linear(eg, x, y, w, coupling):
    return eg.compute(
        lambda n, o, k: eg.sum(lambda u, i, j: w[u, o] * coupling[i, j, k] * x[n, u, i] * y[n, j])
    )


def kronecker(eg, x, a, c):
    return eg.compute(lambda b, p, q: eg.sum(lambda i, j: a[p, i] * c[q, j] * x[b, i, j]))


def monarch(eg, x, left, right):
    return eg.compute(
        lambda b, m, j: eg.sum(lambda k, i: left[j, m, k] * right[k, j, i] * x[b, k, i])
    )


def capsule_votes(eg, poses, w, routing):
    return eg.compute(
        lambda b, j, e: eg.sum(lambda i, d: routing[b, i, j] * w[i, j, e, d] * poses[b, i, d])
    )


def matrix_capsules(eg, poses, w):
    return eg.compute(lambda b, j, p, q: eg.sum(lambda i, r: poses[b, i, p, r] * w[i, j, r, q]))


def triangle_product(eg, a, b):
    return eg.compute(lambda i, j, c: eg.sum(lambda k: a[i, k, c] * b[j, k, c]))


def outer_product_mean(eg, a, b, w):
    return eg.compute(
        lambda i, j, o: eg.sum(lambda s, p, q: a[s, i, p] * b[s, j, q] * w[p, q, o]) / a.shape[0]
    )


def spectral_mixing(eg, x, w):
    return eg.compute(lambda b, o, p, q: eg.sum(lambda i: x[b, i, p, q] * w[i, o, p, q]))


def graph_filter(eg, x, powers, w):
    return eg.compute(
        lambda b, n, o: eg.sum(lambda k, m, i: powers[k, n, m] * x[b, m, i] * w[k, i, o])
    )


def involution(eg, x, kernel):
    return eg.compute(
        lambda b, g, c, i, j: eg.sum(
            lambda p, q: kernel[b, g, p, q, i, j] * x[b, g, c, i + p, j + q]
        )
    )


def cost_volume(eg, first, second):
    return eg.compute(
        lambda b, p, q, i, j: eg.mean(lambda c: first[b, c, i, j] * second[b, c, i + p, j + q])
    )


def radial_basis(eg, x, centres, widths):
    return eg.compute(
        lambda b, k: eg.exp(-eg.mean(lambda d: ((x[b, d] - centres[k, d]) * widths[k, d]) ** 2))
    )


def fourier_splines(eg, x, w):
    return eg.compute(lambda b, o: eg.sum(lambda i, k: eg.sin((k + 1) * x[b, i]) * w[o, i, k]))


def talking_heads(eg, q, k, mix):
    return eg.compute(
        lambda b, g, i, j: eg.sum(lambda h, d: mix[h, g] * q[b, i, h, d] * k[b, j, h, d])
    )


def hypernetwork(eg, x, z, generator):
    w = eg.compute(lambda b, o, i: eg.sum(lambda e: z[b, e] * generator[e, o, i]))
    return eg.compute(lambda b, t, o: eg.sum(lambda i: w[b, o, i] * x[b, t, i]))


def compressed_interactions(eg, hidden, fields, w):
    return eg.compute(
        lambda b, o, d: eg.sum(lambda i, j: w[o, i, j] * hidden[b, i, d] * fields[b, j, d])
    )


def field_pairs(eg, x, v):
    return eg.compute(lambda b: eg.sum(lambda i, j, k: v[i, j, k] * v[j, i, k] * x[b, i] * x[b, j]))


def separable_filter(eg, x, rows, columns):
    return eg.compute(
        lambda b, c, i, j: eg.sum(lambda p, q: rows[c, p] * columns[c, q] * x[b, c, i + p, j + q])
    )


def factored_convolution(eg, x, u, taps, v):
    return eg.compute(
        lambda b, t, o: eg.sum(lambda c, k, r: x[b, t + k, c] * u[c, r] * taps[k, r] * v[r, o])
    )


def mahalanobis(eg, x, means, precisions):
    return eg.compute(
        lambda b, k: eg.sum(
            lambda i, j: (x[b, i] - means[k, i]) * precisions[k, i, j] * (x[b, j] - means[k, j])
        )
    )


def soft_assignment(eg, x, weights, centres):
    return eg.compute(
        lambda b, k, d: eg.sum(lambda n: weights[b, n, k] * (x[b, n, d] - centres[k, d]))
    )


# Each with the shapes of its inputs and of its result, and how many of the last inputs are constants.
# fmt: off
_PAIRS = [
    (bilinear, [(256, 64), (256, 64), (96, 64, 64)], (256, 96)),
    (biaffine_scores, [(4, 48, 64), (4, 48, 64), (12, 64, 64)], (4, 12, 48, 48)),
    (low_rank_update, [(256, 768), (768, 16), (16, 768)], (256, 768)),
    (singular_values, [(128, 256), (256, 24), (24,), (256, 24)], (128, 256)),
    (locally_connected_1d, [(32, 32, 104), (100, 32, 32, 5)], (32, 32, 100)),
    (locally_connected_2d, [(16, 16, 22, 22), (16, 16, 20, 20, 3, 3)], (16, 16, 20, 20)),
    (tensor_train, [(32, 8, 8, 8), (8, 8, 4), (4, 8, 8, 4), (4, 8, 8)], (32, 8, 8, 8)),
    (tucker_layer, [(64, 28, 28), (8, 8, 32), (28, 8), (28, 8)], (64, 32)),
    (clebsch_gordan, [(4096, 32, 9), (4096, 9), (4096, 32), (9, 9, 9)], (4096, 32, 9), 1),
    (equivariant_linear, [(1024, 32, 5), (1024, 5), (32, 32), (5, 5, 7)], (1024, 32, 7), 1),
    (kronecker, [(128, 32, 24), (32, 32), (24, 24)], (128, 32, 24)),
    (monarch, [(256, 32, 32), (32, 32, 32), (32, 32, 32)], (256, 32, 32)),
    (capsule_votes, [(32, 576, 8), (576, 10, 16, 8), (32, 576, 10)], (32, 10, 16)),
    (matrix_capsules, [(256, 288, 4, 4), (288, 32, 4, 4)], (256, 32, 4, 4)),
    (triangle_product, [(96, 96, 64), (96, 96, 64)], (96, 96, 64)),
    (outer_product_mean, [(16, 48, 16), (16, 48, 16), (16, 16, 32)], (48, 48, 32)),
    (spectral_mixing, [(32, 48, 16, 16), (48, 48, 16, 16)], (32, 48, 16, 16)),
    (graph_filter, [(16, 100, 24), (3, 100, 100), (3, 24, 32)], (16, 100, 32)),
    (involution, [(4, 4, 16, 34, 34), (4, 4, 7, 7, 28, 28)], (4, 4, 16, 28, 28)),
    (cost_volume, [(2, 64, 32, 48), (2, 64, 40, 56)], (2, 9, 9, 32, 48)),
    (radial_basis, [(512, 64), (256, 64), (256, 64)], (512, 256)),
    (fourier_splines, [(256, 96), (96, 96, 8)], (256, 96)),
    (talking_heads, [(2, 128, 8, 32), (2, 128, 8, 32), (8, 8)], (2, 8, 128, 128)),
    (hypernetwork, [(64, 2, 128), (64, 16), (16, 128, 128)], (64, 2, 128)),
    (compressed_interactions, [(128, 48, 16), (128, 26, 16), (48, 48, 26)], (128, 48, 16)),
    (field_pairs, [(2048, 39), (39, 39, 8)], (2048,)),
    (separable_filter, [(4, 32, 66, 66), (32, 11), (32, 11)], (4, 32, 56, 56)),
    (factored_convolution, [(4, 134, 64), (64, 16), (7, 16), (16, 64)], (4, 128, 64)),
    (mahalanobis, [(512, 40), (32, 40), (32, 40, 40)], (512, 32)),
    (soft_assignment, [(8, 400, 128), (8, 400, 64), (64, 128)], (8, 64, 128)),
]
# fmt: on
STUDIED, KEPT_ASIDE = (
    {f.__name__: Operator(f, None, *details) for f, *details in _PAIRS[first::2]}
    for first in (0, 1)
)
