"""Seeded reductions under masks from data, in the spellings that users write."""

import math
import random
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from streamed_forms import always_streaming

import eingrad as eg
import eingrad.nn.functional as F


@contextmanager
def small_blocks(size, streaming_on=None):
    """Inside, masks are summarised at sizes that a test can afford. Given a machine, it streams too."""
    limits = {"_BLOCK": size, "_LEAST_EXTENT": 17, "_LEAST_WORK": 1, "_LEAST_REUSE": 0}
    limits["_LEAST_RANGED"] = 64 * 64
    streaming = always_streaming(streaming_on) if streaming_on else nullcontext()
    with mock.patch.multiple("eingrad.graph.passes.masks", **limits), streaming:
        yield


# Each mask gives its data, and a function of that and of a head, a row and a column.


def documents(rng, heads, rows, columns):
    length = max(rows, columns)
    ids = rng.permutation(4)[np.searchsorted(np.sort(rng.integers(length, size=3)), range(length))]
    ids[rng.integers(length)] = ids[0]  # a document need not be in one piece
    is_causal = rng.random() < 0.5
    dtype = rng.choice(["int64", "int32"])
    return ids.astype(dtype), lambda x, h, i, j: (x[i] == x[j]) & (j <= i if is_causal else True)


def blocks(rng, heads, rows, columns):
    high, wide = map(int, rng.choice([1, 5, 16, 16, 24, 32, 32, 48], 2))
    shift = int(rng.choice([0, 0, 3]))
    shape = heads, -(-rows // high), -(-(columns + shift) // wide)
    own = int(rng.random() < 0.5)
    return rng.random(shape) < 0.4, lambda x, h, i, j: x[own * h, i // high, (j + shift) // wide]


def matrix(rng, heads, rows, columns):
    coarse = rng.random((rows // 20 + 1, columns // 20 + 1)) < 0.4
    fine = np.kron(coarse, np.ones((20, 20), bool))[:rows, :columns]
    return fine & (rng.random(fine.shape) < 0.8), lambda x, h, i, j: x[i, j]


def padding(rng, heads, rows, columns):
    start, stop = np.sort(rng.integers(columns + 1, size=(2, heads, 1)), axis=0)
    return (start <= np.arange(columns)) & (np.arange(columns) < stop), lambda x, h, i, j: x[h, j]


def lengths(rng, heads, rows, columns):
    return rng.integers(-2, columns + 3, size=heads), lambda x, h, i, j: j < x[h]


def times(rng, heads, rows, columns):
    """A window in time, over events at irregular moments."""
    moments = np.sort(rng.integers(200, size=max(rows, columns)))
    return moments, lambda x, h, i, j: (x[j] <= x[i]) & (x[i] - x[j] < 50)


def band(rng, heads, rows, columns):
    """It reads no data."""
    width = int(rng.integers(1, 90))
    return np.zeros(1), lambda x, h, i, j: (j <= i) & (i - j < width)


def two_masks(rng, *sizes):
    ids, same = documents(rng, *sizes)
    return ids, lambda x, h, i, j: same(x, h, i, j) & ((x[i // 16] + j // 32) % 3 != 1)


# Each form is a function of queries, keys, values and `seen(h, i, j)`.


def _scores(q, k):
    return eg.compute(lambda h, i, j: eg.sum(lambda d: q[h, i, d] * k[h, j, d]) / 4)


def _stored(q, k, seen):
    return eg.compute(seen, (*q.shape[:2], k.shape[1]))


def attention(q, k, v, seen):
    scores = _scores(q, k)

    def element(h, i, d):
        keys = k.shape[1], lambda j: seen(h, i, j)
        total = eg.logsumexp(lambda j: scores[h, i, j], *keys)
        return eg.sum(lambda j: eg.exp(scores[h, i, j] - total) * v[h, j, d], *keys)

    return eg.compute(element, q.shape)


def fused_attention(q, k, v, seen):
    return F.scaled_dot_product_attention(q, k, v, _stored(q, k, seen))


def filled_softmax(q, k, v, seen):
    return (q @ k.mT / 4).masked_fill(~_stored(q, k, seen), -math.inf).softmax(-1) @ v


def dropped_softmax(q, k, v, seen):
    """Two masks in turn, and then dropout."""
    scores = (q @ k.mT / 4).masked_fill(~_stored(q, k, seen), -math.inf)
    late = eg.ones(scores.shape[1:], dtype="bool").triu(40)
    return F.dropout(scores.masked_fill(late, -math.inf).softmax(-1), 0.2) @ v


def zeroed_scores(q, k, v, seen):
    return (q @ k.mT / 4).masked_fill(~_stored(q, k, seen), 0) @ v


def linear_attention(q, k, v, seen):
    scores = _scores(q, k)
    return eg.compute(
        lambda h, i, d: eg.sum(
            lambda j: scores[h, i, j] * v[h, j, d], k.shape[1], lambda j: seen(h, i, j)
        ),
        q.shape,
    )


def pooling(q, k, v, seen):
    """The columns are outputs here, and the rows are reduced."""
    return eg.compute(
        lambda h, j, d: eg.max(
            lambda i: q[h, i, d] + k[h, j, d], q.shape[1], lambda i: seen(h, i, j)
        ),
        k.shape,
    )


def sparse_weights(q, k, v, seen):
    """The mask is on a product's right operand."""
    weights = _scores(q, k)
    return eg.compute(
        lambda h, d, i: eg.sum(
            lambda j: v[h, j, d] * weights[h, i, j], k.shape[1], lambda j: seen(h, i, j)
        ),
        q.mT.shape,
    )


def pair_loss(q, k, v, seen):
    scores = _scores(q, k)
    return eg.compute(
        lambda h: eg.sum(
            lambda i, j: eg.tanh(scores[h, i, j]), scores.shape[1:], lambda i, j: seen(h, i, j)
        ),
        len(q),
    )


def masked_scores(q, k, v, seen):
    scores = _scores(q, k)
    return eg.compute(lambda h, i, j: eg.where(seen(h, i, j), scores[h, i, j], 2.0), scores.shape)


MASKS = [documents, blocks, matrix, padding, lengths, times, band, two_masks]
FORMS = [
    attention,
    fused_attention,
    filled_softmax,
    dropped_softmax,
    zeroed_scores,
    linear_attention,
    pooling,
    sparse_weights,
    pair_loss,
    masked_scores,
]


@dataclass
class Case:
    """`step(*arrays)` gives a form's result and its gradients, to the first or the second order."""

    step: object
    arrays: list
    forward: object  # gives the result alone


def case(seed, device="cpu", longest=150):
    """The seeds go through every pair of a mask and a form."""
    rng, choose = np.random.default_rng(seed), random.Random(seed).choice
    mask, form = MASKS[(seed + seed // len(FORMS)) % len(MASKS)], FORMS[seed % len(FORMS)]
    sizes = [size for size in (32, 48, 64, 70, 96, 128, 131, 150) if size <= longest]
    heads, rows, width = choose([1, 2, 3]), choose([1, *sizes]), choose([4, 16, 20])
    columns = choose([rows, rows, *sizes])
    table, holds = mask(rng, heads, rows, columns)
    arrays = [rng.standard_normal((heads, n, width), np.float32) for n in (rows, columns, columns)]
    arrays = [x / 2 for x in arrays]  # or the sines of large sums would magnify their rounding
    if columns == 1:  # a softmax is then constant, and in float32 its gradients are only rounding
        arrays = [x.astype(np.float64) for x in arrays]
    if rng.random() < 0.3:  # a `where` hides it from some rows, and a zero does not
        arrays[2][0, rng.integers(columns), 0] = choose([math.nan, math.inf])
    order = choose([1, 1, 2])

    def forward(q, k, v, table):
        return form(q, k, v, lambda *at: holds(table, *at))

    @eg.jit
    def step(*arrays):
        *inputs, table = (x.to(device) for x in arrays)
        results = [forward(*inputs, table)]
        for _ in range(order):
            loss = sum(eg.sin(y.clamp(-9, 9)).sum() for y in results[-3:])
            results += eg.gradients(loss, inputs)
        return results

    return Case(step, [*arrays, table], forward)


def check_partial_writes(device):
    """State that is written in part, at places from data, must follow NumPy, and survive a fault."""
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((3, 150, 20), np.float32)
    state = eg.tensor(expected).to(device)

    @eg.jit
    def step(new, place, places):
        new, place, places = (x.to(device) for x in (new, place, places))
        state[:, place] = new
        return state.sum(1), new[places].sum()

    for place in (0, 77, -1):
        expected[:, place] = new = rng.standard_normal((3, 20), np.float32)
        total, _ = step(new, np.array(place), np.array([2]))
        np.testing.assert_allclose(total.cpu(), expected.sum(1), atol=1e-4)
    with pytest.raises(IndexError):
        step(new, np.array(5), np.array([3]))[1].item()
    np.testing.assert_array_equal(state.cpu(), expected)

    @eg.jit
    def put(rows, places, new):
        state[rows.to(device), places.to(device)] = new.to(device)

    with small_blocks(16):
        for places in ([0, 149, 3], [70, 70, -20]):
            rows, new = np.array([0, 2, 1]), rng.standard_normal((3, 20), np.float32)
            expected[rows, places] = new
            put(rows, np.array(places), new)
            np.testing.assert_array_equal(state.cpu(), expected)
