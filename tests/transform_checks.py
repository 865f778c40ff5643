"""What `vmap` and `jvp` must give for any function, worked out without them."""

from functools import partial

import numpy as np
from support import assert_close, is_float

import eingrad as eg
from eingrad.func import jvp, vmap
from eingrad.tracing.trees import leaves_of


def with_slopes(f):
    """`f`'s results, and then the gradients of a loss on those for its float arguments."""

    def both(*xs):
        ys = leaves_of(f(*xs))
        losses = [(y + y * y / 8).sum() for y in ys if is_float(y)]
        return ys, eg.gradients(sum(losses), filter(is_float, xs)) if losses else []

    return both


def along_itself(f, *xs):
    """`f`'s results and their tangents, as each float argument moves by its own cosine."""
    floats = {k: x for k, x in enumerate(xs) if is_float(x)}
    tangents = {k: x.cos() for k, x in floats.items()}
    return jvp(lambda own: f(*(own.get(k, x) for k, x in enumerate(xs))), (floats,), (tangents,))


def with_own_rule(f):
    """`f` as an operator whose custom gradient is the derived one."""
    wrapped = eg.op(lambda *xs: tuple(leaves_of(f(*xs))))

    @wrapped.gradient
    def _(dys, ys, *xs):
        pairs = [(y, dy) for y, dy in zip(leaves_of(f(*xs)), dys, strict=True) if is_float(y)]
        floats = list(filter(is_float, xs))
        found = iter(eg.gradients([y for y, _ in pairs], floats, [dy for _, dy in pairs]))
        return [next(found) if is_float(x) else None for x in xs]

    return wrapped


def check_vmap(f, arrays, seed, size=3, device="cpu", chunk_sizes=(None, None, 2)):
    """Some arguments get an axis somewhere. Gradients are taken both inside the map and outside it."""
    rng = np.random.default_rng(seed)
    dims = [int(rng.integers(x.ndim + 1)) if rng.random() < 0.6 else None for x in arrays]
    dims[0] = 0 if all(dim is None for dim in dims) else dims[0]
    chunk_size = rng.choice(chunk_sizes)

    def varied(x):  # Subscripts stay in range.
        return (
            x * rng.uniform(0.5, 1, x.shape)
            if is_float(x)
            else rng.permuted(x.ravel()).reshape(x.shape)
        )

    instances = [
        [x if dim is None else np.asarray(varied(x)) for x, dim in zip(arrays, dims, strict=True)]
        for _ in range(size)
    ]
    stacked = [
        eg.tensor(xs[0] if dim is None else np.stack(xs, dim), device=device)
        for xs, dim in zip(zip(*instances, strict=True), dims, strict=True)
    ]
    one = eg.jit(with_slopes(f))
    with eg.interpreted():
        ys, slopes = zip(*(one(*map(eg.tensor, xs)) for xs in instances), strict=True)
    ys, slopes = ([np.stack(each) for each in zip(*rows, strict=True)] for rows in (ys, slopes))
    smooth_dims = [dim for x, dim in zip(arrays, dims, strict=True) if is_float(x)]
    totals = [
        rows.sum(0) if dim is None else np.moveaxis(rows, 0, dim)
        for rows, dim in zip(slopes, smooth_dims, strict=False)
    ]

    def mapped(g):
        return vmap(g, tuple(dims), chunk_size=chunk_size)

    found = eg.jit(lambda *xs: (mapped(with_slopes(f))(*xs), with_slopes(mapped(f))(*xs)))(*stacked)
    for actual, expected in zip(leaves_of(found), [*ys, *slopes, *ys, *totals], strict=True):
        assert_close(actual, expected, 1e-9)


def check_jvp(f, arrays, seed, device="cpu"):
    """The tangents are the central differences, and so are those of the gradients."""
    rng, step = np.random.default_rng(seed), 1e-6
    smooth = [k for k, x in enumerate(arrays) if is_float(x)]
    if not smooth:
        return
    primals = [arrays[k] for k in smooth]
    tangents = [np.asarray(rng.standard_normal(x.shape)) for x in primals]
    fixed = [eg.tensor(x, device=device) for x in arrays]

    def of_floats(*floats):
        given = dict(zip(smooth, floats, strict=True))
        results = with_slopes(f)(*(given.get(k, x) for k, x in enumerate(fixed)))
        return [y for y in leaves_of(results) if is_float(y)] or floats

    def on_device(xs):
        return tuple(eg.tensor(x, device=device) for x in xs)

    plain = eg.jit(of_floats)
    with eg.interpreted():
        near = [
            plain(*on_device(x + k * step * t for x, t in zip(primals, tangents, strict=True)))
            for k in range(-2, 3)
        ]
    values, found = jvp(of_floats, on_device(primals), on_device(tangents))
    for value, tangent, *ys in zip(values, found, *near, strict=True):
        ys = np.stack([y.numpy() for y in ys], -1)
        assert_close(value, ys[..., 2], 1e-9)
        expected = ys @ [1, -8, 0, 8, -1] / (12 * step)
        # A difference has an error in proportion to the value, however small the slope is.
        scale = max(np.abs(ys).max(initial=1), np.abs(expected).max(initial=0))
        np.testing.assert_allclose(tangent.numpy(), expected, rtol=0, atol=1e-6 * scale)


def check_both(f, arrays, seed, device, has_rule):
    # A rule's run-time checks cannot be made in chunks.
    f, chunk_sizes = (with_own_rule(f), [None]) if has_rule else (f, [None, None, 2])
    check_vmap(f, arrays, seed, device=device, chunk_sizes=chunk_sizes)
    check_jvp(f, arrays, seed, device)


def check_operator(operator, device="cpu", has_rule=False):
    if arrays := operator.arguments():
        check_both(operator.function(), arrays, len(operator.source), device, has_rule)


def check_recurrence(recurrence, seed, device="cpu", has_rule=False):
    names = {}
    exec(recurrence.source, names)
    try:
        check_both(partial(names["f"], eg, eg.scan), recurrence.arrays, seed, device, has_rule)
    except Exception as error:
        error.add_note(f"{recurrence.source}with shapes {[x.shape for x in recurrence.arrays]}")
        raise
